"""One work-item's pass over a whole group, with vectors along the last reduced axis."""

from typing import Any

from dpprims.kernels.elementwise.rows import map_row
from dpprims.kernels.language import (
    Index,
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
    carried,
    combined,
    extent,
    finished,
    folded,
    identities,
    paired,
)
from dpprims.kernels.reduction.stages import Stage


@device_function
def _reduce(stage: Stage, given: Any, group: Any, reduced: Index, ahead: Any) -> Sums:
    shape = extent(stage, reduced)
    rows, width = shape[:-1], shape[-1]
    sums, block, room = identities(stage), identities(stage), BLOCK * stage.lanes
    index = first_index(rows)
    for _ in range(size_of(rows)):
        row, begin = at(group, index), 0
        while begin < width:
            end = min(width, begin + BLOCK * stage.lanes)
            room -= end - begin
            while begin + stage.times * stage.lanes <= end:
                terms = run_several(stage.program, row, begin, given, stage.lanes, stage.times, ahead)
                block, begin = combined(stage, block, paired(stage, terms)), begin + stage.times * stage.lanes
            while stage.lanes > 1 and begin < end:
                last = run(stage.program, row, (begin,), given, stage.lanes, end - begin, ahead)
                block, begin = combined(stage, block, last, end - begin), min(begin + stage.lanes, end)
            if room <= 0:
                (sums, block), room = carried(stage, sums, block), BLOCK * stage.lanes
        index = next_index(index, rows)
    return finished(stage, folded(stage, combined(stage, sums, block)), shape)


@device_function
def _store(stage: Stage, given: Any, group: Any, reduced: Index, ahead: Any) -> Sums:
    index = first_index(reduced[:-1])
    for _ in range(size_of(reduced[:-1])):
        map_row(stage, at(group, index), given, 0, reduced[-1], ahead)
        index = next_index(index, reduced[:-1])
    return ()


@inline
def sweep(stage: Stage, totals: Sums, group: Any, reduced: Index, ahead: Any) -> Sums:
    """`ahead` is the distance at which to prefetch: one for the reductions, one for the stores, or None."""
    given = run(stage.invariants, group, (), totals)
    return (
        _reduce(stage, given, group, reduced, ahead[0]) if stage.ops else _store(stage, given, group, reduced, ahead[1])
    )
