"""The gradient of 3x3 weights by Winograd: G' [sum over tiles of (A' dy A) * (B x B')] G.

The tiles are the depth of the product. A core transforms a block of them, and turns each register tile's products back
into nine taps while they are in cache.
"""

from typing import Any

from dpprims.kernels import elementwise
from dpprims.kernels.convolution.channels_last import ready
from dpprims.kernels.convolution.winograd import (
    F4,
    Transform,
    both_sides,
    by_pixel,
    in_vectors,
    transform_patch,
    transpose_matrix,
    validate,
)
from dpprims.kernels.language import (
    Index,
    Value,
    View,
    as_dense,
    at,
    inline,
    item_id,
    kernel,
    load,
    private,
    select,
    share,
    size_of,
    store,
    unravel,
)
from dpprims.kernels.language.tile import Tile, multiply, store_sums, zero_sums
from dpprims.selector import BEST, FAIR, ON_CPU, Constants, Device, Dispatch, DType, Params, Planner, Variant, ceil_div
from dpprims.selector.expression import SUM, lift, minimum, where
from dpprims.selector.window import WeightsGradient

BLOCK = 48  # tiles; one panel of their transformed dy is half a core's cache


@inline
def _features(image: View, first: int, count: int) -> View:
    return View.of(image.address((0, 0, first)), (*image.shape[:2], count), image.steps, DType.FLOAT32)


@inline
def _columns(tile: Tile, inputs: View, point: int, first: Any, end: Any) -> tuple[View, ...]:
    """For each feature from `first`, its values at one point of every tile."""
    features = [minimum(first + row, end - 1) for row in range(tile.rows)]
    origins = [
        inputs.address((Value.apply("quotient", f, tile.lanes), point, 0, f & (tile.lanes - 1))) for f in features
    ]
    return tuple(View.of(origin, (0,), (tile.lanes,), DType.FLOAT32) for origin in origins)


@inline
def _add_taps(tile: Tile, products: View, row: int, column: int, taps: View, is_first: bool) -> None:
    def product(i: int, j: int) -> Any:
        return load(products, (6 * i + j, row, column), tile.lanes, ordered=True)

    for y, x, value in both_sides(transpose_matrix(F4.weights), product):
        store(taps, (y, x, column), where(is_first, value, value + load(taps, (y, x, column), tile.lanes)), tile.lanes)


@kernel
def sum_tiles(c: Constants, x: View, dy: View, sums: View, before: Index, scratch: Any) -> None:
    """`x` and `dy` are (group, batch, y, x, feature), and `sums` (part, group, panel, input, y, x, column)."""
    tile, (parts, groups, panels, features) = c.tile, sums.shape[:4]
    tiles = dy.shape[1], (dy.shape[2] + 3) // 4, (dy.shape[3] + 3) // 4
    (inputs, gradients), products = at(scratch, (item_id(),)), private(36, c.tile.rows, c.tile.columns)
    first, last = share(parts * groups * panels)
    for number in range(first // panels, (last - 1) // panels + 1):
        part, group = number // groups, number % groups
        start, stop = size_of(tiles) * part // parts, size_of(tiles) * (part + 1) // parts
        blocks = (stop - start + BLOCK - 1) // BLOCK
        for block in range(blocks):
            begin = start + (stop - start) * block // blocks
            count = start + (stop - start) * (block + 1) // blocks - begin
            for t in range(count):
                image, row, column = unravel(begin + t, tiles)
                transform_patch(
                    c.of_x, at(x, (group, image)), 4 * row - before[0], 4 * column - before[1], select(inputs, 2, t)
                )
            for panel in range(max(first - number * panels, 0), min(last - number * panels, panels)):
                columns = min(tile.columns, dy.shape[4] - panel * tile.columns)
                for t in range(count):
                    image, row, column = unravel(begin + t, tiles)
                    source = _features(at(dy, (group, image)), panel * tile.columns, columns)
                    transform_patch(
                        c.of_dy, source, 4 * row, 4 * column, in_vectors(select(gradients, 1, t), tile.lanes)
                    )
                for feature in range(0, features, tile.rows):
                    ahead = as_dense(sums, (part, group, panel, feature), 1)
                    for point in range(36):
                        rows, b = _columns(tile, inputs, point, feature, features), at(gradients, (point,))
                        product = multiply(
                            tile,
                            zero_sums(tile),
                            rows,
                            b,
                            count,
                            None,
                            ((as_dense(ahead, (point * 2 * count,), 1), 2),),
                        )
                        store_sums(tile, at(products, (point,)), product)
                    for row in range(min(tile.rows, features - feature)):
                        for column in range(0, columns, tile.lanes):
                            _add_taps(
                                tile, products, row, column, at(sums, (part, group, panel, feature + row)), block == 0
                            )


def priority(params: Params[WeightsGradient], device: Device) -> int:
    work = params.work
    return (
        BEST if work.x.shape[2] >= 3 and F4.tile_count(work.dy.shape) >= 2 and min(work.dy.shape[3:]) >= 2 else FAIR + 1
    )


def plan(params: Params[WeightsGradient], planner: Planner) -> None:
    work, device = params.work, planner.device
    (groups, outputs, inputs, _, _), tiles = work.result.shape, F4.tile_count(work.dy.shape)
    tile, cores = Tile.fitting(device, inputs, outputs), device.compute_units
    panels = ceil_div(outputs, tile.columns)
    # Cores share the tiles, each with sums of its own, unless those sums would cost more than transforming x twice.
    parts = 1 if groups * panels % cores == 0 and tiles < outputs else min(cores, ceil_div(tiles, 8))
    x, dy = (by_pixel(ready(each, planner)) for each in (work.x, work.dy))
    sums = planner.scratch((parts, groups, panels, inputs, 3, 3, tile.columns))
    workers, vectors = min(cores, parts * groups * panels), ceil_div(inputs, tile.lanes)
    # Each point's plane has a spare row, so that they fall into different cache sets.
    scratch = (
        planner.scratch((workers, vectors, 36, BLOCK + 1, tile.lanes)),
        planner.scratch((workers, 36, BLOCK + 1, tile.columns)),
    )
    constants = Constants(
        tile=tile, of_x=Transform(F4.inputs, tile.lanes), of_dy=Transform(transpose_matrix(F4.outputs), tile.lanes)
    )
    planner.launch(
        sum_tiles,
        Dispatch(workers, on_cores=True),
        constants,
        x.pin(2),
        dy.pin(2),
        sums.pin(4),
        tuple(window_axis.before for window_axis in work.window_axes),
        tuple(each.pin(3) for each in scratch),
    )

    whole = outputs // tile.columns
    for first, count, width in ((0, whole, tile.columns), (whole, panels - whole, outputs % tile.columns)):
        part = work.result.viewed(lambda t: t.narrow(1, first * tile.columns, count * width).split(1, (count, width)))  # noqa: B023
        terms = [
            lift(sums.narrow(0, n, 1).narrow(2, first, count).narrow(6, 0, width).transpose((1, 2, 6, 3, 4, 5)))
            for n in range(parts)
        ]
        planner.include(part.replaced({SUM: sum(terms[1:], terms[0])}), elementwise.VARIANTS)


VARIANT = Variant("cpu_winograd_4x4", ON_CPU, plan, priority, validate)
