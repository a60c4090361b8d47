"""What `force_kernel`, `explain`, `autotune`, `profile`, `precision` and tracing change about calls, for one thread."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from dpprims.selector import DType

PRECISIONS = (DType.FLOAT32, DType.BFLOAT16)


@dataclass(frozen=True)
class Mode:
    forced: tuple[tuple[str, str], ...] = ()  # (primitive, variant) names; the innermost `force_kernel` is last
    explaining: bool = False
    tuning: bool = False
    # Each observer is called with the primitive's name, the launch, its time in seconds and, in a graph, the layer.
    observers: tuple[Callable[..., None], ...] = ()
    tracer: Any = None  # records each call in a graph, instead of running it


PLAIN = Mode()
current_mode = ContextVar("mode", default=PLAIN)
# This is apart from the mode, so that calls at any precision take the short path of `PLAIN`.
current_precision = ContextVar("precision", default=DType.FLOAT32)


def untraced() -> AbstractContextManager[None]:
    """Suspend tracing, for the library's own work that must run immediately."""
    return changed_mode(lambda _: {"tracer": None})


@contextmanager
def changed_mode(changes: Callable[[Mode], dict[str, Any]]) -> Iterator[None]:
    """Within the block, replace the fields of the mode with those that `changes(current mode)` returns."""
    outer = current_mode.get()
    token = current_mode.set(replace(outer, **changes(outer)))
    try:
        yield
    finally:
        current_mode.reset(token)


def checked_precision(caller: str, name: object) -> DType | None:
    if name is None:
        return None
    if not isinstance(name, str) or name not in PRECISIONS:
        raise ValueError(f"{caller}: precision must be {' or '.join(map(repr, PRECISIONS))}, got {name!r}")
    return DType(name)


@contextmanager
def at_precision(precision: DType | None) -> Iterator[None]:
    """Make the block's calls at `precision`. None keeps the current one."""
    token = current_precision.set(precision or current_precision.get())
    try:
        yield
    finally:
        current_precision.reset(token)
