"""How a window slides over the two spatial axes, and the work of a convolution."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from dpprims.selector.expression import Expr, affine, maximum, quotient, runtime_scalar, within
from dpprims.selector.loop import Loop
from dpprims.selector.tensor import Shape, Tensor


@dataclass(frozen=True)
class WindowAxis:
    """Along one axis: tap `k` of output `o` lies at input `o * stride + k * dilation - before`."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def reach(self, outputs: int) -> int:
        """How many inputs, padding included, lie under so many outputs."""
        return (outputs - 1) * self.stride + self.span

    def input_index(self, shape: Shape, output_axis: int, tap_axis: int) -> Expr:
        return affine(shape, {output_axis: self.stride, tap_axis: self.dilation}, -self.before)

    def output_index(self, shape: Shape, input_axis: int, tap_axis: int, outputs: int) -> tuple[Expr, Expr]:
        """The output whose tap lies at an input, and whether there is one."""
        scaled = affine(shape, {input_axis: 1, tap_axis: -self.dilation}, self.before)
        index = quotient(maximum(scaled, 0), runtime_scalar(self.stride))
        return index, (index * runtime_scalar(self.stride) == scaled) & within(index, outputs)


def sliding(x: Tensor, window_axes: Sequence[WindowAxis], outputs: Shape) -> Tensor:
    """(..., y, x, tap y, tap x), as a view of an image (..., y, x) that needs no padding."""
    pairs = list(zip(window_axes, x.strides[-2:], strict=True))
    steps = (
        *(window_axis.stride * step for window_axis, step in pairs),
        *(window_axis.dilation * step for window_axis, step in pairs),
    )
    return x.view(
        (*x.shape[:-2], *outputs, *(window_axis.size for window_axis in window_axes)), (*x.strides[:-2], *steps)
    )


def _every(axis: int, first: int, step: int, tensor: Tensor) -> Tensor:
    return tensor.narrow(axis, first, len(range(first, tensor.shape[axis], step)), step)


@dataclass(frozen=True, eq=False)
class Convolution:
    """`x` is (batch, group, input, y, x) and `weights` (group, output, input, y, x).

    `result` is the epilogue, over (batch, group, output, y, x). If `transposed`, it is the input of `window_axes`.
    """

    x: Tensor
    weights: Tensor
    window_axes: tuple[WindowAxis, ...]
    result: Loop
    transposed: bool = False

    @property
    def sources(self) -> list[Tensor]:
        return [self.x, self.weights, *self.result.sources]

    @property
    def targets(self) -> list[Tensor]:
        return self.result.targets

    def phases(self) -> list[Convolution]:
        """As forward convolutions. A transposed one with a stride falls into one for each remainder of the position."""
        parts = [replace(self, transposed=False)]
        for number in range(2) if self.transposed else ():
            parts = [phase for part in parts for phase in part._phases_along(number)]
        return parts

    def undilated(self) -> list[Convolution]:
        """A forward convolution with no stride, as one with no dilation for each remainder of the position."""
        return [part for rows in self._undilated_along(0) for part in rows._undilated_along(1)]

    def _undilated_along(self, number: int) -> Iterator[Convolution]:
        window_axis, axis = self.window_axes[number], 3 + number
        step = window_axis.dilation if window_axis.size > 1 else 1
        for first in range(min(step, self.result.shape[axis])):
            start, remainder = divmod(first - window_axis.before, step)
            window_axes = (
                *self.window_axes[:number],
                WindowAxis(window_axis.size, before=-start),
                *self.window_axes[number + 1 :],
            )
            result = self.result.viewed(functools.partial(_every, axis, first, step))
            yield Convolution(_every(axis, remainder, step, self.x), self.weights, window_axes, result)

    def _phases_along(self, number: int) -> list[Convolution]:
        window_axis, axis, phases = self.window_axes[number], 3 + number, []
        for first in range(min(window_axis.stride, self.result.shape[axis])):
            taps = [
                k
                for k in range(window_axis.size)
                if (first + window_axis.before - k * window_axis.dilation) % window_axis.stride == 0
            ]
            last, gap = taps[-1] if taps else 0, taps[1] - taps[0] if len(taps) > 1 else window_axis.stride
            before = (last * window_axis.dilation - first - window_axis.before) // window_axis.stride
            window_axes = list(self.window_axes)
            window_axes[number] = WindowAxis(len(taps), 1, gap * window_axis.dilation // window_axis.stride, before)
            result = self.result.viewed(functools.partial(_every, axis, first, window_axis.stride))
            phases.append(
                Convolution(self.x, self.weights.narrow(axis, last, len(taps), -gap), tuple(window_axes), result)
            )
        return phases


@dataclass(frozen=True, eq=False)
class WeightsGradient:
    """`x` and `dy` are (batch, group, feature, y, x). `result` is the epilogue, over (group, output, input, y, x)."""

    x: Tensor
    dy: Tensor
    window_axes: tuple[WindowAxis, ...]
    result: Loop

    @property
    def sources(self) -> list[Tensor]:
        return [self.x, self.dy, *self.result.sources]

    @property
    def targets(self) -> list[Tensor]:
        return self.result.targets
