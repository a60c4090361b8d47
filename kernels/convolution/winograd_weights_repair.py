"""Keeps each tap of Winograd's weight gradient independent of the inputs that it does not read.

Every tap reads the interior of the image, so only the border can do harm. Where that is far larger than the interior,
or holds a NaN or an infinity, the gradient of the group is summed again directly.
"""

from dataclasses import replace
from typing import NamedTuple

from dpprims.kernels.convolution.magnitudes import least_accurate_window, with_features, zero_magnitudes
from dpprims.kernels.convolution.padding import Padding
from dpprims.kernels.language import (
    Value,
    View,
    as_dense,
    at,
    device_function,
    inline,
    kernel,
    load,
    select,
    share,
    shifted,
    store,
    unravel,
)
from dpprims.kernels.language.tile import Tile, multiply, store_sums, with_stored, zero_sums
from dpprims.kernels.language.vectors import reduce_lanes
from dpprims.selector import Constants, DType, Planner, Tensor, core_each

TAPS = 3
# The fields of an image's record, both magnitudes (see magnitudes.py): the one that the interior must reach, given the
# border, and the largest that was found in the interior.
THRESHOLD, INTERIOR = range(2)


class Interior(NamedTuple):
    """The rows and columns that all the taps read. The ends are exclusive."""

    top: int
    bottom: int
    left: int
    right: int


@inline
def _max_of_lanes(largest: Value) -> Value:
    return reduce_lanes("max", [largest])


@device_function
def _with_pixels(c: Constants, largest: Value, row: View, first: int, end: int) -> Value:
    """Return the lane-wise maximum of `largest` and the magnitudes in pixels `first` to `end` of `row`."""
    for x in range(first, end):
        for feature in range(0, row.shape[1], c.lanes):
            largest = with_features(largest, at(row, (x,)), feature, row.shape[1] - feature)
    return largest


@kernel
def measure_borders(c: Constants, x: View, interior: Interior, records: View) -> None:
    """Write each image's record. The interior is read only until it reaches the threshold, usually at one pixel."""
    groups, batch, height, width, _ = x.shape
    first, last = share(groups * batch)
    for number in range(first, last):
        index, border, inner = unravel(number, (groups, batch)), zero_magnitudes(c.lanes), zero_magnitudes(c.lanes)
        for y in range(height):
            row, is_interior = at(at(x, index), (y,)), interior.top <= y < interior.bottom
            border = _with_pixels(c, border, row, 0, interior.left if is_interior else width)
            border = _with_pixels(c, border, row, interior.right if is_interior else width, width)
        threshold = least_accurate_window(_max_of_lanes(border))
        for y in range(interior.top, interior.bottom):
            for column in range(interior.left, interior.right):
                if _max_of_lanes(inner) >= threshold:
                    break
                inner = _with_pixels(c, inner, at(at(x, index), (y,)), column, column + 1)
        store(at(records, index), (THRESHOLD,), threshold)
        store(at(records, index), (INTERIOR,), _max_of_lanes(inner))


@device_function
def _is_accurate(records: View) -> bool:
    """Return whether the largest interior magnitude in one group's batch reaches every image's threshold."""
    threshold, interior = 0, 0
    for image in range(records.shape[0]):
        threshold = max(threshold, load(records, (image, THRESHOLD)))
        interior = max(interior, load(records, (image, INTERIOR)))
    return interior >= threshold


@device_function
def _sum_tap(tile: Tile, x: View, dy: View, top: int, left: int, columns: int, target: View) -> None:
    """Add one tap's gradient for one input feature and one panel of outputs to `target`.

    `x` is that feature as (image, height, width), and is read at an offset of (`top`, `left`) from each pixel of `dy`.
    """
    first, end = max(-left, 0), min(x.shape[2] - left, dy.shape[2])
    for image in range(x.shape[0]):
        sums = zero_sums(tile)
        for y in range(max(-top, 0), min(x.shape[1] - top, dy.shape[1])):
            a, b = shifted(at(x, (image, y + top)), (first + left,)), shifted(at(dy, (image, y)), (first,))
            sums = multiply(tile, sums, (a,), b, end - first, columns, ())
        store_sums(tile, target, with_stored(tile, target, sums))


@kernel
def repair_sums(c: Constants, x: View, dy: View, records: View, padding: Padding, sums: View) -> None:
    """Recompute the gradient of each inaccurate group directly.

    `sums` is (part, group, panel, input, tap y, tap x, column). The first part gets the whole sum, and the others 0.
    """
    tile, (parts, groups, panels, inputs), outputs = c.one_row, sums.shape[:4], dy.shape[4]
    first, last = share(groups * inputs)
    for group in range(first // inputs, (last - 1) // inputs + 1):
        if _is_accurate(at(records, (group,))):
            continue
        for feature in range(max(first - group * inputs, 0), min(last - group * inputs, inputs)):
            for number in range(panels * TAPS * TAPS):
                panel, i, j = unravel(number, (panels, TAPS, TAPS))
                tap, first_output = (group, panel, feature, i, j), panel * tile.columns
                for part in range(parts):
                    store_sums(tile, as_dense(at(sums, (part,)), tap, 1, tile.columns), zero_sums(tile))
                plane = select(at(x, (group,)), 3, feature)
                gradients = shifted(at(dy, (group,)), (0, 0, 0, first_output))
                target = as_dense(at(sums, (0,)), tap, 1, tile.columns)
                _sum_tap(tile, plane, gradients, i - padding.top, j - padding.left, outputs - first_output, target)


def repair(x: Tensor, dy: Tensor, padding: Padding, sums: Tensor, tile: Tile, planner: Planner) -> None:
    """Plan the accuracy check and the repair of `sums`. `x` and `dy` are (group, batch, height, width, feature)."""
    (groups, batch, height, width, inputs), device = x.shape, planner.device
    top, left = (min(max(TAPS - 1 - before, 0), size) for before, size in zip(padding, (height, width), strict=True))
    bottom, right = max(min(dy.shape[2] - padding.top, height), top), max(min(dy.shape[3] - padding.left, width), left)
    records = planner.scratch((groups, batch, 2), DType.INT32)
    interior, border_bytes = Interior(top, bottom, left, right), x.nbytes * 2 * (height + width) // (height * width)
    dispatch = core_each(device, groups * batch, border_bytes)
    planner.launch(measure_borders, dispatch, Constants(lanes=tile.lanes), x, interior, records)
    dispatch = core_each(device, groups * inputs, dy.nbytes * inputs)
    planner.launch(repair_sums, dispatch, Constants(one_row=replace(tile, rows=1)), x, dy, records, padding, sums)
