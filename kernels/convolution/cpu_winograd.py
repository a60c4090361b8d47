"""Convolutions by Winograd, in one launch.

A core transforms a block of tiles into its own scratch, multiplies that by each panel of the transformed weights on the
register tile, and transforms the products straight back into the epilogue.
"""

import functools
import math
from dataclasses import replace
from typing import Any

from dpprims.kernels import elementwise
from dpprims.kernels.convolution.channels_last import in_phases, ready
from dpprims.kernels.convolution.winograd import (
    F2,
    F4,
    FOR_TAPS,
    Scheme,
    Transform,
    both_sides,
    by_pixel,
    has_features,
    in_vectors,
    transform_patch,
    validate,
)
from dpprims.kernels.elementwise import clear, copy
from dpprims.kernels.elementwise.rows import STREAM_BYTES
from dpprims.kernels.language import (
    Index,
    View,
    as_dense,
    at,
    device_function,
    inline,
    item_id,
    kernel,
    load,
    private,
    run,
    select,
    share,
    shifted,
    size_of,
    store,
    unravel,
)
from dpprims.kernels.language.tile import LINE, Tile, multiply, rows_of, store_sums, two_lines, zero_sums
from dpprims.selector import (
    BEST,
    FAIR,
    GOOD,
    ON_CPU,
    Constants,
    Device,
    DType,
    Loop,
    Params,
    Planner,
    Tensor,
    Variant,
    ceil_div,
    core_each,
    round_up,
)
from dpprims.selector.expression import SUM, lift
from dpprims.selector.window import Convolution

LAUNCH = 150_000  # what one more launch costs, in the units of `_cycles`
MARGIN = 1.2  # by which the other windows must beat the direct convolution, whose cost is better known
MAX_DILATION = 8  # its square is the number of launches
BLOCKS = {"block": (2, 4, 8, 16)}


@inline
def _transform_back(c: Constants, products: View, column: int, pixels: View) -> None:
    size, lanes = len(c.scheme.inputs), c.tile.lanes
    for y, x, value in both_sides(
        c.scheme.outputs, lambda i, j: load(products, (i * size + j, column), lanes, ordered=True)
    ):
        store(pixels, (y, x, column), value, lanes)


@inline
def _row_of_tile(c: Constants, x: View, y: View, tiles: Index, tile: int, row: int, panel: int) -> Any:
    """For `multiply` to fetch: one row of a tile's inputs, and one panel's share of a row of its outputs."""
    if not c.output_pace:
        return ()
    (image, down, across), side = unravel(tile, tiles), c.scheme.side
    corner = image, down * side + row, across * side
    outputs = as_dense(as_dense(y, corner, 1), (panel * side * c.tile.columns,), 1)
    return (as_dense(x, corner, 1), side), (outputs, c.output_pace)


@device_function
def _finish(c: Constants, products: View, operands: Any, rows: int, width: int, columns: int) -> None:
    """`operands` are (y, x, output) from the tile's corner."""
    lanes, pixels = c.tile.lanes, private(c.scheme.side, c.scheme.side, c.tile.columns)
    for column in range(0, columns, lanes):
        _transform_back(c, products, column, pixels)
    for y in range(min(rows, c.scheme.side)):
        for x in range(min(width, c.scheme.side)):
            if columns == c.tile.columns:
                for column in range(0, c.tile.columns, lanes):
                    run(c.epilogue, operands, (y, x, column), (load(pixels, (y, x, column), lanes),), lanes)
            else:
                for column in range(0, columns, lanes):
                    run(
                        c.epilogue,
                        operands,
                        (y, x, column),
                        (load(pixels, (y, x, column), lanes),),
                        lanes,
                        columns - column,
                    )


@kernel
def convolve_tiles(
    c: Constants,
    x: View,
    weights: View,
    operands: Any,
    shape: Index,
    before: Index,
    blocks: int,
    pace: int,
    scratch: Any,
) -> None:
    """`x` and `operands` are (group, batch, y, x, feature), and `weights` (group, panel, point, input, column)."""
    tile, side, (groups, batch, height, width, outputs), depth = c.tile, c.scheme.side, shape, x.shape[4]
    tiles = batch, (height + side - 1) // side, (width + side - 1) // side
    down = (size_of(tiles) + tile.rows - 1) // tile.rows
    inputs, products = at(scratch, (item_id(),))
    first, last = share(groups * blocks * weights.shape[1])
    for number in range(first, last):
        group, block, panel = unravel(number, (groups, blocks, weights.shape[1]))
        begin = down * block // blocks * tile.rows
        count = min(down * (block + 1) // blocks * tile.rows, size_of(tiles)) - begin
        if panel == 0 or number == first:
            for t in range(count):
                image, row, column = unravel(begin + t, tiles)
                target = in_vectors(select(inputs, 1, t), tile.lanes)
                transform_patch(
                    c.transform, at(x, (group, image)), row * side - before[0], column * side - before[1], target
                )
        for point in range(c.scheme.points):
            b, following = at(weights, (group, panel, point)), as_dense(weights, (group, panel, point + 1), 1)
            for t in range(0, count, tile.rows):
                rows = rows_of(at(inputs, (point,)), (count,), t, count, tile.rows)
                ahead = two_lines(following, t // tile.rows * depth * pace, pace)
                later = begin + count + t + point % tile.rows  # in the next block
                soon = _row_of_tile(
                    c, at(x, (group,)), at(operands[0], (group,)), tiles, later, point // tile.rows, panel
                )
                sums = multiply(tile, zero_sums(tile), rows, b, depth, None, ahead + soon)
                store_sums(tile, as_dense(products, (point, t), tile.rows, tile.columns), sums)
        left = panel * tile.columns
        for t in range(count):
            image, row, column = unravel(begin + t, tiles)
            corner = shifted(at(operands, (group, image)), (row * side, column * side, left))
            _finish(
                c,
                select(products, 1, t),
                corner,
                height - row * side,
                width - column * side,
                min(tile.columns, outputs - left),
            )


def _transformed_weights(weights: Tensor, scheme: Scheme, tile: Tile, planner: Planner) -> Tensor:
    groups, outputs, inputs = weights.shape[:3]
    panels = ceil_div(outputs, tile.columns)
    shape = (groups, panels, scheme.points, inputs + 1, tile.columns)  # a spare row keeps the points off a power of two

    def fill(planner: Planner, target: Tensor) -> None:
        taps, window = weights, (scheme.taps, scheme.taps)
        if weights.strides[1] != 1 or outputs % tile.columns or weights.shape[3:] != window:
            taps = planner.scratch((groups, panels * tile.columns, inputs, *window), order=(0, 2, 3, 4, 1))
            clear(taps.narrow(1, outputs, taps.shape[1] - outputs) if weights.shape[3:] == window else taps, planner)
            copy(weights, taps.view(weights.shape, taps.strides), planner)

        def tap(row: int, column: int) -> Any:
            return lift(
                taps.narrow(3, row, 1).narrow(4, column, 1).split(1, (panels, tile.columns)).transpose((0, 1, 3, 2))
            )

        points = target.narrow(3, 0, inputs)
        stores = tuple(
            (points.narrow(2, row * len(scheme.inputs) + column, 1).transpose((0, 1, 3, 4)), value)
            for row, column, value in both_sides(scheme.weights, tap)
        )
        planner.include(Loop((groups, panels, inputs, tile.columns), stores), elementwise.VARIANTS)

    layout = f"winograd {shape} from {weights.start} of {weights.shape} by {weights.strides}"
    return planner.reordered(weights, layout, shape, DType.FLOAT32, fill)


def _fitting(work: Convolution) -> Scheme:
    """A window that is not square is filled up with zeros."""
    return FOR_TAPS[max(*work.weights.shape[3:], min(FOR_TAPS))]


def plan(given: Scheme | None, params: Params[Convolution], planner: Planner, block: int = 0) -> None:
    def launch(work: Convolution) -> None:
        scheme, device, (groups, outputs, inputs, _, _) = given or _fitting(work), planner.device, work.weights.shape
        tiles = scheme.tile_count(work.result.shape)
        tile = Tile.fitting(device, tiles, outputs)
        x, result = by_pixel(work.x), work.result.viewed(by_pixel)
        weights = _transformed_weights(work.weights, scheme, tile, planner)
        down, panels, padded = ceil_div(tiles, tile.rows), weights.shape[1], round_up(inputs, tile.lanes)
        cores = core_each(device, groups * down * panels, result.size * inputs).groups
        # Weights that stay in cache leave little room for tiles. Those that do not are worth passing few times.
        row_bytes = 4 * scheme.points * tile.rows * (padded + tile.columns)
        if weights.nbytes // groups <= device.cache_bytes * 5 // 8:
            most = max(device.cache_bytes // 4 // row_bytes, 2)
        else:
            most = max(device.cache_bytes * 3 // 4 // row_bytes, 6 if inputs < 256 else 11)
        blocks = ceil_div(down, block or most)
        if groups * blocks * panels < 8 * cores and groups * panels % cores:
            blocks = min(round_up(blocks, cores), down)
        rows, workers = ceil_div(down, blocks) * tile.rows, max(cores, 2)
        scratch = tuple(  # each point's plane has a spare line, so that they fall into different cache sets
            planner.scratch((workers, scheme.points, rows * size + LINE))
            .narrow(2, 0, rows * size)
            .split(2, (rows, size))
            for size in (padded, tile.columns)
        )
        # Fetching the images ahead pays only when they come from memory.
        from_memory = x.nbytes + result.nbytes > STREAM_BYTES
        output_pace = min(ceil_div(scheme.side * tile.columns, inputs), LINE) if from_memory else 0
        epilogue, operands = result.as_program(given=[SUM])
        constants = Constants(
            scheme=scheme,
            transform=Transform(scheme.inputs, tile.lanes),
            tile=tile,
            epilogue=epilogue,
            output_pace=output_pace,
        )
        before, pace = (
            tuple(window_axis.before for window_axis in work.window_axes),
            min(ceil_div(tile.columns * tile.rows, rows), 2 * LINE),
        )
        dispatch = core_each(device, min(cores, groups * blocks * panels), result.size * inputs)
        planner.launch(
            convolve_tiles,
            dispatch,
            constants,
            x.pin(2),
            weights.pin(2),
            operands,
            result.shape,
            before,
            blocks,
            pace,
            scratch,
        )

    def launch_parts(work: Convolution) -> None:
        for part in replace(work, x=ready(work.x, planner)).undilated():
            launch(part)

    in_phases(params.work, planner, launch_parts)


def _cycles(scheme: Scheme | None, work: Convolution, device: Device) -> float:
    """A rough cost of one group on one core, in FMAs of a vector. No scheme is the direct convolution."""
    (_, outputs, inputs, down, across), (batch, _, _, height, width) = work.weights.shape, work.result.shape
    points = scheme.points if scheme else down * across
    tiles = scheme.tile_count(work.result.shape) if scheme else batch * height * width
    tile = Tile.fitting(device, tiles, outputs)
    weights = points * inputs * round_up(outputs, tile.columns) // device.lanes
    products = weights * round_up(tiles, tile.rows)
    transforms = (
        tiles * points * 14 * (ceil_div(inputs, device.lanes) + ceil_div(outputs, device.lanes)) if scheme else 0
    )
    # Packed weights come from memory, as a network's others have pushed them out; a core fetches a vector in 10 cycles.
    fetching = weights * (20 if work.weights.packed else 7 if weights * device.lanes * 4 < 16 << 20 else 14)
    preparing = 0 if work.weights.packed else 2 * fetching if scheme else fetching
    tasks = work.weights.shape[0] * ceil_div(tiles, tile.rows) * ceil_div(outputs, tile.columns)
    idling = round_up(tasks, device.compute_units) / tasks
    padding = 0 if scheme else LAUNCH / work.weights.shape[0]
    return (math.hypot(products, fetching) + transforms) * idling + preparing + padding


def priority(scheme: Scheme, params: Params[Convolution], device: Device) -> int:
    cost = {each: _cycles(each, params.work, device) for each in (F4, F2, None)}
    return FAIR + 1 if cost[scheme] > cost[None] else BEST if cost[scheme] == min(cost.values()) else GOOD


def validate_others(params: Params[Convolution], device: Device) -> str | None:
    if not validate(params, device):
        return "leaves a plain 3x3 window to the variants that are made for it"
    window_axes = [window_axis for phase in params.work.phases() for window_axis in phase.window_axes]
    if any(
        window_axis.size > max(FOR_TAPS) or window_axis.stride > 1 or window_axis.dilation > MAX_DILATION
        for window_axis in window_axes
    ):
        return f"needs up to {max(FOR_TAPS)} taps a side, no stride, and a dilation of up to {MAX_DILATION}"
    return has_features(params, device)


def priority_of_others(params: Params[Convolution], device: Device) -> int:
    phases = [phase for phase in params.work.phases() if phase.weights.size]
    direct = sum(_cycles(None, phase, device) for phase in phases)
    ours = sum(_cycles(_fitting(part), part, device) for phase in phases for part in phase.undilated())
    return GOOD if MARGIN * ours < direct and max(params.work.weights.shape[3:]) > 1 else FAIR + 1


def _variant(name: str, scheme: Scheme) -> Variant:
    return Variant(name, ON_CPU, functools.partial(plan, scheme), functools.partial(priority, scheme), validate, BLOCKS)


LARGE_TILES, SMALL_TILES = _variant("cpu_winograd_4x4", F4), _variant("cpu_winograd_2x2", F2)
OTHERS = Variant("cpu_winograd", ON_CPU, functools.partial(plan, None), priority_of_others, validate_others, BLOCKS)
