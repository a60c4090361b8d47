"""Each core takes one run of the output, in whole vectors along its fastest axis and a masked one at each row's end."""

from collections.abc import Sequence
from typing import Any

from dpprims.kernels.elementwise.rows import AHEAD, map_row, worth_streaming
from dpprims.kernels.language import Index, at, kernel, next_index, share, size_of, unravel
from dpprims.selector import ON_CPU, Constants, Loop, Params, Planner, Shape, Variant, ceil_div, core_each
from dpprims.selector.expression import PREDICATES, REDUCTIONS, Expr, frontier, lift, tensors_in, walk
from dpprims.selector.tensor import FLOATS

GRAIN = 64  # elements; keeps the cores off each other's cache lines
SHORT_ROW = 48
NARROW = 4  # lanes for rows that are no longer, since a strided operand costs a load for each lane
WORTH_A_LAUNCH = 1 << 16  # elements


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
    if loop.size >= WORTH_A_LAUNCH and len(loop.shape) > 1:
        loop = _with_repeats_prepared(_with_long_rows(loop), planner)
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
        if node.op not in PREDICATES
        and not any(tensor.strides[axis] for tensor in tensors_in([node]) for axis in axes)
        and not any(each.op in REDUCTIONS for each in walk([node]))
    }
    return [node for node in frontier(loop.values, repeated) if tensors_in([node])]


def _with_long_rows(loop: Loop) -> Loop:
    """Split a long first axis over short rows, so that there is a second axis to merge the rows with."""
    if len(loop.shape) == 2 and loop.shape[1] < SHORT_ROW and any(t.strides[0] == 0 for t in loop.sources):
        together = next(count for count in (256, 128, 64, *range(63, 0, -1)) if loop.shape[0] % count == 0)
        return loop.viewed(lambda tensor: tensor.split(0, (loop.shape[0] // together, together)))
    return loop


def _with_repeats_prepared(loop: Loop, planner: Planner) -> Loop:
    """Work out beforehand what repeats along the first axis, such as a formula of per-feature parameters.

    That takes divisions out of the loop, and writes parameters out in full where this lets short rows merge.
    """
    nodes, inner = repeated_along(loop, [0]), range(1, len(loop.shape))
    if loop.shape[0] < 4 or any(tensor.dtype not in FLOATS for tensor in loop.tensors):
        return loop
    # Rows of whole vectors run well enough that parameters are only worth writing out while they stay in cache.
    short = loop.shape[-1] < SHORT_ROW and (loop.shape[-1] % 16 or len(nodes) * size_of(loop.shape[1:]) <= 4096)
    if short and all(tensor.merged([inner]) for tensor in loop.tensors if tensor.strides[0]):
        return precomputed(loop, dict.fromkeys(nodes, (1, *loop.shape[1:])), planner)
    shapes = {
        node: tuple(
            size if any(t.strides[axis] for t in tensors_in([node])) else 1 for axis, size in enumerate(loop.shape)
        )
        for node in nodes
        if any(each.op in ("div", "sqrt") for each in walk([node]))
    }
    return precomputed(loop, shapes, planner)


VARIANT = Variant("cpu_vector", ON_CPU, plan, tunables={"stream": (0,)})
