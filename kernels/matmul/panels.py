"""Packs a matrix into panels of (panel, depth, columns of one tile), so that a tile reads contiguous memory."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from dpprims.kernels.language import (
    View,
    at,
    device_function,
    inline,
    kernel,
    private,
    share,
    shifted,
    size_of,
    store,
    unravel,
)
from dpprims.kernels.language.tile import Tile
from dpprims.kernels.language.vectors import transpose_square
from dpprims.kernels.matmul.matrices import as_matrix, has_unit_stride
from dpprims.kernels.matmul.packing import packed_as
from dpprims.kernels.matmul.prologue import FactorOperands, Prologue, prefetch_factor, read_factor, transposed_factor
from dpprims.selector import Constants, Planner, Shape, Tensor, ceil_div, core_each
from dpprims.selector.loop import Factor

PREFETCH_ROWS = 8  # each row may be on a new page, where the hardware prefetcher has to start again


@device_function
def _copy_rows(
    tile: Tile, prologue: Prologue | None, b: FactorOperands, panels: View, depth: int, columns: int
) -> None:
    padded = (columns + tile.columns - 1) // tile.columns * tile.columns
    for k in range(depth):
        for column in range(0, padded, tile.lanes):
            source = min(column, (columns - 1) // tile.lanes * tile.lanes)
            vector = read_factor(prologue, b, (k, source), tile.lanes, columns - source)
            store(panels, (column // tile.columns, k, column % tile.columns), vector, tile.lanes)
            prefetch_factor(b, (k + PREFETCH_ROWS, source))


@device_function
def _compute_square(tile: Tile, prologue: Prologue, b: FactorOperands, square: View, rows: int, columns: int) -> None:
    for row in range(min(rows, tile.lanes)):
        store(square, (row,), read_factor(prologue, b, (row, 0), tile.lanes, columns), tile.lanes)


@inline
def _square(tile: Tile, prologue: Prologue | None, b: FactorOperands, rows: int, columns: int) -> View:
    """Return a view of the `lanes` by `lanes` elements at the origin of `b`, computing them if it has a prologue."""
    if isinstance(b, View):
        return b
    assert prologue is not None
    square = private(tile.lanes, tile.lanes)
    _compute_square(tile, prologue, b, square, rows, columns)
    return square


@device_function
def _transpose(
    tile: Tile, prologue: Prologue | None, b: FactorOperands, panels: View, depth: int, columns: int
) -> None:
    padded = (columns + tile.columns - 1) // tile.columns * tile.columns
    for column in range(0, padded, tile.lanes):
        source = min(column, columns - 1)
        for k in range(0, depth, tile.lanes):
            target = shifted(at(panels, (column // tile.columns,)), (k, column % tile.columns))
            square = _square(tile, prologue, transposed_factor(shifted(b, (k, source))), columns - source, depth - k)
            transpose_square(square, target, tile.lanes, columns - source, depth - k)


@inline
def pack(
    tile: Tile, b: FactorOperands, panels: View, depth: int, columns: int, prologue: Prologue | None = None
) -> None:
    """Pack `b[:depth, :columns]`. `panels` needs room for `tile.padded_depth(depth)`, and its padding is arbitrary."""
    is_transposed = b.kind.strides[0] == 1 if isinstance(b, View) else prologue is not None and prologue.is_transposed
    (_transpose if is_transposed else _copy_rows)(tile, prologue, b, panels, depth, columns)


@kernel
def pack_panels(c: Constants, b: View, panels: View) -> None:
    first, last = share(size_of(panels.shape[:-2]))
    for number in range(first, last):
        index = unravel(number, panels.shape[:-2])
        left = index[-1] * c.tile.columns
        source, target = shifted(at(b, index[:-1]), (0, left)), shifted(at(panels, index[:-1]), index[-1:])
        pack(c.tile, source, target, b.shape[-2], min(c.tile.columns, b.shape[-1] - left))


def packable(b: Factor, axes: Sequence[Shape], planner: Planner) -> Tensor:
    """Return `b` as (*batch, depth, columns), copying it unless one of the last two axes is contiguous."""
    return as_matrix(b, axes, planner, lambda view: has_unit_stride(view, -1) or has_unit_stride(view, -2))


def packed(b: Tensor, axes: Sequence[Shape], tile: Tile, planner: Planner) -> Tensor:
    """Return all of `b` packed into panels. They keep its type, since a tile converts them as it loads."""
    *batch, depth, columns = (math.prod(b.shape[axis] for axis in run) for run in axes)
    shape = (*batch, ceil_div(columns, tile.columns), tile.padded_depth(depth), tile.columns)

    def fill(planner: Planner, panels: Tensor) -> None:
        dispatch = core_each(planner.device, math.prod(shape[:-2]), b.nbytes)
        constants = Constants(tile=replace(tile, rows=1))  # tiles of every height share one kernel
        planner.launch(pack_panels, dispatch, constants, packable(b, axes, planner), panels)

    return packed_as("panels", b.transpose(list(itertools.chain(*axes))), shape, b.dtype, fill, planner)
