"""The kernel of a Winograd convolution, which does all three stages in one launch.

A core transforms a block of Winograd tiles into its own scratch. For each point, those tiles are the rows of a matrix
product with a panel of the transformed weights. The products are transformed back straight into the epilogue.
"""

from typing import NamedTuple

from dpprims.kernels.convolution.channels_last import ImageShape
from dpprims.kernels.convolution.padding import Padding
from dpprims.kernels.convolution.winograd import split_into_vectors, transform_2d, transform_patch
from dpprims.kernels.convolution.winograd_int16 import clear_last_features, scale_points, unscaled
from dpprims.kernels.convolution.winograd_repair import Patch, measure_windows, repair_outputs
from dpprims.kernels.language import (
    Index,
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
    private,
    run,
    select,
    share,
    shifted,
    size_of,
    store,
    unravel,
)
from dpprims.kernels.language.micro_kernel import Sums
from dpprims.kernels.language.tile import (
    Prefetch,
    multiply,
    prefetch_two_lines,
    rows_of,
    store_sums,
    zero_sums,
)
from dpprims.selector import Constants


class Task(NamedTuple):
    """One block of Winograd tiles times one panel of the weights."""

    group: int
    panel: int
    tile_grid: Index  # the sizes (batch, down, across) over which the tiles are numbered
    first_tile: int
    tiles: int  # the number of Winograd tiles in the block


class Originals(NamedTuple):
    """The untransformed inputs and weights, from which outputs are recomputed where Winograd is not accurate."""

    x: View
    taps: View
    padding: Padding
    records: View  # for each tile, the magnitudes that `measure_windows` stored


Scaling = tuple[View, View] | tuple[()]  # for int16, scratch for one tile's float points, and `scales[tile, point]`


@device_function
def task_at(c: Constants, number: int, groups: int, blocks: int, panels: int, shape: ImageShape) -> Task:
    """Tasks are numbered by group, block of tiles and panel. A block is a multiple of the register tile's rows."""
    size, rows = c.scheme.tile_size, c.register_tile.rows
    tile_grid = shape.batch, (shape.height + size - 1) // size, (shape.width + size - 1) // size
    register_tiles = (size_of(tile_grid) + rows - 1) // rows
    group, block, panel = unravel(number, (groups, blocks, panels))
    first_tile = register_tiles * block // blocks * rows
    tiles = min(register_tiles * (block + 1) // blocks * rows, size_of(tile_grid)) - first_tile
    return Task(group, panel, tile_grid, first_tile, tiles)


@inline
def _transform_tile(c: Constants, patch: Patch, t: int, x_points: View, scaling: Scaling) -> None:
    target = select(x_points, 1, t)
    if not scaling:
        return transform_patch(c.transform, *patch, split_into_vectors(target, c.register_tile.lanes), 0)
    floats, scales = scaling
    clear_last_features(c, floats)
    transform_patch(c.transform, *patch, split_into_vectors(floats, c.register_tile.lanes), 0)
    scale_points(c, floats, target, at(scales, (t,)))


@device_function
def _transform_inputs(
    c: Constants, task: Task, x: View, padding: Padding, x_points: View, records: View, scaling: Scaling
) -> None:
    """Transform the task's patches into `x_points[point, tile, feature]`, and record their magnitudes."""
    size = c.scheme.tile_size
    for t in range(task.tiles):
        image, row, column = unravel(task.first_tile + t, task.tile_grid)
        patch = Patch(at(x, (task.group, image)), row * size - padding.top, column * size - padding.left)
        _transform_tile(c, patch, t, x_points, scaling)
        # This comes second because the transform hides the cache misses behind its arithmetic, and this would not.
        measure_windows(c, patch, at(records, (t,)))


@inline
def _image_prefetches(c: Constants, task: Task, x: View, y: View, tile: int, row: int) -> tuple[Prefetch, ...]:
    """Return the prefetches for one row of a tile's inputs, and for this panel's share of one row of its outputs."""
    if not c.output_prefetch_stride:
        return ()
    (image, down, across), size = unravel(tile, task.tile_grid), c.scheme.tile_size
    corner = task.group, image, down * size + row, across * size
    outputs = as_dense(as_dense(y, corner, 1), (task.panel * size * c.register_tile.columns,), 1)
    of_inputs = Prefetch(as_dense(x, corner, 1), size * c.register_tile.micro_kernel.depth_per_word)
    return of_inputs, Prefetch(outputs, c.output_prefetch_stride)


@inline
def _as_products(c: Constants, sums: Sums, scaling: Scaling, point: int, t: int, b: View) -> Sums:
    if not scaling:
        return sums
    return unscaled(c.register_tile, sums, select(shifted(scaling[1], (t,)), 1, point), at(b, (b.shape[0] - 1,)))


@device_function
def multiply_points(
    c: Constants,
    task: Task,
    x: View,
    y: View,
    weights: View,
    depth: int,
    prefetch_stride: int,
    x_points: View,
    products: View,
    scaling: Scaling,
) -> None:
    """Run one GEMM for each point, over `depth` words, from `x_points` and `weights` into `products`.

    Meanwhile, prefetch the next point's weights, and the parts of the input `x` and output `y` under the next block.
    """
    register_tile, rows = c.register_tile, c.register_tile.rows
    for point in range(c.scheme.points):
        b = at(weights, (task.group, task.panel, point))
        next_b = as_dense(weights, (task.group, task.panel, point + 1), 1)
        for t in range(0, task.tiles, rows):
            a = rows_of(at(x_points, (point,)), (task.tiles,), t, task.tiles, rows)
            of_weights = prefetch_two_lines(next_b, t // rows * depth * prefetch_stride, prefetch_stride)
            of_images = _image_prefetches(c, task, x, y, task.first_tile + task.tiles + t + point % rows, point // rows)
            sums = multiply(register_tile, zero_sums(register_tile), a, b, depth, None, of_weights + of_images)
            results = _as_products(c, sums, scaling, point, t, b)
            store_sums(register_tile, as_dense(products, (point, t), rows, register_tile.columns), results)


@inline
def _transform_output_vector(c: Constants, products: View, column: int, pixels: View) -> None:
    lanes = c.register_tile.lanes

    def product(i: int, j: int) -> Value:
        return load(products, (i * c.scheme.patch_size + j, column), lanes, ordered=True)  # type: ignore[no-any-return]

    for y, x, value in transform_2d(c.scheme.outputs, product):
        store(pixels, (y, x, column), value, lanes)


@device_function
def finish_tile(c: Constants, pixels: View, operands: KernelOperands, height: int, width: int, outputs: int) -> None:
    """Run the epilogue on one tile's `pixels`, each of `outputs` features.

    `operands` are (y, x, output) from the tile's corner, and `height` and `width` reach to the image's edges.
    """
    size, lanes, columns = c.scheme.tile_size, c.register_tile.lanes, c.register_tile.columns
    for y in range(min(height, size)):
        for x in range(min(width, size)):
            if outputs == columns:
                for column in range(0, columns, lanes):
                    run(c.epilogue, operands, (y, x, column), (load(pixels, (y, x, column), lanes),), lanes)
            else:
                for column in range(0, outputs, lanes):
                    sums = load(pixels, (y, x, column), lanes)
                    run(c.epilogue, operands, (y, x, column), (sums,), lanes, outputs - column)


@device_function
def _transform_outputs(
    c: Constants, task: Task, products: View, operands: KernelOperands, shape: ImageShape, originals: Originals
) -> None:
    """Transform each tile's products back into pixels, repair the inaccurate ones, and run the epilogue."""
    size, first_output = c.scheme.tile_size, task.panel * c.register_tile.columns
    pixels = private(c.scheme.tile_size, c.scheme.tile_size, c.register_tile.columns)
    taps, padding = shifted(at(originals.taps, (task.group,)), (0, 0, 0, first_output)), originals.padding
    for t in range(task.tiles):
        image, row, column = unravel(task.first_tile + t, task.tile_grid)
        top, left, outputs = row * size, column * size, min(c.register_tile.columns, shape.features - first_output)
        height, width = shape.height - top, shape.width - left
        for first in range(0, outputs, c.register_tile.lanes):
            _transform_output_vector(c, select(products, 1, t), first, pixels)
        patch = Patch(at(originals.x, (task.group, image)), top - padding.top, left - padding.left)
        repair_outputs(c, patch, at(originals.records, (t,)), taps, height, width, pixels)
        corner = shifted(at(operands, (task.group, image)), (top, left, first_output))
        finish_tile(c, pixels, corner, height, width, outputs)


@kernel
def convolve_tiles(
    c: Constants,
    x: View,
    weights: View,
    operands: KernelOperands,
    groups: int,
    shape: ImageShape,
    padding: Padding,
    blocks: int,
    prefetch_stride: int,
    scratch: tuple[View, View, View],
    taps: View,
    scaling: Scaling,
) -> None:
    """Run this core's share of the tasks.

    `x` and `operands` are (group, batch, height, width, feature). `weights` is (group, panel, point, input, column),
    and `taps` is the weights before their transform, as (group, tap y, tap x, input, output). `shape` is that of one
    group's result. Its Winograd tiles are cut into `blocks` blocks.
    """
    panels, members, own_scaling = (
        weights.shape[1],
        c.register_tile.micro_kernel.depth_per_word,
        at(scaling, (item_id(),)),
    )
    depth = (x.shape[-1] + members - 1) // members
    x_points, products, records = at(scratch, (item_id(),))  # the first two are (point, tile, feature)
    first, last = share(groups * blocks * panels)
    for number in range(first, last):
        task = task_at(c, number, groups, blocks, panels, shape)
        if task.panel == 0 or number == first:
            _transform_inputs(c, task, x, padding, x_points, records, own_scaling)
        multiply_points(c, task, x, operands[0], weights, depth, prefetch_stride, x_points, products, own_scaling)
        _transform_outputs(c, task, products, operands, shape, Originals(x, taps, padding, records))
