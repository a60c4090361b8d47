"""Chooses the types that a graph stores its intermediate results in."""

from collections.abc import Sequence
from typing import Any

from dpprims.core.apply import apply
from dpprims.core.modes import at_precision
from dpprims.graph.graph import Node, TracedArray
from dpprims.graph.tracer import Tracer
from dpprims.graph.views import ViewOp
from dpprims.selector import DType


def _widened(x: TracedArray) -> TracedArray:
    return x.astype(x.tensor.dtype.compute_type.value) if _is_narrow(x) else x


def _is_narrow(x: TracedArray) -> bool:
    return x.tensor.dtype.is_narrow_float


def _recorded_again(node: Node, operands: tuple[Any, ...]) -> tuple[Any, ...]:
    if isinstance(node.op, ViewOp):
        return (operands[0].view(node.op, *node.options),)
    if node.op.name == "reorder" and node.options == (None, DType(operands[0].dtype.name)):
        return operands  # a cast whose operand has the wanted type already
    with at_precision(node.precision):
        results = apply(node.op, operands, node.options)
    return results if isinstance(results, tuple) else (results,)


def store_in_compute_types(tracer: Tracer, first_node: int, outputs: Sequence[TracedArray]) -> list[TracedArray]:
    """Traces the nodes from `first_node` on again, with float32 in place of float16, and returns the new outputs.

    Inputs and constants are converted once, and the outputs keep their types. An explicit cast to float16 still
    rounds. The nodes must not write to their operands, and the tracer must be active.
    """
    nodes = tracer.graph.nodes[first_node:]
    if not any(_is_narrow(x) for node in nodes for x in node.inputs):
        return list(outputs)
    del tracer.graph.nodes[first_node:]
    wide: dict[TracedArray, TracedArray] = {}
    label = tracer.label
    for node in nodes:
        tracer.label = node.label
        wide.update((x, _widened(x)) for x in node.inputs if x not in wide)
        results = _recorded_again(node, tuple(wide[x] if isinstance(x, TracedArray) else x for x in node.operands))
        wide.update((old, _widened(new)) for old, new in zip(node.results, results, strict=True) if old is not None)
    narrowed = [wide.get(y, y).astype(y.dtype, copy=False) for y in outputs]
    tracer.label = label
    return narrowed
