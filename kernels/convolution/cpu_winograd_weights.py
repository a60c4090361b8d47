"""The gradient of 3x3 weights by Winograd: G' [sum over tiles of (A' dy A) * (B x B')] G.

For each point this is a matrix product whose depth is the Winograd tiles. A core transforms a block of tiles, and
transforms each register tile's products back into nine taps while they are in cache.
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
from dpprims.selector.window import WeightsGradient

TILE_SIZE, POINTS = F4.tile_size, F4.points
BLOCK_TILES = 48  # one panel of their transformed dy fills half a core's cache
MIN_PART_TILES = 8  # fewer do not pay for a further set of partial sums
MIN_INPUTS = 3  # with fewer features, the direct product is faster
SUMS_PREFETCH_STRIDE = 2  # over all the points of a full block, this covers one register tile's nine taps


@inline
def _slice_features(image: View, first: int, count: int) -> View:
    return View.of(image.address((0, 0, first)), (*image.shape[:2], count), image.steps, image.kind.dtype)


@inline
def _rows_of_features(tile: Tile, inputs: View, point: int, first: int, end: int) -> tuple[View, ...]:
    """For each feature from `first` on, its values at one point of every tile. Those past `end` repeat the last."""
    features = [minimum(first + row, end - 1) for row in range(tile.rows)]
    origins = [
        inputs.address((Value.apply("quotient", f, tile.lanes), point, 0, f & (tile.lanes - 1))) for f in features
    ]
    return tuple(View.of(origin, (0,), (tile.lanes,), inputs.kind.dtype) for origin in origins)


@inline
def _add_taps(tile: Tile, products: View, row: int, column: int, taps: View, is_first: bool) -> None:
    def product(i: int, j: int) -> Value:
        return load(products, (F4.patch_size * i + j, row, column), tile.lanes, ordered=True)  # type: ignore[no-any-return]

    for y, x, value in transform_2d(transpose_matrix(F4.weights), product):
        store(taps, (y, x, column), where(is_first, value, value + load(taps, (y, x, column), tile.lanes)), tile.lanes)


@device_function
def _add_panel(tile: Tile, inputs: View, gradients: View, tiles: int, columns: int, sums: View, is_first: bool) -> None:
    """Add one block of `tiles` transformed tiles to `sums[input, y, x, column]`."""
    features, products = sums.shape[0], private(POINTS, tile.rows, tile.columns)
    for feature in range(0, features, tile.rows):
        taps = as_dense(sums, (feature,), 1)
        for point in range(POINTS):
            rows = _rows_of_features(tile, inputs, point, feature, features)
            prefetch = Prefetch(as_dense(taps, (point * SUMS_PREFETCH_STRIDE * tiles,), 1), SUMS_PREFETCH_STRIDE)
            product = multiply(tile, zero_sums(tile), rows, at(gradients, (point,)), tiles, None, (prefetch,))
            store_sums(tile, at(products, (point,)), product)
        for row in range(min(tile.rows, features - feature)):
            for column in range(0, columns, tile.lanes):
                _add_taps(tile, products, row, column, at(sums, (feature + row,)), is_first)


@kernel
def sum_tiles(c: Constants, x: View, dy: View, sums: View, padding: Padding, scratch: tuple[View, View]) -> None:
    """`x` and `dy` are (group, batch, y, x, feature), and `sums` is (part, group, panel, input, y, x, column).

    The tiles are cut into parts, each with partial sums of its own, and each part into blocks that fit the cache.
    """
    tile, (parts, groups, panels), (_, batch, height, width, outputs) = c.register_tile, sums.shape[:3], dy.shape
    tile_grid = batch, (height + TILE_SIZE - 1) // TILE_SIZE, (width + TILE_SIZE - 1) // TILE_SIZE
    inputs, gradients = at(scratch, (item_id(),))
    first, last = share(parts * groups * panels)
    for number in range(first // panels, (last - 1) // panels + 1):
        part, group = number // groups, number % groups
        start, stop = size_of(tile_grid) * part // parts, size_of(tile_grid) * (part + 1) // parts
        blocks = (stop - start + BLOCK_TILES - 1) // BLOCK_TILES
        for block in range(blocks):
            first_tile = start + (stop - start) * block // blocks
            tiles = start + (stop - start) * (block + 1) // blocks - first_tile
            for t in range(tiles):
                image, row, column = unravel(first_tile + t, tile_grid)
                top, left = TILE_SIZE * row - padding.top, TILE_SIZE * column - padding.left
                transform_patch(c.x_transform, at(x, (group, image)), top, left, select(inputs, 2, t))
            for panel in range(max(first - number * panels, 0), min(last - number * panels, panels)):
                columns = min(tile.columns, outputs - panel * tile.columns)
                for t in range(tiles):
                    image, row, column = unravel(first_tile + t, tile_grid)
                    source = _slice_features(at(dy, (group, image)), panel * tile.columns, columns)
                    target = split_into_vectors(select(gradients, 1, t), tile.lanes)
                    transform_patch(c.dy_transform, source, TILE_SIZE * row, TILE_SIZE * column, target)
                _add_panel(tile, inputs, gradients, tiles, columns, at(sums, (part, group, panel)), block == 0)


def priority(params: Params[WeightsGradient], device: Device) -> int:
    x, dy = params.work.x, params.work.dy
    has_interior = min(dy.shape[3:]) >= F4.taps  # or else every gradient would be repaired
    return BEST if x.shape[2] >= MIN_INPUTS and F4.tile_count(dy.shape) > 1 and has_interior else FAIR + 1


def plan(params: Params[WeightsGradient], planner: Planner) -> None:
    work, device = params.work, planner.device
    (groups, outputs, inputs, *window), tiles = work.result.shape, F4.tile_count(work.dy.shape)
    tile, cores = Tile.fitting(device, inputs, outputs), device.compute_units
    panels, types = ceil_div(outputs, tile.columns), tile.micro_kernel
    # The cores share out the tiles, unless their partial sums would cost more than each of them transforming all of x.
    parts = 1 if groups * panels % cores == 0 and tiles < outputs else min(cores, ceil_div(tiles, MIN_PART_TILES))
    x, dy = (features_last(with_features_adjacent(each, planner)) for each in (work.x, work.dy))
    sums = planner.scratch((parts, groups, panels, inputs, *window, tile.columns), types.accumulator)
    workers, vectors = min(cores, parts * groups * panels), ceil_div(inputs, tile.lanes)
    # Each point's plane has a spare row, so that the planes fall into different cache sets.
    scratch = (
        planner.scratch((workers, vectors, POINTS, BLOCK_TILES + 1, tile.lanes), types.a_type).with_constant_strides(3),
        planner.scratch((workers, POINTS, BLOCK_TILES + 1, tile.columns), types.b_type).with_constant_strides(3),
    )
    constants = Constants(
        register_tile=tile,
        x_transform=Transform(F4.inputs, tile.lanes),
        dy_transform=Transform(transpose_matrix(F4.outputs), tile.lanes),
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
    repair(x, dy, padding, sums, tile, planner)

    def finish(first: int, count: int, width: int) -> None:
        """Add up the parts of `count` panels of `width` outputs each, and run the epilogue on them."""
        stores = work.result.viewed(lambda t: t.narrow(1, first * tile.columns, count * width).split(1, (count, width)))
        in_panels = sums.narrow(2, first, count).narrow(6, 0, width)
        terms = [lift(in_panels.narrow(0, part, 1).transpose((1, 2, 6, 3, 4, 5))) for part in range(parts)]
        planner.include(stores.replaced({SUM: sum(terms[1:], terms[0])}), elementwise.VARIANTS)

    whole_panels, rest = divmod(outputs, tile.columns)
    finish(0, whole_panels, tile.columns)
    finish(whole_panels, panels - whole_panels, rest)


VARIANT = Variant("cpu_winograd_4x4", ON_CPU, plan, priority, validate_3x3)
