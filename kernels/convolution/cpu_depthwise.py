"""One filter for each feature, or groups of a few features.

Vectors run along the features, and neighbouring outputs share their loads.
"""

import math
from dataclasses import replace
from typing import Any

from dpprims.kernels import reduction
from dpprims.kernels.convolution.channels_last import in_phases, not_empty, ready
from dpprims.kernels.convolution.gathered import not_depthwise
from dpprims.kernels.elementwise import copy
from dpprims.kernels.language import (
    Index,
    View,
    as_dense,
    at,
    constant,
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
from dpprims.kernels.language.tile import LINE, Sums
from dpprims.kernels.language.vectors import within_groups
from dpprims.selector import BEST, ON_CPU, Constants, Device, DType, Loop, Params, Planner, Tensor, Variant, core_each
from dpprims.selector.expression import SUM, fma, maximum, minimum, reduce_sum, where
from dpprims.selector.loop import restride
from dpprims.selector.window import Convolution, WeightsGradient

MAX_TERMS = 72  # of one output, which are written out
BAND = 4  # rows


@inline
def _zeros(lanes: int, count: int) -> Sums:
    return (constant(0, DType.FLOAT32, lanes),) * count


@inline
def _add_row(c: Constants, sums: Sums, row: View, weights: View, left: Any, feature: int, count: int | None) -> Sums:
    """One row of taps. With no `count`, every tap is inside the row and every vector whole."""
    uses: dict[int, list[tuple[int, int]]] = {}
    for pixel in range(c.pixels):
        for tap in range(c.window_axis.size):
            uses.setdefault(pixel * c.window_axis.stride + tap * c.window_axis.dilation, []).append((pixel, tap))
    results = list(sums)
    for member in range(c.group):
        taps = [load(weights, (tap, member, feature), c.lanes, count) for tap in range(c.window_axis.size)]
        for offset, pairs in sorted(uses.items()):
            column, lanes = left + offset, count
            if count is not None:
                lanes = where((column >= 0) & (column < row.shape[0]), count, 0)
                column = minimum(maximum(column, 0), row.shape[0] - 1)
            value = within_groups(load(row, (column, feature), c.lanes, lanes, ordered=True), c.group, member)
            for pixel, tap in pairs:
                results[pixel] = fma(value, taps[tap], results[pixel])
    return tuple(results)


@inline
def _add_rows(c: Constants, image: View, weights: View, top: Any, left: Any, feature: int) -> Sums:
    """All the rows of a window that is inside the image."""
    sums, down = _zeros(c.lanes, c.pixels), c.down
    for tap in range(down.size):
        row = shifted(at(image, (top + tap * down.dilation,)), (left, feature))
        sums = _add_row(c, sums, row, shifted(at(weights, (tap,)), (0, 0, feature)), 0, 0, None)
    return sums


@inline
def _fetch(image: View, row: Any, done: Any, size: int) -> None:
    """The next `size` elements from `row` on. Memory delivers them far faster in its own order than in ours."""
    for offset in range(0, size, LINE):
        prefetch(as_dense(as_dense(image, (row,), 1), (done * size,), 1), (offset,))


@inline
def _fetch_inputs(c: Constants, image: View, top: Any, before: Index, done: Any) -> None:
    """Those that the band from output row `top` on adds."""
    _fetch(image, top * c.down.stride - before[0] + c.shared, done, c.under)


@device_function
def _band(number: int, last: int, batch: int, height: int) -> Index:
    """The image, and the range of its rows, that start at row `number` of the batch and end by row `last`."""
    index, top = unravel(number, (batch, height))
    return index, top, min(top + min(BAND, last - number), height)


@device_function
def _finish_pixel(c: Constants, line: Any, value: Any, column: int, width: int, feature: int, count: int) -> None:
    if column < width:
        run(c.epilogue, line, (column, feature), (value,), c.lanes, count)


@inline
def _finish(c: Constants, line: Any, sums: Sums, column: int, width: int, feature: int, count: int | None) -> None:
    for pixel, value in enumerate(sums):
        if count is None:
            run(c.epilogue, line, (column + pixel, feature), (value,), c.lanes)
        else:
            _finish_pixel(c, line, value, column + pixel, width, feature, count)


@kernel
def convolve_depthwise(c: Constants, x: View, weights: View, operands: Any, shape: Index, before: Index) -> None:
    """A band of rows is walked down before across, so that the rows that they share are read from the nearest cache."""
    batch, height, width, features = shape
    number, last = share(batch * height)
    while number < last:
        index, first_y, last_y = _band(number, last, batch, height)
        image, results, done = at(x, (index,)), at(operands, (index,)), 0
        for column in range(0, width, c.pixels):
            left = column * c.window_axis.stride - before[1]
            is_inside = 0 <= left <= x.shape[2] - c.reach and column + c.pixels <= width
            for feature in range(0, features, c.lanes):
                count = features - feature
                for y in range(first_y, last_y):
                    line, top = at(results, (y,)), y * c.down.stride - before[0]
                    _fetch_inputs(c, image, last_y, before, done)
                    done += 1
                    if is_inside and count >= c.lanes and 0 <= top <= x.shape[1] - c.down.span:
                        _finish(c, line, _add_rows(c, image, weights, top, left, feature), column, width, feature, None)
                    else:
                        sums = _zeros(c.lanes, c.pixels)
                        for tap in range(c.down.size):
                            if 0 <= top + tap * c.down.dilation < x.shape[1]:
                                row = at(image, (top + tap * c.down.dilation,))
                                sums = _add_row(c, sums, row, at(weights, (tap,)), left, feature, count)
                        _finish(c, line, sums, column, width, feature, count)
        number += last_y - first_y


@inline
def _add_taps(
    c: Constants, sums: Sums, rows: Any, dy: View, column: Any, left: Any, count: Any, is_inside: int
) -> Sums:
    """`rows` are the image's under each row of taps, each with the lanes to read there."""
    gradient, results = load(dy, (column, 0), c.lanes, count), list[Any]()
    for row, lanes in rows:
        for tap in range(c.window_axis.size):
            place = left + tap * c.window_axis.dilation
            here = lanes if is_inside else where((place >= 0) & (place < row.shape[0]), lanes, 0)
            place = place if is_inside else minimum(maximum(place, 0), row.shape[0] - 1)
            results.append(fma(load(row, (place, 0), c.lanes, here), gradient, sums[len(results)]))
    return tuple(results)


@inline
def _rows_under(c: Constants, image: View, top: Any, count: Any) -> Any:
    places = [top + tap * c.down.dilation for tap in range(c.down.size)]
    inside = [minimum(maximum(place, 0), image.shape[0] - 1) for place in places]
    return tuple((at(image, (y,)), where(y == place, count, 0)) for y, place in zip(inside, places, strict=True))


@inline
def _keep(c: Constants, partial: View, sums: Sums, feature: int, count: int, is_first: bool) -> None:
    for tap, value in enumerate(sums):
        old = where(is_first, 0.0, load(partial, (tap, feature), c.lanes, count))
        store(partial, (tap, feature), old + value, c.lanes, count)


@kernel
def sum_depthwise(c: Constants, x: View, dy: View, partials: View, before: Index) -> None:
    """`partials` is (core, tap, feature)."""
    batch, height, width, features = dy.shape
    first, last = share(batch * height)
    number = first
    while number < last:
        index, top, bottom = _band(number, last, batch, height)
        image, gradients, done = at(x, (index,)), at(dy, (index,)), 0
        for feature in range(0, features, c.lanes):
            count, sums = features - feature, _zeros(c.lanes, c.taps)
            for y in range(top, bottom):
                line = shifted(at(gradients, (y,)), (0, feature))
                rows = _rows_under(c, shifted(image, (0, 0, feature)), y * c.down.stride - before[0], count)
                for column in range(width):
                    _fetch_inputs(c, image, bottom, before, done)
                    _fetch(gradients, bottom, done, c.lanes)
                    left, done = column * c.window_axis.stride - before[1], done + 1
                    if 0 <= left <= x.shape[2] - c.window_axis.span:
                        sums = _add_taps(c, sums, rows, line, column, left, count, 1)
                    else:
                        sums = _add_taps(c, sums, rows, line, column, left, count, 0)
            _keep(c, at(partials, (item_id(),)), sums, feature, count, number == first)
        number += bottom - top


def _has_narrow_groups(work: Convolution | WeightsGradient, device: Device) -> bool:
    if not isinstance(work, Convolution):
        return False
    groups, outputs, inputs = work.weights.shape[:3]
    fills_vectors = groups > 1 and outputs == inputs and 0 < inputs < device.lanes and device.lanes % inputs == 0
    return fills_vectors and all(tensor.merged([[1, 2]]) for tensor in work.result.tensors)


def validate(params: Params[Convolution | WeightsGradient], device: Device) -> str | None:
    work = params.work
    if not _has_narrow_groups(work, device) and (reason := not_depthwise(work)):
        return reason
    terms = work.x.shape[2] * math.prod(window_axis.size for window_axis in work.window_axes)
    return f"sums up to {MAX_TERMS} terms an output" if terms > MAX_TERMS else not_empty(params, device)


def _by_pixel(tensor: Tensor) -> Tensor:
    """(batch, group, feature, y, x) as (batch, y, x, feature of all the groups)."""
    merged = tensor.merged([[0], [3], [4], [1, 2]])
    assert merged is not None
    return merged


def _constants(work: Convolution | WeightsGradient, planner: Planner, pixels: int = 1, **more: Any) -> Constants:
    down, across = (replace(window_axis, before=0) for window_axis in work.window_axes)
    lanes, shared = planner.device.lanes, max(down.span - down.stride, 0)  # rows that two bands both read
    under = pixels * lanes * min(down.stride * across.stride, 4)  # new inputs to fetch at each step
    return Constants(lanes=lanes, down=down, window_axis=across, pixels=pixels, shared=shared, under=under, **more)


def plan(params: Params[Convolution], planner: Planner) -> None:
    def launch(work: Convolution) -> None:
        taps = work.weights.transpose((3, 4, 2, 0, 1))
        layout = f"depthwise from {taps.start} of {taps.shape} by {taps.strides}"
        dense = planner.reordered(
            taps, layout, taps.shape, DType.FLOAT32, lambda once, target: copy(taps, target, once)
        )
        weights = dense.merged([[0], [1], [2], [3, 4]])
        assert weights is not None
        x, result = _by_pixel(ready(work.x, planner)), work.result.viewed(_by_pixel)
        epilogue, operands = result.as_program(given=[SUM])
        pixels = 4 if result.shape[2] > 16 or planner.device.registers < 32 else 7 if result.shape[2] % 7 == 0 else 8
        reach = work.window_axes[1].reach(pixels)
        constants = _constants(work, planner, epilogue=epilogue, pixels=pixels, reach=reach, group=taps.shape[2])
        dispatch = core_each(
            planner.device, result.shape[0] * result.shape[1], taps.shape[2] * x.nbytes + result.nbytes
        )
        operands = tuple(each.pin(2) if isinstance(each, Tensor) else each for each in operands)
        before = tuple(window_axis.before for window_axis in work.window_axes)
        planner.launch(
            convolve_depthwise, dispatch, constants, x.pin(2), weights.pin(4), operands, result.shape, before
        )

    in_phases(params.work, planner, launch)


def plan_weights(params: Params[WeightsGradient], planner: Planner) -> None:
    work, (features, _, _, down, across) = params.work, params.work.result.shape
    x, dy = (_by_pixel(ready(each, planner)) for each in (work.x, work.dy))
    dispatch = core_each(planner.device, dy.shape[0] * dy.shape[1], x.nbytes + dy.nbytes)
    partials, before = (
        planner.scratch((dispatch.groups, down * across, features)),
        tuple(s.before for s in work.window_axes),
    )
    planner.launch(
        sum_depthwise,
        dispatch,
        _constants(work, planner, taps=down * across),
        x.pin(2),
        dy.pin(2),
        partials.pin(2),
        before,
    )
    sums = reduce_sum(partials.split(1, (down, across)).along([0, 4, 5, 1], 6))
    stores = restride(work.result.stores, lambda tensor: tensor.along(range(1, 6), 6))
    planner.include(Loop((dispatch.groups, *work.result.shape), stores, (0,)).replaced({SUM: sums}), reduction.VARIANTS)


VARIANT = Variant("cpu_depthwise", ON_CPU, plan, BEST, validate)
WEIGHTS_VARIANT = Variant("cpu_depthwise", ON_CPU, plan_weights, BEST, validate)
