"""The gradient of 3x3 weights by Winograd: G' [sum over tiles of (A' dy A) * (B x B')] G, where ' is the transpose.

Each of the 36 transform-domain points is a GEMM whose M is the input features, N the output features and K the number
of tiles. A core transforms a block of tiles, multiplies them, and transforms the products back into the nine taps while
they are in cache. A "tile" here is a 4x4 Winograd tile of dy, and a "register tile" is the GEMM's block of
accumulators. A panel is as many output features as a register tile has columns.
"""

from dpprims.kernels import elementwise
from dpprims.kernels.convolution.channels_last import with_features_adjacent
from dpprims.kernels.convolution.padding import Padding
from dpprims.kernels.convolution.winograd import (
    F4,
    Transform,
    features_last,
    split_into_vectors,
    transform_2d,
    transform_patch,
    transpose_matrix,
    validate_3x3,
)
from dpprims.kernels.convolution.winograd_weights_repair import repair
from dpprims.kernels.language import (
    Value,
    View,
    as_dense,
    at,
    device_function,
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
from dpprims.kernels.language.tile import Prefetch, Tile, multiply, store_sums, zero_sums
from dpprims.selector import BEST, FAIR, ON_CPU, Constants, Device, Dispatch, Params, Planner, Variant, ceil_div
from dpprims.selector.expression import SUM, lift, minimum, where
from dpprims.selector.sizes import hint
from dpprims.selector.window import WeightsGradient

TILE_SIZE, POINTS = F4.tile_size, F4.points
# The most tiles in a block. One panel of their transformed dy fills half a core's cache.
BLOCK_TILES = 48
# A part with fewer tiles does not pay for its own set of partial sums.
MIN_PART_TILES = 8
MIN_INPUTS = 3  # with fewer input features, the direct convolution is faster
# The elements of `sums` to prefetch at each step along K. A full block covers 36 points * 48 tiles * 2 = 3456 of them,
# which is the nine taps of a register tile of 6 by 64.
SUMS_PREFETCH_STRIDE = 2


@inline
def _slice_features(image: View, first: int, count: int) -> View:
    return View.of(image.address((0, 0, first)), (*image.shape[:2], count), image.steps, image.kind.dtype)


@inline
def _rows_of_features(register_tile: Tile, x_points: View, point: int, first: int, end: int) -> tuple[View, ...]:
    """Return the rows of the GEMM's left matrix: one input feature each, at `point` of every tile.

    They start at feature `first`, and those from `end` on repeat the last feature.
    """
    features = [minimum(first + row, end - 1) for row in range(register_tile.rows)]
    origins = [
        x_points.address((Value.apply("quotient", f, register_tile.lanes), point, 0, f & (register_tile.lanes - 1)))
        for f in features
    ]
    return tuple(View.of(origin, (0,), (register_tile.lanes,), x_points.kind.dtype) for origin in origins)


@inline
def _add_taps(register_tile: Tile, products: View, row: int, column: int, taps: View, is_first: bool) -> None:
    """Transform one vector of products back into nine taps, and add them to `taps`, or store them if `is_first`."""

    def product(i: int, j: int) -> Value:
        return load(products, (F4.patch_size * i + j, row, column), register_tile.lanes, ordered=True)  # type: ignore[no-any-return]

    for y, x, value in transform_2d(transpose_matrix(F4.weights), product):
        store(
            taps,
            (y, x, column),
            where(is_first, value, value + load(taps, (y, x, column), register_tile.lanes)),
            register_tile.lanes,
        )


@device_function
def _add_panel(
    register_tile: Tile, x_points: View, dy_points: View, tiles: int, columns: int, sums: View, is_first: bool
) -> None:
    """Multiply one block of transformed tiles, and add the result to `sums[input, tap y, tap x, column]`.

    `x_points` is (vector of features, point, tile, lane), and `dy_points` is (point, tile, column).
    """
    features, products = sums.shape[0], private(POINTS, register_tile.rows, register_tile.columns)
    for feature in range(0, features, register_tile.rows):
        taps = as_dense(sums, (feature,), 1)
        for point in range(POINTS):
            rows = _rows_of_features(register_tile, x_points, point, feature, features)
            prefetch = Prefetch(as_dense(taps, (point * SUMS_PREFETCH_STRIDE * tiles,), 1), SUMS_PREFETCH_STRIDE)
            product = multiply(
                register_tile, zero_sums(register_tile), rows, at(dy_points, (point,)), tiles, None, (prefetch,)
            )
            store_sums(register_tile, at(products, (point,)), product)
        for row in range(min(register_tile.rows, features - feature)):
            for column in range(0, columns, register_tile.lanes):
                _add_taps(register_tile, products, row, column, at(sums, (feature + row,)), is_first)


@kernel
def sum_tiles(c: Constants, x: View, dy: View, sums: View, padding: Padding, scratch: tuple[View, View]) -> None:
    """Compute partial sums of the gradient, as `sums[part, group, panel, input, tap y, tap x, column]`.

    `x` and `dy` are (group, batch, height, width, feature). The tiles are cut into parts (split-K), each with partial
    sums of its own, and each part into blocks that fit the cache.
    """
    register_tile, (parts, groups, panels), (_, batch, height, width, outputs) = (
        c.register_tile,
        sums.shape[:3],
        dy.shape,
    )
    tile_grid = batch, (height + TILE_SIZE - 1) // TILE_SIZE, (width + TILE_SIZE - 1) // TILE_SIZE
    x_points, dy_points = at(scratch, (item_id(),))
    first, last = share(parts * groups * panels)
    for part_and_group in range(first // panels, (last - 1) // panels + 1):
        part, group = part_and_group // groups, part_and_group % groups
        start, stop = size_of(tile_grid) * part // parts, size_of(tile_grid) * (part + 1) // parts
        blocks = (stop - start + BLOCK_TILES - 1) // BLOCK_TILES
        for block in range(blocks):
            first_tile = start + (stop - start) * block // blocks
            tiles = start + (stop - start) * (block + 1) // blocks - first_tile
            for t in range(tiles):
                image, row, column = unravel(first_tile + t, tile_grid)
                top, left = TILE_SIZE * row - padding.top, TILE_SIZE * column - padding.left
                transform_patch(c.x_transform, at(x, (group, image)), top, left, select(x_points, 2, t), 0)
            for panel in range(max(first - part_and_group * panels, 0), min(last - part_and_group * panels, panels)):
                columns = min(register_tile.columns, outputs - panel * register_tile.columns)
                for t in range(tiles):
                    image, row, column = unravel(first_tile + t, tile_grid)
                    source = _slice_features(at(dy, (group, image)), panel * register_tile.columns, columns)
                    target = split_into_vectors(select(dy_points, 1, t), register_tile.lanes)
                    transform_patch(c.dy_transform, source, TILE_SIZE * row, TILE_SIZE * column, target, 0)
                _add_panel(
                    register_tile, x_points, dy_points, tiles, columns, at(sums, (part, group, panel)), block == 0
                )


def priority(params: Params[WeightsGradient], device: Device) -> int:
    x, dy = params.work.x, params.work.dy
    # In a smaller image no pixel is read by all nine taps, so the accuracy check would have every gradient summed again
    # directly. `FAIR + 1` ranks this variant just below cpu_direct.
    has_interior = min(dy.shape[3:]) >= F4.taps
    return BEST if x.shape[2] >= MIN_INPUTS and F4.tile_count(dy.shape) > 1 and has_interior else FAIR + 1


def plan(params: Params[WeightsGradient], planner: Planner) -> None:
    work, device = params.work, planner.device
    (groups, outputs, inputs, *window), tiles = work.result.shape, F4.tile_count(work.dy.shape)
    register_tile, cores = Tile.fitting(device, inputs, outputs), device.compute_units
    panels, micro_kernel = ceil_div(outputs, register_tile.columns), register_tile.micro_kernel
    # Split the tiles into parts, unless the panels alone keep all cores busy and the partial sums would cost more than
    # having each core transform all of x.
    is_whole = groups * panels % cores == 0 and hint(tiles) < outputs
    parts = min(1 if is_whole else min(cores, ceil_div(hint(tiles), MIN_PART_TILES)), tiles)  # none may be empty
    x, dy = (features_last(with_features_adjacent(each, planner)) for each in (work.x, work.dy))
    sums = planner.scratch((parts, groups, panels, inputs, *window, register_tile.columns), micro_kernel.accumulator)
    workers, vectors = min(cores, parts * groups * panels), ceil_div(inputs, register_tile.lanes)
    # Each point's plane has a spare row, so that the planes fall into different cache sets.
    x_points = planner.scratch((workers, vectors, POINTS, BLOCK_TILES + 1, register_tile.lanes), micro_kernel.a_type)
    dy_points = planner.scratch((workers, POINTS, BLOCK_TILES + 1, register_tile.columns), micro_kernel.b_type)
    scratch = x_points.with_constant_strides(3), dy_points.with_constant_strides(3)
    constants = Constants(
        register_tile=register_tile,
        x_transform=Transform(F4.inputs, register_tile.lanes),
        dy_transform=Transform(transpose_matrix(F4.outputs), register_tile.lanes),
    )
    dispatch, padding = Dispatch(workers, on_cores=True), Padding.of(work.window_axes)
    planner.launch(
        sum_tiles,
        dispatch,
        constants,
        x.with_constant_strides(2),
        dy.with_constant_strides(2),
        sums.with_constant_strides(4),
        padding,
        scratch,
    )
    # The transforms mix a whole patch into each tap, so a NaN or a huge value on the image's border can spoil taps that
    # never read it. This detects such groups and recomputes them directly.
    repair(x, dy, padding, sums, register_tile, planner)

    def finish(first: int, count: int, width: int) -> None:
        """Add up the parts of `count` panels of `width` outputs each, and run the epilogue on them."""
        stores = work.result.viewed(
            lambda t: t.narrow(1, first * register_tile.columns, count * width).split(1, (count, width))
        )
        part_axis, group_axis, panel_axis, input_axis, tap_y_axis, tap_x_axis, column_axis = range(sums.rank)
        as_weights = group_axis, panel_axis, column_axis, input_axis, tap_y_axis, tap_x_axis
        in_panels = sums.narrow(panel_axis, first, count).narrow(column_axis, 0, width)
        terms = [lift(in_panels.narrow(part_axis, part, 1).transpose(as_weights)) for part in range(parts)]
        planner.include(stores.replaced({SUM: sum(terms[1:], terms[0])}), elementwise.VARIANTS)

    whole_panels, rest = divmod(outputs, register_tile.columns)
    finish(0, whole_panels, register_tile.columns)
    finish(whole_panels, panels - whole_panels, rest)


VARIANT = Variant("cpu_winograd_4x4", ON_CPU, plan, priority, validate_3x3)
