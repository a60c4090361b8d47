"""Keeps each output of a Winograd convolution independent of the inputs outside its window.

Each tile's windows are measured as its inputs are transformed. An output whose window holds only zeros then becomes
exactly 0, and one whose window is far smaller than its patch, or lies beside a NaN or infinity, is summed directly.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from dpprims.kernels.convolution.magnitudes import least_accurate_window, with_features, zero_magnitudes
from dpprims.kernels.language import Value, View, as_dense, at, device_function, inline, load, store
from dpprims.kernels.language.tile import multiply, store_sums, zero_sums
from dpprims.kernels.language.vectors import reduce_lanes
from dpprims.kernels.language.views import private_of
from dpprims.selector import Constants, DType
from dpprims.selector.expression import maximum, minimum, where

# A tile's record is `RECORD_SIZE` int32s. It starts with the magnitude (see magnitudes.py) of each output's window, in
# row-major order. Index `THRESHOLD` holds the lowest accurate magnitude, and `SMALLEST` the smallest window's.
THRESHOLD, SMALLEST, RECORD_SIZE = 32, 33, 48
Magnitudes = tuple[Value, ...]


class Patch(NamedTuple):
    """The inputs under one tile: those of `image[y, x, feature]` from (`top`, `left`) on."""

    image: View
    top: int
    left: int


def _largest(values: Sequence[Value]) -> Value:
    return functools.reduce(maximum, values)


@inline
def _row_storage(c: Constants) -> View:
    return private_of(DType.INT32, c.scheme.patch_size, c.scheme.tile_size, c.register_tile.lanes)


@inline
def _zero_row(c: Constants) -> Magnitudes:
    return tuple(zero_magnitudes(c.register_tile.lanes) for _ in range(c.scheme.patch_size))


@inline
def _pixels(c: Constants, patch: Patch, y: int) -> tuple[View, ...]:
    """Return row `y` of the patch. The nearest pixel stands in for one that lies outside the image."""
    columns = (minimum(maximum(patch.left + x, 0), patch.image.shape[1] - 1) for x in range(c.scheme.patch_size))
    return tuple(at(patch.image, (patch.top + y, column)) for column in columns)


@inline
def _with_row(row: Magnitudes, pixels: tuple[View, ...], feature: int, count: int | None) -> Magnitudes:
    """Return the running maxima `row`, each updated with one vector of its pixel's features."""
    return tuple(with_features(largest, pixel, feature, count) for largest, pixel in zip(row, pixels, strict=True))


@inline
def _store_row(c: Constants, patch: Patch, row: Magnitudes, target: View, largest: Value) -> Value:
    """Store this row's maximum under each window, and return the maximum of `largest` and the whole row."""
    columns = [patch.left + x for x in range(len(row))]
    inside = [where((x >= 0) & (x < patch.image.shape[1]), each, 0) for x, each in zip(columns, row, strict=True)]
    for x in range(c.scheme.tile_size):
        store(target, (x,), _largest(inside[x : x + c.window_width]), largest.lanes)
    return _largest([largest, *inside])


@inline
def _store_record(c: Constants, rows: View, largest: Value, record: View) -> None:
    """Combine the rows' maxima into one magnitude for each window, and store those and the tile's threshold."""
    lanes, outputs = largest.lanes, range(c.scheme.tile_size)
    windows = [
        _largest([load(rows, (y + tap, x), lanes) for tap in range(c.window_height)]) for y in outputs for x in outputs
    ]
    # `reduce_lanes` takes a power of two of vectors at once. The last window is repeated to fill the count.
    per_reduction, smallest = min(lanes, 1 << (len(windows) - 1).bit_length()), []
    for first in range(0, len(windows), per_reduction):
        maxima = reduce_lanes("max", [windows[min(first + n, len(windows) - 1)] for n in range(per_reduction)])
        store(record, (first,), maxima, per_reduction)
        smallest.append(maxima)
    store(record, (SMALLEST,), reduce_lanes("min", [functools.reduce(minimum, smallest)]))
    store(record, (THRESHOLD,), least_accurate_window(reduce_lanes("max", [largest]), c.max_ratio, c.scaled))


@device_function
def measure_windows(c: Constants, patch: Patch, record: View) -> None:
    """Write a tile's record. Lanes are reduced last, so that all the windows share one tree of shuffles."""
    lanes, (height, _, features) = c.register_tile.lanes, patch.image.shape
    rows, largest, whole = _row_storage(c), zero_magnitudes(lanes), features // lanes * lanes
    for y in range(c.scheme.patch_size):
        row = _zero_row(c)
        if 0 <= patch.top + y < height:
            pixels = _pixels(c, patch, y)
            for feature in range(0, whole, lanes):
                row = _with_row(row, pixels, feature, None)
            if whole < features:
                row = _with_row(row, pixels, whole, features - whole)
        largest = _store_row(c, patch, row, at(rows, (y,)), largest)
    _store_record(c, rows, largest, record)


@device_function
def repair_outputs(c: Constants, patch: Patch, record: View, taps: View, height: int, width: int, sums: View) -> None:
    """Recompute the inaccurate outputs in `sums[y, x, output]` directly, up to `height` and `width`.

    `taps` is (tap y, tap x, input, output). A window of zeros skips the sum and gives exactly 0.
    """
    threshold, size = load(record, (THRESHOLD,)), c.scheme.tile_size
    image_height, image_width, features = patch.image.shape
    if load(record, (SMALLEST,)) >= threshold:
        return
    for y in range(min(height, size)):
        for x in range(min(width, size)):
            magnitude, top, left = load(record, (y * size + x,)), patch.top + y, patch.left + x
            if magnitude < threshold:
                direct = zero_sums(c.one_row)
                for i in range(max(-top, 0), min(image_height - top, c.window_height) if magnitude else 0):
                    for j in range(max(-left, 0), min(image_width - left, c.window_width)):
                        pixel = at(patch.image, (top + i, left + j))
                        direct = multiply(c.one_row, direct, (pixel,), at(taps, (i, j)), features, None, ())
                store_sums(c.one_row, as_dense(sums, (y, x), 1, c.one_row.columns), direct)
