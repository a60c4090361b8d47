"""Nearest-neighbour and linear resizing of the spatial axes, and its gradient."""

import functools
import itertools
import math
import numbers
import operator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from dpprims.core import checks, windows
from dpprims.core.apply import apply, gradient_from
from dpprims.core.operands import Array
from dpprims.core.primitive import Call, Description, primitive
from dpprims.kernels import elementwise, reduction
from dpprims.selector import DType, Loop, Tensor
from dpprims.selector.expression import (
    Expr,
    affine,
    lift,
    maximum,
    minimum,
    quotient,
    reduce_sum,
    runtime_scalar,
    take,
    where,
)

MODES = ("nearest", "bilinear", "linear")
MAX_SCALE = 1 << 10
MAX_DENOMINATOR = 1 << 16  # of the fraction that stands for a scale, which keeps index products within int64
FLOAT32_DRIFT = 2**-22  # bounds the relative error of a position that is computed in float32


class _Source(NamedTuple):
    position: Expr
    weight: Expr | int


class _Axis:
    """Maps outputs to inputs along one axis. The scale is the fraction up / down, so positions are exact.

    The exception is nearest-neighbour resizing of float32 or float16 by a fractional scale. PyTorch computes those
    positions in float32, and where that picks another neighbour than exact arithmetic would, so does this.
    """

    def __init__(self, size: int, scale: float, linear: bool, x: Tensor) -> None:
        self.size, self.outputs = size, math.floor(size * (scale if scale % 1 else int(scale)))
        # PyTorch ignores the scale if the size stays the same or, for the nearest pixel of an image, doubles.
        whole_scales = (1,) if linear else (1, 2) if x.rank == 4 else ()
        scale = next((each for each in whole_scales if self.outputs == each * size), scale)
        self.linear = linear and scale != 1
        self.up, self.down = Fraction(scale).limit_denominator(MAX_DENOMINATOR).as_integer_ratio()
        in_float32 = not linear and x.dtype.compute_type == DType.FLOAT32 and scale != math.floor(scale)
        self._float32_step = float(np.float32(1 / scale)) if in_float32 else None
        # With float32 positions, the gradient looks at extra outputs on each side to allow for their rounding error.
        drift = self.outputs * FLOAT32_DRIFT + size * abs(scale - self.up / self.down)
        self._margin = math.ceil(drift) if in_float32 else 0

    def _divisor(self, value: int) -> Expr:
        """Whole scales are few, so each gets its own kernel, where dividing by a literal is cheap."""
        return lift(value) if self.down == 1 else runtime_scalar(value)

    def sources(self, output: Expr) -> list[_Source]:
        """Return the one or two inputs that `output` reads, with their weights."""
        last = runtime_scalar(self.size - 1)
        if self._float32_step is not None:
            position = output.to(DType.WEAK_FLOAT) * runtime_scalar(self._float32_step)
            return [_Source(minimum(position.to(DType.INT64), last), 1)]
        if not self.linear:
            return [_Source(minimum(quotient(output * runtime_scalar(self.down), self._divisor(self.up)), last), 1)]
        # (output + 1/2) / scale - 1/2, in units of 1 / (2 * up)
        position = maximum(output * runtime_scalar(2 * self.down) + runtime_scalar(self.down - self.up), 0)
        unit = self._divisor(2 * self.up)
        low = quotient(position, unit)
        weight = (position - low * unit).to(DType.WEAK_FLOAT) * runtime_scalar(0.5 / self.up)
        return [_Source(low, 1.0 - weight), _Source(minimum(low + 1, last), weight)]

    @property
    def span(self) -> int:
        """How many outputs, from `first_output` on, include all that read one input."""
        return math.ceil((1 + self.linear) * self.up / self.down) + 2 * self._margin

    def first_output(self, index: Expr) -> Expr:
        """Return the start of the `span` outputs that may read the input at `index`."""
        earlier = (self.up + self.down) * self.linear + 2 * self.down * self._margin
        start = maximum(index * runtime_scalar(2 * self.up) - runtime_scalar(earlier), 0)
        first: Expr = quotient(start + runtime_scalar(2 * self.down - 1), runtime_scalar(2 * self.down))
        return first


def _axes(x: Tensor, scale: tuple[float, ...], mode: str) -> tuple[list[_Axis], tuple[int, ...]]:
    """The spatial axes, and the shape of the result."""
    rank = windows.spatial_rank("x", x.shape)
    if mode not in MODES:
        raise ValueError(f"there is no mode {mode!r}: choose from {', '.join(MODES)}")
    if len(scale) not in (1, rank) or not all(0 < each <= MAX_SCALE for each in scale):
        raise ValueError(f"scale must be above 0 and at most {MAX_SCALE}, once or for each of {rank} axes, got {scale}")
    axes = [
        _Axis(size, each, mode != "nearest", x)
        for size, each in zip(x.shape[2:], scale * (rank // len(scale)), strict=True)
    ]
    if not all(axis.outputs and axis.up for axis in axes):
        raise ValueError(f"x of shape {x.shape} leaves no output at scale {scale}")
    return axes, (*x.shape[:2], *(axis.outputs for axis in axes))


def _scales(caller: str, scale: Any) -> tuple[float, ...]:
    scales = scale if isinstance(scale, list | tuple) else (scale,)
    if not all(isinstance(each, numbers.Real) for each in scales):
        raise TypeError(f"{caller}: scale must be a number, or one for each spatial axis, got {scale!r}")
    return tuple(map(float, scales))


@primitive(elementwise.VARIANTS, windowed=True)
def _upsample(call: Call, x: Description, *, scale: tuple[float, ...], mode: str) -> Loop:
    x = checks.selectable("x", x) if mode == "nearest" else checks.floats("x", x)
    axes, shape = _axes(x, scale, mode)
    terms = []
    for corner in itertools.product(*(axis.sources(affine(shape, {n: 1})) for n, axis in enumerate(axes, 2))):
        indices, weights = zip(*corner, strict=True)
        terms.append(take(x, dict(enumerate(indices, 2))) * math.prod(weights))
    return Loop(shape, ((call.result(shape, x.dtype, x.order), functools.reduce(operator.add, terms)),))


def upsample(x: Array, scale: Any, mode: str = "nearest", *, out: Array | None = None) -> Array:
    """Resizes each spatial axis to floor(size * scale). `mode` is "nearest" or "bilinear" (align_corners=False)."""
    return apply(_upsample, (x,), (_scales("upsample", scale), mode), out)


@primitive(reduction.VARIANTS, windowed=True)
def _upsample_grad(call: Call, dy: Description, x: Description, *, scale: tuple[float, ...], mode: str) -> Loop:
    x = checks.floats("x", x)
    axes, y_shape = _axes(x, scale, mode)
    dy = checks.shaped("dy", dy, y_shape, x)
    shape, weight, outputs = (*x.shape, *(axis.span for axis in axes)), lift(1.0), {}
    for number, axis in enumerate(axes, 2):
        index = affine(shape, {number: 1})
        output = outputs[number] = axis.first_output(index) + affine(shape, {number + len(axes): 1})
        share = sum(where(source == index, each, 0.0) for source, each in axis.sources(output))
        weight *= where(output < runtime_scalar(axis.outputs), share, 0.0)
    dx, dy = (tensor.along(range(x.rank), len(shape)) for tensor in (call.result_like(x), dy))
    return Loop(
        shape, ((dx, reduce_sum(where(weight > 0, weight * take(dy, outputs), 0.0))),), tuple(range(x.rank, len(shape)))
    )


def upsample_grad(dy: Array, x: Array, scale: Any, mode: str = "nearest", *, out: Array | None = None) -> Array:
    """The gradient of `upsample`."""
    return apply(_upsample_grad, (dy, x), (_scales("upsample_grad", scale), mode), out)


_upsample.differentiate_by(gradient_from(_upsample_grad))
