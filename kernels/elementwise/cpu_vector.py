"""Each core takes one run of the output, in whole vectors along its fastest axis and a masked one at each row's end."""

from collections.abc import Sequence
from typing import Any

from dpprims.kernels.elementwise.rows import AHEAD, map_row, worth_streaming
from dpprims.kernels.language import Index, at, kernel, next_index, share, size_of, unravel
from dpprims.selector import ON_CPU, Constants, Loop, Params, Planner, Shape, Variant, ceil_div, core_each
from dpprims.selector.expression import REDUCTIONS, Expr, frontier, lift, tensors_in, walk

GRAIN = 64  # elements; keeps the cores off each other's cache lines
SHORT_ROW = 48
NARROW = 4  # lanes for rows that are no longer, since a strided operand costs a load for each lane
WORTH_A_LAUNCH = 1 << 16  # elements
LONG_ROW = 2048  # elements; what is written out for one stays in the first-level cache


@kernel
def map_rows(c: Constants, operands: Any, rows: Index, width: int, ahead: int) -> None:
    size = size_of(rows) * width
    first, last = share((size + GRAIN - 1) // GRAIN)
    left = min(last * GRAIN, size) - first * GRAIN
    row, begin = unravel(first * GRAIN // width, rows), first * GRAIN % width
    while left > 0:
        end = min(width, begin + left)
        map_row(c, at(operands, row), (), begin, end, ahead)
        left -= end - begin
        row, begin = next_index(row, rows), 0


def plan(params: Params[Loop], planner: Planner, stream: int = 1) -> None:
    loop = params.work.collapsed
    if loop.size >= WORTH_A_LAUNCH and len(loop.shape) > 1 and all(each.dtype.is_float for each in loop.tensors):
        loop = _with_long_rows(loop, planner) or _with_divisions_prepared(loop, planner)
    _launch(loop, planner, stream)


def _launch(loop: Loop, planner: Planner, stream: int = 0) -> None:
    loop = loop.collapsed
    program, operands = loop.as_program()
    streamed = 0 if stream and worth_streaming(loop) else -1
    lanes = planner.device.lanes if loop.shape[-1] > NARROW or len(loop.shape) == 1 else NARROW
    constants = Constants(program=program, lanes=lanes, times=program.interleaving, streamed=streamed)
    dispatch = core_each(planner.device, ceil_div(loop.size, GRAIN), loop.nbytes)
    planner.launch(map_rows, dispatch, constants, operands, loop.shape[:-1], loop.shape[-1], AHEAD)


def precomputed(loop: Loop, shapes: dict[Expr, Shape], planner: Planner) -> Loop:
    """`loop`, with each float expression of `shapes` read from scratch of that shape, which is filled first."""
    scratch = {node: planner.scratch(shape) for node, shape in shapes.items()}
    for shape in dict.fromkeys(shapes.values()):
        _launch(Loop(shape, tuple((scratch[node], node) for node in shapes if shapes[node] == shape)), planner)
    return loop.replaced({node: lift(tensor) for node, tensor in scratch.items()})


def repeated_along(loop: Loop, axes: Sequence[int]) -> list[Expr]:
    """The outermost float expressions of tensors that do not vary along `axes`."""
    repeated = {
        node
        for node in walk(loop.values)
        if node.dtype.is_float
        and not any(tensor.strides[axis] for tensor in tensors_in([node]) for axis in axes)
        and not any(each.op in REDUCTIONS for each in walk([node]))
    }
    return [node for node in frontier(loop.values, repeated) if tensors_in([node])]


def _with_long_rows(loop: Loop, planner: Planner) -> Loop | None:
    """Short or ragged rows, with what repeats among them written out in full, so that they merge into long ones."""
    rank, is_whole = len(loop.shape), loop.shape[-1] % planner.device.lanes == 0
    axis = next((axis for axis in reversed(range(rank - 1)) if repeated_along(loop, [axis])), None)
    if axis is None or loop.shape[axis] < 4 or loop.shape[-1] >= (SHORT_ROW if is_whole else LONG_ROW // 8):
        return None
    rows, width = loop.shape[axis], size_of(loop.shape[axis + 1 :])
    together = 1 << max(min(LONG_ROW // width, rows // 8), 1).bit_length() - 1
    inner = range(axis + (together == 1), rank)
    # Writing out more than stays in cache pays only where the rows are both short and ragged.
    is_worth_it = width <= LONG_ROW or (not is_whole and loop.shape[-1] < SHORT_ROW)
    if not is_worth_it or not all(tensor.merged([inner]) for tensor in loop.tensors if tensor.strides[axis]):
        return None
    count, left = divmod(rows, together)
    if left == 1:  # a single row would be one more kernel
        count, left = count - 1, left + together
    if left:
        _launch(loop.viewed(lambda tensor: tensor.narrow(axis, rows - left, left)), planner)
    loop = loop.viewed(lambda tensor: tensor.narrow(axis, 0, rows - left).split(axis, (count, together)))
    full = loop.shape[axis + 1 :]
    shapes = {node: (*_extent(node, loop)[: axis + 1], *full) for node in repeated_along(loop, [axis])}
    return precomputed(loop, shapes, planner)


def _extent(node: Expr, loop: Loop) -> Shape:
    """The loop's shape, with 1 along the axes that `node` does not vary on."""
    tensors = tensors_in([node])
    return tuple(size if any(t.strides[axis] for t in tensors) else 1 for axis, size in enumerate(loop.shape))


def _with_divisions_prepared(loop: Loop, planner: Planner) -> Loop:
    """Work out beforehand what is slow and repeats along the first axis, such as a formula of parameters."""
    slow = [node for node in repeated_along(loop, [0]) if any(each.op in ("div", "sqrt") for each in walk([node]))]
    return precomputed(loop, {node: _extent(node, loop) for node in slow if loop.shape[0] >= 4}, planner)


VARIANT = Variant("cpu_vector", ON_CPU, plan, tunables={"stream": (0,)})
