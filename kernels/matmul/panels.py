"""Packs a matrix into panels: (panel, depth, columns of one tile), so that a tile reads one run of memory."""

from dpprims.kernels.language import (
    View,
    at,
    device_function,
    flipped,
    inline,
    kernel,
    load,
    prefetch,
    share,
    shifted,
    store,
)
from dpprims.kernels.language.tile import Tile
from dpprims.kernels.language.vectors import transpose_square
from dpprims.selector import Constants, Planner, Tensor, ceil_div, core_each, round_up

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
            transpose_square(flipped(shifted(b, (k, source))), target, tile.lanes, columns - source, depth - k)


@inline
def pack(tile: Tile, b: View, panels: View, depth: int, columns: int) -> None:
    """Columns past the last repeat real ones. `panels` must have room for a depth rounded up to whole vectors."""
    (_transpose if b.kind.strides[0] == 1 else _copy_rows)(tile, b, panels, depth, columns)


@kernel
def pack_panels(c: Constants, b: View, panels: View) -> None:
    first, last = share(panels.shape[0])
    for panel in range(first, last):
        columns = min(c.tile.columns, b.shape[1] - panel * c.tile.columns)
        pack(c.tile, shifted(b, (0, panel * c.tile.columns)), shifted(panels, (panel,)), b.shape[0], columns)


def packed(b: Tensor, tile: Tile, planner: Planner) -> Tensor:
    """The whole matrix `b` in panels, of its own type."""
    depth, columns = b.shape
    shape = (ceil_div(columns, tile.columns), round_up(depth, tile.lanes), tile.columns)

    def fill(planner: Planner, panels: Tensor) -> None:
        dispatch = core_each(planner.device, shape[0], b.nbytes)
        planner.launch(pack_panels, dispatch, Constants(tile=Tile(1, tile.vectors, tile.lanes)), b, panels)

    return planner.reordered(b, f"panels {shape} of strides {b.strides}", shape, b.dtype, fill)
