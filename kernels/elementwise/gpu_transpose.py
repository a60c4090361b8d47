"""A work-group turns a square of each crossing input in local memory, so that reads and writes both coalesce."""

import math
from typing import Any

from dpprims.kernels.elementwise import crossing, gpu_vector
from dpprims.kernels.elementwise.gpu_shapes import WITH_LOCAL_MEMORY, vector_lanes
from dpprims.kernels.language import (
    View,
    as_dense,
    at,
    barrier,
    group_id,
    inline,
    kernel,
    load,
    local_id,
    run,
    shifted,
    store,
    transposed,
)
from dpprims.kernels.language.narrow import Divisors, divisors, narrow, narrowed, split_index
from dpprims.selector import (
    BEST,
    FAIR,
    Constants,
    Device,
    Dispatch,
    LocalMemory,
    Loop,
    Params,
    Planner,
    Variant,
    ceil_div,
)
from dpprims.selector.expression import lift, minimum

ITEMS = 256
MAX_TURNED = 3


@inline
def _place(c: Constants, number: Any, lanes: int) -> Any:
    """The row and column of a square's `number`th vector."""
    element = narrow(number) * lanes
    return element >> c.side.bit_length() - 1, element & c.side - 1


@inline
def _turned(c: Constants, operands: Any, board: View, rows: Any, columns: Any) -> Any:
    """The operands of one square, with a copy in local memory in place of each that runs down the rows."""
    results, lanes = list(operands), c.read_lanes
    for number, slot in enumerate(n for n, each in enumerate(operands) if crossing.runs_down(each)):
        copy = results[slot] = transposed(as_dense(board, (number * c.side * (c.side + 1),), c.side, c.side + 1))
        places = [_place(c, local_id() + first, lanes) for first in range(0, c.side**2 // lanes, ITEMS)]
        inside = [(minimum(x, narrow(columns) - 1), minimum(y, narrow(rows) - lanes)) for x, y in places]
        for (x, y), vector in zip(
            places, [load(transposed(operands[slot]), index, lanes) for index in inside], strict=True
        ):
            for lane in range(lanes):
                store(copy, (y + lane, x), vector.lane(lane))
    return tuple(results)


@kernel
def turn_squares(c: Constants, operands: Any, squares: Divisors, height: int, width: int, board: View) -> None:
    index = split_index(group_id(), squares)
    top, left = index[-2] * c.side, index[-1] * c.side
    corner = shifted(at(narrowed(operands), index[:-2]), (narrow(top), narrow(left)))
    square = _turned(c, corner, board, height - top, width - left)
    barrier()
    for turn in range(c.turns):
        row, column = _place(c, local_id() + turn * ITEMS, c.lanes)
        if row < height - top and column < width - left:
            run(c.program, square, (row, column), (), c.lanes)


def validate(params: Params[Loop], device: Device) -> str | None:
    if reason := crossing.validate(params, device) or gpu_vector.validate(params, device):
        return reason
    turned = sum(map(crossing.runs_down, crossing.in_planes(params.work).sources))
    return f"turns at most {MAX_TURNED} inputs" if turned > MAX_TURNED else None


def priority(params: Params[Loop], device: Device) -> int:
    """A thin plane would leave most of each square idle, and its few strided accesses share their lines anyway."""
    return BEST if min(crossing.in_planes(params.work).shape[-2:]) >= 8 else FAIR


def plan(params: Params[Loop], planner: Planner) -> None:
    loop = crossing.in_planes(params.work)
    (*planes, height, width), (program, operands) = loop.shape, loop.as_program()
    turned, rank = list(filter(crossing.runs_down, loop.sources)), len(loop.shape)
    side = 64 if len(turned) == 1 and min(height, width) > 32 else 32
    down = [lift(each.transpose([*range(rank - 2), rank - 1, rank - 2])) for each in turned]
    lanes = vector_lanes(width, [lift(each) for each in loop.sources if each not in turned], loop.targets)
    constants = Constants(
        program=program, side=side, lanes=lanes, read_lanes=vector_lanes(height, down), turns=side**2 // lanes // ITEMS
    )
    squares, board = (
        (*planes, ceil_div(height, side), ceil_div(width, side)),
        LocalMemory(len(turned) * side * (side + 1)),
    )
    planner.launch(
        turn_squares, Dispatch(math.prod(squares), ITEMS), constants, operands, divisors(squares), height, width, board
    )


VARIANT = Variant("gpu_transpose", WITH_LOCAL_MEMORY, plan, priority, validate)
