"""Unrolls the reduction over a small window term by term, which leaves an elementwise loop."""

import functools
import itertools
import math
from dataclasses import replace

from dpprims.kernels.elementwise import cpu_vector, gpu_vector
from dpprims.kernels.reduction.accumulators import in_pairs
from dpprims.kernels.reduction.stages import levels, split_stores
from dpprims.selector import BEST, FOR_GPU, ON_CPU, Device, Loop, Params, Planner, Tensor, Variant
from dpprims.selector.expression import REDUCTIONS, operation, substitute

MAX_TERMS_ON_CPU, MAX_TERMS_ON_GPU = 25, 16  # a 5x5 and a 4x4 window; larger ones spill registers


def validate(max_terms: int, params: Params[Loop], device: Device) -> str | None:
    loop = params.work
    terms = math.prod(loop.sizes(loop.reduced))
    if not 1 <= terms <= max_terms:
        return f"takes windows of 1 to {max_terms} elements, got {terms}"
    return "stores only once a window" if split_stores(loop).per_element else None


def plan(elementwise: Variant, params: Params[Loop], planner: Planner) -> None:
    loop = params.work

    def term_at(index: tuple[int, ...], tensor: Tensor) -> Tensor:
        skip = sum(at * tensor.strides[axis] for at, axis in zip(index, loop.reduced, strict=True))
        return tensor.view(params.work.segment_shape, tensor.strides, skip)

    views = [functools.partial(term_at, index) for index in itertools.product(*map(range, loop.sizes(loop.reduced)))]
    while passes := levels(loop):
        terms = {node: [substitute(node.args[0], {}, view) for view in views] for node in passes[0]}
        loop = loop.replaced({node: in_pairs(operation(REDUCTIONS[node.op]), terms[node]) for node in terms})
    elementwise.plan(Params(params.primitive, loop.viewed(views[0])), planner)


# Each window size is a kernel of its own, which suits layers but not reductions over arbitrary shapes.
CPU = Variant(
    "cpu_unrolled",
    replace(ON_CPU, windowed=True),
    functools.partial(plan, cpu_vector.VARIANT),
    BEST,
    functools.partial(validate, MAX_TERMS_ON_CPU),
)
GPU = Variant(
    "gpu_unrolled",
    replace(FOR_GPU, windowed=True),
    functools.partial(plan, gpu_vector.VARIANT),
    BEST,
    lambda params, device: validate(MAX_TERMS_ON_GPU, params, device) or gpu_vector.validate(params, device),
)
