"""One work-item's share of a pass over a segment, which is the elements that reduce to one output.

Work-items take every nth element, so that their loads coalesce on a GPU.
"""

import math
from typing import NamedTuple

from dpprims.kernels.elementwise.gpu_shapes import MAX_INDEX, too_large
from dpprims.kernels.language import Index, KernelOperands, device_function, inline, run
from dpprims.kernels.language.int32 import Divisors, split_index
from dpprims.kernels.language.programs import interleaved
from dpprims.kernels.reduction.accumulators import (
    BLOCK,
    Invariants,
    Sums,
    combined,
    combined_pairwise,
    compensated_add,
    identities,
)
from dpprims.kernels.reduction.stages import Stage
from dpprims.selector import Device, Loop, Params, ceil_div, round_up
from dpprims.selector.expression import SAMPLE_FRACTION
from dpprims.selector.tensor import Tensor


class Traversal(NamedTuple):
    """How one work-item steps through a segment."""

    reduced: Divisors  # the segment's shape
    step: int  # the distance between consecutive elements of this work-item
    trailing: Index  # the index along the operands' axes after the reduced ones


class Counts(NamedTuple):
    """The number of elements in a pass over a whole segment, and in one over a sample."""

    full: int
    sample: int


@inline
def _terms(
    stage: Stage, invariants: Invariants, segment: KernelOperands, traversal: Traversal, element: int, unroll: int
) -> Sums:
    """Combine the terms of `unroll` elements, whose loads are all in flight together."""

    def terms(number: int) -> Sums:
        index = split_index(element + number * traversal.step, traversal.reduced) + traversal.trailing
        return run(stage.program, segment, index, invariants, stage.lanes)

    return combined_pairwise(stage, interleaved(terms, unroll))


@device_function
def accumulate(
    stage: Stage, invariants: Invariants, segment: KernelOperands, traversal: Traversal, element: int, count: int
) -> Sums:
    """Return the sums of this work-item's elements of a segment, from the one numbered `element` up to `count`."""
    sums, block, step = identities(stage), identities(stage), traversal.step
    while element < count:
        end = min(element + BLOCK * step, count)
        while stage.unroll > 1 and element + (stage.unroll - 1) * step < end:
            block = combined(stage, block, _terms(stage, invariants, segment, traversal, element, stage.unroll))
            element += stage.unroll * step
        while element < end:
            block = combined(stage, block, _terms(stage, invariants, segment, traversal, element, 1))
            element += step
        sums, block = compensated_add(stage, sums, block)
    return sums


def element_counts(size: int, lanes: int) -> Counts:
    return Counts(size, round_up(ceil_div(size, SAMPLE_FRACTION), lanes))


@inline
def count_for(stage: Stage, counts: Counts) -> int:
    return counts.sample if stage.sampled else counts.full


def in_parts(loop: Loop, parts: int = 1) -> Loop:
    """Add a first axis of `parts`. Work-groups that differ along it share the same segments, round-robin."""

    def view(tensor: Tensor) -> Tensor:
        return tensor.broadcast_to((parts, *loop.shape))

    return loop.viewed(view, (axis + 1 for axis in loop.reduced))


def validate(params: Params[Loop], device: Device) -> str | None:
    loop = params.work
    sizes = (math.prod(loop.sizes(axes)) for axes in (loop.kept, loop.reduced))
    return too_large(loop.tensors, loop.values) or (
        "indexes in 32 bits" if any(size >= MAX_INDEX for size in sizes) else None
    )
