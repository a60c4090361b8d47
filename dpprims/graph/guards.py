"""Guards: the Python values that a trace may have read, which must be unchanged for its graph to be reused."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

PLAIN_TYPES = (type(None), bool, int, float, complex, str, bytes, np.generic, range)


def plain_key(value: Any) -> Any:
    """Return a key for comparing plain values. Unlike ==, it tells 1 from 1.0, and 0.0 from -0.0."""
    return type(value), repr(value) if isinstance(value, float | complex | np.inexact) else value


class Guard(NamedTuple):
    name: str  # as the function's source would spell it
    read: Callable[[], Any]
    value: Any
    by_identity: bool = True
    write: Callable[[Any], None] | None = None  # if the guarded place can be assigned

    @property
    def is_on_plain_value(self) -> bool:
        return isinstance(self.value, PLAIN_TYPES)

    def current(self) -> Any:
        """Read the guarded value. If it no longer exists, return the guard itself as a sentinel."""
        try:
            return self.read()
        except (LookupError, ValueError):  # the item or the variable is gone
            return self

    def holds(self) -> bool:
        if (current := self.current()) is self:
            return False
        if self.is_on_plain_value:
            return isinstance(current, PLAIN_TYPES) and bool(plain_key(current) == plain_key(self.value))
        return current is self.value or (not self.by_identity and current == self.value)


class Guards:
    def __init__(self, guards: Iterable[Guard] = ()) -> None:
        self._guards = list(guards)
        identical = [each for each in self._guards if each.by_identity]
        self._reads, self._values = [each.read for each in identical], [each.value for each in identical]
        self._compared = [each for each in self._guards if not each.by_identity]

    def failed(self) -> list[Guard]:
        """Return the guards that no longer hold. This runs at every call, so the usual case uses loops in C."""
        if not self._guards:
            return []
        try:
            unchanged = all(map(operator.is_, map(operator.call, self._reads), self._values))
        except (LookupError, ValueError):
            unchanged = False
        suspects = self._compared if unchanged else self._guards
        return [each for each in suspects if not each.holds()] if suspects else []
