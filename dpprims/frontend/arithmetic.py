"""Elementwise operations. On small host arrays they are shape arithmetic, and are computed while tracing."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dpprims.core.operands import Array
from dpprims.frontend.size_arrays import SizeArray, converter, elementwise, trunc_divide
from dpprims.frontend.values import AnyArray, HostArray, fit_on_host, on_device
from dpprims.graph.graph import TracedArray
from dpprims.primitives.eltwise import eltwise, where
from dpprims.selector import DType

_LARGEST_ODD_FLOAT32 = 1 << 24

# The modes of `eltwise`.
_HOST_MODES: dict[str, Callable[[HostArray, HostArray], Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "max": np.maximum, "min": np.minimum,
    "mod": np.fmod, "remainder": np.remainder, "trunc_div": trunc_divide,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "and": np.logical_and, "or": np.logical_or,
}  # fmt: skip


def is_float(x: AnyArray) -> bool:
    return DType(x.dtype.name).is_float


def compute_on_host(function: Callable[..., Any], *arrays: Any) -> Array:
    """Apply an elementwise function. Overflow and division by zero are silent, as they are in a kernel."""
    if any(isinstance(x, SizeArray) for x in arrays):
        return elementwise(function, *arrays)
    with np.errstate(all="ignore"):
        return np.asarray(function(*arrays))


def _broadcast_operands(*inputs: AnyArray) -> list[TracedArray | float]:
    """The operands of a broadcasting primitive.

    A one-element host array becomes a Python number, unless it is needed to give the result its rank.
    """
    arrays = [x for x in inputs if isinstance(x, TracedArray) or x.size != 1] or [max(inputs, key=lambda x: x.ndim)]
    rank = max(x.ndim for x in arrays)
    return [on_device(x) if x.ndim > rank or any(x is array for array in arrays) else x.item() for x in inputs]


def combine(mode: str, first: AnyArray, *rest: AnyArray) -> Array:
    """`eltwise` of any number of inputs, folded from the left."""
    for each in rest:
        if fit_on_host(first, each):
            first = compute_on_host(_HOST_MODES[mode], first, each)
        else:
            first = eltwise(mode, *_broadcast_operands(first, each))
    return first


def cast(x: AnyArray, dtype: np.dtype[Any]) -> Array:
    return compute_on_host(converter(dtype), x) if fit_on_host(x) else on_device(x).astype(dtype, copy=False)


def select(condition: AnyArray, x: AnyArray, y: AnyArray) -> Array:
    """`x` where `condition` holds, and `y` elsewhere."""
    if fit_on_host(condition, x, y):
        return compute_on_host(np.where, condition, x, y)
    if x.dtype == DType.FLOAT64:  # `where` would choose between two Python numbers in float32
        x = on_device(x)
    return where(*_broadcast_operands(on_device(condition), x, y)).astype(x.dtype, copy=False)


def _is_natural_number(x: AnyArray) -> bool:
    return isinstance(x, np.ndarray) and bool(((x >= 0) & (x < _LARGEST_ODD_FLOAT32) & (x == np.floor(x))).all())


def power(base: AnyArray, exponent: AnyArray) -> Array:
    """In the type of `base`. The two types may differ, and no integer is rounded to float32 on the way."""
    dtype = base.dtype
    if is_float(base) and fit_on_host(base, exponent):
        return cast(compute_on_host(np.float_power, base, exponent), dtype)
    if not is_float(base):
        is_exact = not is_float(exponent) or _is_natural_number(exponent)
        common = (
            np.promote_types(dtype, dtype if is_float(exponent) else exponent.dtype) if is_exact else np.dtype(float)
        )
        return eltwise("pow", *_broadcast_operands(cast(base, common), cast(exponent, common))).astype(
            dtype, copy=False
        )
    result = eltwise("pow", *_broadcast_operands(on_device(base), exponent)).astype(dtype, copy=False)
    if is_float(exponent) or _is_natural_number(exponent):
        return result
    # A large integer is even once it is a float, so the sign of an odd power is restored here.
    is_odd = eltwise("mod", on_device(exponent), 2) != 0
    return where(is_odd & (on_device(base) < 0), -abs(result), result)
