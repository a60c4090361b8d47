"""A split reduction, for segments that interleave in memory or are too few for the cores, as in byxf or a full sum.

A segment is the elements that reduce to one output. Each stage streams through the data in memory order and leaves
partial results, which a second, small launch combines. The kernels are those of the other CPU variants.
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
from dpprims.selector.sizes import hint, is_size, sym_min
from dpprims.selector.tensor import NO_SLOT

ONE_LAUNCH = (cpu_planes.VARIANT, cpu_columns.VARIANT)
# A sample's mean is only an estimate, so its sum may be longer than cpu_columns otherwise allows.
SAMPLING = (cpu_planes.VARIANT, replace(cpu_columns.VARIANT, validate=None))
MIN_ELEMENTS = 1 << 16  # below this, one launch beats several
WIDE_ROW = 256  # elements; a row this long keeps the vectors full and the prefetcher busy
CHUNK_ROWS = 2048  # the most rows that one partial result covers
MIN_ROWS = 16  # with fewer, the partial results are nearly as large as the data
MIN_UNMERGED_WIDTH = 64  # elements; shorter rows are merged with their neighbours to fill the vectors
MIN_LOAD_BALANCE = 0.8  # the share of the cores' time that whole segments must fill, or else they are split
BELOW_UNSPLIT = FAIR + 1  # This ranks below cpu_planes and cpu_columns, which are FAIR at worst, but above ref.
MANY_SEGMENTS = 16 * WIDE_ROW  # enough for cpu_columns to keep any number of cores busy


def _in_memory_order(loop: Loop) -> Loop:
    loop = loop.collapsed
    order = sorted(range(len(loop.shape)), key=lambda axis: -abs(hint(loop.lead.strides[axis])) or -math.inf)
    return loop.viewed(lambda tensor: tensor.transpose(order), sorted(map(order.index, loop.reduced)))


def _row_axis(loop: Loop) -> int:
    """Choose the reduced axis to cut into chunks: the longest, but not the last axis if there is another."""
    return max(loop.reduced, key=lambda axis: (axis < len(loop.shape) - 1, hint(loop.shape[axis])))


def validate(params: Params[Loop], device: Device) -> str | None:
    return "has nothing to split" if params.work.size == 0 else None


def _has_broadcast_integers(loop: Loop) -> bool:
    """Whether a non-float tensor is written for each element, is broadcast or is an index tensor.

    Only broadcast floats are expanded in memory, so such a tensor would keep short rows from merging.
    """
    per_element = [target for target, _ in split_stores(loop).per_element]
    others = (tensor for tensor in per_element + loop.sources if not tensor.dtype.is_float)
    return any(tensor in loop.targets or tensor.distinct < loop.size or tensor.slot == NO_SLOT for tensor in others)


def priority(params: Params[Loop], device: Device) -> int:
    if _has_broadcast_integers(params.work):
        return BELOW_UNSPLIT
    loop = _in_memory_order(params.work)
    segments, last = math.prod(loop.sizes(loop.kept)), len(loop.shape) - 1
    rows = loop.shape[_row_axis(loop)]
    if last in loop.reduced:
        idle_cores = segments < MIN_LOAD_BALANCE * round_up(segments, device.compute_units)
        wanted = idle_cores or (loop.reduced[0] < loop.kept[-1] and loop.shape[last] < WIDE_ROW // 2)
    else:
        wanted = (loop.shape[last] < WIDE_ROW * device.compute_units and segments < MANY_SEGMENTS) or rows > CHUNK_ROWS
    too_long = last not in loop.reduced and loop.size > segments * CHUNK_ROWS
    return BEST if too_long or (wanted and loop.size >= MIN_ELEMENTS and rows >= MIN_ROWS) else BELOW_UNSPLIT


def plan(params: Params[Loop], planner: Planner) -> None:
    loop = _in_memory_order(params.work)
    while passes := levels(loop):
        totals = {node: planner.scratch(loop.segment_shape) for node in passes[0]}
        stage = Loop(loop.shape, tuple((tensor, node) for node, tensor in totals.items()), loop.reduced)
        per_element, per_segment = split_stores(loop)
        if passes[0][0].op == "sample_mean":
            planner.include(stage, SAMPLING)
        elif len(passes) > 1:
            _reduce_in_chunks(stage, [], planner)
        else:
            _reduce_in_chunks(stage, per_segment, planner)
            loop = loop.with_stores(per_element)
        loop = loop.replaced({node: lift(tensor) for node, tensor in totals.items()})
    if loop.stores:
        planner.include(Loop(loop.shape, loop.stores), elementwise.VARIANTS)


def _rows(loop: Loop, first: int, count: int) -> Loop:
    return loop.viewed(lambda tensor: tensor.narrow(_row_axis(loop), first, count), loop.reduced)


def _reduce_in_chunks(stage: Loop, final_stores: list[Store], planner: Planner) -> None:
    """Run `stage`, each of whose stores is one reduction, and then `final_stores`, which use those results.

    One reduced axis is split into (chunks, rows of a chunk, rows merged into one), and a few rows may be left over.
    """
    axis, cores = _row_axis(stage), planner.device.compute_units
    rows, width = stage.shape[axis], hint(math.prod(stage.shape[axis + 1 :]))
    # Merge a power of two of short rows, so that together they have up to WIDE_ROW elements.
    merged_rows = (
        1 if width >= MIN_UNMERGED_WIDTH or hint(rows) < WIDE_ROW else 1 << (WIDE_ROW // width).bit_length() - 1
    )
    # With symbolic sizes some rows are always left over, so that one plan serves them all.
    count = (rows - 2 if is_size(rows) and rows > 2 + merged_rows else rows) // merged_rows
    chunks = ceil_div(count, CHUNK_ROWS)
    if width < cpu_columns.BLOCK_COLUMNS * cores:
        chunks = sym_min(round_up(chunks, cores), count)
    factors = (chunks, count // chunks, merged_rows)
    covered = math.prod(factors)

    body = _rows(stage, 0, covered).viewed(lambda tensor: tensor.split(axis, factors), [axis + 1])
    partial_shape = body.segment_shape
    partials = [planner.scratch(partial_shape) for _ in stage.stores]
    body = Loop(body.shape, tuple(zip(partials, body.values, strict=True)), body.reduced)
    # Broadcast parameters are expanded, so that the inner axes can be merged.
    if merged_rows > 1 or axis < len(stage.shape) - 2:
        one_row = tuple(1 if each == axis else size for each, size in enumerate(partial_shape))
        body = precomputed(body, dict.fromkeys(repeated_along(body, [axis, axis + 1]), one_row), planner)
    planner.include(body, [cpu_columns.VARIANT])

    def beside_partials(tensor: Tensor) -> Tensor:
        """View a per-segment tensor in the index space of the partial results."""
        return tensor.view(partial_shape, (*tensor.strides[:axis], 0, 0, *tensor.strides[axis:]))

    if covered < rows:
        planner.include(_rows(stage, covered, rows - covered), ONE_LAUNCH)
    sums = {node: variable(str(number)) for number, node in enumerate(stage.values)}
    finish = Loop(stage.shape, (*stage.stores, *final_stores)).replaced(sums)
    over_partials = axis, axis + 1, *(each + 2 * (each >= axis) for each in stage.reduced)  # the split added two axes
    finish = Loop(partial_shape, restride(finish.stores, beside_partials), over_partials)
    combined = {}
    for (target, node), partial in zip(stage.stores, partials, strict=True):
        # The launch over the leftover rows has put their result in `target`.
        of_chunks = Expr.apply(node.op, partial)
        with_leftovers = Expr.apply(REDUCTIONS[node.op], of_chunks, beside_partials(target))
        # Deciding at run time lets one kernel serve shapes with and without leftover rows.
        combined[sums[node]] = where(runtime_scalar(rows - covered) > 0, with_leftovers, of_chunks)
    planner.include(finish.replaced(combined), ONE_LAUNCH)


# A window is too short to be worth partial results.
KEY = replace(ON_CPU, accumulator_types=FLOAT32_SUMS, windowed=False)
VARIANT = Variant("cpu_split", KEY, plan, priority, validate)
