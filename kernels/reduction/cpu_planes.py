"""Each core takes whole groups, and runs every stage on one while it is still in cache. For bfyx, and for rows."""

from typing import Any

from dpprims.kernels.elementwise.rows import AHEAD, worth_streaming
from dpprims.kernels.language import Index, at, kernel, run, share, size_of, unravel
from dpprims.kernels.reduction.accumulators import through_stages
from dpprims.kernels.reduction.stages import schedule, split_stores
from dpprims.kernels.reduction.sweep import sweep
from dpprims.selector import FAIR, GOOD, ON_CPU, Constants, Device, Loop, Params, Planner, Variant, core_each


@kernel
def reduce_planes(c: Constants, operands: Any, kept: Index, reduced: Index, ahead: Index) -> None:
    first, last = share(size_of(kept))
    for number in range(first, last):
        group = at(operands, unravel(number, kept))
        run(c.schedule.finish, group, (), through_stages(c.schedule, c.sweep, group, reduced, ahead))


def priority(params: Params[Loop], device: Device) -> int:
    loop = params.work.collapsed
    return GOOD if loop.lead.strides[loop.kept[-1]] != 1 else FAIR


def plan(params: Params[Loop], planner: Planner, stream: int = 1) -> None:
    loop = params.work.collapsed
    each, _ = split_stores(loop)
    streamed = bool(stream and each) and worth_streaming(Loop(loop.shape, tuple(each)))
    stages, operands = schedule(loop, planner.device.lanes, streamed)
    kept, reduced = loop.sizes(loop.kept), loop.sizes(loop.reduced)
    dispatch = core_each(planner.device, size_of(kept), loop.nbytes)
    # While a group is stored from cache, memory would lie idle: fetch the next group then, if there is room for it.
    next_row = loop.lead.strides[-2] if len(reduced) > 1 and reduced[-1] <= 8 * AHEAD else AHEAD
    ahead = (next_row, AHEAD)
    if loop.nbytes < size_of(kept) * planner.device.cache_bytes // 2 and size_of(reduced) >= AHEAD:
        following = loop.lead.strides[loop.kept[-1]]
        ahead = (AHEAD, following) if each else (following, AHEAD) if reduced[-1] < AHEAD else ahead
    planner.launch(reduce_planes, dispatch, Constants(schedule=stages, sweep=sweep), operands, kept, reduced, ahead)


VARIANT = Variant("cpu_planes", ON_CPU, plan, priority, tunables={"stream": (0,)})
