"""Packs a matrix into panels of (panel, depth, columns of one tile), so that a tile reads contiguous memory."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from dpprims.kernels.elementwise import clear, copy
from dpprims.kernels.language import (
    Value,
    View,
    at,
    device_function,
    inline,
    kernel,
    load,
    private,
    share,
    shifted,
    size_of,
    store,
    transposed,
    unravel,
)
from dpprims.kernels.language.tile import Tile
from dpprims.kernels.language.vectors import transpose_square, transpose_vectors
from dpprims.kernels.matmul.matrices import as_matrix, has_unit_stride
from dpprims.kernels.matmul.packing import packed_as
from dpprims.kernels.matmul.prologue import FactorOperands, Prologue, prefetch_factor, read_factor, transposed_factor
from dpprims.selector import Constants, Planner, Shape, Tensor, ceil_div, core_each, round_up
from dpprims.selector.expression import minimum, where
from dpprims.selector.loop import Factor
from dpprims.selector.sizes import always_equal, sym_max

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


@inline
def _load_lanes(tile: Tile, b: View, count: int | None) -> Value:
    return load(b, (), tile.lanes, count).splat(tile.lanes)  # type: ignore[no-any-return]


@device_function
def _load_vector(tile: Tile, b: View, count: int) -> Value:
    """Mask only a partial vector, since AVX2 does a masked load of narrow elements one lane at a time."""
    return _load_lanes(tile, b, None) if count >= tile.lanes else _load_lanes(tile, b, count)


@inline
def _pack_words(tile: Tile, b: View, depth: int, columns: int, target: View) -> None:
    """Pack up to `_step_of(b)` rows of one vector of columns, with zeros from row `depth` on."""
    members = tile.micro_kernel.depth_per_word
    if b.kind.strides[0] == 1:
        starts = (at(transposed(b), (minimum(columns - 1, column),)) for column in range(tile.lanes))
        rows = transpose_vectors([_load_vector(tile, start, depth) for start in starts])
    else:
        starts = (at(b, (minimum(depth - 1, row),)) for row in range(members))
        rows = [where(row < depth, _load_vector(tile, start, columns), 0) for row, start in enumerate(starts)]
    for first in range(0, len(rows), members):
        store(target, (first // members,), tile.micro_kernel.word_of_b(rows[first : first + members]), tile.lanes)


@inline
def _step_of(tile: Tile, b: View) -> int:
    return tile.lanes if b.kind.strides[0] == 1 else tile.micro_kernel.depth_per_word


@kernel
def pack_word_panels(c: Constants, b: View, panels: View) -> None:
    tile, (depth, width) = c.tile, b.shape[-2:]
    grid = (*b.shape[:-2], (width + tile.columns - 1) // tile.columns)
    first, last = share(size_of(grid))
    for number in range(first, last):
        index = unravel(number, grid)
        matrix, left = at(b, index[:-1]), index[-1] * tile.columns
        for k in range(0, depth, _step_of(tile, matrix)):
            for column in range(0, tile.columns, tile.lanes):
                source = min(left + column, width - 1)
                target = shifted(at(panels, index), (k // tile.micro_kernel.depth_per_word, column))
                _pack_words(tile, shifted(matrix, (k, source)), depth - k, width - source, target)


def packable(b: Factor, axes: Sequence[Shape], planner: Planner) -> Tensor:
    """Return `b` as (*batch, depth, columns), copying it unless one of the last two axes is contiguous."""
    return as_matrix(b, axes, planner, lambda view: has_unit_stride(view, -1) or has_unit_stride(view, -2))


def _with_longer_runs(b: Tensor, run: int, longer: int, planner: Planner) -> Tensor:
    """Return a copy of the matrices `b` with zeros after each `run` rows, which fill them up to `longer` rows."""
    (*batch, depth, columns), axis = b.shape, b.rank - 1
    padded = planner.scratch((*batch, depth // run * longer, columns))
    runs = padded.split(axis - 1, (depth // run, longer))
    copy(b.split(axis - 1, (depth // run, run)), runs.narrow(axis, 0, run), planner)
    clear(runs.narrow(axis, run, longer - run), planner)
    return padded


def packed_in_words(b: Tensor, axes: Sequence[Shape], run: int, tile: Tile, planner: Planner) -> Tensor:
    """Return all of `b` as panels of the micro-kernel's words. Each `run` elements of the depth start a new word."""
    micro_kernel, (*whole_batch, depth, columns) = tile.micro_kernel, merged_shape(b, axes)
    b, longer = without_broadcast_batch(b, axes), round_up(run, micro_kernel.depth_per_word)
    words = (depth // run * longer if run else 0) // micro_kernel.depth_per_word
    across = ceil_div(columns, tile.columns)
    # An axis of size 1 has stride 0, which would compile a separate kernel.
    of_matrix = sym_max(across, 2), tile.padded_depth(words), tile.columns

    def fill(planner: Planner, panels: Tensor) -> None:
        matrices = packable(b, axes, planner)
        if not always_equal(depth, run) and longer > run:
            matrices = _with_longer_runs(matrices, run, longer, planner)
        dispatch = core_each(planner.device, math.prod(panels.shape[:-3]) * across, b.nbytes + panels.nbytes)
        planner.launch(pack_word_panels, dispatch, Constants(tile=replace(tile, rows=1)), matrices, panels)

    source, shape = b.transpose(list(itertools.chain(*axes))), (*merged_shape(b, axes[:-2]), *of_matrix)
    panels = packed_as("panels", source, shape, micro_kernel.b_word, fill, planner, (micro_kernel.b_type, run))
    return panels.broadcast_to((*whole_batch, *of_matrix)).with_constant_strides(2)


def without_broadcast_batch(b: Tensor, axes: Sequence[Shape]) -> Tensor:
    """Keep one of each matrix that `b` repeats, so that it is packed only once."""
    for (axis,) in axes[:-2]:
        b = b if b.strides[axis] else b.narrow(axis, 0, 1)
    return b


def merged_shape(b: Tensor, axes: Sequence[Shape]) -> Shape:
    return tuple(math.prod(b.shape[axis] for axis in run) for run in axes)


def packed(b: Tensor, axes: Sequence[Shape], tile: Tile, planner: Planner) -> Tensor:
    """Return all of `b` packed into panels. They keep its type, since a tile converts them as it loads."""
    *batch, depth, columns = merged_shape(b, axes)
    shape = (*batch, ceil_div(columns, tile.columns), tile.padded_depth(depth), tile.columns)

    def fill(planner: Planner, panels: Tensor) -> None:
        dispatch = core_each(planner.device, math.prod(shape[:-2]), b.nbytes)
        constants = Constants(tile=replace(tile, rows=1))  # tiles of every height share one kernel
        planner.launch(pack_panels, dispatch, constants, packable(b, axes, planner), panels)

    return packed_as("panels", b.transpose(list(itertools.chain(*axes))), shape, b.dtype, fill, planner)
