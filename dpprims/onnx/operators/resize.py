"""Resize, and its predecessor Upsample."""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from dpprims.core import checks
from dpprims.core.operands import Array
from dpprims.frontend.resize import Filter, Mode, ResizedAxis, Rounding, Transform, resize
from dpprims.frontend.values import HostArray
from dpprims.graph.graph import TracedArray
from dpprims.onnx.operators.registry import Ints, operator
from dpprims.selector.sizes import always_equal, per_shape

Policy: TypeAlias = Literal["stretch", "not_larger", "not_smaller"]


MAX_EXACT = 1 << 24  # float32 holds every integer up to here


@per_shape
def _product(size: int, scale: float) -> float:
    return float(np.float32(size) * np.float32(scale))


@per_shape
def _quotient(new: int, size: int) -> float:
    return float(np.float32(new) / np.float32(size))


def _scaled(size: int, scale: float) -> int:
    """A whole scale keeps a symbolic size in its exact form."""
    is_exact = scale.is_integer() and size * int(scale) <= MAX_EXACT
    return size * int(scale) if is_exact else math.floor(_product(size, scale))


def _ratio(new: int, size: int) -> float:
    if not size:
        return 1.0
    is_exact = always_equal(new % size, 0) and new <= MAX_EXACT
    return new // size * 1.0 if is_exact else _quotient(new, size)


def sizes_and_scales(
    old: Sequence[int], scales: HostArray | None, sizes: Ints | None, policy: Policy
) -> list[tuple[int, float]]:
    """For each resized axis, from whichever of the two is given. The arithmetic is float32, the type of the scales."""
    if not sizes:
        if scales is None or scales.size != len(old) or not ((scales > 0) & np.isfinite(scales)).all():
            raise ValueError(f"it needs sizes, or a finite scale above 0 for each of {len(old)} axes, got {scales}")
        pairs = zip(old, scales.astype("f4").tolist(), strict=True)
        return [(_scaled(size, scale), scale) for size, scale in pairs]
    if len(sizes) != len(old) or any(size < 0 for size in sizes):
        raise ValueError(f"it needs a size of at least 0 for each of {len(old)} axes, got {sizes}")
    ratios = [_ratio(new, size) for new, size in zip(sizes, old, strict=True)]
    if policy == "stretch":
        return list(zip(sizes, ratios, strict=True))
    ratio = min(ratios) if policy == "not_larger" else max(ratios)
    return [(math.floor(_product(size, ratio) + 0.5), ratio) for size in old]


@operator("Resize", "Upsample")
def _resize(
    x: TracedArray,
    roi: HostArray | None = None,
    scales: HostArray | None = None,
    sizes: Ints | None = None,
    *,
    mode: Mode = "nearest",
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: Transform = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Policy = "stretch",
    nearest_mode: Rounding = "round_prefer_floor",
    opset: int,
) -> Array:
    transform = coordinate_transformation_mode
    if opset < 11:  # the scales are the second input, or an attribute
        scales, transform = roi if scales is None else scales, "asymmetric"
    listed = [checks.axis_of(axis, x.ndim) for axis in axes or range(x.ndim)]
    targets = sizes_and_scales([x.shape[axis] for axis in listed], scales, sizes, keep_aspect_ratio_policy)
    crops = [(0.0, 1.0)] * len(listed)
    if transform == "tf_crop_and_resize" and roi is not None and roi.size:
        crops = list(zip(*roi.reshape(2, -1).tolist(), strict=True))
    resized = {}
    for axis, (outputs, scale), crop in zip(listed, targets, crops, strict=True):
        rounding: Rounding = nearest_mode if opset >= 11 else "floor" if scale >= 1 else "ceil"
        resized[axis] = ResizedAxis(x.shape[axis], outputs, scale, rounding, crop)
    if all((each.outputs, each.crop) == (each.size, (0, 1)) for each in resized.values()):
        return x  # as in ONNX Runtime and PyTorch, even if a scale is slightly above 1
    filter = Filter(mode, transform, bool(antialias), cubic_coeff_a, bool(exclude_outside), extrapolation_value)
    return resize(x, resized, filter)
