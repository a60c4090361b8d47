"""Finds the tensors whose contents must be known while tracing, because they decide a shape or a branch."""

from dpprims.onnx.model import Body, Edge
from dpprims.onnx.operators import OPERATORS


def _add_dependencies(body: Body, needed: set[Edge]) -> None:
    for operation in reversed(body.operations):
        for branch in operation.branches:
            needed.update(y for y, output in zip(branch.outputs, operation.outputs, strict=True) if output in needed)
            _add_dependencies(branch, needed)
        is_needed = not needed.isdisjoint(operation.outputs)
        for edge, parameter in OPERATORS[operation.op_type].match_inputs(operation.inputs):
            if edge and (parameter.is_on_host or (is_needed and parameter.reads_contents)):
                needed.add(edge)


def needed_while_tracing(body: Body) -> set[Edge]:
    needed: set[Edge] = set()
    _add_dependencies(body, needed)
    return needed
