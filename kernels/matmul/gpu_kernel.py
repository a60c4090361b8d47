"""The GPU's matrix product: a work-group for each tile, which stages slices of both factors in local memory.

Each factor is a program, so a convolution's windows are read in place, and their padding is never written out.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from dpprims.kernels.elementwise.gpu_shapes import VECTOR
from dpprims.kernels.language import (
    Index,
    KernelOperands,
    Value,
    View,
    as_dense,
    at,
    barrier,
    device_function,
    group_id,
    inline,
    kernel,
    load,
    local_id,
    run,
    store,
)
from dpprims.kernels.language.int32 import Divisors, split_index, to_int32, with_int32_indexing
from dpprims.kernels.language.micro_kernel import FLOAT32_FMA, MicroKernel, Sums
from dpprims.kernels.matmul.matrices import Sizes
from dpprims.selector import Constants, Program
from dpprims.selector.expression import minimum, where

# Each 32 consecutive work-items form a patch of 4 by 8, so that they share their loads from local memory.
PATCH_ROWS, PATCH_COLUMNS = 4, 8


@dataclass(frozen=True)
class GroupTile:
    """The tile of one work-group. Each work-item accumulates blocks of `VECTOR` by `VECTOR` sums in registers.

    All the sizes are powers of two.
    """

    items_down: int
    items_across: int
    blocks_down: int  # for each work-item
    blocks_across: int
    depth: int  # the K of one slice, which is the part of a factor that local memory holds at a time
    micro_kernel: MicroKernel = FLOAT32_FMA

    @property
    def items(self) -> int:
        return self.items_down * self.items_across

    @property
    def rows(self) -> int:
        return self.items_down * self.blocks_down * VECTOR

    @property
    def columns(self) -> int:
        return self.items_across * self.blocks_across * VECTOR

    @property
    def buffer_words(self) -> int:
        """The local memory for one slice of each factor. A spare vector in each line avoids bank conflicts."""
        return self.depth * (self.rows + self.columns + 2 * VECTOR)


@dataclass(frozen=True)
class FactorProgram:
    """How one factor is read. Its extent is the rows of A, or the columns of B."""

    program: Program  # its results are an element, and whether that is data and not padding
    lanes: int
    along_depth: bool  # whether its vectors run along the depth, and not along its extent
    narrow_integers: bool  # whether all the program's integers are known to fit 32 bits


class FactorArguments(NamedTuple):
    operands: KernelOperands
    extent_axes: Divisors
    depth_axes: Divisors


class ResultArguments(NamedTuple):
    operands: KernelOperands
    row_axes: Divisors
    column_axes: Divisors


class _FactorTile(NamedTuple):
    """The part of a factor that one work-group reads: from `first` on, of an extent of `size`."""

    arguments: FactorArguments
    first: int
    size: int


class _Fetched(NamedTuple):
    vector: Value
    is_data: Value


_Slices = tuple[tuple[_Fetched, ...], ...]  # for each factor, the vectors that this work-item has fetched


def _log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


def _staged_positions(tile: GroupTile, factor: FactorProgram, extent: int) -> list[tuple[Value, Value]]:
    """Return the (extent, depth) offsets within a slice of each vector that this work-item stages."""
    line = tile.depth if factor.along_depth else extent
    first, step = to_int32(local_id()) * factor.lanes, tile.items * factor.lanes
    outer, inner = first >> _log2(line), first & (line - 1)
    pairs = [(outer + offset // line, inner + offset % line) for offset in range(0, extent * tile.depth, step)]
    return pairs if factor.along_depth else [pair[::-1] for pair in pairs]


def _fetch(
    tile: GroupTile, factor: FactorProgram, extent: int, source: _FactorTile, k: int, end: int
) -> tuple[_Fetched, ...]:
    """Load this work-item's vectors of the slice at depth `k`, and return each with its mask.

    Indices past an edge are clamped. The masks are applied only when staging, so nothing here waits for a load.
    """
    (operands, extent_axes, depth_axes), fetched = source.arguments, []
    extent_lanes, depth_lanes = (1, factor.lanes) if factor.along_depth else (factor.lanes, 1)
    for extent_offset, depth_offset in _staged_positions(tile, factor, extent):
        extent_index = split_index(
            minimum(to_int32(source.first) + extent_offset, to_int32(source.size) - extent_lanes), extent_axes
        )
        depth_index = split_index(minimum(to_int32(k) + depth_offset, to_int32(end) - depth_lanes), depth_axes)
        index = extent_index + depth_index if factor.along_depth else depth_index + extent_index
        value, is_data = run(factor.program, operands, index, (), factor.lanes)
        fetched.append(_Fetched(value.splat(factor.lanes), is_data & (to_int32(k) + depth_offset < to_int32(end))))
    return tuple(fetched)


@inline
def _factor_tile(factor: FactorProgram, arguments: FactorArguments, batch: Index, first: int, size: int) -> _FactorTile:
    operands = at(with_int32_indexing(arguments.operands, factor.narrow_integers), batch)
    return _FactorTile(arguments._replace(operands=operands), first, size)


@inline
def _fetch_slices(c: Constants, a: _FactorTile, b: _FactorTile, k: int, end: int) -> _Slices:
    return _fetch(c.tile, c.a, c.tile.rows, a, k, end), _fetch(c.tile, c.b, c.tile.columns, b, k, end)


def _staged_slices(tile: GroupTile, local_memory: View, buffer: int) -> tuple[View, View]:
    """The slices of A and B in one of the two buffers, each as (depth, extent)."""
    start, a_pitch, b_pitch = to_int32(buffer) * tile.buffer_words, tile.rows + VECTOR, tile.columns + VECTOR
    a = as_dense(local_memory, (start,), tile.depth, a_pitch)
    return a, as_dense(local_memory, (start + tile.depth * a_pitch,), tile.depth, b_pitch)


@inline
def _stage_slices(c: Constants, slices: _Slices, local_memory: View, buffer: int) -> None:
    extents, targets = (c.tile.rows, c.tile.columns), _staged_slices(c.tile, local_memory, buffer)
    for factor, extent, vectors, target in zip((c.a, c.b), extents, slices, targets, strict=True):
        for (extent_offset, depth_offset), fetched in zip(
            _staged_positions(c.tile, factor, extent), vectors, strict=True
        ):
            vector = where(fetched.is_data, fetched.vector, 0)
            if factor.along_depth:
                for lane in range(factor.lanes):
                    store(target, (depth_offset + lane, extent_offset), vector.lane(lane))
            else:
                store(target, (depth_offset, extent_offset), vector, factor.lanes)


def _block_origins(tile: GroupTile) -> tuple[list[Value], list[Value]]:
    """The first rows and the first columns of this work-item's blocks."""
    item, patches_across = to_int32(local_id()), tile.items_across // PATCH_COLUMNS
    patch = item >> _log2(PATCH_ROWS * PATCH_COLUMNS)
    y = (patch >> _log2(patches_across)) * PATCH_ROWS + ((item >> _log2(PATCH_COLUMNS)) & (PATCH_ROWS - 1))
    x = (patch & (patches_across - 1)) * PATCH_COLUMNS + (item & (PATCH_COLUMNS - 1))
    rows = [(y + block * tile.items_down) * VECTOR for block in range(tile.blocks_down)]
    return rows, [(x + block * tile.items_across) * VECTOR for block in range(tile.blocks_across)]


@inline
def _zero_sums(tile: GroupTile) -> Sums:
    return tile.micro_kernel.zeros(VECTOR, VECTOR * tile.blocks_down * tile.blocks_across)


@inline
def _add_outer_product(tile: GroupTile, sums: Sums, local_memory: View, buffer: int, k: int) -> Sums:
    pairs = zip(_staged_slices(tile, local_memory, buffer), _block_origins(tile), strict=True)
    of_a, of_b = ([load(staged, (to_int32(k), first), VECTOR) for first in origins] for staged, origins in pairs)
    multiply_add, previous = tile.micro_kernel.multiply_add, iter(sums)
    return tuple(multiply_add(a.lane(lane), b, next(previous)) for a in of_a for lane in range(VECTOR) for b in of_b)


@inline
def _from_lane(c: Constants, sums: Value, lane: int) -> Value:
    """Return the epilogue's input at `lane`: all of `sums` if it is vectorised, and otherwise that one element."""
    if c.lanes == VECTOR:
        return sums
    return functools.reduce(lambda found, n: where(lane == n, sums.lane(n), found), range(1, VECTOR), sums.lane(0))


@device_function
def _finish_vector(c: Constants, result: ResultArguments, sizes: Sizes, row: int, column: int, sums: Value) -> None:
    row_index = split_index(row, result.row_axes)
    for lane in range(0, VECTOR, c.lanes):
        if row < sizes.height and column + lane < sizes.width:
            index = row_index + split_index(column + lane, result.column_axes)
            run(c.epilogue, result.operands, index, (_from_lane(c, sums, lane),), c.lanes)


@inline
def _finish(
    c: Constants, result: ResultArguments, sizes: Sizes, matrix: Index, top: int, left: int, sums: Sums
) -> None:
    """Run the epilogue on this work-item's sums. `matrix` is the index (split-K part, *batch)."""
    result = result._replace(operands=at(with_int32_indexing(result.operands), matrix))
    (rows, columns), vectors = _block_origins(c.tile), iter(sums)
    for row in (to_int32(top) + first + lane for first in rows for lane in range(VECTOR)):
        for column in columns:
            _finish_vector(c, result, sizes, row, to_int32(left) + column, next(vectors))


@kernel
def multiply_tiles(
    c: Constants,
    a: FactorArguments,
    b: FactorArguments,
    result: ResultArguments,
    grid: Divisors,
    sizes: Sizes,
    part_depth: int,
    local_memory: View,
) -> None:
    """Compute one tile in each work-group. `grid` is (split-K part, *batch, tiles down, tiles across).

    Local memory is double-buffered: the next slices are fetched while the present ones are multiplied.
    """
    index = split_index(group_id(), grid)
    top, left, k = index[-2] * c.tile.rows, index[-1] * c.tile.columns, index[0] * part_depth
    a_tile = _factor_tile(c.a, a, index[1:-2], top, sizes.height)
    b_tile = _factor_tile(c.b, b, index[1:-2], left, sizes.width)
    end, sums, buffer = min(k + part_depth, sizes.depth), _zero_sums(c.tile), 0
    slices = _fetch_slices(c, a_tile, b_tile, k, end)
    while True:  # if the loop could run zero times, Intel's compiler would round float16 results inside it
        _stage_slices(c, slices, local_memory, buffer)
        barrier()  # this also frees the other buffer, which every work-item has finished multiplying
        k += c.tile.depth
        if k < end:
            slices = _fetch_slices(c, a_tile, b_tile, k, end)
        for line in range(c.tile.depth):
            sums = _add_outer_product(c.tile, sums, local_memory, buffer, line)
        if k >= end:
            break
        buffer = 1 - buffer
    _finish(c, result, sizes, index[:-2], top, left, sums)
