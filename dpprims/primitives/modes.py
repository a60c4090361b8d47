"""What `force_kernel`, `explain`, `autotune` and `profile` change about calls, for one thread."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from dpprims.selector import Launch


@dataclass(frozen=True)
class Mode:
    forced: tuple[tuple[str, str], ...] = ()  # primitive and variant, the innermost last
    explaining: bool = False
    tuning: bool = False
    observers: tuple[Callable[[str, Launch, float], None], ...] = ()


PLAIN = Mode()
current_mode = ContextVar("mode", default=PLAIN)


@contextmanager
def changed_mode(changes: Callable[[Mode], dict[str, Any]]) -> Iterator[None]:
    outer = current_mode.get()
    token = current_mode.set(replace(outer, **changes(outer)))
    try:
        yield
    finally:
        current_mode.reset(token)
