"""Runs nodes one by one as plain calls. This evaluates constants, and runs an uncompiled `value_and_grad`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dpprims.core.apply import COPY, apply
from dpprims.core.modes import at_precision, untraced
from dpprims.core.operands import array_on, description_of
from dpprims.graph.graph import Node, Scalar, TracedArray, ancestors
from dpprims.graph.views import ViewOp
from dpprims.runtime.internals import element_offset


def _viewed(view: ViewOp, array: Any, option: Any) -> Any:
    tensor, memory = replace(description_of(view.name, "x", array), packed=False), array.get_array()
    if (viewed := view.of(tensor, option)) is None:
        return _viewed(view, apply(COPY, (array,), (tuple(range(tensor.rank)),)), option)
    return array_on(memory.usm_data, viewed, element_offset(memory))


def run_nodes(nodes: Sequence[Node], given: Mapping[Any, Any], wanted: Sequence[TracedArray]) -> list[Any]:
    """Run `nodes` and return the arrays of `wanted`. Every other array is dropped after its last use."""
    known, uses = dict(given), Counter([*(each for node in nodes for each in node.inputs), *wanted])

    def fetch(operand: Any) -> Any:
        if not isinstance(operand, TracedArray):
            return known[operand] if isinstance(operand, Scalar) else operand
        uses[operand] -= 1
        if operand not in known:
            if operand.array is not None:
                return operand.array
            return operand.read() if operand.read else evaluate(operand)
        return known[operand] if uses[operand] else known.pop(operand)

    with untraced():
        for node in nodes:
            operands = tuple(map(fetch, node.operands))
            if isinstance(node.op, ViewOp):
                results = _viewed(node.op, operands[0], *node.options)
            else:
                with at_precision(node.precision):
                    results = apply(node.op, operands, node.options)
            arrays = results if isinstance(results, tuple) else (results,)
            known.update(
                (v, array) for v, array in zip(node.results, arrays, strict=False) if v is not None and uses[v]
            )
    return list(map(fetch, wanted))


def evaluate(constant: TracedArray) -> Any:
    """Compute a constant's array, in the layout of its description. Intermediate arrays are not kept."""
    (array,) = run_nodes(ancestors([constant]), {}, [constant])
    return array
