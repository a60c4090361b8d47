"""Small host arrays that hold symbolic sizes, such as a model's shape arithmetic makes from its inputs' shapes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dpprims.selector.sizes import is_size, is_symbolic, per_shape, pin


def _on_items(name: str) -> Callable[..., Any]:
    return lambda self, *arguments: host_array(getattr(self.items, name)(*arguments), self.dtype)


class SizeArray:
    """It has the part of NumPy's interface that moves elements. Any other use by NumPy pins them."""

    def __init__(self, items: NDArray[np.object_], dtype: np.dtype[Any]) -> None:
        self.items, self.dtype = items, dtype
        self.shape, self.ndim, self.size, self.item = items.shape, items.ndim, items.size, items.item

    reshape, squeeze, transpose, copy = map(_on_items, ("reshape", "squeeze", "transpose", "copy"))
    __getitem__ = _on_items("__getitem__")

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(pin(elements(self)), self.dtype).reshape(self.shape)


def elements(x: SizeArray | NDArray[Any]) -> tuple[Any, ...]:
    """The elements in row-major order, as Python numbers and sizes."""
    return tuple(items_of(x).flat)


def items_of(x: SizeArray | NDArray[Any]) -> NDArray[np.object_]:
    return x.items if isinstance(x, SizeArray) else x.astype(object)


def _objects(numbers: tuple[Any, ...], shape: tuple[int, ...]) -> NDArray[np.object_]:
    return np.fromiter(numbers, object, len(numbers)).reshape(shape)  # np.array would convert the sizes


def host_array(items: Any, dtype: DTypeLike) -> Any:
    """Return a number, a tuple of them or an array of objects as an array. It is NumPy's unless one is symbolic."""
    if not isinstance(items, np.ndarray):
        items = _objects(items, (len(items),)) if isinstance(items, tuple) else _objects((items,), ())
    return SizeArray(items, np.dtype(dtype)) if is_symbolic(tuple(items.flat)) else items.astype(dtype)


@per_shape
def _in_numpy(function: Callable[..., Any], dtypes: tuple[np.dtype[Any], ...], *numbers: Any) -> Any:
    with np.errstate(all="ignore"):
        return np.asarray(function(*map(np.array, numbers, dtypes))).item()


def _truncated_quotient(a: int, b: int) -> int | None:
    return a // b if a >= 0 and b > 0 else None


def _remainder(a: int, b: int) -> int | None:
    return a % b if a >= 0 and b > 0 else None


@functools.cache
def converter(dtype: np.dtype[Any]) -> Callable[[NDArray[Any]], NDArray[Any]]:
    return operator.methodcaller("astype", dtype)


def trunc_divide(a: NDArray[Any], b: NDArray[Any]) -> Any:
    return (a - np.fmod(a, b)) // b


# What NumPy's functions do to integers that stay in range. These keep sizes in the form of polynomials.
_EXACT: dict[Callable[..., Any], Callable[..., int | None]] = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.negative: operator.neg,
    trunc_divide: _truncated_quotient, np.fmod: _remainder, np.remainder: _remainder,
    np.where: lambda condition, x, y: x if condition else y,
}  # fmt: skip


def elementwise(function: Callable[..., Any], *arrays: SizeArray | NDArray[Any]) -> Any:
    """Apply an elementwise function of NumPy arrays.

    The function must be the same object at each call, so that equal results are recognised. A bool result is guarded.
    """
    dtypes = tuple(each.dtype for each in arrays)
    with np.errstate(all="ignore"):
        result_type = np.asarray(function(*(np.ones((), each) for each in dtypes))).dtype
    is_integer = all(each.kind in "iub" for each in (*dtypes, result_type)) and result_type.kind != "b"
    exact = (operator.pos if function is converter(result_type) else _EXACT.get(function)) if is_integer else None

    def element(*numbers: Any) -> Any:
        number = exact(*numbers) if exact and any(map(is_size, numbers)) else None
        if number is None or not np.iinfo(result_type).min <= number <= np.iinfo(result_type).max:
            number = _in_numpy(function, dtypes, *numbers)
        return bool(number) if result_type.kind == "b" else number

    operands = np.broadcast_arrays(*map(items_of, arrays))
    results = tuple(map(element, *(each.flat for each in operands)))
    return host_array(_objects(results, operands[0].shape), result_type)
