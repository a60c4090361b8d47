"""Symbolic sizes, which let one plan serve many shapes.

A `Size` acts as the number that it is in the traced call, its *hint*, and records how it follows from the sizes of the
inputs. Code that knows nothing of it stays right: each comparison leaves a *guard*, a condition that later shapes must
meet, and each conversion to a plain number guards that very value. Code can avoid guards in three ways:

    `hint`, `unguarded`   for a choice that affects only speed, so that either answer is right at every size
    `attempt`             for an optimisation, which needs guards only if it is made
    `per_shape`           for a number that a kernel takes as an argument, which is computed again for each shape
"""

from __future__ import annotations

import functools
import math
import operator
import struct
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeGuard, TypeVar, cast

from dpprims.selector import polynomial
from dpprims.selector.polynomial import Polynomial

T = TypeVar("T")
P = ParamSpec("P")


class Comparison(NamedTuple):
    """A guard: `function(left, right)` must be `result`."""

    function: Callable[[Any, Any], bool]
    left: Size
    right: Any
    result: bool


Comparisons = dict[Hashable, Comparison]


class Scope:
    """The symbols of one trace, the sizes that follow from them, and the guards on those."""

    def __init__(self) -> None:
        self.symbols: list[Size] = []
        self.variables: list[Size] = []  # of the polynomials: the symbols, and the results of functions
        self.guards: Comparisons = {}
        self.recording: Comparisons | None = None  # where guards go; with None, sizes act as plain numbers
        self.pinned: set[int] = set()  # the numbers of the symbols that a guard limits to one value
        self._results: dict[Hashable, Any] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            with _recording(self.guards):
                yield
        finally:
            _active.reset(token)
            self._results.clear()

    def symbol(self, value: int) -> int:
        """Return a new symbol. They must all be made before any other size."""
        self.symbols.append(self._variable(value, None, ()))
        return cast(int, self.symbols[-1])

    def _variable(self, value: Any, function: Callable[..., Any] | None, arguments: tuple[Any, ...]) -> Size:
        size = Size(self, value, {(len(self.variables),): 1}, function, arguments)
        self.variables.append(size)
        self._results[frozenset(size.terms.items())] = size
        return size

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)` as a size, or a tuple of them, that is computed again for each shape."""
        key = function, key_of(arguments)
        if key not in self._results:
            value = function(*hint(arguments))
            result: Any = self._variable(value, function, arguments)
            if isinstance(value, tuple):
                result = _tuple_like(value, (self.call(operator.getitem, result, n) for n in range(len(value))))
            self._results[key] = result
        return self._results[key]

    def sum_of(self, terms: Polynomial) -> Any:
        if terms.keys() <= {()}:
            return terms.get((), 0)
        if (key := frozenset(terms.items())) not in self._results:
            value = sum(c * math.prod(self.variables[n].value for n in monomial) for monomial, c in terms.items())
            self._results[key] = Size(self, value, terms, None, ())
        return self._results[key]

    def arithmetic(self, function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
        key = "arithmetic", function, key_of(a), key_of(b)
        if key not in self._results:
            terms = self._polynomial(function, a, b) if isinstance(a, int) and isinstance(b, int) else None
            self._results[key] = self.call(function, a, b) if terms is None else self.sum_of(terms)
        return self._results[key]

    def _polynomial(self, function: Callable[[Any, Any], Any], a: Any, b: Any) -> Polynomial | None:
        """Exact results stay polynomials, so that a reshape of batch * 384 elements to (batch, -1) gives 384."""
        left, right = map(_terms, (a, b))
        if function in _POLYNOMIAL:
            return _POLYNOMIAL[function](left, right)
        if function not in (operator.floordiv, operator.mod) or not b:
            return None
        if function is operator.mod:
            return _terms(a - a // b * b)
        if type(b) is Size:
            return polynomial.divide_exactly(left, right)
        quotient, rest = polynomial.split_multiples(left, b)
        return polynomial.add(quotient, _terms(per_shape(operator.floordiv)(self.sum_of(rest), b)))

    def compare(self, function: Callable[[Any, Any], bool], a: Size, b: Any) -> bool:
        result = function(a.value, hint(b))
        if self.recording is not None and not (a is b and isinstance(a, int)):
            self.recording.setdefault((function, a.key, key_of(b)), Comparison(function, a, b, result))
            if function is operator.eq and result and type(b) is not Size and self.recording is self.guards:
                self.pinned.update(number for number, symbol in enumerate(self.symbols) if symbol is a)
        return result


_active = ContextVar[Scope | None]("scope of sizes", default=None)
_POLYNOMIAL = {operator.add: polynomial.add, operator.sub: polynomial.subtract, operator.mul: polynomial.multiply}
_PLAIN_NUMBERS = (int, float, bool)


def _terms(number: Any) -> Polynomial:
    return number.terms if type(number) is Size else polynomial.constant(number)


def _tuple_like(example: tuple[Any, ...], items: Any) -> Any:
    return example._make(items) if hasattr(example, "_make") else tuple(items)


def _arithmetic(function: Callable[[Any, Any], Any], swapped: bool = False) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if (other := self.operand(other)) is NotImplemented:
            return other
        pair = (other, self) if swapped else (self, other)
        return function(*hint(pair)) if self.scope.recording is None else self.scope.arithmetic(function, *pair)

    return method


def _comparison(function: Callable[[Any, Any], bool]) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        return other if (other := self.operand(other)) is NotImplemented else self.scope.compare(function, self, other)

    return method


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *options: per_shape(function)(self, *options)


def _conversion(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *options: function(pin(self), *options)


class Size:
    """An integer or a float that depends on the sizes of a trace's inputs. After the trace, it is just its hint.

    `isinstance` takes it for an int or a float, as traced code expects. Test for it with `is_size`.
    """

    __slots__ = ("arguments", "function", "key", "scope", "terms", "value")

    def __init__(
        self, scope: Scope, value: Any, terms: Polynomial, function: Callable[..., Any] | None, arguments: Any
    ) -> None:
        self.scope, self.value, self.terms, self.function, self.arguments = scope, value, terms, function, arguments
        self.key = object()  # for dicts; unlike an id, it is never reused while one of them holds it

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value) if type(self.value) in _PLAIN_NUMBERS else Size

    def operand(self, other: Any) -> Any:
        """Return `other` in the form that this size combines with, or NotImplemented."""
        if type(other) is Size:
            return other if other.scope is self.scope else pin(other)
        return other if type(other) in _PLAIN_NUMBERS else NotImplemented

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, swapped=True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, swapped=True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, swapped=True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, swapped=True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, swapped=True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, swapped=True)
    __lshift__, __rlshift__ = _arithmetic(operator.lshift), _arithmetic(operator.lshift, swapped=True)
    __rshift__, __rrshift__ = _arithmetic(operator.rshift), _arithmetic(operator.rshift, swapped=True)
    __and__ = __rand__ = _arithmetic(operator.and_)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__ = _comparison(operator.eq)
    __floor__, __ceil__ = _unary(math.floor), _unary(math.ceil)
    __trunc__, __round__ = _unary(math.trunc), _unary(round)
    __index__, __int__, __float__ = map(_conversion, (operator.index, int, float))
    __hash__, __repr__, __format__ = map(_conversion, (hash, repr, format))

    def __pow__(self, exponent: Any) -> Any:
        """The signs decide whether a power is an integer, a float or complex, so they are guarded."""
        if (exponent := self.operand(exponent)) is NotImplemented:
            return exponent
        if self > 0 and (exponent >= 0 or type(exponent) is not Size):
            return per_shape(operator.pow)(self, exponent)
        return pin(self) ** pin(exponent)

    def __rpow__(self, base: Any) -> Any:
        is_regular = type(base) in _PLAIN_NUMBERS and base > 0 and self >= 0
        return per_shape(operator.pow)(base, self) if is_regular else base ** pin(self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __pos__(self) -> Any:
        return self

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self > 0 else 0 - self

    def __bool__(self) -> bool:
        return not self == 0  # noqa: SIM201

    def __reduce_ex__(self, protocol: object) -> Any:
        return type(self.value), (pin(self),)

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)  # a missing attribute raises before anything is pinned
        return getattr(pin(self), name)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """NumPy promotes only real Python numbers weakly, so this pins the symbols, which has the trace made again."""
        for each in [self, *dependencies(self)]:
            if each.function is None:
                pin(each)
        code = "q" if isinstance(self, int) else "d"
        return {"shape": (), "typestr": "<i8" if code == "q" else "<f8", "data": struct.pack(code, self.value)}


def is_size(item: object) -> TypeGuard[Any]:
    return type(item) is Size


def sizes_in(item: Any) -> Iterator[Size]:
    """Yield the sizes in a number or in nested tuples."""
    if type(item) is Size:
        yield item
    elif isinstance(item, tuple):
        for each in item:
            yield from sizes_in(each)


def is_symbolic(item: Any) -> bool:
    return next(sizes_in(item), None) is not None


def inputs_of(size: Size) -> list[Size]:
    """Return the sizes that `size` is computed from directly."""
    variables = (size.scope.variables[number] for monomial in size.terms for number in monomial)
    return [*sizes_in(size.arguments), *(each for each in variables if each is not size)]


def dependencies(size: Size) -> list[Size]:
    found = {each.key: each for direct in inputs_of(size) for each in (*dependencies(direct), direct)}
    return list(found.values())


def map_sizes(function: Callable[[Size], Any], item: T) -> T:
    """Return a number, or nested tuples, with `function` applied to each size."""
    if is_size(item):
        return cast(T, function(item))
    return _tuple_like(item, [map_sizes(function, each) for each in item]) if isinstance(item, tuple) else item


def hint(item: T) -> T:
    """Return the values in the traced call, without a guard."""
    return map_sizes(operator.attrgetter("value"), item)


def pin(item: T) -> T:
    """Return the values in the traced call, and guard that they are the same in later calls."""
    for size in sizes_in(item):
        size.scope.compare(operator.eq, size, size.value)
    return hint(item)


def pin_all() -> None:
    pin(tuple((_active.get() or _NO_SCOPE).symbols))


def key_of(item: Any) -> Hashable:
    """Return a dict key that needs no guard. Keys are equal if the values are equal, in the same type, at all sizes."""
    if type(item) is Size:
        return item.key
    if isinstance(item, tuple):
        return tuple(map(key_of, item))
    return (repr(item),) if type(item) in (float, bool) else cast(Hashable, item)


def always_equal(a: Any, b: Any) -> bool:
    """Compare numbers or shapes without a guard. Two that are equal only in the traced call count as different."""
    return key_of(a) == key_of(b)


def as_index(value: Any) -> int:
    """`operator.index`, but an integer size stays symbolic."""
    return value if type(value) is Size and isinstance(value, int) else operator.index(value)


def per_shape(function: Callable[P, T]) -> Callable[P, T]:
    """Make a pure function of numbers run again for each shape, so that its branches need no guards.

    Its arguments are positional and hashable, and sizes may be nested in tuples. It returns a number or a tuple of
    them, always of the same types.
    """

    def wrapper(*arguments: Any) -> Any:
        size = next(sizes_in(arguments), None)
        if size is None or size.scope.recording is None:
            return cast(Any, function)(*(arguments if size is None else hint(arguments)))
        return size.scope.call(function, *arguments)

    return cast(Callable[P, T], wrapper)


sym_min: Callable[..., int] = per_shape(min)
sym_max: Callable[..., int] = per_shape(max)


def is_tracing_sizes() -> bool:
    scope = _active.get()
    return scope is not None and bool(scope.symbols)


@contextmanager
def _recording(guards: Comparisons | None) -> Iterator[None]:
    scope = _active.get() or _NO_SCOPE
    outer, scope.recording = scope.recording, guards
    try:
        yield
    finally:
        scope.recording = outer


_NO_SCOPE = Scope()


def unguarded(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` with every size acting as its hint."""
    with _recording(None):
        return function(*arguments)


def attempt(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function`, and keep its guards only if the result is true. A false one must be right at every size."""
    scope, guards = _active.get(), Comparisons()
    if scope is None or scope.recording is None:
        return function(*arguments)
    with _recording(guards):
        result = function(*arguments)
    if result:
        scope.recording.update(guards)
    return result


def always_guarded(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """For a cached property: it may be computed under `unguarded` or `attempt`, and then be used outside them."""

    @functools.wraps(function)
    def wrapper(self: Any) -> T:
        with _recording((_active.get() or _NO_SCOPE).guards):
            return function(self)

    return wrapper
