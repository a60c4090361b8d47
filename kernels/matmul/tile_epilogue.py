"""Runs an epilogue on the sums of one register tile."""

from typing import NamedTuple

from dpprims.kernels.language import (
    Index,
    KernelOperands,
    Value,
    View,
    at,
    device_function,
    inline,
    load,
    next_index,
    prefetch,
    run,
)
from dpprims.kernels.language.micro_kernel import Sums
from dpprims.kernels.language.programs import interleaved
from dpprims.kernels.language.tile import LINE, Tile
from dpprims.selector import DType, Program


class TileOutput(NamedTuple):
    """Where a tile lies in the result."""

    operands: KernelOperands  # the epilogue's, as (*row axes, column) from the tile's first column on
    row_shape: Index
    first_row: Index
    rows: int  # how many of the tile's rows lie inside the result
    columns: int  # the count from the tile's first column to the end of its block, which may exceed the tile's width


def _is_worth_prefetching(operand: View) -> bool:
    """Index tensors (`POSITION`) have no memory, and an operand that is the same for every row is already cached."""
    *row_strides, column_stride = operand.kind.strides
    return operand.kind.dtype != DType.POSITION and column_stride == 1 and any(each != 0 for each in row_strides)


@inline
def _prefetch_row(tile: Tile, operands: KernelOperands, index: Index) -> None:
    for operand in operands:
        if isinstance(operand, View) and _is_worth_prefetching(operand):
            for column in range(0, tile.columns, LINE):
                prefetch(operand, (*index, column), level=1)


@device_function
def prefetch_output(tile: Tile, output: TileOutput) -> None:
    """Prefetch what the epilogue will read and write, so that it arrives while the tile is multiplied."""
    index = output.first_row
    for _ in range(output.rows):
        _prefetch_row(tile, output.operands, index)
        index = next_index(index, output.row_shape)


@inline
def finish_from_registers(tile: Tile, epilogue: Program, output: TileOutput, sums: Sums, last: int | None) -> None:
    """Run the epilogue, fully unrolled, on a tile that has all its rows.

    `last` is the number of valid lanes in each row's last vector, or None if all of them are valid.
    """
    index, shape = output.first_row, output.row_shape
    for (_, column), vector in zip(tile.indices, sums, strict=True):
        ends_row = column + tile.lanes == tile.columns
        run(epilogue, at(output.operands, index), (column,), (vector,), tile.lanes, last if ends_row else None)
        if ends_row:
            index = next_index(index, shape) if len(shape) > 1 else (index[0] + 1,)


@inline
def _finish_whole_row(tile: Tile, epilogue: Program, operands: KernelOperands, sums: View) -> None:
    def finish(vector: int) -> tuple[Value, ...]:
        index = (vector * tile.lanes,)
        return run(epilogue, operands, index, (load(sums, index, tile.lanes),), tile.lanes)

    interleaved(finish, tile.vectors)


@device_function
def finish_from_memory(tile: Tile, epilogue: Program, output: TileOutput, sums: View) -> None:
    """Run the epilogue, row by row, on a tile whose sums have been stored."""
    index, columns, lanes = output.first_row, output.columns, tile.lanes
    for row in range(output.rows):
        operands = at(output.operands, index)
        if columns >= tile.columns:
            _finish_whole_row(tile, epilogue, operands, at(sums, (row,)))
        else:
            for column in range(0, columns, lanes):
                run(epilogue, operands, (column,), (load(sums, (row, column), lanes),), lanes, columns - column)
        index = next_index(index, output.row_shape)
