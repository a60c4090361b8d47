"""A work-group for each group. Its items pass over the group together, once for each stage."""

from dataclasses import replace
from typing import Any

from dpprims.kernels.language import (
    Index,
    View,
    at,
    group_id,
    inline,
    kernel,
    local_count,
    local_id,
    run,
    size_of,
)
from dpprims.kernels.language.narrow import Divisors, divisors, narrowed, split_index
from dpprims.kernels.reduction import gpu_rows, gpu_sweep
from dpprims.kernels.reduction.accumulators import Sums, finished, through_stages
from dpprims.kernels.reduction.gpu_meeting import board_for, meet, shape_of
from dpprims.kernels.reduction.gpu_sweep import accumulate, count_for, counts, in_parts
from dpprims.kernels.reduction.stages import FLOAT32_SUMS, Stage, schedule
from dpprims.selector import (
    FAIR,
    FOR_GPU,
    GOOD,
    Capability,
    Constants,
    Device,
    Loop,
    Params,
    Planner,
    Variant,
)
from dpprims.selector.expression import walk

SHORT = 32  # elements, up to which a group is better left to one work-item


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
    if any(node.op == "reduce_prod" for node in walk(params.work.values)):
        return "has no sub-group product"
    loop = in_parts(params.work.collapsed)
    fits = shape_of(loop, device)[0].groups == size_of(loop.sizes(loop.kept))
    return gpu_sweep.validate(params, device) if fits else "has too many groups for one launch"


def priority(params: Params[Loop], device: Device) -> int:
    loop = params.work.collapsed
    is_rows = loop.lead.strides[loop.kept[-1]] != 1 and size_of(loop.sizes(loop.reduced)) > SHORT
    return GOOD if is_rows else FAIR


def launch(loop: Loop, planner: Planner) -> None:
    (dispatch, lanes), kept, reduced = shape_of(loop, planner.device), loop.sizes(loop.kept), loop.sizes(loop.reduced)
    stages, operands = schedule(loop, lanes, parks=False)
    board = board_for(stages, dispatch, planner.device)
    constants, sizes = Constants(schedule=stages, sweep=_sweep, lanes=lanes), (kept[0], counts(size_of(reduced), lanes))
    planner.launch(reduce_together, dispatch, constants, operands, divisors(kept), divisors(reduced), *sizes, board)


def plan(params: Params[Loop], planner: Planner) -> None:
    loop = in_parts(params.work.collapsed)
    (gpu_rows.launch if gpu_rows.is_worthwhile(loop, planner.device) else launch)(loop, planner)


KEY = replace(FOR_GPU, requires=Capability.SUB_GROUPS | Capability.LOCAL_MEMORY, accumulator_types=FLOAT32_SUMS)
VARIANT = Variant("gpu_group", KEY, plan, priority, validate)
