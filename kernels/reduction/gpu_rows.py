"""The kernel that `gpu_group` uses for rows that fit in a work-group's registers, as in softmax and layer norm.

It reads memory once, however many passes the reduction takes.
"""

from dpprims.kernels.language import (
    KernelOperands,
    View,
    at,
    device_function,
    group_id,
    inline,
    kernel,
    load,
    local_count,
    local_id,
    private,
    run,
    shifted,
    store,
)
from dpprims.kernels.language.int32 import Divisors, divisors, split_index, to_int32, with_int32_indexing
from dpprims.kernels.reduction.accumulators import (
    Invariants,
    Sums,
    Totals,
    as_means_if_sampled,
    combined,
    identities,
    run_stages,
)
from dpprims.kernels.reduction.gpu_work_group import launch_shape, local_memory_for, work_group_reduce
from dpprims.kernels.reduction.stages import Stage, levels, schedule
from dpprims.selector import Constants, Device, DType, Loop, Planner, Tensor, ceil_div
from dpprims.selector.expression import minimum, where
from dpprims.selector.sizes import hint

MAX_CACHED = 32  # floats for each work-item, which leaves most of its registers to the formula


def _columns(c: Constants) -> list[int]:
    """Return the first column of each of this work-item's vectors."""
    return [to_int32(local_id() + number * local_count()) * c.lanes for number in range(c.vectors)]


@inline
def _cached_in_registers(c: Constants, row: KernelOperands, width: int) -> tuple[KernelOperands, ...]:
    """For each of this item's vectors, return the operands at its column, with `c.cached` in registers."""
    vectors = []
    for column in _columns(c):
        operands = list(shifted(row, (minimum(column, to_int32(width) - c.lanes),)))
        for number in c.cached:
            vector, operands[number] = load(operands[number], (0,), c.lanes), private(c.lanes)
            store(operands[number], (0,), vector, c.lanes)
        vectors.append(tuple(operands))
    return tuple(vectors)


@device_function
def _store_if(stage: Stage, operands: KernelOperands, invariants: Invariants, is_inside: bool) -> None:
    if is_inside:
        run(stage.program, operands, (0,), invariants, stage.lanes)


@inline
def _sweep(
    stage: Stage,
    totals: Totals,
    c: Constants,
    row: KernelOperands,
    vectors: tuple[KernelOperands, ...],
    width: int,
    local: View,
) -> Sums:
    """Run one stage and return its totals. The row is already in registers, so a sampling stage reads all of it."""
    invariants, sums = run(stage.invariants, row, (), totals), identities(stage)
    for column, operands in zip(_columns(c), vectors, strict=True):
        if stage.ops:
            added = combined(stage, sums, run(stage.program, operands, (0,), invariants, c.lanes))
            sums = tuple(where(column < to_int32(width), new, old) for new, old in zip(added, sums, strict=True))
        else:
            _store_if(stage, operands, invariants, column < to_int32(width))
    return as_means_if_sampled(stage, work_group_reduce(stage, sums, local), (width,)) if stage.ops else ()


@kernel
def reduce_rows(c: Constants, operands: KernelOperands, kept: Divisors, width: int, local: View) -> None:
    row = at(with_int32_indexing(operands), split_index(group_id(), kept))
    totals = run_stages(c.schedule, c.sweep, c, row, _cached_in_registers(c, row, width), width, local)
    if local_id() == 0:
        run(c.schedule.finish, row, (), totals)


def _inputs_to_cache(loop: Loop) -> list[Tensor]:
    """Return the float inputs that vary both from row to row and along each row."""
    return [
        t for t in loop.sources if t.distinct == loop.size and t.dtype.compute_type == DType.FLOAT32 and t.strides[-1]
    ]


def is_worthwhile(loop: Loop, device: Device) -> bool:
    """Whether each segment is one plain row that is read more than once and fits in registers."""
    if len(loop.reduced) != 1 or loop.gathers or loop.size == 0 or len(levels(loop)) < 2:
        return False
    dispatch, lanes = launch_shape(loop, device)
    floats = ceil_div(loop.shape[-1], dispatch.group_size * lanes) * lanes  # of each input, for each work-item
    return hint(floats) * max(len(_inputs_to_cache(loop)), 1) <= MAX_CACHED


def launch(loop: Loop, planner: Planner) -> None:
    (dispatch, lanes), (*kept, width) = launch_shape(loop, planner.device), loop.shape
    stages, operands = schedule(loop, lanes, caches_exponentials=False)
    cached = tuple(operands.index(each) for each in _inputs_to_cache(loop) if each not in loop.targets)
    needed = ceil_div(width, dispatch.group_size * lanes)
    vectors = max(hint(needed), needed)  # which also serves any shorter row
    constants = Constants(schedule=stages, sweep=_sweep, lanes=lanes, vectors=vectors, cached=cached)
    local = local_memory_for(stages, dispatch, planner.device)
    planner.launch(reduce_rows, dispatch, constants, operands, divisors(tuple(kept)), width, local)
