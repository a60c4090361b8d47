"""The register tile over blocks of B that stay in a core's cache, while the rows of A stream past."""

from typing import Any

from dpprims.kernels.language import (
    Index,
    Value,
    View,
    as_dense,
    at,
    device_function,
    first_index,
    inline,
    item_id,
    kernel,
    next_index,
    private,
    share,
    shifted,
    size_of,
    unravel,
)
from dpprims.kernels.language.tile import (
    LINE,
    Sums,
    Tile,
    fetch_results,
    finish_tile,
    finish_whole,
    list_offset,
    multiply,
    multiply_listed,
    rows_of,
    store_sums,
    two_lines,
    with_stored,
    zero_sums,
)
from dpprims.kernels.matmul import panels
from dpprims.kernels.matmul.matrices import (
    Axes,
    Epilogue,
    facing_result,
    has_unit_stride,
    matrix,
    sizes,
)
from dpprims.selector import (
    ON_CPU,
    Constants,
    DType,
    Params,
    Planner,
    Product,
    Tensor,
    Variant,
    ceil_div,
    core_each,
    round_up,
)
from dpprims.selector.expression import where

# Where a tile finds B.
PACKED, COPIED, IN_PLACE = range(3)
MAX_STEP = 4096  # of the depth, summed in one run of roundings
MAX_LISTED = 1024  # of a depth whose offsets are looked up
MAX_TILES = 256  # down a block, which bounds the scratch for its unfinished sums
SHALLOW = 48  # up to this depth, fetching ahead and parking the sums cost as much as the multiplies
SHORT_EPILOGUE = 16  # steps; a longer one is not worth writing out for a whole tile


@inline
def _block_of_b(c: Constants, b: View, mine: View, k: int, depth: int, panel: int, columns: int) -> Any:
    """As (panel, depth, column)."""
    if c.source == PACKED:
        return shifted(b, (panel, k))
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
        return as_dense(block, (), 1)
    return as_dense(block, (Value.apply("quotient", columns - 1, c.tile.columns), depth), 1)


@inline
def _ahead(c: Constants, following: View, start: int, pace: int, row: View, rows: Index, column: int) -> Any:
    """What to fetch during one tile: some of B's next block, and with the first panel the next tile's rows of A."""
    if c.shallow:
        return ()
    distance, row_pace = rows
    next_rows = as_dense(as_dense(row, (), 1), (distance,), 1), where(column == 0, row_pace, 0)
    return (*two_lines(following, start, pace), next_rows) if c.source == PACKED else (next_rows,)


@device_function
def _in_runs(c: Constants, rows: Any, b: View, shape: Index, span: Index, fetching: Any) -> Sums:
    """A loop for each run of the depth's last axis."""
    (start, depth, columns), (following, done, pace, next_rows, column) = span, fetching
    sums, outer, inner, covered = zero_sums(c.tile), start[:-1], start[-1], 0
    while covered < depth:
        length = min(shape[-1] - inner, depth - covered)
        runs = shifted(at(rows, outer), (inner,))
        ahead = _ahead(c, following, (done * depth + covered) * pace, pace, runs[0], next_rows, column)
        sums = multiply(c.tile, sums, runs, shifted(b, (covered,)), length, _width(c, columns - column), ahead)
        outer, inner, covered = next_index(outer, shape[:-1]), 0, covered + length
    return sums


@inline
def _summed(c: Constants, rows: Any, b: View, shape: Index, span: Index, fetching: Any, offsets: View) -> Sums:
    return (
        multiply_listed(c.tile, rows, b, span[1], offsets) if c.listed else _in_runs(c, rows, b, shape, span, fetching)
    )


@inline
def _finish_directly(c: Constants, results: Any, shape: Index, index: Index, sums: Sums, last: int) -> None:
    if c.direct:
        finish_whole(c.tile, c.epilogue, results, shape, index, sums, last if c.ragged else None)


@kernel
def multiply_blocks(c: Constants, a: View, b: View, operands: Any, shapes: Any, blocking: Index, scratch: Any) -> None:
    """The columns are cut into strips. Taken strip by strip and row by row, the tiles are shared out evenly.

    Or else each core takes the same rows of every strip.
    """
    tile, (batch, rows, _, width), strips, by_rows = c.tile, shapes, blocking[0], blocking[4]
    down, across = (size_of(rows) + tile.rows - 1) // tile.rows, (width + tile.columns - 1) // tile.columns
    tiles = size_of(batch) * across * down
    first, last = (0, tiles) if by_rows else share(tiles)
    for number in range(first // (across * down) * strips, ((last - 1) // (across * down) + 1) * strips):
        matrix, strip = number // strips, number % strips
        panel = across * strip // strips
        panels_here = across * (strip + 1) // strips - panel
        before = (matrix * across + panel) * down
        top, bottom = max((first - before) // panels_here, 0), min((last - before) // panels_here, down)
        if by_rows:
            top, bottom = share(down)
        index, columns = unravel(matrix, batch), min(panels_here * tile.columns, width - panel * tile.columns)
        for row in range(top * tile.rows, bottom * tile.rows, MAX_TILES * tile.rows):
            place = row, min(row + MAX_TILES * tile.rows, bottom * tile.rows, size_of(rows)), panel, columns
            matrices = at(a, index), at(b, index), at(operands, index), at(scratch, (item_id(),))
            _multiply_block(c, matrices, shapes, blocking, place)


@device_function
def _multiply_block(c: Constants, matrices: Any, shapes: Any, blocking: Index, place: Index) -> None:
    a, b, operands, (unfinished, copied) = matrices
    tile, row_shape, pace, (top, bottom, panel, columns) = c.tile, shapes[1], blocking[2], place
    depth_shape, step = shapes[2], blocking[1]
    full_depth = size_of(depth_shape)
    offsets = private(MAX_LISTED)
    if c.listed:
        for k in range(full_depth):
            list_offset(offsets, k, a, unravel(k, depth_shape))
    spacing = tile.rows * tile.columns if full_depth > step else 0
    for k in range(0, max(full_depth, 1), step):
        depth, is_last = min(step, full_depth - k), k + step >= full_depth
        block = _block_of_b(c, b, copied, k, depth, panel, columns)
        following, done = _following(c, block, depth, columns), 0
        start = unravel(k, depth_shape) if depth else first_index(depth_shape)
        for row in range(top, bottom, tile.rows):
            rows = rows_of(a, row_shape, row, bottom, tile.rows)
            index, count = unravel(row, row_shape), min(tile.rows, bottom - row)
            for column in range(0, columns, tile.columns):
                kept = as_dense(unfinished, (done * spacing,), tile.rows, tile.columns)
                results = shifted(operands, (*first_index(row_shape), panel * tile.columns + column))
                if is_last and (c.ragged or not c.shallow):
                    fetch_results(tile, results, row_shape, index, count)
                b_panel, fetching = at(block, (column // tile.columns,)), (following, done, pace, blocking[3], column)
                sums = _summed(c, rows, b_panel, depth_shape, (start, depth, columns), fetching, offsets)
                in_last_vector = columns - column - (tile.columns - tile.lanes)
                if c.direct and count == tile.rows and in_last_vector > 0:
                    _finish_directly(c, results, row_shape, index, sums, in_last_vector)
                else:
                    store_sums(tile, kept, with_stored(tile, kept, sums) if k else sums)
                    if is_last:
                        finish_tile(tile, c.epilogue, results, row_shape, index, count, columns - column, kept)
                done += 1


def _suits(a: Tensor) -> bool:
    """Each step down a transposed matrix is another cache line, so only a shallow one is read as it lies."""
    return a.dtype == DType.FLOAT32 and (has_unit_stride(a, -1) or (has_unit_stride(a, -2) and a.shape[-1] <= 128))


def plan(params: Params[Product], planner: Planner, depth_step: int = 0) -> None:
    product = facing_result(params.work)
    axes = Axes.of(product)
    launch(product, axes, matrix(product.a, axes.of_a, planner, _suits), planner, depth_step)


def _blocks_of_b(
    b: Tensor, is_packed: bool, product: Product, tile: Tile, room: int, step: int
) -> tuple[int, int, int]:
    """Where tiles find B, and the depth and the most panels of a block of it. `room` counts floats."""
    height, width, depth = sizes(product)
    all_fits = depth * width <= 2.5 * room
    if is_packed:
        source, most = PACKED, max(depth, 1) if all_fits else room // tile.columns
    elif not has_unit_stride(b, -1):
        source, most = COPIED, room // tile.columns
    elif depth * width <= room // 8 and height <= 64 * tile.rows:
        source, most = IN_PLACE, max(depth, 1)
    else:
        source, most = (IN_PLACE, 16) if height <= tile.rows else (COPIED, 256)
    step = round_up(ceil_div(max(depth, 1), ceil_div(max(depth, 1), step or min(most, MAX_STEP))), tile.lanes)
    if is_packed and height <= 2 * width and height * depth <= 2 * room:
        return source, step, 1  # A stays in cache, and each core fetches only its own panels, one ahead
    if depth <= step and all_fits:  # then A need pass only once
        return source, step, ceil_div(width, tile.columns)
    return source, step, 1 if is_packed and depth > step else max(room // (step * tile.columns), 1)


def _next_rows(pitch: int, stride: int, run: int) -> tuple[int, int]:
    """The distance and pace to fetch the next tile's rows of A as one run, if they lie end to end or side by side."""
    if pitch > 2 * LINE * run:
        return 0, 0
    return (pitch, min(ceil_div(pitch, run), LINE)) if stride == 1 else (LINE + pitch, stride)


def launch(product: Product, axes: Axes, a: Tensor, planner: Planner, depth_step: int = 0) -> None:
    """`a` is the product's first matrix with the axes `axes.of_a`."""
    device, (height, width, depth) = planner.device, sizes(product)
    tile, epilogue = Tile.fitting(device, height, width), Epilogue(product, axes, planner)
    first_row_axis, first_depth_axis = len(axes.batch), a.rank - len(axes.depth)
    batch, rows, deep = a.shape[:first_row_axis], a.shape[first_row_axis:first_depth_axis], a.shape[first_depth_axis:]
    down, across = ceil_div(height, tile.rows), ceil_div(width, tile.columns)
    if down * across * size_of(batch) == 0:
        return

    keeps = product.b.packed and product.b.distinct == size_of(batch) * depth * width
    b = panels.packed(product.b, axes.of_b, tile, planner) if keeps else panels.packable(product.b, axes.of_b, planner)
    room = device.cache_bytes // 4 // 4  # a quarter of the cache: the next block and A's rows need room too
    source, step, most_panels = _blocks_of_b(b, keeps, product, tile, room, depth_step)
    dispatch = core_each(device, size_of(batch) * down * across, product.size // 16 + product.nbytes)
    strips = ceil_div(across, most_panels)
    if not keeps and down < across:  # or else two cores would fetch the same part of B
        strips = min(round_up(strips, dispatch.groups), across)
    # In a network, the rows of A are then in the cache of the core that made them, which is worth fetching B twice.
    by_rows = keeps and depth * width < 2 * height * (depth + width) and round_up(down, dispatch.groups) <= 1.07 * down
    block_rows, block_panels = (
        min(ceil_div(down, dispatch.groups if by_rows else 1), MAX_TILES),
        ceil_div(across, strips),
    )
    workers = max(dispatch.groups, 2)  # an axis of size 1 has no stride, which would make this another kernel
    scratch = (
        planner.scratch((workers, (block_rows * block_panels if depth > step else 1) * tile.rows * tile.columns)),
        planner.scratch((workers, max(block_panels, 2), step, tile.columns) if source == COPIED else (1, 1)),
    )

    streams_b = keeps and (strips > 1 or depth > step or down < 8)
    pace = min(ceil_div(tile.columns, block_rows), 2 * LINE) if streams_b else 0
    next_rows = _next_rows(tile.rows * a.strides[first_depth_axis - 1], a.strides[-1], min(step, deep[-1]) or 1)
    reach = sum(size * abs(stride) for size, stride in zip(deep, a.strides[first_depth_axis:], strict=True))
    is_short = len(deep) > 1 and deep[-1] < 32 and depth <= min(step, MAX_LISTED) and reach < 1 << 31
    shallow = keeps and depth <= min(step, SHALLOW)
    constants = Constants(
        tile=tile,
        source=source,
        epilogue=epilogue.program,
        listed=is_short and source != IN_PLACE,
        shallow=shallow,
        ragged=shallow and width % tile.lanes > 0,
        direct=shallow and len(epilogue.program.instructions) <= SHORT_EPILOGUE,
    )
    shapes, blocking = (batch, rows, deep, width), (strips, step, pace, next_rows, int(by_rows))
    planner.launch(multiply_blocks, dispatch, constants, a, b, epilogue.operands, shapes, blocking, scratch)
    epilogue.finish()


VARIANT = Variant("cpu_tile", ON_CPU, plan, tunables={"depth_step": (128, 256, 512)})
