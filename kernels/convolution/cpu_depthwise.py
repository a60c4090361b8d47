"""One filter for each feature. Vectors run along the features, and neighbouring outputs share their loads."""

from dataclasses import replace
from typing import Any

from dpprims.kernels import elementwise, reduction
from dpprims.kernels.convolution.channels_last import in_phases, not_empty, ready, windows
from dpprims.kernels.language import (
    View,
    at,
    constant,
    device_function,
    inline,
    kernel,
    load,
    prefetch,
    run,
    share,
    unravel,
)
from dpprims.kernels.language.tile import Sums
from dpprims.kernels.matmul.matrices import copy
from dpprims.selector import BEST, ON_CPU, Constants, Device, Loop, Params, Planner, Tensor, Variant, core_each
from dpprims.selector.expression import SUM, fma, lift, maximum, minimum, total, where
from dpprims.selector.window import Convolution, WeightsGradient

MAX_TAPS = 64


@inline
def _zeros(c: Constants) -> Sums:
    return (constant(0, "float32", c.lanes),) * c.pixels


@inline
def _add_row(c: Constants, sums: Sums, row: View, weights: View, left: Any, feature: int, count: int | None) -> Sums:
    """One row of taps. With no `count`, every tap is inside the row and every vector whole."""
    taps = [load(weights, (tap, feature), c.lanes, count) for tap in range(c.slide.size)]
    uses: dict[int, list[tuple[int, int]]] = {}
    for pixel in range(c.pixels):
        for tap in range(c.slide.size):
            uses.setdefault(pixel * c.slide.stride + tap * c.slide.dilation, []).append((pixel, tap))
    results = list(sums)
    for offset, pairs in sorted(uses.items()):
        column, lanes = left + offset, count
        if count is not None:
            lanes = where((column >= 0) & (column < row.shape[0]), count, 0)
            column = minimum(maximum(column, 0), row.shape[0] - 1)
        value = load(row, (column, feature), c.lanes, lanes, ordered=True)
        for pixel, tap in pairs:
            results[pixel] = fma(value, taps[tap], results[pixel])
    return tuple(results)


@inline
def _fetch(c: Constants, image: View, row: int, left: Any, feature: int) -> None:
    for offset in range(c.pixels * c.slide.stride):
        prefetch(image, (row, left + offset, feature))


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
def convolve_depthwise(c: Constants, x: View, weights: View, operands: Any, shape: Any, down: Any, before: int) -> None:
    (batch, height, width, features), (stride, dilation, above) = shape, down
    first, last = share(batch * height)
    for number in range(first, last):
        index = unravel(number, (batch, height))
        image, line, top = at(x, index[:1]), at(operands, index), index[1] * stride - above
        first_tap = max((dilation - 1 - top) // dilation, 0)
        last_tap = min((x.shape[1] - top + dilation - 1) // dilation, weights.shape[0])
        for column in range(0, width, c.pixels):
            left = column * c.slide.stride - before
            inside = left >= 0 and left + c.reach <= x.shape[2] and column + c.pixels <= width
            for feature in range(0, features, c.lanes):
                sums, count = _zeros(c), features - feature
                for tap in range(max(weights.shape[0] - stride, 0), weights.shape[0]):  # the next line's new rows
                    _fetch(c, image, top + stride + tap * dilation, left, feature)
                if inside and count >= c.lanes:
                    for tap in range(first_tap, last_tap):
                        sums = _add_row(
                            c, sums, at(image, (top + tap * dilation,)), at(weights, (tap,)), left, feature, None
                        )
                    _finish(c, line, sums, column, width, feature, None)
                else:
                    for tap in range(first_tap, last_tap):
                        sums = _add_row(
                            c, sums, at(image, (top + tap * dilation,)), at(weights, (tap,)), left, feature, count
                        )
                    _finish(c, line, sums, column, width, feature, count)


def validate(params: Params[Convolution | WeightsGradient], device: Device) -> str | None:
    work = params.work
    shape = work.weights.shape if isinstance(work, Convolution) else work.result.shape
    if shape[1:3] != (1, 1) or shape[0] == 1:
        return "needs several groups, each of one input and one output"
    return f"takes up to {MAX_TAPS} taps" if shape[3] * shape[4] > MAX_TAPS else not_empty(params, device)


def _by_pixel(tensor: Tensor) -> Tensor:
    """(batch, group, 1, y, x) as (batch, y, x, group)."""
    return tensor.transpose((0, 3, 4, 1))


def plan(params: Params[Convolution], planner: Planner) -> None:
    def launch(work: Convolution) -> None:
        taps, (down, across) = work.weights.transpose((3, 4, 0)), work.slides
        layout = f"depthwise from {taps.start} of {taps.shape} by {taps.strides}"
        weights = planner.reordered(taps, layout, taps.shape, "float32", lambda once, target: copy(taps, target, once))
        x, result = _by_pixel(ready(work.x, planner)), work.result.viewed(_by_pixel)
        epilogue, operands = result.as_program(given=[SUM])
        pixels = 7 if result.shape[2] % 7 == 0 and planner.device.registers > 16 else 4
        slide = replace(across, before=0)
        constants = Constants(
            epilogue=epilogue, lanes=planner.device.lanes, pixels=pixels, slide=slide, reach=slide.reach(pixels)
        )
        dispatch = core_each(planner.device, result.shape[0] * result.shape[1], x.nbytes + result.nbytes)
        geometry = result.shape, (down.stride, down.dilation, down.before), across.before
        planner.launch(convolve_depthwise, dispatch, constants, x, weights, operands, *geometry)

    in_phases(params.work, planner, launch)


def plan_weights(params: Params[WeightsGradient], planner: Planner) -> None:
    """One pass, with a sum for each tap."""
    work = params.work
    taps, dy = windows(work.x, work.slides, work.dy.shape[3:], planner), ready(work.dy, planner)
    sums = planner.scratch(work.result.shape, order=(3, 4, 0, 1, 2))
    stores = []
    for row in range(work.slides[0].size):
        for column in range(work.slides[1].size):
            tap = taps.narrow(5, row, 1).narrow(6, column, 1).transpose(range(5))
            target = sums.narrow(3, row, 1).narrow(4, column, 1).transpose((1, 0, 2, 3, 4))
            stores.append((target, total(lift(tap) * dy)))
    for first in range(0, len(stores), 16):  # as many as the registers hold
        planner.include(Loop(dy.shape, tuple(stores[first : first + 16]), (0, 3, 4)), reduction.VARIANTS)
    planner.include(work.result.replaced({SUM: lift(sums)}), elementwise.VARIANTS)


VARIANT = Variant("cpu_depthwise", ON_CPU, plan, BEST, validate)
WEIGHTS_VARIANT = Variant("cpu_depthwise", ON_CPU, plan_weights, BEST, validate)
