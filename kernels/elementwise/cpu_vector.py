"""Each core takes one contiguous range of the output, in vectors along its fastest axis. Row ends are masked."""

import operator
from collections.abc import Sequence

from dpprims.kernels.elementwise.rows import PREFETCH_DISTANCE, map_row, worth_streaming
from dpprims.kernels.language import Index, KernelOperands, at, kernel, next_index, share, size_of, unravel
from dpprims.selector import ON_CPU, Constants, Loop, Params, Planner, Shape, Variant, ceil_div, core_each
from dpprims.selector.expression import REDUCTIONS, Expr, frontier, lift, tensors_in, walk
from dpprims.selector.sizes import always_equal, attempt, hint, is_size, key_of

GRAIN = 64  # elements; keeps the cores off each other's cache lines
SHORT_ROW = 48  # elements; shorter rows spend more time on their ends than on their whole vectors
NARROW = 4  # the lanes for rows that are at most this long, since a strided operand costs a load for each lane
MIN_SIZE_TO_PRECOMPUTE = 1 << 16  # elements; from here on, precomputing broadcast operands pays for its launch
LONG_ROW = 2048  # elements; broadcast operands that are expanded to this length stay in the first-level cache
SHORT_RAGGED_ROW = LONG_ROW // 8  # the same limit as SHORT_ROW, for rows that end in a partial vector
MIN_REPEATS = 4  # how often a value must be used for precomputing it to pay
MIN_MERGED_ROWS = 8  # This many rows must remain after merging, so that the expanded operands stay relatively small.


@kernel
def map_rows(c: Constants, operands: KernelOperands, rows: Index, width: int, distance: int) -> None:
    size = size_of(rows) * width
    first, last = share((size + GRAIN - 1) // GRAIN)
    remaining = min(last * GRAIN, size) - first * GRAIN
    row, begin = unravel(first * GRAIN // width, rows), first * GRAIN % width
    while remaining > 0:
        end = min(width, begin + remaining)
        map_row(c, at(operands, row), (), begin, end, distance)
        remaining -= end - begin
        row, begin = next_index(row, rows), 0


def plan(params: Params[Loop], planner: Planner, stream: int = 1) -> None:
    loop = params.work.collapsed
    if (
        hint(loop.size) >= MIN_SIZE_TO_PRECOMPUTE
        and len(loop.shape) > 1
        and all(each.dtype.is_float for each in loop.tensors)
    ):
        loop = attempt(_with_long_rows, loop, planner) or _with_divisions_hoisted(loop, planner)
    _launch(loop, planner, stream)


def _launch(loop: Loop, planner: Planner, stream: int = 0) -> None:
    loop = loop.collapsed
    program, operands = loop.as_program()
    streamed = 0 if stream and worth_streaming(loop) else None  # the first target is operand 0
    is_narrow = len(loop.shape) > 1 and attempt(operator.le, loop.shape[-1], NARROW)
    lanes = NARROW if is_narrow else planner.device.lanes
    constants = Constants(program=program, lanes=lanes, unroll=program.interleaving, streamed=streamed)
    dispatch = core_each(planner.device, ceil_div(loop.size, GRAIN), loop.nbytes)
    planner.launch(map_rows, dispatch, constants, operands, loop.shape[:-1], loop.shape[-1], PREFETCH_DISTANCE)


def precomputed(loop: Loop, shapes: dict[Expr, Shape], planner: Planner) -> Loop:
    """Compute each float expression of `shapes` into scratch of that shape. Return `loop` reading that instead."""
    scratch = {node: planner.scratch(shape) for node, shape in shapes.items()}
    for shape in {key_of(shape): shape for shape in shapes.values()}.values():
        _launch(Loop(shape, tuple((scratch[x], x) for x in shapes if always_equal(shapes[x], shape))), planner)
    return loop.replaced({node: lift(tensor) for node, tensor in scratch.items()})


def repeated_along(loop: Loop, axes: Sequence[int]) -> list[Expr]:
    """Return the outermost float expressions of tensors that are invariant along `axes`."""
    repeated = {
        node
        for node in walk(loop.values)
        if node.dtype.is_float
        and not any(tensor.strides[axis] for tensor in tensors_in([node]) for axis in axes)
        and not any(each.op in REDUCTIONS for each in walk([node]))
    }
    return [node for node in frontier(loop.values, repeated) if tensors_in([node])]


def _with_long_rows(loop: Loop, planner: Planner) -> Loop | None:
    """Merge short or ragged rows into long ones, by expanding the operands that are broadcast across them.

    Return the new loop, or None if merging is impossible or would not pay. Leftover rows are launched here.
    """
    rank, is_whole = len(loop.shape), hint(loop.shape[-1]) % planner.device.lanes == 0
    axis = next((axis for axis in reversed(range(rank - 1)) if repeated_along(loop, [axis])), None)
    if (
        axis is None
        or hint(loop.shape[axis]) < MIN_REPEATS
        or hint(loop.shape[-1]) >= (SHORT_ROW if is_whole else SHORT_RAGGED_ROW)
    ):
        return None
    rows, width = loop.shape[axis], hint(size_of(loop.shape[axis + 1 :]))
    merged = 1 << max(min(LONG_ROW // width, hint(rows) // MIN_MERGED_ROWS), 1).bit_length() - 1
    inner = range(axis + (merged == 1), rank)
    # Expanding more than stays in cache pays only where the rows are both short and ragged.
    is_worth_it = width <= LONG_ROW or (not is_whole and hint(loop.shape[-1]) < SHORT_ROW)
    if not is_worth_it or not all(tensor.merged([inner]) for tensor in loop.tensors if tensor.strides[axis]):
        return None
    count, leftover = divmod(rows, merged)
    # A single leftover row would need one more kernel. With symbolic sizes, there are always some, so one plan serves.
    if is_size(leftover) or leftover == 1:
        count, leftover = count - 1, leftover + merged
    if count < 1:
        return None
    if leftover:
        _launch(loop.viewed(lambda tensor: tensor.narrow(axis, rows - leftover, leftover)), planner)
    loop = loop.viewed(lambda tensor: tensor.narrow(axis, 0, rows - leftover).split(axis, (count, merged)))
    full = loop.shape[axis + 1 :]
    shapes = {node: (*_extent(node, loop)[: axis + 1], *full) for node in repeated_along(loop, [axis])}
    return precomputed(loop, shapes, planner)


def _extent(node: Expr, loop: Loop) -> Shape:
    """Return the loop's shape, with 1 along the axes where `node` is invariant."""
    tensors = tensors_in([node])
    return tuple(size if any(t.strides[axis] for t in tensors) else 1 for axis, size in enumerate(loop.shape))


def _with_divisions_hoisted(loop: Loop, planner: Planner) -> Loop:
    """Precompute the divisions and roots that are invariant along the first axis, such as a norm's."""
    slow = [node for node in repeated_along(loop, [0]) if any(each.op in ("div", "sqrt") for each in walk([node]))]
    return precomputed(
        loop, {node: _extent(node, loop) for node in slow if hint(loop.shape[0]) >= MIN_REPEATS}, planner
    )


VARIANT = Variant("cpu_vector", ON_CPU, plan, tunables={"stream": (0,)})
