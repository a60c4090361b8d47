"""The register tile over blocks of B that stay in a core's cache, while the rows of A stream past."""

from typing import Any

from dpprims.kernels.language import (
    Index,
    Value,
    View,
    at,
    carved,
    device_function,
    inline,
    item_id,
    kernel,
    load,
    run,
    share,
    shifted,
    size_of,
    unravel,
)
from dpprims.kernels.language.tile import Tile, load_sums, multiply, rows_of, store_sums, zero_sums
from dpprims.kernels.matmul import panels
from dpprims.kernels.matmul.matrices import Axes, Epilogue, facing_result, has_unit_stride, is_row_major_float32, matrix, sizes
from dpprims.selector import ON_CPU, Constants, Dispatch, Params, Planner, Product, Variant, ceil_div, core_each, round_up
from dpprims.selector.tensor import ITEM_SIZES

# Where a tile finds B.
PACKED, COPIED, IN_PLACE = range(3)
MAX_ROWS = 1536  # of a block, which bounds the scratch for its unfinished sums


@inline
def _block_of_b(c: Constants, b: View, mine: View, k: int, depth: int, panel: int, columns: int) -> View:
    """As (panel, depth, column)."""
    if c.source == PACKED:
        return shifted(b, (panel, k))  # type: ignore[no-any-return]
    block = shifted(b, (k, panel * c.tile.columns))
    if c.source == COPIED:
        panels.pack(c.tile, block, mine, depth, columns)
        return mine
    return View.of(block.origin, (0, *block.shape), (c.tile.columns, *block.steps), block.kind.dtype)


@inline
def _width(c: Constants, columns: int) -> int | None:
    return columns if c.source == IN_PLACE else None


@inline
def _following(c: Constants, block: View, depth: int, columns: int) -> View:
    """The memory after a block of packed panels, which is the next block."""
    if c.source != PACKED:
        return carved(block, (), 1)
    return carved(block, (Value.apply("quotient", columns - 1, c.tile.columns), depth), 1)


@device_function
def finish_tile(c: Constants, operands: Any, sums: View, top: int, rows: int, left: int, columns: int) -> None:
    for row in range(rows):
        line = at(operands, (top + row,))
        for column in range(0, columns, c.tile.lanes):
            given = (load(sums, (row, column), c.tile.lanes),)
            run(c.epilogue, line, (left + column,), given, c.tile.lanes, columns - column)


@kernel
def multiply_blocks(
    c: Constants, a: View, b: View, operands: Any, blocks: Index, width: int, step: int, pace: int, scratch: Any
) -> None:
    tile = c.tile
    height, full_depth = a.shape[-2], a.shape[-1]
    tiles_down, tiles_across = (height + tile.rows - 1) // tile.rows, (width + tile.columns - 1) // tile.columns
    unfinished, copied = at(scratch, (item_id(),))
    spacing = tile.rows * tile.columns if full_depth > step else 0
    first, last = share(size_of(blocks))
    for number in range(first, last):
        index = unravel(number, blocks)
        top = tiles_down * index[-2] // blocks[-2] * tile.rows
        bottom = min(tiles_down * (index[-2] + 1) // blocks[-2] * tile.rows, height)
        panel = tiles_across * index[-1] // blocks[-1]
        left = panel * tile.columns
        columns = min(tiles_across * (index[-1] + 1) // blocks[-1] * tile.columns, width) - left
        my_a, my_b, mine = at(a, index[:-2]), at(b, index[:-2]), at(operands, index[:-2])
        for k in range(0, max(full_depth, 1), step):
            depth = min(step, full_depth - k)
            block = _block_of_b(c, my_b, copied, k, depth, panel, columns)
            ahead, place = _following(c, block, depth, columns), 0
            for row in range(top, bottom, tile.rows):
                rows = rows_of(shifted(my_a, (0, k)), row, bottom, tile.rows)
                for column in range(0, columns, tile.columns):
                    kept = carved(unfinished, (place,), tile.rows, tile.columns)
                    sums = load_sums(tile, kept) if k else zero_sums(tile)
                    my_panel = at(block, (column // tile.columns,))
                    sums = multiply(tile, sums, rows, my_panel, depth, _width(c, columns - column), ahead, pace)
                    store_sums(tile, kept, sums)
                    if k + step >= full_depth:
                        count = min(tile.columns, columns - column)
                        finish_tile(c, mine, kept, row, min(tile.rows, bottom - row), left + column, count)
                    ahead, place = shifted(ahead, (depth * pace,)), place + spacing


def plan(params: Params[Product], planner: Planner, depth_step: int = 0) -> None:
    product, device = facing_result(params.work), planner.device
    height, width, depth = sizes(product)
    axes, tile = Axes.of(product), Tile.fitting(device, height, width)
    a = matrix(product.a, axes.of_a, planner, is_row_major_float32)
    b = matrix(product.b, axes.of_b, planner, lambda view: has_unit_stride(view, -1) or has_unit_stride(view, -2))
    epilogue = Epilogue(product, axes, planner)
    batch = a.shape[:-2]
    down, across = ceil_div(height, tile.rows), ceil_div(width, tile.columns)
    if down * across * size_of(batch) == 0:
        return

    room = device.cache_bytes // 4 // 4  # floats in a block of B; the next block and A's rows need room too
    if b.packed and not batch:
        source, step, b = PACKED, room // tile.columns, panels.packed(b, tile, planner)
    elif not has_unit_stride(b, -1):
        source, step = COPIED, room // tile.columns
    elif depth * width <= room // 8:
        source, step = IN_PLACE, max(depth, 1)
    else:
        source, step = (IN_PLACE, 16) if down == 1 else (COPIED, 256)
    step = round_up(ceil_div(max(depth, 1), ceil_div(max(depth, 1), depth_step or step)), tile.lanes)
    most_panels = 1 if source == PACKED and depth > step else max(room // (step * tile.columns), 1)

    cores = core_each(device, device.compute_units, product.size // 16 + product.nbytes).groups
    blocks = (*batch, *_cut(size_of(batch), down, across, ceil_div(height, MAX_ROWS), ceil_div(across, most_panels), cores))
    block_rows, block_panels = ceil_div(down, blocks[-2]), ceil_div(across, blocks[-1])
    workers = min(cores, size_of(blocks))
    scratch = (
        planner.scratch((workers, (block_rows * block_panels if depth > step else 1) * tile.rows * tile.columns)),
        planner.scratch((workers, block_panels, step, tile.columns) if source == COPIED else (workers, 1)),
    )
    pace = min(ceil_div(tile.columns, block_rows), 64 // ITEM_SIZES[b.dtype]) if source == PACKED else 0
    constants = Constants(tile=tile, source=source, epilogue=epilogue.program)
    dispatch = Dispatch(workers)
    planner.launch(multiply_blocks, dispatch, constants, a, b, epilogue.operands, blocks, width, step, pace, scratch)
    epilogue.finish()


def _cut(batch: int, down: int, across: int, least_down: int, least_across: int, cores: int) -> tuple[int, int]:
    """How many blocks to make down and across, so that the cores get equal shares. Cuts across share nothing of B."""
    if batch % cores == 0 or batch > 8 * cores:
        return least_down, least_across
    if across >= 0.95 * round_up(across, cores) and (least_across > 1 or down < 4 * across * cores) or down < cores:
        return least_down, min(round_up(least_across, cores), across)
    return min(round_up(least_down, cores), down), least_across


VARIANT = Variant("cpu_tile", ON_CPU, plan, tunables={"depth_step": (128, 256, 512)})
