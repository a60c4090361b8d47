"""dpnp during a trace. What it computed there would be computed once and go stale unseen, so it must raise instead.

dpnp has no hook for either of the two changes below. Outside a trace they change nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

import dpnp

from dpprims.core.modes import current_mode
from dpprims.core.operands import Symbolic
from dpprims.runtime.internals import OrderManager

OPERATORS = ("add", "sub", "mul", "truediv", "pow", "matmul", "and", "or", "lt", "le", "gt", "ge", "eq", "ne")


def _refuse_during_trace() -> None:
    if tracer := current_mode.get().tracer:
        raise TypeError(
            f"{tracer.caller}: dpnp cannot compute during a trace, as its result would go stale: "
            "use dpprims's functions, such as dp.eltwise, or compute it outside"
        )


def _deferring(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """So that `array + traced` reaches the traced value's own operator."""

    @functools.wraps(method)
    def operator(self: Any, other: Any) -> Any:
        if isinstance(other, Symbolic) and not method.__name__.startswith("__i"):
            return NotImplemented
        _refuse_during_trace()
        return method(self, other)

    return operator


@functools.cache
def install() -> None:
    for name in (f"__{form}{each}__" for each in OPERATORS for form in ("", "r", "i")):
        if name in vars(dpnp.ndarray):
            setattr(dpnp.ndarray, name, _deferring(getattr(dpnp.ndarray, name)))
    earlier_work = OrderManager.submitted_events.fget

    def guarded(manager: Any) -> Any:
        """Every dpnp kernel that reads an array asks for this first. Those that only fill a new one do not."""
        _refuse_during_trace()
        return earlier_work(manager)

    OrderManager.submitted_events = property(guarded)
