"""One row times packed panels, which is bound by reading them.

A core reads several distant panels side by side, since it gets more bandwidth from several streams than from one.
"""

from dataclasses import replace

from dpprims.kernels.language import (
    KernelOperands,
    View,
    at,
    inline,
    kernel,
    load,
    prefetch,
    private,
    share,
    shifted,
)
from dpprims.kernels.language.micro_kernel import Sums
from dpprims.kernels.language.tile import LINE, MAX_DEPTH_STEP, Tile, store_sums, with_stored, zero_sums
from dpprims.kernels.matmul.matrices import Epilogue
from dpprims.kernels.matmul.tile_epilogue import TileOutput, finish_from_memory
from dpprims.selector import Constants, Dispatch, Planner, Tensor
from dpprims.selector.expression import where

STREAMS = 4
PREFETCH_DISTANCE = 256  # elements, in each stream


@inline
def _streams(b: View, first: int, spacing: int, end: int) -> tuple[View, ...]:
    """Return the panels that are read together. Those from `end` on repeat the first."""
    numbers = (first + stream * spacing for stream in range(STREAMS))
    return tuple(at(b, (where(number < end, number, first),)) for number in numbers)


@inline
def _add_products(tile: Tile, sums: Sums, a: View, panels: tuple[View, ...], k: int) -> Sums:
    """Each row of `tile` holds the sums of one panel."""
    for panel in panels:
        for column in range(0, tile.columns, LINE):
            prefetch(panel, (k, column + PREFETCH_DISTANCE), level=1)
    element, pairs = load(a, (k,)), zip(tile.indices, sums, strict=True)
    return tuple(
        tile.micro_kernel.multiply_add(element, load(panels[stream], (k, column), tile.lanes), previous)
        for (stream, column), previous in pairs
    )


@kernel
def multiply_row(c: Constants, a: View, b: View, operands: KernelOperands, width: int) -> None:
    """`b` is (panel, depth, column), and the epilogue's operands are (1, column)."""
    tile, depth, totals = c.tile, a.shape[0], private(STREAMS, c.tile.columns)
    first, last = share(b.shape[0])
    spacing = (last - first + STREAMS - 1) // STREAMS
    for start in range(first, first + spacing):
        panels = _streams(b, start, spacing, last)
        store_sums(tile, totals, zero_sums(tile))
        for step in range(0, depth, MAX_DEPTH_STEP):
            sums = zero_sums(tile)
            for k in range(step, min(step + MAX_DEPTH_STEP, depth)):
                sums = _add_products(tile, sums, a, panels, k)
            store_sums(tile, totals, with_stored(tile, totals, sums))
        for stream in range((last - start + spacing - 1) // spacing):
            left = (start + stream * spacing) * tile.columns
            output = TileOutput(shifted(operands, (0, left)), (1,), (0,), 1, width - left)
            finish_from_memory(tile, c.epilogue, output, shifted(totals, (stream,)))


def launch(
    a: Tensor, b: Tensor, width: int, tile: Tile, epilogue: Epilogue, dispatch: Dispatch, planner: Planner
) -> None:
    """`a` has one row, and `b` holds the panels of one matrix for `tile`."""

    def last_axes(operand: Tensor, count: int) -> Tensor:
        return operand.transpose(range(operand.rank - count, operand.rank))

    operands = tuple(last_axes(each, 2) if isinstance(each, Tensor) else each for each in epilogue.operands)
    constants = Constants(tile=replace(tile, rows=STREAMS), epilogue=epilogue.program)
    planner.launch(
        multiply_row, dispatch, constants, last_axes(a, 1), last_axes(b, 3).with_constant_strides(2), operands, width
    )
    epilogue.finish()
