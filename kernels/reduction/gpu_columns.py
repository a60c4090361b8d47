"""A group for each lane of neighbouring work-items, for data whose fastest axis is kept, and for short groups.

A work-group is a rectangle: across it lie different groups, and the items down it share the same ones.
"""

from dataclasses import replace
from typing import Any

from dpprims.kernels.elementwise.gpu_shapes import WITH_LOCAL_MEMORY, vector_lanes
from dpprims.kernels.language import (
    Index,
    View,
    at,
    barrier,
    device_function,
    group_id,
    inline,
    kernel,
    load,
    local_id,
    run,
    shifted,
    size_of,
    store,
)
from dpprims.kernels.language.narrow import Divisors, divisors, narrowed, split_index
from dpprims.kernels.reduction import gpu_group, gpu_sweep
from dpprims.kernels.reduction.accumulators import Sums, combined, finished, identities, through_stages
from dpprims.kernels.reduction.gpu_sweep import accumulate, count_for, counts, in_parts
from dpprims.kernels.reduction.stages import FLOAT32_SUMS, Stage, schedule
from dpprims.selector import (
    FAIR,
    GOOD,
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
from dpprims.selector.dispatch import group_size

WIDE = 32  # items across, whose vectors are several cache lines
ROWS_AN_ITEM = 8


@inline
def _post(stage: Stage, board: View, item: Any, sums: Sums) -> None:
    for number, vector in enumerate(sums):
        store(board, ((item * len(sums) + number) * stage.lanes,), vector, stage.lanes)


@inline
def _with_posted(stage: Stage, sums: Sums, board: View, item: Any) -> Sums:
    posted = (load(board, ((item * len(sums) + number) * stage.lanes,), stage.lanes) for number in range(len(sums)))
    return combined(stage, sums, tuple(posted))


@device_function
def _meet(stage: Stage, mine: Sums, board: View, place: Index) -> Sums:
    column, across, down = place
    _post(stage, board, local_id(), mine)
    barrier()
    sums = identities(stage)
    for row in range(down):
        sums = _with_posted(stage, sums, board, row * across + column)
    barrier()  # before the next stage writes the board
    return sums


@inline
def _sweep(
    stage: Stage, totals: Sums, c: Constants, group: Any, walk: Any, first: Any, both: Index, meeting: Any
) -> Sums:
    count, origin = count_for(stage, both), (0,) * (len(walk[0]) + 2)
    sums = accumulate(stage, run(stage.invariants, group, origin, totals, stage.lanes), group, walk, first, count)
    return finished(stage, _meet(stage, sums, *meeting) if c.shares and stage.ops else sums, (count,))


@inline
def _groups_of(c: Constants, operands: Any, index: Index, reduced: Divisors) -> Any:
    """With the axes (*reduced, lane)."""
    return shifted(at(narrowed(operands), index[:-1]), (*(0,) * (len(reduced) + 1), index[-1]))


@inline
def _finish(c: Constants, group: Any, reduced: Divisors, totals: Sums) -> None:
    run(c.schedule.finish, group, (0,) * (len(reduced) + 2), totals, c.lanes)


@kernel
def reduce_side_by_side(
    c: Constants, operands: Any, grid: Any, shapes: Any, sizes: Index, both: Index, board: View
) -> None:
    (part, strip), (row, column) = split_index(group_id(), grid[0]), split_index(local_id(), grid[1])
    (kept, reduced), (parts, across, down, groups) = shapes, sizes
    number = (strip * across + column) * c.lanes
    group = _groups_of(c, operands, (part, *split_index(min(number, groups - c.lanes), kept)), reduced)
    first = part * down + row if number < groups else both[0]  # items past the end still have to reach the barriers
    meeting = board, (column, across, down)
    totals = through_stages(c.schedule, c.sweep, c, group, (reduced, parts * down, (0,)), first, both, meeting)
    if row == 0 and number < groups:
        _finish(c, group, reduced, totals)


def priority(params: Params[Loop], device: Device) -> int:
    return FAIR if gpu_group.priority(params, device) == GOOD else GOOD


def _by_lane(loop: Loop) -> Loop:
    order = [*loop.kept[:-1], *loop.reduced, loop.kept[-1]]
    return loop.viewed(lambda tensor: tensor.transpose(order), range(len(loop.kept) - 1, len(order) - 1))


def shape_of(loop: Loop, device: Device) -> tuple[Dispatch, int, int]:
    """The dispatch, the lanes and the items down a work-group, for a collapsed loop `in_parts`."""
    loop, parts = _by_lane(loop), loop.shape[0]
    lanes = vector_lanes(loop.shape[-1], loop.values, loop.targets)
    vectors, rows = size_of(loop.sizes(loop.kept[1:])) // lanes, size_of(loop.sizes(loop.reduced)) // parts
    most, narrowest = group_size(device, 1 << 30), min(1 << max(vectors - 1, 0).bit_length(), WIDE)
    down = (
        1
        if vectors >= device.busy_items
        else min(1 << max(rows // ROWS_AN_ITEM, 1).bit_length() - 1, most // narrowest)
    )
    across = min(most // down, max(1 << max(vectors - 1, 0).bit_length(), narrowest))
    return Dispatch(parts * ceil_div(vectors, across), across * down), lanes, down


def launch(loop: Loop, planner: Planner) -> None:
    dispatch, lanes, down = shape_of(loop, planner.device)
    (parts, *kept), reduced, across = loop.sizes(loop.kept), loop.sizes(loop.reduced), dispatch.group_size // down
    stages, operands = schedule(_by_lane(loop), lanes, parks=False)
    widest = max((len(stage.ops) for stage in stages.stages), default=0)
    constants = Constants(schedule=stages, sweep=_sweep, lanes=lanes, shares=down > 1)
    grid, shapes = (
        (divisors((parts, dispatch.groups // parts)), divisors((down, across))),
        (divisors(tuple(kept)), divisors(reduced)),
    )
    sizes, board = (
        (parts, across, down, size_of(tuple(kept))),
        LocalMemory(max((down > 1) * widest * lanes * dispatch.group_size, 1)),
    )
    planner.launch(
        reduce_side_by_side, dispatch, constants, operands, grid, shapes, sizes, counts(size_of(reduced), 1), board
    )


def plan(params: Params[Loop], planner: Planner) -> None:
    launch(in_parts(params.work.collapsed), planner)


KEY = replace(WITH_LOCAL_MEMORY, accumulator_types=FLOAT32_SUMS)
VARIANT = Variant("gpu_columns", KEY, plan, priority, gpu_sweep.validate)
