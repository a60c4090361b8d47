"""A work-item for each group. Takes everything."""

from typing import Any

from dpprims.kernels.language import Index, at, item_count, item_id, kernel, run, size_of, unravel
from dpprims.kernels.reduction.accumulators import through_stages
from dpprims.kernels.reduction.stages import schedule
from dpprims.kernels.reduction.sweep import sweep
from dpprims.selector import EVERYTHING, FALLBACK, Constants, Loop, Params, Planner, Variant, item_each


@kernel
def reduce_groups(c: Constants, operands: Any, kept: Index, reduced: Index) -> None:
    for number in range(item_id(), size_of(kept), item_count()):
        group = at(operands, unravel(number, kept))
        run(c.schedule.finish, group, (), through_stages(c.schedule, c.sweep, group, reduced, (None, None)))


def plan(params: Params[Loop], planner: Planner) -> None:
    loop = params.work.collapsed
    stages, operands = schedule(loop)
    kept, reduced = loop.sizes(loop.kept), loop.sizes(loop.reduced)
    dispatch = item_each(planner.device, size_of(kept))
    planner.launch(reduce_groups, dispatch, Constants(schedule=stages, sweep=sweep), operands, kept, reduced)


VARIANT = Variant("ref", EVERYTHING, plan, FALLBACK)
