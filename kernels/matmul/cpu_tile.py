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
    share,
    shifted,
    size_of,
    unravel,
)
from dpprims.kernels.language.tile import (
    LINE,
    Tile,
    fetch_results,
    finish_tile,
    load_sums,
    multiply,
    rows_of,
    store_sums,
    zero_sums,
)
from dpprims.kernels.matmul import panels
from dpprims.kernels.matmul.matrices import (
    Axes,
    Epilogue,
    facing_result,
    has_unit_stride,
    is_row_major_float32,
    matrix,
    sizes,
)
from dpprims.selector import ON_CPU, Constants, Params, Planner, Product, Variant, ceil_div, core_each, round_up

# Where a tile finds B.
PACKED, COPIED, IN_PLACE = range(3)
MAX_TILES = 256  # down a block, which bounds the scratch for its unfinished sums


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


@kernel
def multiply_blocks(
    c: Constants, a: View, b: View, operands: Any, width: int, strips: int, step: int, pace: int, scratch: Any
) -> None:
    """The columns are cut into `strips`. Taken strip by strip and row by row, the tiles are shared out evenly."""
    tile, batch, height = c.tile, a.shape[:-2], a.shape[-2]
    down, across = (height + tile.rows - 1) // tile.rows, (width + tile.columns - 1) // tile.columns
    first, last = share(size_of(batch) * across * down)
    for number in range(first // (across * down) * strips, ((last - 1) // (across * down) + 1) * strips):
        matrix, strip = number // strips, number % strips
        panel = across * strip // strips
        panels_here = across * (strip + 1) // strips - panel
        before = (matrix * across + panel) * down
        top, bottom = max((first - before) // panels_here, 0), min((last - before) // panels_here, down)
        index, columns = unravel(matrix, batch), min(panels_here * tile.columns, width - panel * tile.columns)
        for row in range(top * tile.rows, bottom * tile.rows, MAX_TILES * tile.rows):
            end = min(row + MAX_TILES * tile.rows, bottom * tile.rows, height)
            block = row, end, panel, columns
            _multiply_block(
                c, at(a, index), at(b, index), at(operands, index), block, step, pace, at(scratch, (item_id(),))
            )


@device_function
def _multiply_block(
    c: Constants, a: View, b: View, operands: Any, place: Index, step: int, pace: int, scratch: Any
) -> None:
    tile, (top, bottom, panel, columns), (unfinished, copied) = c.tile, place, scratch
    full_depth, left = a.shape[1], panel * tile.columns
    spacing = tile.rows * tile.columns if full_depth > step else 0
    for k in range(0, max(full_depth, 1), step):
        depth, is_last = min(step, full_depth - k), k + step >= full_depth
        block = _block_of_b(c, b, copied, k, depth, panel, columns)
        following, done = _following(c, block, depth, columns), 0
        for row in range(top, bottom, tile.rows):
            rows, count = rows_of(shifted(a, (0, k)), row, bottom, tile.rows), min(tile.rows, bottom - row)
            for column in range(0, columns, tile.columns):
                kept, results = (
                    carved(unfinished, (done * spacing,), tile.rows, tile.columns),
                    shifted(operands, (row, left + column)),
                )
                if is_last:
                    fetch_results(tile, results, count)
                sums = load_sums(tile, kept) if k else zero_sums(tile)
                ahead, width = shifted(following, (done * depth * pace,)), _width(c, columns - column)
                store_sums(
                    tile,
                    kept,
                    multiply(tile, sums, rows, at(block, (column // tile.columns,)), depth, width, ahead, pace),
                )
                if is_last:
                    finish_tile(tile, c.epilogue, results, kept, count, columns - column)
                done += 1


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

    dispatch = core_each(device, size_of(batch) * down * across, product.size // 16 + product.nbytes)
    strips = ceil_div(across, most_panels)
    if source != PACKED and down < across:  # or else two cores would fetch the same part of B
        strips = min(round_up(strips, dispatch.groups), across)
    block_rows, block_panels = min(down, MAX_TILES), ceil_div(across, strips)
    workers = max(dispatch.groups, 2)  # an axis of size 1 has no stride, which would make this another kernel
    scratch = (
        planner.scratch((workers, (block_rows * block_panels if depth > step else 1) * tile.rows * tile.columns)),
        planner.scratch((workers, max(block_panels, 2), step, tile.columns) if source == COPIED else (1, 1)),
    )
    pace = min(ceil_div(tile.columns, block_rows), 2 * LINE) if source == PACKED else 0
    constants = Constants(tile=tile, source=source, epilogue=epilogue.program)
    planner.launch(multiply_blocks, dispatch, constants, a, b, epilogue.operands, width, strips, step, pace, scratch)
    epilogue.finish()


VARIANT = Variant("cpu_tile", ON_CPU, plan, tunables={"depth_step": (128, 256, 512)})
