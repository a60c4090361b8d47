"""Dot products along the depth, for few rows against weights as users store them: nothing has to be transposed."""

from typing import Any

from dpprims.kernels.language import (
    Index,
    View,
    at,
    device_function,
    inline,
    kernel,
    load,
    prefetch,
    run,
    share,
    size_of,
    transposed,
    unravel,
)
from dpprims.kernels.language.tile import Sums, Tile, rows_of, zero_sums
from dpprims.kernels.language.vectors import fold_lanes
from dpprims.kernels.matmul.matrices import Axes, Epilogue, matrix, sizes
from dpprims.selector import (
    BEST,
    FAIR,
    ON_CPU,
    Constants,
    Device,
    DType,
    Params,
    Planner,
    Product,
    Variant,
    ceil_div,
    core_each,
)
from dpprims.selector.expression import fma

COLUMNS = 4


@inline
def _add_products(tile: Tile, sums: Sums, rows: Any, columns: Any, k: int, count: int | None = None) -> Sums:
    weights, previous = [load(column, (k,), tile.lanes, count) for column in columns], iter(sums)
    return tuple(
        fma(x, w, next(previous)) for x in (load(row, (k,), tile.lanes, count) for row in rows) for w in weights
    )


@inline
def _fetch(columns: Any, k: int) -> None:
    for column in columns:
        prefetch(column, (k,))


@inline
def _finish(c: Constants, sums: Sums, operands: Any, row: int, height: int, column: int, count: int) -> None:
    for number in range(c.tile.rows):
        results = fold_lanes("add", sums[number * COLUMNS : (number + 1) * COLUMNS])
        _finish_row(c, operands, results, row + number, height, column, count)


@device_function
def _finish_row(c: Constants, operands: Any, sums: Any, row: int, height: int, column: int, count: int) -> None:
    if row < height:
        run(c.epilogue, operands, (row, column), (sums,), c.tile.vectors, count)


@kernel
def multiply_rows(c: Constants, a: View, b: View, operands: Any, blocks: Index) -> None:
    tile = c.tile
    height, depth, width = a.shape[-2], a.shape[-1], b.shape[-1]
    whole = depth // tile.lanes * tile.lanes
    first, last = share(size_of(blocks))
    for number in range(first, last):
        index = unravel(number, blocks)
        weights, column = transposed(at(b, index[:-1])), index[-1] * COLUMNS
        columns = rows_of(weights, (width,), column, width, tile.vectors)
        following = rows_of(weights, (width,), column + COLUMNS, width, tile.vectors)
        for row in range(0, height, tile.rows):
            rows, sums = rows_of(at(a, index[:-1]), (height,), row, height, tile.rows), zero_sums(tile)
            for k in range(0, whole, tile.lanes):
                _fetch(following, k)
                sums = _add_products(tile, sums, rows, columns, k)
            if whole < depth:
                sums = _add_products(tile, sums, rows, columns, whole, depth - whole)
            _finish(c, sums, at(operands, index[:-1]), row, height, column, width - column)


def validate(params: Params[Product], device: Device) -> str | None:
    b = params.work.b.merged(Axes.of(params.work).of_b)
    return None if b and b.strides[-2] == 1 else "needs the second matrix to be contiguous along the summed axis"


def priority(params: Params[Product], device: Device) -> int:
    height, width, depth = sizes(params.work)
    few = width <= COLUMNS or (height <= 32 and not params.work.b.packed)
    return BEST if few and depth >= 8 * height * (width > COLUMNS) + 32 else FAIR


def plan(params: Params[Product], planner: Planner) -> None:
    product, device = params.work, planner.device
    height, width, _ = sizes(product)
    axes = Axes.of(product)
    a, b = (
        matrix(product.a, axes.of_a, planner, lambda view: view.dtype == DType.FLOAT32 and view.strides[-1] == 1),
        product.b.merged(axes.of_b),
    )
    epilogue = Epilogue(product, axes, planner)
    tile = Tile(min(height if height < 3 else 4, device.registers // 8) or 1, COLUMNS, device.lanes)
    blocks = (*a.shape[:-2], ceil_div(width, COLUMNS))
    dispatch = core_each(device, size_of(blocks), product.size // 16 + product.nbytes)
    planner.launch(
        multiply_rows, dispatch, Constants(tile=tile, epilogue=epilogue.program), a, b, epilogue.operands, blocks
    )
    epilogue.finish()


VARIANT = Variant("cpu_dot", ON_CPU, plan, priority, validate)
