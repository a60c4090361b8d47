"""llvmlite's `ir`, which only a compiler worker has.

The user's process imports the same modules in order to plan, and never emits code. There `ir` is a stand-in, so that
a module can still define LLVM types and subclasses.
"""

import functools
import operator
import pkgutil
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

WORKER_OPTION = "dpprims_worker"  # given to a worker's Python with -X


class _StandIn:
    """Remembers how it was made, so that a worker unpickles it as the real object."""

    def __init__(self, make: Callable[..., Any], *args: Any) -> None:
        self._recipe = make, args

    def __getattr__(self, name: str) -> "_StandIn":
        if name.startswith("_"):
            raise AttributeError(name)
        return _StandIn(getattr, self, name)

    def __call__(self, *args: Any, **options: Any) -> "_StandIn":
        return _StandIn(functools.partial(operator.call, **options), self, *args)

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[()]:
        return ()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe


if TYPE_CHECKING or WORKER_OPTION in sys._xoptions:
    from llvmlite import ir
else:
    ir = _StandIn(pkgutil.resolve_name, "llvmlite.ir")

__all__ = ["WORKER_OPTION", "ir"]
