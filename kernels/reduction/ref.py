"""The reference variant, which takes every problem.

Each work-item takes one segment, which is the elements that reduce to one output.
"""

from dpprims.kernels.language import Index, KernelOperands, at, item_count, item_id, kernel, run, size_of, unravel
from dpprims.kernels.reduction.accumulators import run_stages
from dpprims.kernels.reduction.stages import schedule
from dpprims.kernels.reduction.sweep import sweep
from dpprims.selector import EVERYTHING, FALLBACK, Constants, Loop, Params, Planner, Variant, item_each


@kernel
def reduce_segments(c: Constants, operands: KernelOperands, kept: Index, reduced: Index) -> None:
    for number in range(item_id(), size_of(kept), item_count()):
        segment = at(operands, unravel(number, kept))
        run(c.schedule.finish, segment, (), run_stages(c.schedule, c.sweep, segment, reduced, None))


def plan(params: Params[Loop], planner: Planner) -> None:
    loop = params.work.collapsed
    stages, operands = schedule(loop)
    kept, reduced = loop.sizes(loop.kept), loop.sizes(loop.reduced)
    dispatch = item_each(planner.device, size_of(kept))
    planner.launch(reduce_segments, dispatch, Constants(schedule=stages, sweep=sweep), operands, kept, reduced)


VARIANT = Variant("ref", EVERYTHING, plan, FALLBACK)
