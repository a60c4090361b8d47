"""Index ranges, tiling and padding."""

import math
from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dpprims.core import checks, windows
from dpprims.core.operands import Array
from dpprims.frontend.values import AnyArray, HostArray, computed, is_constant, on_device, on_host
from dpprims.graph.graph import TracedArray
from dpprims.primitives import concatenate as copies
from dpprims.primitives.eltwise import where
from dpprims.primitives.gather import gather

MAX_RANGE = 1 << 24  # index ranges are built in host memory


def index_along(axis: int, rank: int, index: int | slice) -> tuple[int | slice | EllipsisType, ...]:
    """The subscript that applies `index` to one axis."""
    return *(slice(None),) * checks.axis_of(axis, rank), index, ...


def _progression(start: float, count: int, step: float) -> HostArray:
    return start + np.arange(count) * step


def arange(start: float, count: int, step: float, dtype: DTypeLike) -> TracedArray | HostArray:
    if count > MAX_RANGE:
        raise ValueError(f"a range may have at most 2**24 elements, got {count}")
    return computed((count,), dtype, _progression, start, count, step)


def iota(size: int, axis: int = 0, rank: int = 1) -> TracedArray | HostArray:
    """0, 1, ..., size - 1 along one of `rank` axes. The others have size 1."""
    return arange(0, size, 1, "int64").reshape([size if each == axis else 1 for each in range(rank)])


def tile(x: TracedArray, repeats: Sequence[int]) -> TracedArray:
    for axis, count in zip(range(x.ndim), repeats, strict=True):
        if count != 1:
            before, (size, *after) = x.shape[:axis], x.shape[axis:]
            outer, inner = math.prod(before), size * math.prod(after)
            x = x.reshape(outer, 1, inner).broadcast_to((outer, count, inner)).reshape(*before, count * size, *after)
    return x


def _padded_range(size: int, width: tuple[int, int], mode: Any) -> HostArray:
    return np.pad(np.arange(size), width, mode)


def _pad_by_gather(x: TracedArray, axis: int, width: tuple[int, int], mode: str) -> Array:
    size = x.shape[axis]
    if not size:
        raise ValueError(f"an empty axis cannot be padded in mode {mode!r}")
    indices = computed((size + sum(width),), "int64", _padded_range, size, width, mode)
    return gather(x, on_device(indices.reshape([-1 if each == axis else 1 for each in range(x.ndim)])), axis)


def _pad_with_number(x: TracedArray, widths: Sequence[tuple[int, int]], value: float) -> TracedArray:
    """The primitive limits the width, so a wider border is added in several steps."""
    if any(width > MAX_RANGE for pair in widths for width in pair):
        raise ValueError(f"padding may be at most 2**24 wide, got {max(map(max, widths))}")
    while any(map(any, widths)):
        step = [(min(before, windows.MAX_STEP), min(after, windows.MAX_STEP)) for before, after in widths]
        x = copies.pad(x, step, "constant", value)
        widths = [(pair[0] - done[0], pair[1] - done[1]) for pair, done in zip(widths, step, strict=True)]
    return x


def pad(x: TracedArray, widths: Sequence[tuple[int, int]], mode: str, value: AnyArray | None = None) -> Array:
    """As NumPy's pad in the modes "constant", "reflect", "edge" and "wrap". A negative width crops first."""
    added = []
    for axis, (size, (before, after)) in enumerate(zip(x.shape, widths, strict=True)):
        if size + before + after < 0:
            raise ValueError(f"an axis of size {size} cannot be padded by {before} and {after}")
        x = x[index_along(axis, x.ndim, slice(max(-before, 0), max(size + min(after, 0), 0)))]
        added.append((max(before + min(size + after, 0), 0), max(after + min(size + before, 0), 0)))
    if not any(map(any, added)):
        return x
    if mode == "constant":
        if value is None or not value.size or is_constant(value):
            return _pad_with_number(x, added, on_host(value).item() if value is not None and value.size else 0)
        is_inside = _pad_with_number(on_device(np.True_).broadcast_to(x.shape), added, False)
        return where(is_inside, _pad_with_number(x, added, 0), on_device(value).reshape(()))
    is_narrow = all(
        max(width) < min(max(size, 1), windows.MAX_STEP) for size, width in zip(x.shape, added, strict=True)
    )
    if mode != "wrap" and is_narrow:
        return copies.pad(x, added, mode)
    for axis, width in enumerate(added):
        x = _pad_by_gather(x, axis, width, mode) if any(width) else x
    return x
