"""One segment for each vector lane of neighbouring work-items, for short segments or a fastest axis that is kept.

A segment is the elements that reduce to one output. A work-group is a rectangle of `down` by `across` work-items.
Those in one row take different segments, and those in one column share the same ones.
"""

from dataclasses import replace
from typing import NamedTuple

from dpprims.kernels.elementwise.gpu_shapes import WITH_LOCAL_MEMORY, vector_lanes
from dpprims.kernels.language import (
    Index,
    KernelOperands,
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
from dpprims.kernels.language.int32 import Divisors, divisors, split_index, with_int32_indexing
from dpprims.kernels.reduction import gpu_group, gpu_sweep
from dpprims.kernels.reduction.accumulators import Sums, Totals, as_means_if_sampled, combined, identities, run_stages
from dpprims.kernels.reduction.gpu_sweep import Counts, Traversal, accumulate, count_for, element_counts, in_parts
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
from dpprims.selector.dispatch import GROUP_SIZE, group_size
from dpprims.selector.sizes import hint

MIN_ACROSS = 32  # work-items, if there are enough segments; their vectors then span several cache lines
ROWS_PER_ITEM = 8  # A work-item needs this many rows to outweigh its part in the work-group reduction.


class Geometry(NamedTuple):
    """How the segments are divided among the work-items."""

    grid: Divisors  # the work-groups, as (part, block of segments)
    rectangle: Divisors  # the items of a work-group, as (down, across)
    kept: Divisors
    reduced: Divisors
    parts: int  # the number of work-groups that share each segment
    down: int
    across: int
    segments: int
    counts: Counts


class LaunchShape(NamedTuple):
    dispatch: Dispatch
    lanes: int
    down: int


@inline
def _store_partial(stage: Stage, local: View, item: int, sums: Sums) -> None:
    for number, vector in enumerate(sums):
        store(local, ((item * len(sums) + number) * stage.lanes,), vector, stage.lanes)


@inline
def _add_partial(stage: Stage, sums: Sums, local: View, item: int) -> Sums:
    partial = (load(local, ((item * len(sums) + number) * stage.lanes,), stage.lanes) for number in range(len(sums)))
    return combined(stage, sums, tuple(partial))


@device_function
def _work_group_reduce(stage: Stage, own: Sums, local: View, g: Geometry, column: int) -> Sums:
    """Return the combined sums of the work-items in one column of the rectangle."""
    _store_partial(stage, local, local_id(), own)
    barrier()
    sums = identities(stage)
    for row in range(g.down):
        sums = _add_partial(stage, sums, local, row * g.across + column)
    barrier()  # the next stage overwrites the local memory
    return sums


@inline
def _sweep(
    stage: Stage,
    totals: Totals,
    c: Constants,
    segment: KernelOperands,
    g: Geometry,
    first: int,
    column: int,
    local: View,
) -> Sums:
    count, traversal = count_for(stage, g.counts), Traversal(g.reduced, g.parts * g.down, (0,))
    invariants = run(stage.invariants, segment, _origin(g), totals, stage.lanes)
    sums = accumulate(stage, invariants, segment, traversal, first, count)
    if c.shares_segments and stage.ops:
        sums = _work_group_reduce(stage, sums, local, g, column)
    return as_means_if_sampled(stage, sums, (count,))


@inline
def _origin(g: Geometry) -> Index:
    """Return the first index along the axes (*reduced, lane). Divisors leave out the first size of a shape."""
    return (0,) * (len(g.reduced) + 2)


@inline
def _segments_at(operands: KernelOperands, g: Geometry, index: Index) -> KernelOperands:
    """Return the operands of one vector of segments, with the axes (*reduced, lane)."""
    return shifted(at(with_int32_indexing(operands), index[:-1]), (*_origin(g)[:-1], index[-1]))


@kernel
def reduce_side_by_side(c: Constants, operands: KernelOperands, g: Geometry, local: View) -> None:
    (part, block), (row, column) = split_index(group_id(), g.grid), split_index(local_id(), g.rectangle)
    number = (block * g.across + column) * c.lanes
    segment = _segments_at(operands, g, (part, *split_index(min(number, g.segments - c.lanes), g.kept)))
    # Work-items past the last segment have no elements, but must still reach the barriers.
    first = part * g.down + row if number < g.segments else g.counts.full
    totals = run_stages(c.schedule, c.sweep, c, segment, g, first, column, local)
    if row == 0 and number < g.segments:
        run(c.schedule.finish, segment, _origin(g), totals, c.lanes)


def priority(params: Params[Loop], device: Device) -> int:
    return FAIR if gpu_group.priority(params, device) == GOOD else GOOD


def _by_lane(loop: Loop) -> Loop:
    """Move the last kept axis to the end, where the vectors lie."""
    order = [*loop.kept[:-1], *loop.reduced, loop.kept[-1]]
    return loop.viewed(lambda tensor: tensor.transpose(order), range(len(loop.kept) - 1, len(order) - 1))


def launch_shape(loop: Loop, device: Device) -> LaunchShape:
    """Choose the rectangle and the vector width for a collapsed loop that has been through `in_parts`."""
    loop, parts = _by_lane(loop), loop.shape[0]
    lanes = vector_lanes(loop.shape[-1], loop.values, loop.targets)
    vectors, rows = size_of(loop.sizes(loop.kept[1:])) // lanes, size_of(loop.sizes(loop.reduced)) // parts
    # Both sides of the rectangle are sized in powers of two. Segments are shared only if they cannot fill the GPU.
    items, widest = group_size(device, GROUP_SIZE), 1 << max(hint(vectors) - 1, 0).bit_length()
    tallest = 1 if hint(vectors) >= device.busy_items else 1 << max(hint(rows) // ROWS_PER_ITEM, 1).bit_length() - 1
    down = min(tallest, items // min(widest, MIN_ACROSS))
    across = min(items // down, widest)
    return LaunchShape(Dispatch(parts * ceil_div(vectors, across), across * down), lanes, down)


def launch(loop: Loop, planner: Planner) -> None:
    dispatch, lanes, down = launch_shape(loop, planner.device)
    (parts, *kept), reduced, across = loop.sizes(loop.kept), loop.sizes(loop.reduced), dispatch.group_size // down
    stages, operands = schedule(_by_lane(loop), lanes, caches_exponentials=False)
    most_reductions = max((len(stage.ops) for stage in stages.stages), default=0)
    constants = Constants(schedule=stages, sweep=_sweep, lanes=lanes, shares_segments=down > 1)
    geometry = Geometry(
        grid=divisors((parts, dispatch.groups // parts)),
        rectangle=divisors((down, across)),
        kept=divisors(tuple(kept)),
        reduced=divisors(reduced),
        parts=parts,
        down=down,
        across=across,
        segments=size_of(tuple(kept)),
        counts=element_counts(size_of(reduced), 1),
    )
    local = LocalMemory(max((down > 1) * most_reductions * lanes * dispatch.group_size, 1))
    planner.launch(reduce_side_by_side, dispatch, constants, operands, geometry, local)


def plan(params: Params[Loop], planner: Planner) -> None:
    launch(in_parts(params.work.collapsed), planner)


KEY = replace(WITH_LOCAL_MEMORY, accumulator_types=FLOAT32_SUMS)
VARIANT = Variant("gpu_columns", KEY, plan, priority, gpu_sweep.validate)
