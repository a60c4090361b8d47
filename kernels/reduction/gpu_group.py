"""A work-group for each group. Its items reduce within their sub-groups, and those meet in local memory."""

from typing import Any

from dpprims.kernels.language import (
    Index,
    View,
    at,
    barrier,
    device_function,
    group_count,
    group_id,
    inline,
    kernel,
    load,
    local_count,
    local_id,
    run,
    size_of,
    store,
    sub_group_count,
    sub_group_id,
    sub_group_lane,
    unravel,
)
from dpprims.kernels.language.vectors import fold_sub_group
from dpprims.kernels.reduction.accumulators import (
    BLOCK,
    Sums,
    carried,
    combined,
    extent,
    finished,
    identities,
    through_stages,
)
from dpprims.kernels.reduction.stages import Stage, floating, schedule
from dpprims.selector import (
    Capability,
    Constants,
    Device,
    LocalMemory,
    Loop,
    Params,
    ParamsKey,
    Planner,
    Variant,
    group_each,
)
from dpprims.selector.expression import walk


@inline
def _across_sub_group(stage: Stage, sums: Sums) -> Sums:
    return tuple(map(fold_sub_group, stage.ops, sums))


@inline
def _post(board: View, sub_group: int, sums: Sums) -> None:
    for number, value in enumerate(sums):
        store(board, (sub_group * len(sums) + number,), value)


@inline
def _posted(stage: Stage, board: View, sub_group: int) -> Sums:
    return tuple(load(board, (sub_group * len(stage.ops) + number,)) for number in range(len(stage.ops)))


@device_function
def _sweep(stage: Stage, totals: Sums, group: Any, reduced: Index, board: View) -> Sums:
    given, shape = run(stage.invariants, group, (), totals), extent(stage, reduced)
    sums, block = identities(stage), identities(stage)
    for begin in range(0, size_of(shape), BLOCK * local_count()):
        element, end = begin + local_id(), min(begin + BLOCK * local_count(), size_of(shape))
        while element < end:
            block = combined(stage, block, run(stage.program, group, unravel(element, shape), given))
            element += local_count()
        sums, block = carried(stage, sums, block)
    sums = _across_sub_group(stage, sums)
    if sub_group_lane() == 0:
        _post(board, sub_group_id(), sums)
    barrier()
    sums = identities(stage)
    for sub_group in range(sub_group_count()):
        sums = combined(stage, sums, _posted(stage, board, sub_group))
    barrier()  # before the next stage writes the board
    return finished(stage, sums, shape)


@kernel
def reduce_together(c: Constants, operands: Any, kept: Index, reduced: Index, board: View) -> None:
    for number in range(group_id(), size_of(kept), group_count()):
        group = at(operands, unravel(number, kept))
        totals = through_stages(c.schedule, c.sweep, group, reduced, board)
        if local_id() == 0:
            run(c.schedule.finish, group, (), totals)


def validate(params: Params[Loop], device: Device) -> str | None:
    multiplies = any(node.op == "product" for node in walk(params.work.values))
    return "has no sub-group product" if multiplies else floating(params, device)


def plan(params: Params[Loop], planner: Planner) -> None:
    loop, device = params.work.collapsed, planner.device
    stages, operands = schedule(loop)
    kept, reduced = loop.sizes(loop.kept), loop.sizes(loop.reduced)
    dispatch = group_each(device, size_of(kept), size_of(reduced))
    board = LocalMemory(max(stages.totals, 1) * dispatch.group_size // min(device.sub_group_sizes))
    planner.launch(reduce_together, dispatch, Constants(schedule=stages, sweep=_sweep), operands, kept, reduced, board)


VARIANT = Variant(
    "gpu_group", ParamsKey(requires=Capability.SUB_GROUPS | Capability.LOCAL_MEMORY), plan, validate=validate
)
