"""The variant for inputs whose fastest axis is not the output's. It transposes square tiles of them in registers."""

from typing import Any

from dpprims.kernels.elementwise import crossing
from dpprims.kernels.language import (
    Index,
    KernelOperands,
    at,
    device_function,
    inline,
    kernel,
    private,
    run,
    share,
    shifted,
    size_of,
    transposed,
    unravel,
)
from dpprims.kernels.language.vectors import transpose_square
from dpprims.selector import BEST, ON_CPU, Constants, Loop, Params, Planner, Variant, ceil_div, core_each

BLOCK = 64  # rows and columns that are finished together, so that each cache line is used whole


@inline
def _with_transposed_inputs(operands: KernelOperands, lanes: int, rows: int, columns: int | None) -> KernelOperands:
    """Return the operands of one square, with a private copy in place of each column-major input."""

    def row_major(operand: Any) -> Any:
        if not crossing.is_column_major(operand):
            return operand
        copy = private(lanes, lanes)
        transpose_square(transposed(operand), copy, lanes, *((lanes, None) if columns is None else (columns, rows)))
        return copy

    return tuple(map(row_major, operands))


@device_function
def _map_square(c: Constants, operands: KernelOperands, rows: int, columns: int | None) -> None:
    """Run the program on one square. `columns` is None for a whole one, as masked loads defeat the prefetcher."""
    square = _with_transposed_inputs(operands, c.lanes, rows, columns)
    for row in range(rows):
        run(c.program, square, (row,), (), c.lanes, columns)


@kernel
def map_squares(c: Constants, operands: KernelOperands, blocks: Index, height: int, width: int) -> None:
    first, last = share(size_of(blocks))
    for block in range(first, last):
        index = unravel(block, blocks)
        plane = at(operands, index[:-2])
        for top in range(index[-2] * BLOCK, min((index[-2] + 1) * BLOCK, height), c.lanes):
            rows = min(height - top, c.lanes)
            for left in range(index[-1] * BLOCK, min((index[-1] + 1) * BLOCK, width), c.lanes):
                if rows == c.lanes and width - left >= c.lanes:
                    _map_square(c, shifted(plane, (top, left)), c.lanes, None)
                else:
                    _map_square(c, shifted(plane, (top, left)), rows, width - left)


def plan(params: Params[Loop], planner: Planner) -> None:
    loop = crossing.in_planes(params.work)
    *planes, height, width = loop.shape
    blocks = (*planes, ceil_div(height, BLOCK), ceil_div(width, BLOCK))
    program, operands = loop.as_program()
    dispatch = core_each(planner.device, size_of(blocks), loop.nbytes)
    constants = Constants(program=program, lanes=planner.device.lanes)
    planner.launch(map_squares, dispatch, constants, operands, blocks, height, width)


VARIANT = Variant("cpu_transpose", ON_CPU, plan, BEST, crossing.validate)
