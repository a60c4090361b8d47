"""One work-item's share of a pass over a group on a GPU: every so many elements, so that neighbours coalesce."""

import math
from typing import Any

from dpprims.kernels.elementwise.gpu_shapes import too_large
from dpprims.kernels.language import Index, device_function, inline, run
from dpprims.kernels.language.narrow import LIMIT, Divisors, split_index
from dpprims.kernels.language.programs import interleaved
from dpprims.kernels.reduction.accumulators import BLOCK, Sums, carried, combined, identities, paired
from dpprims.kernels.reduction.stages import Stage
from dpprims.selector import Device, Loop, Params, ceil_div, round_up
from dpprims.selector.expression import SAMPLE_FRACTION
from dpprims.selector.tensor import Tensor


@inline
def _terms(stage: Stage, given: Any, group: Any, walk: Any, element: Any, times: int) -> Sums:
    """Of `times` elements, whose loads are then all in flight together."""
    reduced, step, trailing = walk

    def terms(number: int) -> Sums:
        return run(stage.program, group, split_index(element + number * step, reduced) + trailing, given, stage.lanes)

    return paired(stage, interleaved(terms, times))


@device_function
def accumulate(
    stage: Stage, given: Any, group: Any, walk: tuple[Divisors, int, Index], element: int, count: int
) -> Sums:
    """`walk` is the reduced axes, the step between this item's elements, and the index along any axes after those."""
    sums, block, step = identities(stage), identities(stage), walk[1]
    while element < count:
        end = min(element + BLOCK * step, count)
        while stage.times > 1 and element + (stage.times - 1) * step < end:
            block = combined(stage, block, _terms(stage, given, group, walk, element, stage.times))
            element += stage.times * step
        while element < end:
            block = combined(stage, block, _terms(stage, given, group, walk, element, 1))
            element += step
        sums, block = carried(stage, sums, block)
    return sums


def counts(size: int, lanes: int) -> tuple[int, int]:
    """How many elements a pass takes: a full one, and a sample in whole vectors."""
    return size, round_up(ceil_div(size, SAMPLE_FRACTION), lanes)


@inline
def count_for(stage: Stage, both: Index) -> Any:
    return both[stage.sampled]


def in_parts(loop: Loop, parts: int = 1) -> Loop:
    """With a new first axis. Work-groups that differ along it take turns through the same groups."""

    def view(tensor: Tensor) -> Tensor:
        return tensor.broadcast_to((parts, *loop.shape))

    return loop.viewed(view, (axis + 1 for axis in loop.reduced))


def validate(params: Params[Loop], device: Device) -> str | None:
    loop = params.work
    sizes = (math.prod(loop.sizes(axes)) for axes in (loop.kept, loop.reduced))
    return too_large(loop.tensors, loop.values) or (
        "indexes in 32 bits" if max(sizes) >= LIMIT - (LIMIT >> 4) else None
    )
