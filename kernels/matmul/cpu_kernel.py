"""The CPU's matrix product: a register tile over a block of B that stays in cache, while the rows of A stream past."""

from enum import Enum, auto
from typing import Generic, NamedTuple, TypeVar, cast

from dpprims.kernels.language import (
    Index,
    KernelOperands,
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
    multiply_indirect,
    offset_table,
    prefetch_two_lines,
    rows_of,
    store_offset,
    store_sums,
    with_stored,
    zero_sums,
)
from dpprims.kernels.matmul import panels
from dpprims.kernels.matmul.prologue import FactorOperands, read_factor
from dpprims.kernels.matmul.tile_epilogue import TileOutput, finish_from_memory, finish_from_registers, prefetch_output
from dpprims.selector import Constants, Tensor
from dpprims.selector.expression import minimum, where

Memory = TypeVar("Memory", Tensor, View)  # as a plan describes it, or as the kernel sees it

MAX_INDIRECT_DEPTH = 1024  # the size of the table of offsets
MAX_BLOCK_TILES = 256  # down one block, which bounds the scratch for its partial sums


class SourceOfB(Enum):
    PACKED = auto()  # constant, and packed into panels beforehand
    COPIED = auto()  # each core packs a block into its own scratch
    IN_PLACE = auto()


class Shapes(NamedTuple):
    """The sizes of the product's batch, row (M) and depth (K) axes, and its number of columns (N).

    The depth counts the micro-kernel's words, and `last_axis` is the size of its last axis in elements.
    """

    batch: Index
    rows: Index
    depth: Index
    width: int
    last_axis: int


class Blocking(NamedTuple):
    column_blocks: int
    depth_step: int
    splits_rows: int  # whether each core takes the same rows of every column block
    b_prefetch_stride: int
    a_prefetch_distance: int  # from a tile's first row to the next tile's
    a_prefetch_stride: int


class Scratch(NamedTuple, Generic[Memory]):
    partial_sums: Memory
    b_panels: Memory
    a_rows: Memory | tuple[()]  # one tile's rows of A, if they have a prologue or have to be converted


class Block(NamedTuple):
    """Rows `top` to `bottom` of `columns` columns."""

    top: int
    bottom: int
    first_panel: int
    columns: int


class Step(NamedTuple):
    """One tile's pass over one step of the depth."""

    start: Index  # the step's first index along the depth's axes
    depth: int
    column: int  # the tile's first column, counted within the block
    block_columns: int
    tiles_done: int  # how many tiles of this block have finished this step
    next_b: View  # the memory to prefetch, of which each tile takes its share


@inline
def _block_of_b(c: Constants, b: FactorOperands, scratch: Scratch[View], block: Block, k: int, depth: int) -> View:
    """Return B's block at depth `k` as (panel, depth, column), first packing it into scratch if it is `COPIED`."""
    if c.source is SourceOfB.PACKED:
        return shifted(cast(View, b), (block.first_panel, k))
    part = shifted(b, (k, block.first_panel * c.tile.columns))
    if c.source is SourceOfB.COPIED:
        panels.pack(c.tile, part, scratch.b_panels, depth, block.columns, c.b_prologue)
        return scratch.b_panels
    assert isinstance(part, View)
    return View.of(part.origin, (0, *part.shape), (c.tile.columns, *part.steps), part.kind.dtype)


@inline
def _next_block_of_b(c: Constants, b: View, depth: int, columns: int) -> View:
    """Return the flat memory that follows the block `b`, for prefetching.

    Only packed blocks lie end to end. Others are not prefetched, so for them the result is a placeholder.
    """
    if c.source is not SourceOfB.PACKED:
        return as_dense(b, (), 1)
    return as_dense(b, (Value.apply("quotient", columns - 1, c.tile.columns), depth), 1)


@inline
def _compute_vector(c: Constants, a: FactorOperands, k: int, count: int | None, out: View) -> None:
    vector = read_factor(c.a_prologue, a, (k,), c.a_lanes, count)
    store(out, (k,), vector + c.a_offset if c.a_offset else vector, c.a_lanes)


@device_function
def _compute_rows(c: Constants, a: FactorOperands, shape: Index, first: int, rows: int, count: int, out: View) -> None:
    """Write `count` elements of each row to `out`, and zeros up to a whole word.

    Where no zeros are needed, the last vector overlaps the one before, since masking narrow elements is slow.
    """
    overlaps = count >= c.a_lanes and count % c.tile.micro_kernel.depth_per_word == 0
    unmasked = count if overlaps else count // c.a_lanes * c.a_lanes
    for row in range(rows):
        operands, target = at(a, unravel(first + row, shape)), at(out, (row,))
        for k in range(0, unmasked, c.a_lanes):
            _compute_vector(c, operands, min(k, unmasked - c.a_lanes), None, target)
        if unmasked < count:
            _compute_vector(c, operands, unmasked, count - unmasked, target)


@inline
def _rows_of_a(
    c: Constants,
    a: FactorOperands,
    scratch: Scratch[View],
    shapes: Shapes,
    row: int,
    rows: int,
    end: int,
    k: int,
    depth: int,
) -> tuple[View, ...]:
    """Return one tile's rows of A from `row` on, of which `rows` lie before row `end`.

    If A has a prologue or another type than the micro-kernel's, the `depth` words from `k` on first go into scratch.
    """
    out, shape, members = scratch.a_rows, shapes.rows, c.tile.micro_kernel.depth_per_word
    if not isinstance(out, View):
        return rows_of(cast(View, a), shape, row, end, c.tile.rows)
    count = minimum(depth * members, shapes.last_axis - k * members)
    _compute_rows(c, shifted(a, (*first_index(shape), k * members)), shape, row, rows, count, out)
    words = View.of(out.origin, out.shape, (out.steps[0], members), out.kind.dtype)
    return rows_of(shifted(words, (0, -k)), (rows,), 0, rows, c.tile.rows)


@inline
def _prefetches(c: Constants, blocking: Blocking, step: Step, covered: int, first_row: View) -> tuple[Prefetch, ...]:
    """Return prefetches for this tile's share of B's next block and, in the first panel, the next tile's rows of A."""
    if c.shallow:
        return ()
    next_rows = as_dense(as_dense(first_row, (), 1), (blocking.a_prefetch_distance,), 1)
    of_a = Prefetch(next_rows, where(step.column == 0, blocking.a_prefetch_stride, 0))
    if c.source is not SourceOfB.PACKED:
        return (of_a,)
    start = (step.tiles_done * step.depth + covered) * blocking.b_prefetch_stride
    return *prefetch_two_lines(step.next_b, start, blocking.b_prefetch_stride), of_a


@inline
def _width_to_mask(c: Constants, step: Step) -> int | None:
    """Return the number of B's columns that may be loaded, or None for panels, which are padded to whole tiles."""
    return step.block_columns - step.column if c.source is SourceOfB.IN_PLACE else None


@device_function
def _multiply_runs(c: Constants, rows: tuple[View, ...], b: View, shape: Index, blocking: Blocking, step: Step) -> Sums:
    """Return one tile's sums over `step`, with one loop for each run along the depth's last axis.

    `shape` holds the sizes of the depth's axes, of which a convolution's window has several.
    """
    sums, outer, inner, covered = zero_sums(c.tile), step.start[:-1], step.start[-1], 0
    while covered < step.depth:
        length = min(shape[-1] - inner, step.depth - covered)
        runs = shifted(at(rows, outer), (inner,))
        prefetches = _prefetches(c, blocking, step, covered, runs[0])
        sums = multiply(c.tile, sums, runs, shifted(b, (covered,)), length, _width_to_mask(c, step), prefetches)
        outer, inner, covered = next_index(outer, shape[:-1]), 0, covered + length
    return sums


@inline
def _multiply_step(
    c: Constants, rows: tuple[View, ...], b: View, shape: Index, blocking: Blocking, step: Step, offsets: View
) -> Sums:
    if c.indirect:
        return multiply_indirect(c.tile, rows, b, step.depth, offsets)
    return _multiply_runs(c, rows, b, shape, blocking, step)


@inline
def _finish_from_registers(c: Constants, output: TileOutput, sums: Sums, last: int) -> None:
    if c.from_registers:  # numba compiles both sides of a branch, so this keeps the unrolled code out of other kernels
        finish_from_registers(c.tile, c.epilogue, output, sums, last if c.ragged else None)


@inline
def _store_offset(offsets: View, k: int, a: FactorOperands, index: Index) -> None:
    if isinstance(a, View):  # a factor with a prologue has one axis of depth, and is never read indirectly
        store_offset(offsets, k, a, index)


@device_function
def _multiply_block(
    c: Constants,
    block: Block,
    a: FactorOperands,
    b: FactorOperands,
    operands: KernelOperands,
    scratch: Scratch[View],
    shapes: Shapes,
    blocking: Blocking,
) -> None:
    """Compute one block of the result, looping over steps of the depth, then rows of tiles, then panels."""
    tile, full_depth = c.tile, size_of(shapes.depth)
    offsets = offset_table(MAX_INDIRECT_DEPTH)
    if c.indirect:
        for k in range(full_depth):
            _store_offset(offsets, k, a, unravel(k, shapes.depth))
    sums_stride = tile.rows * tile.columns if full_depth > blocking.depth_step else 0
    for k in range(0, max(full_depth, 1), blocking.depth_step):
        depth, is_last = min(blocking.depth_step, full_depth - k), k + blocking.depth_step >= full_depth
        b_block = _block_of_b(c, b, scratch, block, k, depth)
        next_b, tiles_done = _next_block_of_b(c, b_block, depth, block.columns), 0
        start = unravel(k, shapes.depth) if depth else first_index(shapes.depth)
        for row in range(block.top, block.bottom, tile.rows):
            index, height = unravel(row, shapes.rows), min(tile.rows, block.bottom - row)
            rows = _rows_of_a(c, a, scratch, shapes, row, height, block.bottom, k, depth)
            for column in range(0, block.columns, tile.columns):
                stored = as_dense(scratch.partial_sums, (tiles_done * sums_stride,), tile.rows, tile.columns)
                corner = shifted(operands, (*first_index(shapes.rows), block.first_panel * tile.columns + column))
                output = TileOutput(corner, shapes.rows, index, height, block.columns - column)
                if is_last and (c.ragged or not c.shallow):
                    prefetch_output(tile, output)
                step = Step(start, depth, column, block.columns, tiles_done, next_b)
                panel = at(b_block, (column // tile.columns,))
                sums = _multiply_step(c, rows, panel, shapes.depth, blocking, step, offsets)
                in_last_vector = output.columns - (tile.columns - tile.lanes)
                if c.from_registers and height == tile.rows and in_last_vector > 0:
                    _finish_from_registers(c, output, sums, in_last_vector)
                else:
                    store_sums(tile, stored, with_stored(tile, stored, sums) if k else sums)
                    if is_last:
                        finish_from_memory(tile, c.epilogue, output, stored)
                tiles_done += 1


@kernel
def multiply_blocks(
    c: Constants,
    a: FactorOperands,
    b: FactorOperands,
    operands: KernelOperands,
    shapes: Shapes,
    blocking: Blocking,
    scratch: Scratch[View],
) -> None:
    """Compute this core's share of the register tiles.

    The tiles are numbered by matrix, column block, row and panel. Each core takes an equal range of them, rounded to
    whole rows of a column block. With `blocking.splits_rows`, it instead takes the same rows of every column block.
    """
    tile, column_blocks, height = c.tile, blocking.column_blocks, size_of(shapes.rows)
    # Count the register tiles down and across one matrix.
    down, across = (height + tile.rows - 1) // tile.rows, (shapes.width + tile.columns - 1) // tile.columns
    tiles = size_of(shapes.batch) * across * down
    first, last = (0, tiles) if blocking.splits_rows else share(tiles)
    for number in range(first // (across * down) * column_blocks, ((last - 1) // (across * down) + 1) * column_blocks):
        matrix, column_block = number // column_blocks, number % column_blocks
        first_panel = across * column_block // column_blocks
        block_panels = across * (column_block + 1) // column_blocks - first_panel
        tiles_before = (matrix * across + first_panel) * down
        top, bottom = max((first - tiles_before) // block_panels, 0), min((last - tiles_before) // block_panels, down)
        if blocking.splits_rows:
            top, bottom = share(down)
        index = unravel(matrix, shapes.batch)
        columns = min(block_panels * tile.columns, shapes.width - first_panel * tile.columns)
        for row in range(top * tile.rows, bottom * tile.rows, MAX_BLOCK_TILES * tile.rows):
            block = Block(row, min(row + MAX_BLOCK_TILES * tile.rows, bottom * tile.rows, height), first_panel, columns)
            core_scratch = at(scratch, (item_id(),))
            _multiply_block(c, block, at(a, index), at(b, index), at(operands, index), core_scratch, shapes, blocking)
