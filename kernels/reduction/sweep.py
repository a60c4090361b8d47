"""One work-item's pass over a whole segment, with vectors along the last reduced axis."""

from typing import NamedTuple

from dpprims.kernels.elementwise.rows import map_row
from dpprims.kernels.language import (
    Index,
    KernelOperands,
    at,
    device_function,
    first_index,
    inline,
    next_index,
    run,
    run_several,
    size_of,
)
from dpprims.kernels.reduction.accumulators import (
    BLOCK,
    Sums,
    as_means_if_sampled,
    combined,
    combined_pairwise,
    compensated_add,
    identities,
    reduced_across_lanes,
    swept_shape,
)
from dpprims.kernels.reduction.stages import Stage


class Prefetch(NamedTuple):
    """How many elements ahead a CPU prefetches, in the stages that reduce and in the stage that stores."""

    reducing: int
    storing: int


@device_function
def _reduce(stage: Stage, given: Sums, segment: KernelOperands, reduced: Index, distance: int | None) -> Sums:
    shape = swept_shape(stage, reduced)
    rows, width = shape[:-1], shape[-1]
    sums, block, left_in_block = identities(stage), identities(stage), BLOCK * stage.lanes
    index = first_index(rows)
    for _ in range(size_of(rows)):
        row, begin = at(segment, index), 0
        while begin < width:
            end = min(width, begin + BLOCK * stage.lanes)
            left_in_block -= end - begin
            while begin + stage.times * stage.lanes <= end:
                terms = run_several(stage.program, row, begin, given, stage.lanes, stage.times, distance)
                block, begin = (
                    combined(stage, block, combined_pairwise(stage, terms)),
                    begin + stage.times * stage.lanes,
                )
            while stage.lanes > 1 and begin < end:
                last = run(stage.program, row, (begin,), given, stage.lanes, end - begin, distance)
                block, begin = combined(stage, block, last, end - begin), min(begin + stage.lanes, end)
            if left_in_block <= 0:
                (sums, block), left_in_block = compensated_add(stage, sums, block), BLOCK * stage.lanes
        index = next_index(index, rows)
    return as_means_if_sampled(stage, reduced_across_lanes(stage, combined(stage, sums, block)), shape)


@device_function
def _store(stage: Stage, given: Sums, segment: KernelOperands, reduced: Index, distance: int | None) -> Sums:
    index = first_index(reduced[:-1])
    for _ in range(size_of(reduced[:-1])):
        map_row(stage, at(segment, index), given, 0, reduced[-1], distance)
        index = next_index(index, reduced[:-1])
    return ()


@inline
def sweep(stage: Stage, totals: Sums, segment: KernelOperands, reduced: Index, prefetch: Prefetch | None) -> Sums:
    """Run one stage on a segment of shape `reduced`, and return its totals."""
    given = run(stage.invariants, segment, (), totals)
    if stage.ops:
        return _reduce(stage, given, segment, reduced, prefetch.reducing if prefetch else None)
    return _store(stage, given, segment, reduced, prefetch.storing if prefetch else None)
