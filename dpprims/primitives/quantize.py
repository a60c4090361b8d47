"""Conversion between floats and quantised integers, which stand for (integer - zero point) * scale.

These primitives and the integer products are not public: importers and graph passes write quantised models with them.
A scale or a zero point is a number, or an array that broadcasts to the data. None stands for 1 and for 0.
"""

import functools
import math
import operator

from dpprims.core import checks
from dpprims.core.apply import apply
from dpprims.core.operands import Array
from dpprims.core.primitive import Call, Description, primitive
from dpprims.kernels import elementwise, reduction
from dpprims.selector import DType, Loop, Number, Shape, Tensor
from dpprims.selector.expression import (
    INTEGER_SUM,
    Expr,
    lift,
    maximum,
    operation,
    reduce_fmax,
    reduce_sum,
    saturate,
    where,
)

Parameter = Array | float | None
MAX_TERMS_IN_FLOAT32 = (1 << 24) // 255  # float32 holds every sum of this many differences of bytes


def _aligned(name: str, operand: Tensor | Number, shape: Shape) -> Tensor | Number:
    return checks.broadcasting(name, operand, shape) if isinstance(operand, Tensor) else operand


def _centred(x: Tensor, zero_point: Description) -> Expr:
    """x - zero_point as a float. Narrow integers convert exactly, and doing that first cancels a fused `quantize`."""
    if not zero_point:
        return checks.as_float(x)
    zero_point = _aligned("the zero point", zero_point, x.shape)
    if x.dtype.is_narrow_integer:
        return checks.as_float(x) - checks.as_float(zero_point)
    return (lift(x) - zero_point).to(DType.WEAK_FLOAT)


_round = operation("rint")  # to the nearest integer, or the even one on a tie


@primitive(elementwise.VARIANTS)
def _quantize(call: Call, x: Description, scale: Description, zero_point: Description, *, dtype: DType) -> Loop:
    x = checks.array("x", x)
    if not dtype.is_narrow_integer:
        raise TypeError(f"the result must be uint8, int8 or int16, got {dtype}")
    value = _round(lift(x) / _aligned("the scale", scale, x.shape) if scale else checks.as_float(x))
    if zero_point:
        value += checks.as_float(_aligned("the zero point", zero_point, x.shape))
    return Loop(x.shape, ((call.result_like(x, dtype), saturate(value, dtype)),))


def quantize(x: Array, scale: Parameter, zero_point: Parameter, dtype: DType) -> Array:
    """round(x / scale) + zero_point, saturated to `dtype`."""
    return apply(_quantize, (x, scale, zero_point), (dtype,))


@primitive(elementwise.VARIANTS)
def _dequantize(call: Call, x: Description, zero_point: Description, *scales: Description) -> Loop:
    x = checks.array("x", x)
    if not x.dtype.is_integer:
        raise TypeError(f"x must hold integers, got {x.dtype}")
    scale = functools.reduce(operator.mul, (lift(_aligned("the scale", each, x.shape)) for each in scales if each))
    return Loop(x.shape, ((call.result_like(x, DType.FLOAT32), _centred(x, zero_point) * scale),))


def dequantize(x: Array, zero_point: Parameter, *scales: Array | float) -> Array:
    """(x - zero_point) times the product of one or more scales, in float32."""
    return apply(_dequantize, (x, zero_point, *scales))


@primitive(reduction.VARIANTS)
def _quantization_parameters(call: Call, x: Description) -> Loop:
    x = checks.floats("x", x)
    above, below = (maximum(reduce_fmax(each), 0.0) for each in (lift(x), -lift(x)))
    _, steps = DType.UINT8.limits
    scale = where(above + below == 0, 1.0, (above + below) / float(steps))
    values = {DType.FLOAT32: scale, DType.UINT8: saturate(_round(below / scale), DType.UINT8)}
    stores = tuple((call.result((), dtype).along((), x.rank), value) for dtype, value in values.items())
    return Loop(x.shape, stores, tuple(range(x.rank)))


def quantization_parameters(x: Array) -> tuple[Array, Array]:
    """The scale and the zero point with which uint8 covers 0 and all of `x`."""
    return apply(_quantization_parameters, (x,))  # type: ignore[no-any-return]


@primitive(reduction.VARIANTS)
def _centred_sum(call: Call, x: Description, zero_point: Description, *, axes: Shape) -> Loop:
    x = checks.eight_bit("x", x)
    y = call.result(tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)), DType.INT32)
    # The float32 reductions are the fastest.
    is_short = math.prod(x.shape[axis] for axis in axes) <= MAX_TERMS_IN_FLOAT32
    total = reduce_sum(_centred(x, zero_point))
    return Loop(x.shape, ((y, total),), axes, DType.FLOAT32 if is_short else DType.INT64)


def centred_sum(x: Array, zero_point: Parameter, axes: Shape) -> Array:
    """The exact int32 sums of x - zero_point. `axes` are sorted, and are kept with size 1."""
    return apply(_centred_sum, (x, zero_point), (axes,))


def corrected_sum(shape: Shape, *corrections: tuple[Description, Description]) -> Expr:
    """The epilogue of an integer product: its sum, less each zero point times the sums of the other factor."""
    value = INTEGER_SUM
    for zero_point, sums in corrections:
        if zero_point and sums:
            value -= lift(_aligned("a zero point", zero_point, shape)) * _aligned("the sums", sums, shape)
    return value
