"""Reductions that are composed of several primitives. All keep the reduced axes."""

import math

import numpy as np

from dpprims.core.operands import Array
from dpprims.frontend.arithmetic import is_float
from dpprims.frontend.values import on_device
from dpprims.graph.graph import TracedArray
from dpprims.primitives.activation import activation
from dpprims.primitives.eltwise import eltwise, where
from dpprims.primitives.reduce import reduce
from dpprims.selector import DType, Shape


def in_compute_type(x: TracedArray) -> TracedArray:
    """As floats that are wide enough for intermediate sums: float16 would overflow, and float32 rounds integers."""
    return x.astype(DType(x.dtype.name).compute_type.value if is_float(x) else "float64", copy=False)


def mean(x: TracedArray, axes: Shape) -> Array:
    """The mean of integers is exact, and rounded towards zero."""
    if is_float(x):
        return x.mean(axes, keepdims=True)
    count = math.prod(x.shape[axis] for axis in axes)
    return eltwise("trunc_div", x.astype("int64", copy=False).sum(axes, keepdims=True), max(count, 1)).astype(
        x.dtype, copy=False
    )


def extreme(x: TracedArray, mode: str, axes: Shape) -> Array:
    """The "max" or "min". Over an empty axis it is the lowest or the highest value of the type."""
    if all(x.shape[axis] for axis in axes):
        return reduce(x, mode, axes, keepdims=True)
    lowest, highest = (-math.inf, math.inf) if is_float(x) else (False, True)
    if DType(x.dtype.name).is_integer:
        lowest, highest = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    identity = on_device(np.array(lowest if mode == "max" else highest, x.dtype))
    return identity.broadcast_to(x.sum(axes, keepdims=True).shape)


def log_sum_exp(x: TracedArray, axes: Shape) -> Array:
    x = in_compute_type(x)
    largest = extreme(x, "max", axes)
    shift = where(abs(largest) < math.inf, largest, 0)
    return activation(activation(x - shift, "exp").sum(axes, keepdims=True), "log") + shift


def p_norm(x: TracedArray, axes: Shape, p: float) -> Array:
    total = (abs(in_compute_type(x)) ** p).sum(axes, keepdims=True)
    return activation(total, "sqrt") if p == 2 else total ** (1 / p)
