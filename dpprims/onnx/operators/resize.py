"""Resize. Which inputs an output mixes, and how, depends on shapes alone, so it is worked out while planning."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpprims.core import checks
from dpprims.graph.traced_array import TracedArray
from dpprims.onnx.errors import UnsupportedModelError
from dpprims.onnx.operators.context import Host, on_device, on_host
from dpprims.onnx.operators.registry import Ints, operator
from dpprims.onnx.operators.shapes import positions
from dpprims.primitives.eltwise import where
from dpprims.primitives.gather import gather
from dpprims.primitives.upsample import MAX_SCALE, upsample

MAX_TAPS = 256
ROUNDINGS: dict[str, Callable[[Host], Any]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Axis:
    size: int
    outputs: int
    scale: float
    window: tuple[float, float]

    def sources(self, mapping: str) -> Any:
        """Where each output lies among the inputs."""
        y, last, (low, high) = positions(self.outputs, 0, 1), self.size - 1, self.window
        centred = (y + 0.5) / self.scale - 0.5
        match mapping:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                return centred + (self.size - self.outputs / self.scale) / 2
            case "pytorch_half_pixel":
                return centred * (self.outputs > 1)
            case "asymmetric":
                return y / self.scale
            case "tf_half_pixel_for_nn":
                return centred + 0.5
            case "align_corners":
                return y * last / max(self.outputs - 1, 1)
            case "tf_crop_and_resize":
                return low * last + (y if self.outputs > 1 else y + 0.5) * (high - low) * last / max(
                    self.outputs - 1, 1
                )
        raise UnsupportedModelError(f"there is no coordinate_transformation_mode {mapping!r}")


def _filtered(sources: Host, cubic: float | None, stretch: float) -> tuple[Host, Host]:
    """The inputs around each source, (tap, output), and their weights under a tent or Keys's cubic."""
    reach = math.ceil((1 if cubic is None else 2) * stretch)
    if 2 * reach > MAX_TAPS:
        raise UnsupportedModelError(f"antialiasing may mix at most {MAX_TAPS} inputs along an axis")
    taps = np.floor(sources) + np.arange(1 - reach, reach + 1)[:, None]
    d = np.abs(taps - sources) / stretch
    if cubic is None:
        return taps, np.maximum(1 - d, 0)
    return taps, np.select([d <= 1, d < 2], [(d - 1) * ((cubic + 2) * d * d - d - 1), cubic * (d - 1) * (d - 2) ** 2])


def _axes(x: TracedArray, listed: list[int], roi: Any, scales: Any, sizes: Any, policy: str) -> dict[int, _Axis]:
    old = [x.shape[axis] for axis in listed]
    if not sizes and (scales is None or not scales.size or not (scales > 0).all()):
        raise ValueError("it needs sizes, or scales above 0")
    factors = [new / size for new, size in zip(sizes, old, strict=True)] if sizes else scales.tolist()
    if sizes and policy != "stretch":
        factors = [(min if policy == "not_larger" else max)(factors)] * len(old)
        sizes = [int(size * factors[0] + 0.5) for size in old]
    sizes = sizes or [int(np.float32(size) * np.float32(factor)) for size, factor in zip(old, factors, strict=True)]
    windows = [(0, 1)] * len(old) if roi is None else zip(*roi.reshape(2, -1).tolist(), strict=True)
    facts = zip(old, sizes, factors, windows, strict=True)
    return dict(zip(listed, itertools.starmap(_Axis, facts), strict=True))


@operator("Resize", "Upsample")
def _resize(
    x: TracedArray,
    roi: Any = None,
    scales: Host | None = None,
    sizes: Ints | None = None,
    *,
    mode: str = "nearest",
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Any:
    mapping, dtype = coordinate_transformation_mode, x.dtype
    if opset < 11:
        scales, mapping = on_host(roi) if scales is None else scales, "asymmetric"
        nearest_mode = "floor" if (scales >= 1).all() else "ceil"
    if mode not in ("nearest", "linear", "cubic") or nearest_mode not in ROUNDINGS:
        raise UnsupportedModelError(f"there is no mode {mode!r} with nearest_mode {nearest_mode!r}")
    window = on_host(roi) if mapping == "tf_crop_and_resize" and roi is not None and roi.size else None
    listed = [checks.axis_of(axis, x.ndim) for axis in axes or range(x.ndim)]
    every = _axes(x, listed, window, scales, sizes, keep_aspect_ratio_policy)
    changed = {n: axis for n, axis in every.items() if not np.array_equal(axis.sources(mapping), np.arange(axis.size))}
    is_upsampling = (mode, mapping, nearest_mode) == ("nearest", "asymmetric", "floor") or (
        mode == "linear" and mapping.endswith("half_pixel")
    )
    if (
        is_upsampling
        and x.ndim == 4
        and dtype.kind == "f"
        and changed.keys() == {2, 3}
        and all(a.scale > 1 and float(a.scale).is_integer() and a.scale <= MAX_SCALE for a in changed.values())
    ):
        return upsample(x, (changed[2].scale, changed[3].scale), mode)
    for number, axis in changed.items():
        sources, shape = axis.sources(mapping), [-1 if each == number else 1 for each in range(x.ndim)]
        if mode == "nearest":
            taps, weights = ROUNDINGS[nearest_mode](sources)[None], None
        else:
            stretch = max(1 / axis.scale, 1) if antialias else 1
            taps, weights = _filtered(sources, cubic_coeff_a if mode == "cubic" else None, stretch)
            weights = weights * ((taps >= 0) & (taps < axis.size) | (not exclude_outside))
            weights = (weights / weights.sum(0)).astype("float64" if dtype == "float64" else "float32")
        terms = [
            gather(x, on_device(tap.clip(0, axis.size - 1).astype("int64").reshape(shape)), number) for tap in taps
        ]
        if weights is not None:
            terms = [term * on_device(weight.reshape(shape)) for term, weight in zip(terms, weights, strict=True)]
        x = sum(terms[1:], terms[0])
    for number, axis in changed.items() if window is not None else ():
        outside = (axis.sources(mapping) < 0) | (axis.sources(mapping) > axis.size - 1)
        x = where(on_device(outside.reshape(-1, *(1,) * (x.ndim - 1 - number))), extrapolation_value, x)
    return x.astype(dtype)
