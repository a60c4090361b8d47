"""Enlarging the spatial axes, by the nearest element or linearly."""

import functools
import itertools
import math
import numbers
import operator
from fractions import Fraction
from typing import Any

from dpprims.core import checks, windows
from dpprims.core.apply import apply, through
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


class _Axis:
    """Positions are fractions of integers, so that no rounding moves an output to another input."""

    def __init__(self, size: int, scale: float, linear: bool) -> None:
        self.size, self.outputs, self.linear = size, math.floor(size * scale), linear and scale != 1
        self.up, self.down = Fraction(scale).limit_denominator(1 << 16).as_integer_ratio()
        self._divisor = (
            lift if self.down == 1 else runtime_scalar
        )  # whole scales are few, and dividing by a literal is cheap

    def sources(self, output: Expr) -> list[tuple[Expr, Any]]:
        """The inputs of an output, with their weights."""
        if not self.linear:
            return [
                (
                    minimum(
                        quotient(output * runtime_scalar(self.down), self._divisor(self.up)),
                        runtime_scalar(self.size - 1),
                    ),
                    1,
                )
            ]
        # (output + 1/2) / scale - 1/2, in units of 1 / (2 * up)
        place, unit = (
            maximum(output * runtime_scalar(2 * self.down) + runtime_scalar(self.down - self.up), 0),
            self._divisor(2 * self.up),
        )
        low = quotient(place, unit)
        weight = (place - low * unit).to(DType.WEAK_FLOAT) * runtime_scalar(0.5 / self.up)
        return [(low, 1.0 - weight), (minimum(low + 1, runtime_scalar(self.size - 1)), weight)]

    @property
    def span(self) -> int:
        """The most outputs that one input feeds."""
        return math.ceil((1 + self.linear) * self.up / self.down)

    def first_output(self, index: Expr) -> Expr:
        start = index * runtime_scalar(2 * self.up) - runtime_scalar((self.up + self.down) * self.linear)
        return quotient(maximum(start, 0) + runtime_scalar(2 * self.down - 1), runtime_scalar(2 * self.down))  # type: ignore[no-any-return]


def _axes(x: Tensor, scale: tuple[float, ...], mode: str) -> tuple[list[_Axis], tuple[int, ...]]:
    rank = windows.spatial_rank("x", x.shape)
    if mode not in MODES:
        raise ValueError(f"there is no mode {mode!r}: choose from {', '.join(MODES)}")
    if len(scale) not in (1, rank) or not all(0 < each <= MAX_SCALE for each in scale):
        raise ValueError(f"scale must be above 0 and at most {MAX_SCALE}, once or for each of {rank} axes, got {scale}")
    axes = [
        _Axis(size, each, mode != "nearest")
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
    x = checks.floats("x", x)
    axes, shape = _axes(x, scale, mode)
    terms = []
    for corner in itertools.product(*(axis.sources(affine(shape, {n: 1})) for n, axis in enumerate(axes, 2))):
        indices, weights = zip(*corner, strict=True)
        terms.append(take(x, dict(enumerate(indices, 2))) * math.prod(weights))
    return Loop(shape, ((call.result(shape, x.dtype, x.order), functools.reduce(operator.add, terms)),))


def upsample(x: Array, scale: Any, mode: str = "nearest", *, out: Array | None = None) -> Array:
    """Each spatial axis at floor(size * scale), by the "nearest" input or "bilinear", with pixels as squares."""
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


_upsample.differentiate_by(through(_upsample_grad))
