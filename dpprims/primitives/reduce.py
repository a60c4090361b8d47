"""Sums, means, products, maxima and minima over axes, and argmax."""

import math
from collections.abc import Sequence

from dpprims.core import checks, windows
from dpprims.core.apply import apply, gradient_from
from dpprims.core.operands import Array
from dpprims.core.primitive import Call, Description, primitive
from dpprims.kernels import reduction
from dpprims.primitives.reorder import reorder
from dpprims.selector import DType, Loop, Tensor
from dpprims.selector.expression import (
    affine,
    lift,
    reduce_max,
    reduce_min,
    reduce_prod,
    reduce_sum,
    runtime_scalar,
    where,
)

Axes = int | Sequence[int] | None  # None stands for all

MAX_ARGMAX_LENGTH = 1 << 24  # indices are reduced as float32, which holds larger integers inexactly
MODES = {"sum": reduce_sum, "mean": reduce_sum, "prod": reduce_prod, "max": reduce_max, "min": reduce_min}


def sum_type(dtype: DType) -> DType:
    """The type of a sum or a product. As in PyTorch, the types that would overflow at once give int64."""
    return DType.INT64 if dtype == DType.BOOL or dtype.is_narrow_integer else dtype


class _Reduction:
    """The checked axes of a reduction, and the shape and layout of its result."""

    def __init__(self, x: Tensor, mode: str, axis: Axes, keepdims: bool) -> None:
        if mode not in list(MODES):
            raise ValueError(f"there is no mode {mode!r}: choose from {', '.join(MODES)}")
        listed = range(x.rank) if axis is None else axis if isinstance(axis, Sequence) else (axis,)
        self.axes = tuple(sorted({checks.axis_of(each, x.rank) for each in listed}))
        if len(self.axes) < len(listed):
            raise ValueError(f"axis {axis} names an axis twice")
        count = math.prod(x.shape[each] for each in self.axes)
        if count == 0 and mode in ("max", "min"):
            raise ValueError(f"the {mode} over an empty axis of shape {x.shape} is not defined")
        self.reciprocal_count = runtime_scalar(1 / count if count else math.nan)
        self.kept = [each for each in range(x.rank) if keepdims or each not in self.axes]
        self.shape = tuple(1 if each in self.axes else x.shape[each] for each in self.kept)
        self.order = [self.kept.index(each) for each in x.order if each in self.kept]


@primitive(reduction.VARIANTS)
def _reduce(call: Call, x: Description, *, mode: str, axis: Axes, keepdims: bool) -> Loop:
    x = checks.floats("x", x) if mode == "mean" else checks.array("x", x)
    spec = _Reduction(x, mode, axis, keepdims)
    dtype = sum_type(x.dtype) if mode in ("sum", "prod") else x.dtype
    y, value = call.result(spec.shape, dtype, spec.order).along(spec.kept, x.rank), MODES[mode](checks.as_float(x))
    return Loop(x.shape, ((y, value * spec.reciprocal_count if mode == "mean" else value),), spec.axes)


def reduce(x: Array, mode: str, axis: Axes = None, *, keepdims: bool = False, out: Array | None = None) -> Array:
    """The "sum", "mean", "prod", "max" or "min" over one axis, several, or with None all."""
    return apply(_reduce, (x,), (mode, *windows.hashable("reduce", axis=axis), bool(keepdims)), out)


@primitive(reduction.VARIANTS)
def _reduce_grad(call: Call, dy: Description, x: Description, *, mode: str, axis: Axes, keepdims: bool) -> Loop:
    x = checks.floats("x", x)
    spec, value = _Reduction(x, mode, axis, keepdims), lift(x)
    dx = lift(checks.shaped("dy", dy, spec.shape, x).along(spec.kept, x.rank))
    if mode == "mean":
        dx *= spec.reciprocal_count
    elif mode == "prod":  # the product of the others, without dividing by a zero
        nonzero, is_zero = where(value == 0, 1.0, value), (value == 0).to(DType.WEAK_FLOAT)
        dx = where(reduce_sum(is_zero) > is_zero, 0.0, dx * reduce_prod(nonzero) / nonzero)
    elif mode != "sum":
        is_extreme = (value == MODES[mode](value)).to(DType.WEAK_FLOAT)
        dx = is_extreme * (dx / reduce_sum(is_extreme))
    # With no axes to reduce, only a sum of one term tells the variants that this is a reduction.
    return Loop(x.shape, ((call.result_like(x), dx if spec.axes else reduce_sum(dx)),), spec.axes)


def reduce_grad(
    dy: Array, x: Array, mode: str, axis: Axes = None, *, keepdims: bool = False, out: Array | None = None
) -> Array:
    """The gradient of `reduce`. Equal extremes share it equally."""
    return apply(_reduce_grad, (dy, x), (mode, *windows.hashable("reduce_grad", axis=axis), bool(keepdims)), out)


_reduce.differentiate_by(gradient_from(_reduce_grad))


def summed_to(gradient: Array, operand: Array) -> Array:
    """The gradient of an operand that was broadcast: `gradient`, summed over the axes that broadcasting added."""
    if gradient.dtype.itemsize < operand.dtype.itemsize:
        gradient = reorder(gradient, dtype=operand.dtype)
    padded = (1,) * (gradient.ndim - operand.ndim) + operand.shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != gradient.shape[axis])
    return (reduce(gradient, "sum", axes, keepdims=True) if axes else gradient).reshape(operand.shape)


@primitive(reduction.VARIANTS)
def _argmax(call: Call, x: Description, *, axis: int, keepdims: bool, mode: str, last: bool) -> Loop:
    x = checks.array("x", x)
    spec = _Reduction(x, mode, checks.axis_of(axis, x.rank), keepdims)
    (axis,), value = spec.axes, checks.as_float(x)
    if x.shape[axis] > MAX_ARGMAX_LENGTH:
        raise ValueError(f"the axis may have at most 2**24 elements, got {x.shape[axis]}")
    is_extreme = (value == MODES[mode](value)) | (value != value)
    index = affine(x.shape, {axis: 1}).to(DType.WEAK_FLOAT)
    found = reduce_max(where(is_extreme, index, 0)) if last else reduce_min(where(is_extreme, index, MAX_ARGMAX_LENGTH))
    y = call.result(spec.shape, DType.INT64, spec.order).along(spec.kept, x.rank)
    return Loop(x.shape, ((y, found),), spec.axes)


def argmax(
    x: Array,
    axis: int = -1,
    *,
    keepdims: bool = False,
    smallest: bool = False,
    last: bool = False,
    out: Array | None = None,
) -> Array:
    """The int64 index along `axis` of the first (or `last`) of the largest (or `smallest`) elements. NaN wins."""
    return apply(_argmax, (x,), (axis, bool(keepdims), "min" if smallest else "max", bool(last)), out)
