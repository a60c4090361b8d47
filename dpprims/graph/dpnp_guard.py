"""dpnp during a trace. What it computed there would be computed once and go stale unseen, so it must raise instead.

dpnp has no hook for either of the two changes below. Outside a trace they change nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

import dpnp
from dpctl.utils._order_manager import _SequentialOrderManager

from dpprims.primitives.modes import current_mode
from dpprims.primitives.operands import Symbolic

OPERATORS = ("add", "sub", "mul", "truediv", "pow", "matmul", "and", "or", "lt", "le", "gt", "ge", "eq", "ne")


def _deferring(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """So that `array + traced` reaches the traced value's own operator."""
    return functools.wraps(method)(lambda self, x: NotImplemented if isinstance(x, Symbolic) else method(self, x))


@functools.cache
def install() -> None:
    for name in OPERATORS:
        setattr(dpnp.ndarray, f"__{name}__", _deferring(getattr(dpnp.ndarray, f"__{name}__")))
    earlier_work = _SequentialOrderManager.submitted_events.fget

    def guarded(manager: Any) -> Any:
        """Every dpnp kernel that reads an array asks for this first. Those that only fill a new one do not."""
        if tracer := current_mode.get().tracer:
            raise TypeError(
                f"{tracer.caller}: dpnp cannot compute during a trace, as its result would go stale: "
                "use dpprims's functions, such as dp.eltwise, or compute it outside"
            )
        return earlier_work(manager)

    _SequentialOrderManager.submitted_events = property(guarded)
