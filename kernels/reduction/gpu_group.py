"""One work-group for each segment, which is the elements that reduce to one output.

Its work-items pass over the segment together, once for each stage.
"""

from dataclasses import replace

from dpprims.kernels.language import (
    KernelOperands,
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
from dpprims.kernels.language.int32 import Divisors, divisors, split_index, with_int32_indexing
from dpprims.kernels.reduction import gpu_rows, gpu_sweep
from dpprims.kernels.reduction.accumulators import Sums, Totals, as_means_if_sampled, run_stages
from dpprims.kernels.reduction.gpu_sweep import Counts, Traversal, accumulate, count_for, element_counts, in_parts
from dpprims.kernels.reduction.gpu_work_group import launch_shape, local_memory_for, work_group_reduce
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

SHORT_SEGMENT = 32  # elements; up to here a segment is better left to one work-item


@inline
def _sweep(
    stage: Stage, totals: Totals, segment: KernelOperands, traversal: Traversal, first: int, counts: Counts, local: View
) -> Sums:
    count = count_for(stage, counts)
    own = accumulate(stage, run(stage.invariants, segment, (), totals), segment, traversal, first, count)
    return as_means_if_sampled(stage, work_group_reduce(stage, own, local), (count,)) if stage.ops else ()


@kernel
def reduce_in_work_groups(
    c: Constants, operands: KernelOperands, kept: Divisors, reduced: Divisors, parts: int, counts: Counts, local: View
) -> None:
    """The first kept axis counts the `parts`: the work-groups that share each segment (see `in_parts`)."""
    index = split_index(group_id(), kept)
    segment, first = at(with_int32_indexing(operands), index), (index[0] * local_count() + local_id()) * c.lanes
    traversal = Traversal(reduced, parts * local_count() * c.lanes, ())
    totals = run_stages(c.schedule, c.sweep, segment, traversal, first, counts, local)
    if local_id() == 0:
        run(c.schedule.finish, segment, (), totals)


def validate(params: Params[Loop], device: Device) -> str | None:
    if any(node.op == "reduce_prod" for node in params.work.reductions):
        return "has no sub-group product"
    loop = in_parts(params.work.collapsed)
    fits = launch_shape(loop, device).dispatch.groups == size_of(loop.sizes(loop.kept))
    return gpu_sweep.validate(params, device) if fits else "has too many segments for one launch"


def priority(params: Params[Loop], device: Device) -> int:
    loop = params.work.collapsed
    is_rows = loop.lead.strides[loop.kept[-1]] != 1 and size_of(loop.sizes(loop.reduced)) > SHORT_SEGMENT
    return GOOD if is_rows else FAIR


def launch(loop: Loop, planner: Planner) -> None:
    dispatch, lanes = launch_shape(loop, planner.device)
    kept, reduced = loop.sizes(loop.kept), loop.sizes(loop.reduced)
    stages, operands = schedule(loop, lanes, caches_exponentials=False)
    local = local_memory_for(stages, dispatch, planner.device)
    constants = Constants(schedule=stages, sweep=_sweep, lanes=lanes)
    parts, counts = kept[0], element_counts(size_of(reduced), lanes)
    planner.launch(
        reduce_in_work_groups, dispatch, constants, operands, divisors(kept), divisors(reduced), parts, counts, local
    )


def plan(params: Params[Loop], planner: Planner) -> None:
    loop = in_parts(params.work.collapsed)
    (gpu_rows.launch if gpu_rows.is_worthwhile(loop, planner.device) else launch)(loop, planner)


KEY = replace(FOR_GPU, requires=Capability.SUB_GROUPS | Capability.LOCAL_MEMORY, accumulator_types=FLOAT32_SUMS)
VARIANT = Variant("gpu_group", KEY, plan, priority, validate)
