"""Nearest, linear and cubic resampling.

The inputs that each output reads, and their weights, depend only on shapes. They are computed on the host for
each shape, and the graph gathers and sums them one axis at a time.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from dpprims.core.operands import Array
from dpprims.frontend.arithmetic import is_float
from dpprims.frontend.indexing import take
from dpprims.frontend.shapes import MAX_RANGE
from dpprims.frontend.values import HostArray, computed, on_device
from dpprims.graph.graph import TracedArray
from dpprims.primitives.eltwise import eltwise, where
from dpprims.primitives.gather import gather
from dpprims.primitives.upsample import MAX_SCALE, upsample
from dpprims.selector import DType
from dpprims.selector.sizes import attempt, per_shape, pin

Mode: TypeAlias = Literal["nearest", "linear", "cubic"]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Transform: TypeAlias = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "tf_half_pixel_for_nn", "align_corners",
    "tf_crop_and_resize",
]  # fmt: skip

MAX_UNROLLED_TAPS = 256  # up to here each tap is a node that can be fused; beyond, the taps are an axis to reduce
TIE_TOLERANCE = 1e-6  # as in ONNX Runtime, a coordinate this close to a half counts as a tie
_ROUNDINGS: dict[Rounding, Callable[[HostArray], Any]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - TIE_TOLERANCE),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + TIE_TOLERANCE),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class Filter:
    """How outputs are interpolated. The options have the meanings that ONNX's Resize gives them."""

    mode: Mode
    transform: Transform
    antialias: bool = False
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False
    extrapolation_value: float = 0.0


class Taps(NamedTuple):
    """Both arrays are (tap, output). Nearest-neighbour resampling has one tap and no weights."""

    indices: HostArray
    weights: HostArray | None


class ResizedAxis(NamedTuple):
    size: int
    outputs: int
    scale: float
    rounding: Rounding
    crop: tuple[float, float] = (0, 1)  # the region that "tf_crop_and_resize" reads, as fractions of the axis

    def coordinates(self, transform: Transform, real: type[np.floating[Any]] = np.float32) -> Any:
        """The position of each output among the inputs.

        Exporters round scales to float32, and only float32 arithmetic undoes that: 1 / float32(1 / 3) is 3 in float32,
        but just under 3 in float64. The operations are ordered as in ONNX Runtime, so both pick the same neighbours.
        """
        output, scale, last, half = (
            np.arange(self.outputs).astype(real),
            real(self.scale),
            real(self.size - 1),
            real(0.5),
        )
        steps, centred = real(max(self.outputs - 1, 1)), (output + half) / scale - half
        match transform:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                offset = real(self.size) / 2 * (1 - real(self.outputs) / (scale * real(self.size)))
                return (np.float64(offset) + (output.astype("float64") + 0.5) / np.float64(scale) - 0.5).astype(real)
            case "pytorch_half_pixel":
                return centred * (self.outputs > 1)
            case "asymmetric":
                return output / scale
            case "tf_half_pixel_for_nn":
                return (output + half) / scale
            case "align_corners":
                return output * last / steps
            case "tf_crop_and_resize":
                start, end = map(real, self.crop)
                if self.outputs == 1:
                    return output + half * (start + end) * last
                return start * last + output * (end - start) * last / steps

    @property
    def is_unchanged(self) -> bool:
        return (self.scale, self.outputs, self.crop) == (1, self.size, (0, 1))

    def _stretch(self, filter: Filter) -> float:
        return max(1 / self.scale, 1) if filter.antialias else 1

    def tap_count(self, filter: Filter) -> int:
        radius = (2 if filter.mode == "cubic" else 1) * self._stretch(filter)
        return 1 if filter.mode == "nearest" else pin(2 * math.ceil(radius))

    def taps(self, filter: Filter, real: type[np.floating[Any]] = np.float32) -> Taps:
        if filter.mode == "nearest":
            nearest = _ROUNDINGS[self.rounding](self.coordinates(filter.transform).astype("float64"))
            return Taps(nearest.clip(0, self.size - 1).astype("int64")[None], None)
        coordinates = self.coordinates(filter.transform, real).astype("float64")
        stretch, radius = self._stretch(filter), self.tap_count(filter) // 2
        indices = np.floor(coordinates) + np.arange(1 - radius, radius + 1)[:, None]
        distance = np.abs(indices - coordinates) / stretch
        weights = _keys_cubic(distance, filter.cubic_coefficient) if filter.mode == "cubic" else (1 - distance).clip(0)
        if filter.exclude_outside:
            weights = weights * ((indices >= 0) & (indices < self.size))
        total = weights.sum(0)
        return Taps(indices.clip(0, self.size - 1).astype("int64"), (weights / (total + (total == 0))).astype(real))

    def outside(self) -> Any:
        """Which outputs of a crop lie beyond the input."""
        coordinates = self.coordinates("tf_crop_and_resize")
        return (coordinates < 0) | (coordinates > self.size - 1)


def _keys_cubic(distance: HostArray, a: float) -> HostArray:
    near, far = (distance - 1) * ((a + 2) * distance**2 - distance - 1), a * (distance - 1) * (distance - 2) ** 2
    return np.select([distance <= 1, distance < 2], [near, far])


@per_shape
def _repeats_each_input(axis: ResizedAxis, filter: Filter) -> bool:
    return bool((axis.taps(filter).indices == np.arange(axis.outputs) // axis.scale).all())


def _is_whole_upsampling(x: TracedArray, axes: Mapping[int, ResizedAxis], filter: Filter) -> bool:
    """Whether the `upsample` primitive computes the same, in one kernel and without index arrays."""
    takes_type = is_float(x) or (filter.mode == "nearest" and x.tensor.dtype.is_narrow_integer)
    if x.ndim != 4 or not takes_type or axes.keys() != {2, 3}:
        return False
    if not all(1 < axis.scale <= MAX_SCALE and axis.outputs == axis.size * axis.scale for axis in axes.values()):
        return False
    if any(axis.scale % 1 for axis in axes.values()):
        return False
    if filter.mode == "nearest":
        return all(_repeats_each_input(axis, filter) for axis in axes.values())
    return filter.mode == "linear" and filter.transform in ("half_pixel", "pytorch_half_pixel")


def _tap_indices(axis: ResizedAxis, filter: Filter, real: type[np.floating[Any]]) -> HostArray:
    return axis.taps(filter, real).indices


def _tap_weights(axis: ResizedAxis, filter: Filter, real: type[np.floating[Any]]) -> HostArray | None:
    return axis.taps(filter, real).weights


def _resample(x: TracedArray, number: int, axis: ResizedAxis, filter: Filter, real: type[np.floating[Any]]) -> Array:
    count, shape = axis.tap_count(filter), [axis.outputs if each == number else 1 for each in range(x.ndim)]
    indices = computed((count, axis.outputs), "int64", _tap_indices, axis, filter, real)
    if filter.mode == "nearest":
        return gather(x, on_device(indices.reshape(shape)), number)
    weights = computed((count, axis.outputs), real, _tap_weights, axis, filter, real)
    if count > MAX_UNROLLED_TAPS:
        return (take(x, indices, number) * on_device(weights.reshape(count, *shape[number:]))).sum(number)
    first, *rest = (
        gather(x, on_device(indices[tap].reshape(shape)), number) * on_device(weights[tap].reshape(shape))
        for tap in range(count)
    )
    return sum(rest, first)


def resize(x: TracedArray, axes: Mapping[int, ResizedAxis], filter: Filter) -> Array:
    shape = tuple(axes[number].outputs if number in axes else size for number, size in enumerate(x.shape))
    if 0 in shape:
        return on_device(np.empty(shape, x.dtype))
    if not x.size:
        raise ValueError(f"an empty array of shape {x.shape} cannot be resized to {shape}")
    dtype, axes = x.dtype, {number: axis for number, axis in axes.items() if not axis.is_unchanged}
    if any(axis.outputs > MAX_RANGE for axis in axes.values()):
        raise ValueError(f"an axis may be resized to at most 2**24 elements, got shape {shape}")
    if attempt(_is_whole_upsampling, x, axes, filter):
        return upsample(x, pin((axes[2].scale, axes[3].scale)), filter.mode)
    element = DType(dtype.name)
    real = np.float32 if element.compute_type == DType.FLOAT32 or element.is_narrow_integer else np.float64
    for number, axis in axes.items():
        x = _resample(x, number, axis, filter, real)
    if filter.transform == "tf_crop_and_resize":
        fill = np.array(filter.extrapolation_value).astype(dtype).item()
        for number, axis in axes.items():
            outside = computed((axis.outputs, *(1,) * (x.ndim - 1 - number)), bool, ResizedAxis.outside, axis)
            x = where(on_device(outside), fill, x)
    if element.is_narrow_integer and filter.mode == "cubic":  # which overshoots
        x = eltwise("min", eltwise("max", x, element.limits[0]), element.limits[1])
    return x.astype(dtype, copy=False)
