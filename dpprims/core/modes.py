"""What `force_kernel`, `explain`, `autotune`, `profile` and tracing change about calls, for one thread."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Mode:
    forced: tuple[tuple[str, str], ...] = ()  # primitive and variant, the innermost last
    explaining: bool = False
    tuning: bool = False
    observers: tuple[
        Callable[..., None], ...
    ] = ()  # each gets the primitive's name, the launch, its seconds, any layer
    tracer: Any = None  # records each call in a graph, instead of running it


PLAIN = Mode()
current_mode = ContextVar("mode", default=PLAIN)


def untraced() -> AbstractContextManager[None]:
    """For work of our own that must run now, even in the middle of a trace."""
    return changed_mode(lambda _: {"tracer": None})


@contextmanager
def changed_mode(changes: Callable[[Mode], dict[str, Any]]) -> Iterator[None]:
    outer = current_mode.get()
    token = current_mode.set(replace(outer, **changes(outer)))
    try:
        yield
    finally:
        current_mode.reset(token)
