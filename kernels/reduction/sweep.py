"""One work-item's pass over a whole segment, with vectors along the last reduced axis.

A segment is the elements that reduce to one output. A stage is one such pass, which either reduces the elements or
stores a result for each (see stages.py).
"""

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
    Invariants,
    Sums,
    Totals,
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
def _reduce(
    stage: Stage, invariants: Invariants, segment: KernelOperands, reduced: Index, distance: int | None
) -> Sums:
    """Return one scalar for each of the stage's reductions over `segment`, whose shape is `reduced`.

    Terms collect in `block_sums`. After about `BLOCK` vectors, those are added to `accumulators` by Kahan summation.
    `distance` is the prefetch distance in elements.
    """
    shape = swept_shape(stage, reduced)
    rows, width = shape[:-1], shape[-1]
    accumulators, block_sums, left_in_block = identities(stage), identities(stage), BLOCK * stage.lanes
    index = first_index(rows)
    for _ in range(size_of(rows)):
        row, begin = at(segment, index), 0
        while begin < width:
            end = min(width, begin + BLOCK * stage.lanes)
            left_in_block -= end - begin
            # The main loop takes `stage.unroll` whole vectors at a time.
            while begin + stage.unroll * stage.lanes <= end:
                terms = run_several(stage.program, row, begin, invariants, stage.lanes, stage.unroll, distance)
                block_sums, begin = (
                    combined(stage, block_sums, combined_pairwise(stage, terms)),
                    begin + stage.unroll * stage.lanes,
                )
            # The rest goes one vector at a time, masked to the `end - begin` elements that are left.
            while stage.lanes > 1 and begin < end:
                tail_terms = run(stage.program, row, (begin,), invariants, stage.lanes, end - begin, distance)
                block_sums, begin = combined(stage, block_sums, tail_terms, end - begin), min(begin + stage.lanes, end)
            if left_in_block <= 0:
                (accumulators, block_sums), left_in_block = (
                    compensated_add(stage, accumulators, block_sums),
                    BLOCK * stage.lanes,
                )
        index = next_index(index, rows)
    return as_means_if_sampled(stage, reduced_across_lanes(stage, combined(stage, accumulators, block_sums)), shape)


@device_function
def _store(stage: Stage, invariants: Invariants, segment: KernelOperands, reduced: Index, distance: int | None) -> Sums:
    """Do the stage's store for every element of `segment`. There are no totals, so return an empty tuple."""
    index = first_index(reduced[:-1])
    for _ in range(size_of(reduced[:-1])):
        map_row(stage, at(segment, index), invariants, 0, reduced[-1], distance)
        index = next_index(index, reduced[:-1])
    return ()


@inline
def sweep(stage: Stage, totals: Totals, segment: KernelOperands, reduced: Index, prefetch: Prefetch | None) -> Sums:
    """Run one stage on a segment of shape `reduced`, given the earlier stages' `totals`. Return this stage's totals."""
    invariants = run(stage.invariants, segment, given=totals)
    if stage.ops:
        return _reduce(stage, invariants, segment, reduced, prefetch.reducing if prefetch else None)
    return _store(stage, invariants, segment, reduced, prefetch.storing if prefetch else None)
