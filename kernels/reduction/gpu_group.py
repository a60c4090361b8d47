"""A work-group for each group. Its items reduce within their sub-groups, and those meet in local memory."""

from typing import Any

from dpprims.kernels.elementwise.gpu_shapes import vector_lanes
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
    local_count,
    local_id,
    run,
    size_of,
    store,
    sub_group_count,
    sub_group_id,
    sub_group_lane,
)
from dpprims.kernels.language.narrow import Divisors, divisors, narrowed, split_index
from dpprims.kernels.language.vectors import fold_sub_group
from dpprims.kernels.reduction import gpu_sweep
from dpprims.kernels.reduction.accumulators import Sums, combined, finished, folded, identities, through_stages
from dpprims.kernels.reduction.gpu_sweep import accumulate, count_for, counts, in_parts
from dpprims.kernels.reduction.stages import Schedule, Stage, schedule, split_stores
from dpprims.selector import (
    FAIR,
    GOOD,
    Capability,
    Constants,
    Device,
    Dispatch,
    LocalMemory,
    Loop,
    Params,
    ParamsKey,
    Planner,
    Variant,
)
from dpprims.selector.dispatch import ceil_div, group_each
from dpprims.selector.expression import walk

ELEMENTS_AN_ITEM = 16
SHORT = 32  # elements, up to which a group is better left to one work-item


@inline
def _across_sub_group(stage: Stage, sums: Sums) -> Sums:
    return tuple(map(fold_sub_group, stage.ops, folded(stage, sums)))


@inline
def _post(stage: Stage, board: View, sub_group: int, sums: Sums) -> None:
    for number, value in enumerate(sums, stage.earlier):
        store(board, (number * sub_group_count() + sub_group,), value)


@inline
def _with_posted(stage: Stage, sums: Sums, board: View, sub_group: int) -> Sums:
    places = ((number * sub_group_count() + sub_group,) for number in range(stage.earlier, stage.earlier + len(sums)))
    return combined(stage, sums, tuple(load(board, place) for place in places))


@inline
def _nothing(stage: Stage) -> Sums:
    return tuple(each.lane(0) for each in identities(stage))


@device_function
def meet(stage: Stage, mine: Sums, board: View) -> Sums:
    """Each total has its own part of the board, so one barrier a stage is enough."""
    sums = _across_sub_group(stage, mine)
    if sub_group_lane() == 0:
        _post(stage, board, sub_group_id(), sums)
    barrier()
    sums = _nothing(stage)
    for sub_group in range(sub_group_count()):
        sums = _with_posted(stage, sums, board, sub_group)
    return sums


@inline
def _sweep(stage: Stage, totals: Sums, group: Any, walk: Any, first: Any, both: Index, board: View) -> Sums:
    count = count_for(stage, both)
    mine = accumulate(stage, run(stage.invariants, group, (), totals), group, walk, first, count)
    return finished(stage, meet(stage, mine, board), (count,)) if stage.ops else ()


@kernel
def reduce_together(
    c: Constants, operands: Any, kept: Divisors, reduced: Divisors, parts: int, both: Index, board: View
) -> None:
    index = split_index(group_id(), kept)
    group, first = at(narrowed(operands), index), (index[0] * local_count() + local_id()) * c.lanes
    walk = reduced, parts * local_count() * c.lanes, ()
    totals = through_stages(c.schedule, c.sweep, group, walk, first, both, board)
    if local_id() == 0:
        run(c.schedule.finish, group, (), totals)


def validate(params: Params[Loop], device: Device) -> str | None:
    if any(node.op == "product" for node in walk(params.work.values)):
        return "has no sub-group product"
    loop = in_parts(params.work.collapsed)
    fits = shape_of(loop, device)[0].groups == size_of(loop.sizes(loop.kept))
    return gpu_sweep.validate(params, device) if fits else "has too many groups for one launch"


def priority(params: Params[Loop], device: Device) -> int:
    loop = params.work.collapsed
    is_rows = loop.lead.strides[loop.kept[-1]] != 1 and size_of(loop.sizes(loop.reduced)) > SHORT
    return GOOD if is_rows else FAIR


def shape_of(loop: Loop, device: Device) -> tuple[Dispatch, int]:
    """The dispatch and the lanes for a collapsed loop `in_parts`."""
    lanes = vector_lanes(loop.shape[-1], loop.values, [target for target, _ in split_stores(loop)[0]])
    items = ceil_div(size_of(loop.sizes(loop.reduced)), ELEMENTS_AN_ITEM * loop.shape[0])
    return group_each(device, size_of(loop.sizes(loop.kept)), items), lanes


def board_for(stages: Schedule, dispatch: Dispatch, device: Device) -> LocalMemory:
    """With room for the narrowest sub-groups that the compiler may choose."""
    return LocalMemory(max(stages.totals, 1) * dispatch.group_size // min(device.sub_group_sizes))


def launch(loop: Loop, planner: Planner) -> None:
    (dispatch, lanes), kept, reduced = shape_of(loop, planner.device), loop.sizes(loop.kept), loop.sizes(loop.reduced)
    stages, operands = schedule(loop, lanes, parks=False)
    board = board_for(stages, dispatch, planner.device)
    constants, sizes = Constants(schedule=stages, sweep=_sweep, lanes=lanes), (kept[0], counts(size_of(reduced), lanes))
    planner.launch(reduce_together, dispatch, constants, operands, divisors(kept), divisors(reduced), *sizes, board)


def plan(params: Params[Loop], planner: Planner) -> None:
    launch(in_parts(params.work.collapsed), planner)


KEY = ParamsKey(requires=Capability.SUB_GROUPS | Capability.LOCAL_MEMORY)
VARIANT = Variant("gpu_group", KEY, plan, priority, validate)
