"""The variant for inputs whose fastest axis is not the output's.

A work-group transposes a square tile of each in local memory, so that reads and writes both coalesce.
"""

import math

from dpprims.kernels.elementwise import crossing, gpu_vector
from dpprims.kernels.elementwise.gpu_shapes import WITH_LOCAL_MEMORY, vector_lanes
from dpprims.kernels.language import (
    KernelOperands,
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
from dpprims.kernels.language.int32 import Divisors, divisors, split_index, to_int32, with_int32_indexing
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
from dpprims.selector.sizes import hint

ITEMS = 256  # the work-group size
MAX_TRANSPOSED = 3  # inputs; the squares of more would take so much local memory that fewer work-groups run at once
SIDE = 32  # A square has this side, or twice this for a single large input.
MIN_SIDE = 8  # A plane with a shorter side is not worth transposing.


@inline
def _vector_index(c: Constants, number: int, lanes: int) -> tuple[int, int]:
    """Return the row and column of the `number`th vector of a square."""
    element = to_int32(number) * lanes
    return element >> c.side.bit_length() - 1, element & c.side - 1


@inline
def _with_transposed_inputs(
    c: Constants, operands: KernelOperands, local: View, rows: int, columns: int
) -> KernelOperands:
    """Return the operands of one square, with a copy in local memory for each column-major input.

    The copy's rows are padded by one element, which avoids bank conflicts.
    """
    results, lanes = list(operands), c.read_lanes
    for number, slot in enumerate(n for n, each in enumerate(operands) if crossing.is_column_major(each)):
        copy = results[slot] = transposed(as_dense(local, (number * c.side * (c.side + 1),), c.side, c.side + 1))
        places = [_vector_index(c, local_id() + first, lanes) for first in range(0, c.side**2 // lanes, ITEMS)]
        inside = [(minimum(x, to_int32(columns) - 1), minimum(y, to_int32(rows) - lanes)) for x, y in places]
        vectors = [load(transposed(operands[slot]), index, lanes) for index in inside]
        for (x, y), vector in zip(places, vectors, strict=True):
            for lane in range(lanes):
                store(copy, (y + lane, x), vector.lane(lane))
    return tuple(results)


@kernel
def transpose_squares(
    c: Constants, operands: KernelOperands, squares: Divisors, height: int, width: int, local: View
) -> None:
    index = split_index(group_id(), squares)
    top, left = index[-2] * c.side, index[-1] * c.side
    corner = shifted(at(with_int32_indexing(operands), index[:-2]), (to_int32(top), to_int32(left)))
    square = _with_transposed_inputs(c, corner, local, height - top, width - left)
    barrier()
    for number in range(c.passes):
        row, column = _vector_index(c, local_id() + number * ITEMS, c.lanes)
        if row < height - top and column < width - left:
            run(c.program, square, (row, column), (), c.lanes)


def validate(params: Params[Loop], device: Device) -> str | None:
    if reason := crossing.validate(params, device) or gpu_vector.validate(params, device):
        return reason
    crossed = sum(map(crossing.is_column_major, crossing.in_planes(params.work).sources))
    return f"transposes at most {MAX_TRANSPOSED} inputs" if crossed > MAX_TRANSPOSED else None


def priority(params: Params[Loop], device: Device) -> int:
    """A thin plane would leave most of each square idle, and its few strided accesses share their lines anyway."""
    return BEST if min(crossing.in_planes(params.work).shape[-2:]) >= MIN_SIDE else FAIR


def plan(params: Params[Loop], planner: Planner) -> None:
    loop = crossing.in_planes(params.work)
    (*planes, height, width), (program, operands) = loop.shape, loop.as_program()
    crossed, rank = list(filter(crossing.is_column_major, loop.sources)), len(loop.shape)
    side = 2 * SIDE if len(crossed) == 1 and min(hint((height, width))) > SIDE else SIDE
    transposed_inputs = [lift(each.transpose([*range(rank - 2), rank - 1, rank - 2])) for each in crossed]
    lanes = vector_lanes(width, [lift(each) for each in loop.sources if each not in crossed], loop.targets)
    constants = Constants(
        program=program,
        side=side,
        lanes=lanes,
        read_lanes=vector_lanes(height, transposed_inputs),
        passes=side**2 // lanes // ITEMS,
    )
    squares = (*planes, ceil_div(height, side), ceil_div(width, side))
    dispatch, local = Dispatch(math.prod(squares), ITEMS), LocalMemory(len(crossed) * side * (side + 1))
    planner.launch(transpose_squares, dispatch, constants, operands, divisors(squares), height, width, local)


VARIANT = Variant("gpu_transpose", WITH_LOCAL_MEMORY, plan, priority, validate)
