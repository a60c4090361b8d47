"""A product as dot products along K, for an A of few rows and a B that is contiguous along K.

That is how users store the weights of a fully connected layer, so nothing has to be transposed.
"""

from dpprims.kernels.language import (
    Index,
    KernelOperands,
    Value,
    View,
    at,
    device_function,
    inline,
    kernel,
    load,
    run,
    share,
    size_of,
    unravel,
)
from dpprims.kernels.language.micro_kernel import FLOAT32_FMA, Sums
from dpprims.kernels.language.tile import Tile, rows_of, zero_sums
from dpprims.kernels.language.vectors import reduce_lanes
from dpprims.kernels.matmul.balance import is_unbalanced
from dpprims.kernels.matmul.matrices import Axes, Epilogue, Sizes, as_matrix, cost_in_bytes, is_constant
from dpprims.kernels.matmul.prologue import FactorOperands, Matrix, prefetch_factor, read_factor, transposed_factor
from dpprims.selector import (
    BEST,
    FAIR,
    FLOATS_ON_CPU,
    Constants,
    Device,
    Params,
    Planner,
    Product,
    Variant,
    ceil_div,
    core_each,
)
from dpprims.selector.sizes import hint

COLUMNS = 4  # result columns in one tile; each element is accumulated as a whole vector of partial sums
MAX_TILE_ROWS = 4
MAX_ROWS = 32  # with more, packing B for the tiled kernel pays
MIN_DEPTH, MIN_DEPTH_PER_ROW = 32, 8  # below these, adding up the lanes of each accumulator costs too much


@inline
def _add_products(
    c: Constants, sums: Sums, rows: tuple[View, ...], columns: tuple[FactorOperands, ...], k: int, count: int | None
) -> Sums:
    b_vectors = [read_factor(c.prologue, column, (k,), c.tile.lanes, count) for column in columns]
    a_vectors, previous = (load(row, (k,), c.tile.lanes, count) for row in rows), iter(sums)
    return tuple(c.tile.micro_kernel.multiply_add(a, b, next(previous)) for a in a_vectors for b in b_vectors)


@inline
def _prefetch_columns(columns: tuple[FactorOperands, ...], k: int) -> None:
    for column in columns:
        prefetch_factor(column, (k,))


@inline
def _finish(c: Constants, sums: Sums, operands: KernelOperands, row: int, column: int, sizes: Sizes) -> None:
    """Add up the lanes of each accumulator, and run the epilogue on each row of the tile."""
    for number in range(c.tile.rows):
        results = reduce_lanes("add", sums[number * COLUMNS : (number + 1) * COLUMNS])
        _finish_row(c, results, operands, row + number, column, sizes)


@device_function
def _finish_row(c: Constants, sums: Value, operands: KernelOperands, row: int, column: int, sizes: Sizes) -> None:
    if row < sizes.height:
        run(c.epilogue, operands, (row, column), (sums,), c.tile.vectors, sizes.width - column)


@kernel
def multiply_rows(
    c: Constants, a: View, b: FactorOperands, operands: KernelOperands, sizes: Sizes, grid: Index
) -> None:
    """Multiply all rows of A by `COLUMNS` columns of B in each task. `grid` is (*batch, tiles across)."""
    tile, (height, width, depth) = c.tile, sizes
    unmasked = depth // tile.lanes * tile.lanes
    first, last = share(size_of(grid))
    for number in range(first, last):
        index = unravel(number, grid)
        weights, column = transposed_factor(at(b, index[:-1])), index[-1] * COLUMNS
        columns = rows_of(weights, (width,), column, width, tile.vectors)
        next_columns = rows_of(weights, (width,), column + COLUMNS, width, tile.vectors)
        for row in range(0, height, tile.rows):
            rows, sums = rows_of(at(a, index[:-1]), (height,), row, height, tile.rows), zero_sums(tile)
            for k in range(0, unmasked, tile.lanes):
                _prefetch_columns(next_columns, k)
                sums = _add_products(c, sums, rows, columns, k, None)
            if unmasked < depth:
                sums = _add_products(c, sums, rows, columns, unmasked, depth - unmasked)
            _finish(c, sums, at(operands, index[:-1]), row, column, sizes)


def validate(params: Params[Product], device: Device) -> str | None:
    b = Matrix.viewing(params.work.b, Axes.of(params.work).of_b)
    return None if b and b.lead.strides[-2] == 1 else "needs the second matrix to be contiguous along the summed axis"


def _is_too_narrow_for_tiles(product: Product, device: Device) -> bool:
    """Return whether cpu_tile would leave many cores idle: with so few rows, it has only one task for each panel."""
    height, width, _ = Sizes.of(product)
    matrices = size_of(product.sizes(sum(Axes.of(product).batch, ())))
    panels = matrices * ceil_div(width, Tile.fitting(device, height, width).columns)
    cores = core_each(device, device.compute_units, cost_in_bytes(product)).groups
    return height <= MAX_TILE_ROWS and is_unbalanced(panels, cores)


def priority(params: Params[Product], device: Device) -> int:
    """Rank above cpu_tile for long dot products with few rows or columns, and otherwise below it."""
    height, width, depth = Sizes.of(params.work)
    if width <= COLUMNS:
        return BEST if depth >= MIN_DEPTH else FAIR
    # Constant weights are packed only once, and the tiled kernel reads packed weights faster.
    has_few_rows = _is_too_narrow_for_tiles(params.work, device) if is_constant(params.work.b) else height <= MAX_ROWS
    return BEST if has_few_rows and depth >= MIN_DEPTH_PER_ROW * height + MIN_DEPTH else FAIR


def plan(params: Params[Product], planner: Planner) -> None:
    product, device = params.work, planner.device
    sizes, axes = Sizes.of(product), Axes.of(product)
    # Every task reads all of A, so an expression there is computed once, beforehand.
    a = as_matrix(
        product.a, axes.of_a, planner, lambda view: view.dtype == FLOAT32_FMA.a_type and view.strides[-1] == 1
    )
    b, epilogue = Matrix.viewing(product.b, axes.of_b), Epilogue(product, axes, planner)
    assert b is not None
    # The accumulators take up to half of the registers. Three rows use the four-row kernel, to save a compile.
    height = hint(sizes.height)
    rows = min(max(height, 1) if height < 3 else MAX_TILE_ROWS, device.registers // 2 // COLUMNS)
    constants = Constants(tile=Tile(rows, COLUMNS, device.lanes), prologue=b.prologue, epilogue=epilogue.program)
    grid = (*a.shape[:-2], ceil_div(sizes.width, COLUMNS))
    dispatch = core_each(device, size_of(grid), cost_in_bytes(product))
    planner.launch(multiply_rows, dispatch, constants, a, b.argument, epilogue.operands, sizes, grid)
    epilogue.finish()


VARIANT = Variant("cpu_dot", FLOATS_ON_CPU, plan, priority, validate)
