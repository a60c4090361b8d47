"""For groups that interleave in memory or are too few for the cores: byxf, yxfb, or one sum of everything.

Each stage streams through the data in memory order and leaves partial results, which a second, small launch combines.
The launches are those of the other variants.
"""

import math
from dataclasses import replace

from dpprims.kernels import elementwise
from dpprims.kernels.elementwise.cpu_vector import precomputed, repeated_along
from dpprims.kernels.reduction import cpu_columns, cpu_planes
from dpprims.kernels.reduction.stages import FLOAT32_SUMS, levels, split_stores
from dpprims.selector import (
    BEST,
    FAIR,
    ON_CPU,
    Device,
    Loop,
    Params,
    Planner,
    Tensor,
    Variant,
    ceil_div,
    round_up,
)
from dpprims.selector.expression import REDUCTIONS, Expr, lift, runtime_scalar, variable, where
from dpprims.selector.loop import restride
from dpprims.selector.program import Store

FUSED = (cpu_planes.VARIANT, cpu_columns.VARIANT)
SAMPLING = (cpu_planes.VARIANT, replace(cpu_columns.VARIANT, validate=None))  # an estimate may be a long plain sum
SMALL = 1 << 16  # elements, for which one launch beats several
WIDE = 256  # elements of a row that keep the vectors full and the prefetcher fed
CHUNK = 2048  # rows behind one partial result


def _in_memory_order(loop: Loop) -> Loop:
    loop = loop.collapsed
    order = sorted(range(len(loop.shape)), key=lambda axis: -abs(loop.lead.strides[axis]) or -math.inf)
    return loop.viewed(lambda tensor: tensor.transpose(order), sorted(map(order.index, loop.reduced)))


def _row_axis(loop: Loop) -> int:
    """The reduced axis to cut into chunks: the longest, but not the last if there is another."""
    return max(loop.reduced, key=lambda axis: (axis < len(loop.shape) - 1, loop.shape[axis]))


def validate(params: Params[Loop], device: Device) -> str | None:
    return "has nothing to split" if params.work.size == 0 else None


def priority(params: Params[Loop], device: Device) -> int:
    loop = _in_memory_order(params.work)
    groups, last = math.prod(loop.sizes(loop.kept)), len(loop.shape) - 1
    rows = loop.shape[_row_axis(loop)]
    if last in loop.reduced:
        idle_cores = groups < 0.8 * round_up(groups, device.compute_units)
        wanted = idle_cores or (loop.reduced[0] < loop.kept[-1] and loop.shape[last] < WIDE // 2)
    else:
        wanted = (loop.shape[last] < WIDE * device.compute_units and groups < WIDE * 16) or rows > CHUNK
    too_long = last not in loop.reduced and loop.size > groups * CHUNK
    return BEST if too_long or (wanted and loop.size >= SMALL and rows >= 16) else FAIR + 1


def plan(params: Params[Loop], planner: Planner) -> None:
    loop = _in_memory_order(params.work)
    while passes := levels(loop):
        totals = {node: planner.scratch(loop.segment_shape) for node in passes[0]}
        stage = Loop(loop.shape, tuple((tensor, node) for node, tensor in totals.items()), loop.reduced)
        each, once = split_stores(loop)
        if passes[0][0].op == "sample_mean":
            planner.include(stage, SAMPLING)
        elif len(passes) > 1:
            _reduce_in_chunks(stage, [], planner)
        else:
            _reduce_in_chunks(stage, once, planner)
            loop = loop.with_stores(each)
        loop = loop.replaced({node: lift(tensor) for node, tensor in totals.items()})
    if loop.stores:
        planner.include(Loop(loop.shape, loop.stores), elementwise.VARIANTS)


def _rows(loop: Loop, first: int, count: int) -> Loop:
    return loop.viewed(lambda tensor: tensor.narrow(_row_axis(loop), first, count), loop.reduced)


def _reduce_in_chunks(stage: Loop, then: list[Store], planner: Planner) -> None:
    """Every store of `stage` is one reduction; `then` are stores, made once a group, that use those.

    One reduced axis becomes (chunks, rows of a chunk, rows taken together), and a few rows may be left over.
    """
    axis, cores = _row_axis(stage), planner.device.compute_units
    rows, width = stage.shape[axis], math.prod(stage.shape[axis + 1 :])
    together = 1 if width >= 64 or rows < WIDE else 1 << (WIDE // width).bit_length() - 1
    chunks = ceil_div(rows // together, CHUNK)
    if width < cpu_columns.STRIP * cores:
        chunks = min(round_up(chunks, cores), rows // together)
    factors = (chunks, rows // together // chunks, together)
    covered = math.prod(factors)

    body = _rows(stage, 0, covered).viewed(lambda tensor: tensor.split(axis, factors), [axis + 1])
    partial_shape = body.segment_shape
    partials = [planner.scratch(partial_shape) for _ in stage.stores]
    body = Loop(body.shape, tuple(zip(partials, body.values, strict=True)), body.reduced)
    if together > 1 or axis < len(stage.shape) - 2:  # parameters are written out in full, so that the inner axes merge
        one_row = tuple(1 if each == axis else size for each, size in enumerate(partial_shape))
        body = precomputed(body, dict.fromkeys(repeated_along(body, [axis, axis + 1]), one_row), planner)
    planner.include(body, [cpu_columns.VARIANT])

    def beside_partials(tensor: Tensor) -> Tensor:
        return tensor.view(partial_shape, (*tensor.strides[:axis], 0, 0, *tensor.strides[axis:]))

    if covered < rows:
        planner.include(_rows(stage, covered, rows - covered), FUSED)
    sums = {node: variable(str(number)) for number, node in enumerate(stage.values)}
    finish = Loop(stage.shape, (*stage.stores, *then)).replaced(sums)
    finish = Loop(
        partial_shape,
        restride(finish.stores, beside_partials),
        (axis, axis + 1, *(a + 2 * (a >= axis) for a in stage.reduced)),
    )
    combined = {}
    for (target, node), partial in zip(stage.stores, partials, strict=True):
        of_chunks = Expr.apply(node.op, partial)
        with_leftovers = Expr.apply(REDUCTIONS[node.op], of_chunks, beside_partials(target))
        combined[sums[node]] = where(
            runtime_scalar(rows - covered) > 0, with_leftovers, of_chunks
        )  # one kernel for both cases
    planner.include(finish.replaced(combined), FUSED)


# A window is too short to be worth partial results.
KEY = replace(ON_CPU, accumulator_types=FLOAT32_SUMS, windowed=False)
VARIANT = Variant("cpu_split", KEY, plan, priority, validate)
