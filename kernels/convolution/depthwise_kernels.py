"""The CPU's kernels for depthwise convolutions, and for groups so narrow that one vector holds several.

Vectors run along the features, and neighbouring outputs share their loads. Images are (batch, y, x, feature).
"""

from typing import NamedTuple

from dpprims.kernels.convolution.channels_last import ImageShape
from dpprims.kernels.convolution.padding import Padding
from dpprims.kernels.language import (
    KernelOperands,
    Value,
    View,
    as_dense,
    at,
    device_function,
    inline,
    item_id,
    kernel,
    load,
    prefetch,
    run,
    share,
    shifted,
    store,
    unravel,
)
from dpprims.kernels.language.micro_kernel import FLOAT32_FMA, Sums
from dpprims.kernels.language.tile import LINE
from dpprims.kernels.language.vectors import broadcast_within_blocks
from dpprims.selector import Constants
from dpprims.selector.expression import fma, maximum, minimum, where

BAND_ROWS = 4  # a band is walked down before across, so that the inputs that its rows share stay in the L1 cache


class Band(NamedTuple):
    """Output rows `top` to `bottom` of one image, for the features from `first_feature` to `end_feature`."""

    image: int
    top: int
    bottom: int
    first_feature: int
    end_feature: int


class _MaskedRow(NamedTuple):
    row: View
    lanes: Value  # how many lanes to read, which is 0 for a row in the padding


@device_function
def _next_band(c: Constants, shape: ImageShape, feature_blocks: int, number: int, last: int) -> Band:
    """Return the band that starts at row `number` and ends no later than row `last`.

    Rows are numbered by image, block of features and y.
    """
    image, block, top = unravel(number, (shape.batch, feature_blocks, shape.height))
    vectors, bottom = (shape.features + c.lanes - 1) // c.lanes, min(top + min(BAND_ROWS, last - number), shape.height)
    first, end = vectors * block // feature_blocks, vectors * (block + 1) // feature_blocks
    return Band(image, top, bottom, first * c.lanes, min(end * c.lanes, shape.features))


@inline
def _zeros(lanes: int, count: int) -> Sums:
    return FLOAT32_FMA.zeros(lanes, count)


@inline
def _prefetch_chunk(image: View, row: int, chunk: int, size: int) -> None:
    """Prefetch chunk number `chunk`, of `size` elements, counting from the start of `row`.

    Memory is read far faster in address order than in the order in which a band uses it.
    """
    for offset in range(0, size, LINE):
        prefetch(as_dense(as_dense(image, (row,), 1), (chunk * size,), 1), (offset,))


@inline
def _prefetch_next_band(c: Constants, image: View, band: Band, padding: Padding, chunk: int) -> None:
    """Prefetch one chunk of the input rows that the next band reads and this one does not."""
    _prefetch_chunk(image, band.bottom * c.vertical.stride - padding.top + c.shared_rows, chunk, c.prefetch_chunk)


@inline
def _add_row(c: Constants, sums: Sums, row: View, weights: View, left: int, feature: int, count: int | None) -> Sums:
    """Return the `sums` of `c.pixels` outputs, plus one row of taps.

    If `count` is None, nothing is masked: no tap may lie in the padding, and the vector must be whole.
    """
    uses: dict[int, list[tuple[int, int]]] = {}  # for each input column, the pixels and taps that read it
    for pixel in range(c.pixels):
        for tap in range(c.horizontal.size):
            uses.setdefault(pixel * c.horizontal.stride + tap * c.horizontal.dilation, []).append((pixel, tap))
    results = list(sums)
    for input_in_group in range(c.group_size):
        taps = [load(weights, (tap, input_in_group, feature), c.lanes, count) for tap in range(c.horizontal.size)]
        for offset, pairs in sorted(uses.items()):
            column, lanes = left + offset, count
            if count is not None:
                lanes = where((column >= 0) & (column < row.shape[0]), count, 0)
                column = minimum(maximum(column, 0), row.shape[0] - 1)
            value = broadcast_within_blocks(
                load(row, (column, feature), c.lanes, lanes, ordered=True), c.group_size, input_in_group
            )
            for pixel, tap in pairs:
                results[pixel] = fma(value, taps[tap], results[pixel])
    return tuple(results)


@inline
def _sum_unmasked(c: Constants, image: View, weights: View, top: int, left: int, feature: int) -> Sums:
    """Return the sums of `c.pixels` windows that lie wholly inside the image."""
    sums = _zeros(c.lanes, c.pixels)
    for tap in range(c.vertical.size):
        row = shifted(at(image, (top + tap * c.vertical.dilation,)), (left, feature))
        sums = _add_row(c, sums, row, shifted(at(weights, (tap,)), (0, 0, feature)), 0, 0, None)
    return sums


@device_function
def _finish_pixel(
    c: Constants, row: KernelOperands, value: Value, x: int, width: int, feature: int, count: int | None
) -> None:
    if x < width:
        run(c.epilogue, row, (x, feature), (value,), c.lanes, count)


@inline
def _finish(c: Constants, row: KernelOperands, sums: Sums, x: int, width: int, feature: int, count: int | None) -> None:
    for pixel, value in enumerate(sums):
        if count is None and not c.is_padded:
            run(c.epilogue, row, (x + pixel, feature), (value,), c.lanes)
        else:
            _finish_pixel(c, row, value, x + pixel, width, feature, count)


@device_function
def _convolve_band(
    c: Constants, band: Band, image: View, weights: View, operands: KernelOperands, shape: ImageShape, padding: Padding
) -> None:
    (image_height, image_width, _), width, chunk = image.shape, shape.width, 0
    for x in range(0, width, c.pixels):
        left = x * c.horizontal.stride - padding.left
        is_inside = 0 <= left <= image_width - c.input_columns and (c.is_padded or x + c.pixels <= width)
        for feature in range(band.first_feature, band.end_feature, c.lanes):
            count = shape.features - feature
            for y in range(band.top, band.bottom):
                outputs, top = at(operands, (y,)), y * c.vertical.stride - padding.top
                _prefetch_next_band(c, image, band, padding, chunk)
                chunk += 1
                if is_inside and count >= c.lanes and 0 <= top <= image_height - c.vertical.span:
                    _finish(c, outputs, _sum_unmasked(c, image, weights, top, left, feature), x, width, feature, None)
                else:
                    sums = _zeros(c.lanes, c.pixels)
                    for tap in range(c.vertical.size):
                        if 0 <= top + tap * c.vertical.dilation < image_height:
                            row = at(image, (top + tap * c.vertical.dilation,))
                            sums = _add_row(c, sums, row, at(weights, (tap,)), left, feature, count)
                    _finish(c, outputs, sums, x, width, feature, count)


@kernel
def convolve_depthwise(
    c: Constants,
    x: View,
    weights: View,
    operands: KernelOperands,
    shape: ImageShape,
    padding: Padding,
    feature_blocks: int,
) -> None:
    """Convolve this core's share of the output rows, one band at a time.

    `shape` is the result's, and `weights` is (tap y, tap x, input within its group, output).
    """
    number, last = share(shape.batch * feature_blocks * shape.height)
    while number < last:
        band = _next_band(c, shape, feature_blocks, number, last)
        _convolve_band(c, band, at(x, (band.image,)), weights, at(operands, (band.image,)), shape, padding)
        number += band.bottom - band.top


@inline
def _rows_under_taps(c: Constants, image: View, top: int, count: int) -> tuple[_MaskedRow, ...]:
    """Return the input row under each row of taps. A row in the padding is clamped to the image and masked off."""
    wanted = [top + tap * c.vertical.dilation for tap in range(c.vertical.size)]
    clamped = [minimum(maximum(y, 0), image.shape[0] - 1) for y in wanted]
    return tuple(_MaskedRow(at(image, (y,)), where(y == w, count, 0)) for y, w in zip(clamped, wanted, strict=True))


@inline
def _add_pixel(
    c: Constants, sums: Sums, rows: tuple[_MaskedRow, ...], dy: View, x: int, left: int, count: int, is_inside: int
) -> Sums:
    """Return each tap's sum, plus one pixel of `dy` times the input under that tap.

    `is_inside` is a literal 1 or 0, so that windows that lie between the side edges compile without column masks.
    """
    gradient, results = load(dy, (x, 0), c.lanes, count), list[Value]()
    for row, row_lanes in rows:
        for tap in range(c.horizontal.size):
            column = left + tap * c.horizontal.dilation
            lanes = row_lanes if is_inside else where((column >= 0) & (column < row.shape[0]), row_lanes, 0)
            column = column if is_inside else minimum(maximum(column, 0), row.shape[0] - 1)
            results.append(fma(load(row, (column, 0), c.lanes, lanes), gradient, sums[len(results)]))
    return tuple(results)


@inline
def _accumulate(c: Constants, partial_sums: View, sums: Sums, feature: int, count: int, is_first: bool) -> None:
    for tap, value in enumerate(sums):
        earlier = where(is_first, 0.0, load(partial_sums, (tap, feature), c.lanes, count))
        store(partial_sums, (tap, feature), earlier + value, c.lanes, count)


@kernel
def sum_depthwise(c: Constants, x: View, dy: View, partial_sums: View, shape: ImageShape, padding: Padding) -> None:
    """Sum this core's part of the weights' gradient into `partial_sums[core, tap, feature]`. `shape` is `dy`'s."""
    first, last = share(shape.batch * shape.height)
    number = first
    while number < last:
        band = _next_band(c, shape, 1, number, last)
        image, gradients, chunk = at(x, (band.image,)), at(dy, (band.image,)), 0
        for feature in range(0, shape.features, c.lanes):
            count, sums = shape.features - feature, _zeros(c.lanes, c.taps)
            for y in range(band.top, band.bottom):
                dy_row = shifted(at(gradients, (y,)), (0, feature))
                rows = _rows_under_taps(c, shifted(image, (0, 0, feature)), y * c.vertical.stride - padding.top, count)
                for column in range(shape.width):
                    _prefetch_next_band(c, image, band, padding, chunk)
                    _prefetch_chunk(gradients, band.bottom, chunk, c.lanes)
                    left, chunk = column * c.horizontal.stride - padding.left, chunk + 1
                    if 0 <= left <= x.shape[2] - c.horizontal.span:
                        sums = _add_pixel(c, sums, rows, dy_row, column, left, count, 1)
                    else:
                        sums = _add_pixel(c, sums, rows, dy_row, column, left, count, 0)
            _accumulate(c, at(partial_sums, (item_id(),)), sums, feature, count, number == first)
        number += band.bottom - band.top
