"""For inputs whose fastest axis is not the output's: squares of them are transposed in registers on the way in."""

from typing import Any

from dpprims.kernels.language import (
    Index,
    View,
    at,
    flipped,
    inline,
    kernel,
    private,
    run,
    share,
    shifted,
    size_of,
    unravel,
)
from dpprims.kernels.language.vectors import transpose_square
from dpprims.selector import BEST, ON_CPU, Constants, Device, Loop, Params, Planner, Variant, ceil_div, core_each

BLOCK = 64  # rows and columns that are finished together, so that each cache line is used whole


@inline
def _turned(operands: Any, lanes: int, rows: int, columns: int) -> Any:
    """The operands of one square, with a transposed copy in place of each float input that runs down the rows."""

    def turned(operand: Any) -> Any:
        if not isinstance(operand, View) or operand.kind.strides != (1, None):
            return operand
        if operand.kind.dtype not in ("float16", "float32"):
            return operand
        copy = private(lanes, lanes)
        transpose_square(flipped(operand), copy, lanes, columns, rows)
        return copy

    return tuple(map(turned, operands))


@kernel
def map_squares(c: Constants, operands: Any, blocks: Index, height: int, width: int) -> None:
    first, last = share(size_of(blocks))
    for block in range(first, last):
        index = unravel(block, blocks)
        plane = at(operands, index[:-2])
        for top in range(index[-2] * BLOCK, min((index[-2] + 1) * BLOCK, height), c.lanes):
            rows = min(height - top, c.lanes)
            for left in range(index[-1] * BLOCK, min((index[-1] + 1) * BLOCK, width), c.lanes):
                square = _turned(shifted(plane, (top, left)), c.lanes, rows, width - left)
                for row in range(rows):
                    run(c.program, square, (row,), (), c.lanes, width - left)


def _crossing_axis(loop: Loop) -> int | None:
    """The fastest axis of the largest input that is strided along the last."""
    crossing = [
        t for t in loop.sources if t.strides[-1] not in (0, 1) and 1 in t.strides and t.dtype.startswith("float")
    ]
    return max(crossing, key=lambda tensor: tensor.distinct).strides.index(1) if crossing else None


def validate(params: Params[Loop], device: Device) -> str | None:
    loop = params.work.collapsed
    if loop.gathers:
        return "does not read at computed indices"
    if any(target.strides[-1] != 1 for target in loop.targets):
        return "needs outputs with one unit stride in common"
    return "needs an input whose fastest axis is not the output's" if _crossing_axis(loop) is None else None


def plan(params: Params[Loop], planner: Planner) -> None:
    loop = params.work.collapsed
    *outer, last = range(len(loop.shape))
    order = [*sorted(outer, key=lambda axis: axis == _crossing_axis(loop)), last]
    loop = loop.viewed(lambda tensor: tensor.transpose(order))
    *planes, height, width = loop.shape
    blocks = (*planes, ceil_div(height, BLOCK), ceil_div(width, BLOCK))
    program, operands = loop.as_program()
    dispatch = core_each(planner.device, size_of(blocks), loop.nbytes)
    constants = Constants(program=program, lanes=planner.device.lanes)
    planner.launch(map_squares, dispatch, constants, operands, blocks, height, width)


VARIANT = Variant("cpu_transpose", ON_CPU, plan, BEST, validate)
