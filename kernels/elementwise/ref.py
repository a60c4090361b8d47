"""The reference variant, which takes every problem: one work-item for each element."""

from dpprims.kernels.language import Index, KernelOperands, item_count, item_id, kernel, run, size_of, unravel
from dpprims.selector import EVERYTHING, FALLBACK, Constants, Loop, Params, Planner, Variant, item_each


@kernel
def map_elements(c: Constants, operands: KernelOperands, shape: Index) -> None:
    for element in range(item_id(), size_of(shape), item_count()):
        run(c.program, operands, unravel(element, shape))


def plan(params: Params[Loop], planner: Planner) -> None:
    loop = params.work.collapsed
    program, operands = loop.as_program()
    planner.launch(map_elements, item_each(planner.device, loop.size), Constants(program=program), operands, loop.shape)


VARIANT = Variant("ref", EVERYTHING, plan, FALLBACK)
