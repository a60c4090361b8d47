"""The accumulators of one stage inside a kernel: a tuple with one scalar or vector for each reduction.

A stage is one pass over a segment, which is the elements that reduce to one output.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from dpprims.kernels.language import Index, Value, constant, inline, size_of
from dpprims.kernels.language.memory import first_lanes
from dpprims.kernels.language.values import as_value
from dpprims.kernels.language.vectors import reduce_lanes
from dpprims.kernels.reduction.stages import Schedule, Stage
from dpprims.selector.expression import SAMPLE_FRACTION, maximum, where

T = TypeVar("T")
Sums = tuple[Value, ...]  # the accumulators of a stage, or terms to combine with them, whatever the operation
Totals = tuple[Value, ...]  # the finished results of the stages so far
Invariants = tuple[Value, ...]  # the values that are the same for a whole segment, such as a mean
BLOCK = 128  # This many terms are summed directly, and the blocks are then added by Kahan summation.
IDENTITY = {"add": 0.0, "mul": 1.0, "max": -math.inf, "fmax": -math.inf, "min": math.inf}


@inline
def identities(stage: Stage) -> Sums:
    """Return the initial accumulators. For integers, the type's limits stand in for the infinities."""
    dtype = stage.accumulator_type
    highest = math.inf if dtype.is_float else (1 << dtype.bits - 1) - 1
    return tuple(constant(max(min(IDENTITY[op], highest), -highest - 1), dtype, stage.lanes) for op in stage.ops)


@inline
def combined(stage: Stage, sums: Sums, terms: Sums, count: int | None = None) -> Sums:
    """Combine each sum with its term. Given `count`, the lanes from there on are left as they were."""
    results = (Value.apply(op, old, term) for op, old, term in zip(stage.ops, sums, terms, strict=True))
    if count is None or stage.lanes == 1:
        return tuple(results)
    return tuple(
        where(first_lanes(as_value(count), stage.lanes), new, old) for new, old in zip(results, sums, strict=True)
    )


def in_pairs(combine: Callable[[T, T], T], terms: Sequence[T]) -> T:
    """Combine `terms` as a balanced tree, whose operations can overlap where those of a chain could not."""
    half = len(terms) // 2
    return combine(in_pairs(combine, terms[:half]), in_pairs(combine, terms[half:])) if half else terms[0]


@inline
def combined_pairwise(stage: Stage, terms: tuple[Sums, ...]) -> Sums:
    return in_pairs(lambda first, second: combined(stage, first, second), terms)


@inline
def compensated_add(stage: Stage, sums: Sums, block: Sums) -> tuple[Sums, Sums]:
    """Do one step of Kahan summation. Return the new sums, and their rounding errors, which start the next block."""
    results = combined(stage, sums, block)
    lost = (
        where(abs(new) < math.inf, term - (new - old), 0) if op == "add" else identity
        for op, new, old, term, identity in zip(stage.ops, results, sums, block, identities(stage), strict=True)
    )
    return results, tuple(lost)


@inline
def reduced_across_lanes(stage: Stage, sums: Sums) -> Sums:
    return tuple(reduce_lanes(op, [vector]) for op, vector in zip(stage.ops, sums, strict=True))


@inline
def swept_shape(stage: Stage, shape: Index) -> Index:
    """Return the part of the reduced axes that the stage passes over: all of them, or a sample."""
    if not stage.sampled:
        return shape
    return Value.apply("quotient", shape[0] + (SAMPLE_FRACTION - 1), SAMPLE_FRACTION), *shape[1:]


@inline
def as_means_if_sampled(stage: Stage, sums: Sums, shape: Index) -> Sums:
    """Divide the sums of a sampling stage by the size of the sample, which is `shape`."""
    return tuple(each / maximum(size_of(shape), 1) for each in sums) if stage.sampled else sums


@inline
def run_stages(schedule: Schedule, sweep: Callable[..., Sums], *args: object) -> Totals:
    """Call `sweep(stage, earlier totals, *args)` for each stage in turn, and return all the totals."""
    totals: Totals = ()
    for stage in schedule.stages:
        totals += sweep(stage, totals, *args)
    return totals
