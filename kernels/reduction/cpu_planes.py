"""Each core takes whole segments, and runs all the stages on one while it is in cache.

A segment is the elements that reduce to one output. This suits contiguous ones, such as rows and bfyx (NCHW) planes.
"""

from dpprims.kernels.elementwise.rows import PREFETCH_DISTANCE, worth_streaming
from dpprims.kernels.language import Index, KernelOperands, at, kernel, run, share, size_of, unravel
from dpprims.kernels.reduction.accumulators import run_stages
from dpprims.kernels.reduction.stages import schedule, split_stores
from dpprims.kernels.reduction.sweep import Prefetch, sweep
from dpprims.selector import FAIR, GOOD, ON_CPU, Constants, Device, Loop, Params, Planner, Variant, core_each
from dpprims.selector.sizes import unguarded

MAX_PREFETCHED_ROW = 8 * PREFETCH_DISTANCE  # elements; the row after a longer one is too far ahead to stay in cache


@kernel
def reduce_planes(c: Constants, operands: KernelOperands, kept: Index, reduced: Index, prefetch: Prefetch) -> None:
    first, last = share(size_of(kept))
    for number in range(first, last):
        segment = at(operands, unravel(number, kept))
        run(c.schedule.finish, segment, (), run_stages(c.schedule, c.sweep, segment, reduced, prefetch))


def priority(params: Params[Loop], device: Device) -> int:
    loop = params.work.collapsed
    return GOOD if loop.lead.strides[loop.kept[-1]] != 1 else FAIR


def _prefetch(loop: Loop, device: Device) -> Prefetch:
    """Choose the prefetch distances: to the next segment, to the next row, or a fixed number of elements ahead."""
    kept, reduced = loop.sizes(loop.kept), loop.sizes(loop.reduced)
    # While a segment is stored from cache, memory would lie idle, so fetch the next one then if both fit in cache.
    if loop.nbytes < size_of(kept) * device.cache_bytes // 2 and size_of(reduced) >= PREFETCH_DISTANCE:
        next_segment = loop.lead.strides[loop.kept[-1]]
        if split_stores(loop).per_element:
            return Prefetch(reducing=PREFETCH_DISTANCE, storing=next_segment)
        if reduced[-1] < PREFETCH_DISTANCE:
            return Prefetch(reducing=next_segment, storing=PREFETCH_DISTANCE)
    by_row = len(reduced) > 1 and reduced[-1] <= MAX_PREFETCHED_ROW
    return Prefetch(reducing=loop.lead.strides[-2] if by_row else PREFETCH_DISTANCE, storing=PREFETCH_DISTANCE)


def plan(params: Params[Loop], planner: Planner, stream: int = 1) -> None:
    loop, device = params.work.collapsed, planner.device
    stores = split_stores(loop).per_element
    streamed = bool(stream and stores) and worth_streaming(loop.with_stores(stores))
    stages, operands = schedule(loop, device.lanes, streamed)
    kept, reduced = loop.sizes(loop.kept), loop.sizes(loop.reduced)
    dispatch, constants = core_each(device, size_of(kept), loop.nbytes), Constants(schedule=stages, sweep=sweep)
    planner.launch(reduce_planes, dispatch, constants, operands, kept, reduced, unguarded(_prefetch, loop, device))


VARIANT = Variant("cpu_planes", ON_CPU, plan, priority, tunables={"stream": (0,)})
