"""How a window slides over the two spatial axes, and the work of a convolution."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from dpprims.selector.dispatch import ceil_div
from dpprims.selector.dtype import DType
from dpprims.selector.expression import Expr, affine, maximum, quotient, runtime_scalar, within
from dpprims.selector.loop import Loop
from dpprims.selector.tensor import NO_SLOT, Number, Shape, Tensor
from dpprims.selector.work import Work, are_8_bit

FIRST_SPATIAL_AXIS = 3  # the height axis of a convolution's input, weights and result


@dataclass(frozen=True)
class WindowAxis:
    """A window along one axis. Tap `k` of output `o` reads input `o * stride + k * dilation - before`."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0  # the padding before the first input

    @property
    def span(self) -> int:
        """The number of inputs from the window's first tap to its last."""
        return (self.size - 1) * self.dilation + 1

    def reach(self, outputs: int) -> int:
        """Return the number of inputs, padding included, that `outputs` adjacent windows cover."""
        return (outputs - 1) * self.stride + self.span

    def input_index(self, shape: Shape, output_axis: int, tap_axis: int) -> Expr:
        return affine(shape, {output_axis: self.stride, tap_axis: self.dilation}, -self.before)

    def output_index(self, shape: Shape, input_axis: int, tap_axis: int, outputs: int) -> tuple[Expr, Expr]:
        """Return the output whose tap reads a given input, and whether such an output exists."""
        scaled = affine(shape, {input_axis: 1, tap_axis: -self.dilation}, self.before)
        index = quotient(maximum(scaled, 0), runtime_scalar(self.stride))
        return index, (index * runtime_scalar(self.stride) == scaled) & within(index, outputs)


def sliding(x: Tensor, window_axes: Sequence[WindowAxis], outputs: Shape) -> Tensor:
    """View an image (..., height, width) that needs no padding as its windows (..., out y, out x, tap y, tap x)."""
    pairs = list(zip(window_axes, x.strides[-2:], strict=True))
    steps = (
        *(window_axis.stride * step for window_axis, step in pairs),
        *(window_axis.dilation * step for window_axis, step in pairs),
    )
    return x.view(
        (*x.shape[:-2], *outputs, *(window_axis.size for window_axis in window_axes)), (*x.strides[:-2], *steps)
    )


def _strided_slice(axis: int, first: int, step: int, tensor: Tensor) -> Tensor:
    return tensor.narrow(axis, first, max(ceil_div(tensor.shape[axis] - first, step), 0), step)


@dataclass(frozen=True, eq=False)
class Convolution(Work):
    """A convolution of `x` with `weights`.

    `x` has the axes (batch, group, input channel, height, width), and `weights` has (group, output channel, input
    channel, height, width). `result` is the epilogue, over (batch, group, output channel, height, width). If
    `transposed`, the windows slide over the result instead of over `x`.

    In a forward integer convolution, a tap outside the image reads `padding_value`, which has one element: the
    input's zero point. Otherwise it adds nothing.
    """

    x: Tensor
    weights: Tensor
    window_axes: tuple[WindowAxis, ...]
    result: Loop
    transposed: bool = False
    padding_value: Tensor | Number | None = None

    is_worth_tuning: ClassVar[bool] = True

    @property
    def main_sources(self) -> list[Tensor]:
        return [each for each in (self.x, self.weights, self.padding_value) if isinstance(each, Tensor)]

    @property
    def is_integer(self) -> bool:
        return are_8_bit(self.x, self.weights)

    @property
    def padding(self) -> Tensor | Number:
        """The value of the padding, as a kernel takes it: a number, or a tensor of rank 0."""
        value = self.padding_value
        return value.view((), ()) if isinstance(value, Tensor) else value or Number(NO_SLOT, DType.INT32, 0)

    @property
    def epilogue(self) -> Loop:
        return self.result

    def preferred_order(self, result: Tensor, operands: Sequence[Tensor]) -> Shape:
        """Put channels last, as the fast kernels vectorise along them."""
        return 0, *range(2, result.rank), 1

    def phases(self) -> list[Convolution]:
        """Split into forward convolutions: for a transposed one, one for each output position modulo the stride."""
        parts = [replace(self, transposed=False)]
        for spatial in range(2) if self.transposed else ():
            parts = [phase for part in parts for phase in part._phases_along(spatial)]
        return parts

    def undilated(self) -> list[Convolution]:
        """Split a forward convolution of stride 1 into undilated ones, one for each position modulo the dilation."""
        return [part for rows in self._undilated_along(0) for part in rows._undilated_along(1)]

    def _undilated_along(self, spatial: int) -> Iterator[Convolution]:
        window_axis, axis = self.window_axes[spatial], FIRST_SPATIAL_AXIS + spatial
        step = window_axis.dilation if window_axis.size > 1 else 1
        for first in range(min(step, self.result.shape[axis])):
            start, remainder = divmod(first - window_axis.before, step)
            window_axes = (
                *self.window_axes[:spatial],
                WindowAxis(window_axis.size, before=-start),
                *self.window_axes[spatial + 1 :],
            )
            result = self.result.viewed(functools.partial(_strided_slice, axis, first, step))
            yield replace(self, x=_strided_slice(axis, remainder, step, self.x), window_axes=window_axes, result=result)

    def _phases_along(self, spatial: int) -> list[Convolution]:
        window_axis, axis, phases = self.window_axes[spatial], FIRST_SPATIAL_AXIS + spatial, []
        for first in range(min(window_axis.stride, self.result.shape[axis])):
            # Only these taps reach the outputs of this phase. They are evenly spaced, and are applied in reverse.
            taps = [
                k
                for k in range(window_axis.size)
                if (first + window_axis.before - k * window_axis.dilation) % window_axis.stride == 0
            ]
            last, gap = taps[-1] if taps else 0, taps[1] - taps[0] if len(taps) > 1 else window_axis.stride
            before = (last * window_axis.dilation - first - window_axis.before) // window_axis.stride
            window_axes = list(self.window_axes)
            window_axes[spatial] = WindowAxis(len(taps), 1, gap * window_axis.dilation // window_axis.stride, before)
            result = self.result.viewed(functools.partial(_strided_slice, axis, first, window_axis.stride))
            phases.append(
                Convolution(self.x, self.weights.narrow(axis, last, len(taps), -gap), tuple(window_axes), result)
            )
        return phases


@dataclass(frozen=True, eq=False)
class WeightsGradient(Work):
    """The gradient of a convolution's weights, from `x` and `dy`.

    Both have the axes (batch, group, channel, height, width). `result` is the epilogue, over (group, output channel,
    input channel, height, width).
    """

    x: Tensor
    dy: Tensor
    window_axes: tuple[WindowAxis, ...]
    result: Loop

    is_worth_tuning: ClassVar[bool] = True

    @property
    def main_sources(self) -> list[Tensor]:
        return [self.x, self.dy]

    @property
    def epilogue(self) -> Loop:
        return self.result
