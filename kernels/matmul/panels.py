"""Packs a matrix into panels: (panel, depth, columns of one tile), so that a tile reads one run of memory."""

import math
from collections.abc import Sequence

from dpprims.kernels.language import (
    View,
    at,
    device_function,
    inline,
    kernel,
    load,
    prefetch,
    share,
    shifted,
    size_of,
    store,
    transposed,
    unravel,
)
from dpprims.kernels.language.tile import Tile
from dpprims.kernels.language.vectors import transpose_square
from dpprims.kernels.matmul.matrices import has_unit_stride, matrix
from dpprims.selector import Constants, Planner, Shape, Tensor, ceil_div, core_each, round_up

AHEAD = 8  # rows; each is a new page, where the processor's own prefetcher starts again


@device_function
def _copy_rows(tile: Tile, b: View, panels: View, depth: int, columns: int) -> None:
    padded = (columns + tile.columns - 1) // tile.columns * tile.columns
    for k in range(depth):
        for column in range(0, padded, tile.lanes):
            source = min(column, (columns - 1) // tile.lanes * tile.lanes)
            vector = load(b, (k, source), tile.lanes, columns - source)
            store(panels, (column // tile.columns, k, column % tile.columns), vector, tile.lanes)
            prefetch(b, (k + AHEAD, source))


@device_function
def _transpose(tile: Tile, b: View, panels: View, depth: int, columns: int) -> None:
    padded = (columns + tile.columns - 1) // tile.columns * tile.columns
    for column in range(0, padded, tile.lanes):
        source = min(column, columns - 1)
        for k in range(0, depth, tile.lanes):
            target = shifted(at(panels, (column // tile.columns,)), (k, column % tile.columns))
            transpose_square(transposed(shifted(b, (k, source))), target, tile.lanes, columns - source, depth - k)


@inline
def pack(tile: Tile, b: View, panels: View, depth: int, columns: int) -> None:
    """Columns past the last repeat real ones. `panels` must have room for a depth rounded up to whole vectors."""
    (_transpose if b.kind.strides[0] == 1 else _copy_rows)(tile, b, panels, depth, columns)


@kernel
def pack_panels(c: Constants, b: View, panels: View) -> None:
    first, last = share(size_of(panels.shape[:-2]))
    for number in range(first, last):
        index = unravel(number, panels.shape[:-2])
        left = index[-1] * c.tile.columns
        source, target = shifted(at(b, index[:-1]), (0, left)), shifted(at(panels, index[:-1]), index[-1:])
        pack(c.tile, source, target, b.shape[-2], min(c.tile.columns, b.shape[-1] - left))


def packable(b: Tensor, groups: Sequence[Shape], planner: Planner) -> Tensor:
    """As (*batch, depth, columns), with a unit stride along one of the last two."""
    return matrix(b, groups, planner, lambda view: has_unit_stride(view, -1) or has_unit_stride(view, -2))


def packed(b: Tensor, groups: Sequence[Shape], tile: Tile, planner: Planner) -> Tensor:
    """All of `b` in panels, of its own type."""
    *batch, depth, columns = (math.prod(b.shape[axis] for axis in group) for group in groups)
    shape = (*batch, ceil_div(columns, tile.columns), round_up(depth, tile.lanes), tile.columns)

    def fill(planner: Planner, panels: Tensor) -> None:
        constants, dispatch = (
            Constants(tile=Tile(1, tile.vectors, tile.lanes)),
            core_each(planner.device, math.prod(shape[:-2]), b.nbytes),
        )
        planner.launch(pack_panels, dispatch, constants, packable(b, groups, planner), panels)

    source = b.transpose([axis for group in groups for axis in group])
    layout = f"panels {shape} from {source.start} of {source.shape} by {source.strides}"
    return planner.reordered(b, layout, shape, b.dtype, fill)
