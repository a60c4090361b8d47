"""Neighbouring work-items take neighbouring short vectors, so that a sub-group's accesses coalesce."""

from dpprims.kernels.elementwise.gpu_shapes import VECTOR, too_large, vector_lanes
from dpprims.kernels.language import KernelOperands, item_id, kernel, run
from dpprims.kernels.language.int32 import Divisors, divisors, split_index, with_int32_indexing
from dpprims.selector import FOR_GPU, Constants, Device, Loop, Params, Planner, Variant, item_each
from dpprims.selector.sizes import hint

MIN_SIZE_FOR_TAIL = 1 << 12  # elements; from here on, vectors pay for a second launch that does the remainder


@kernel
def map_vectors(c: Constants, operands: KernelOperands, shape: Divisors, count: int) -> None:
    if item_id() < count:
        run(c.program, with_int32_indexing(operands), split_index(item_id() * c.lanes, shape), (), c.lanes)


def validate(params: Params[Loop], device: Device) -> str | None:
    return too_large(params.work.tensors, params.work.values)


def _launch(loop: Loop, planner: Planner, most: int) -> None:
    (program, operands), lanes = loop.as_program(), vector_lanes(loop.shape[-1], loop.values, loop.targets, most)
    count, constants = loop.size // lanes, Constants(program=program, lanes=lanes)
    planner.launch(map_vectors, item_each(planner.device, count), constants, operands, divisors(loop.shape), count)


def plan(params: Params[Loop], planner: Planner, lanes: int = 0) -> None:
    loop = params.work.collapsed
    lanes = lanes or (2 * VECTOR if loop.lead.dtype.bits == 16 and not loop.gathers else VECTOR)
    if len(loop.shape) == 1 and hint(loop.size) >= MIN_SIZE_FOR_TAIL and (tail := loop.size % lanes):
        whole = loop.size - tail
        _launch(loop.viewed(lambda tensor: tensor.narrow(0, whole, tail)), planner, most=1)
        loop = loop.viewed(lambda tensor: tensor.narrow(0, 0, whole))
    _launch(loop, planner, lanes)


VARIANT = Variant("gpu_vector", FOR_GPU, plan, validate=validate, tunables={"lanes": (1, 2, 8)})
