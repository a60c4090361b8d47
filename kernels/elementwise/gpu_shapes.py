"""Checks of sizes and alignment that all the GPU variants share."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from dpprims.kernels.language.int32 import LIMIT
from dpprims.selector import FOR_GPU, Capability, DType, Tensor
from dpprims.selector.expression import Expr, steps_of_take, tensors_in, walk
from dpprims.selector.sizes import attempt, hint

WITH_LOCAL_MEMORY = replace(FOR_GPU, requires=Capability.LOCAL_MEMORY)
VECTOR = 4  # elements; 16 bytes of float32, the widest load that a work-item does in one instruction
MAX_INDEX = LIMIT - (LIMIT >> 4)  # leaves room for a loop to count past the end


def too_large(tensors: Iterable[Tensor], values: Iterable[Expr] = ()) -> str | None:
    """Return a reason to refuse, if an offset or a count may not fit in 32 bits."""
    taken = sum(abs(step) * size for node in walk(values) for step, size in steps_of_take(node))
    for tensor in tensors:
        reach = sum(abs(stride) * size for size, stride in zip(tensor.shape, tensor.strides, strict=True))
        if reach + taken >= MAX_INDEX or tensor.distinct >= MAX_INDEX:
            return "indexes in 32 bits"
    return None


def vector_lanes(width: int, values: Sequence[Expr], targets: Sequence[Tensor] = (), most: int = VECTOR) -> int:
    """Return the most lanes, up to `most`, for which every vector along the last axis is aligned.

    An aligned vector never straddles a cache line.
    """
    tensors = [each for each in (*targets, *tensors_in(values)) if each.dtype != DType.POSITION]
    largest = max((hint(each.distinct) for each in tensors), default=0)
    if any(each.strides[-1] not in (0, 1) and hint(each.distinct) == largest for each in tensors):
        return 1
    vectors = [each for each in tensors if each.strides[-1] == 1]
    # A run-time offset may have any alignment, so it counts as a step of 1.
    steps = [width, *(step for each in vectors for step in (each.start, int(each.offset), *each.strides[:-1]))]
    steps += [
        step for node in walk(values) if node.op == "take" and node.leaf in vectors for step, _ in steps_of_take(node)
    ]

    def is_aligned(lanes: int) -> bool:
        return not any(step % lanes for step in steps)

    return next(lanes for lanes in (8, 4, 2, 1) if lanes <= most and attempt(is_aligned, lanes))
