"""Neighbouring work-items take neighbouring short vectors, so that a sub-group's accesses coalesce."""

from typing import Any

from dpprims.kernels.language import Index, item_count, item_id, kernel, run, size_of, unravel
from dpprims.selector import Constants, Loop, Params, ParamsKey, Planner, Variant, item_each


@kernel
def map_vectors(c: Constants, operands: Any, shape: Index) -> None:
    for element in range(item_id() * c.lanes, size_of(shape), item_count() * c.lanes):
        run(c.program, operands, unravel(element, shape), (), c.lanes)


def plan(params: Params[Loop], planner: Planner, lanes: int = 4) -> None:
    loop = params.work.collapsed
    if any(tensor.strides[-1] not in (0, 1) for tensor in loop.tensors):
        lanes = 1
    last, width = len(loop.shape) - 1, loop.shape[-1]
    whole = width - width % lanes
    for part, part_lanes in (
        (loop.viewed(lambda tensor: tensor.narrow(last, 0, whole)), lanes),
        (loop.viewed(lambda tensor: tensor.narrow(last, whole, width - whole)), 1),
    ):
        program, operands = part.as_program()
        dispatch = item_each(planner.device, part.size // part_lanes)
        planner.launch(map_vectors, dispatch, Constants(program=program, lanes=part_lanes), operands, part.shape)


VARIANT = Variant("gpu_vector", ParamsKey(), plan, tunables={"lanes": (1, 2, 8)})
