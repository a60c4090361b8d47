"""Traces a model, operation by operation."""

from dpprims.frontend.values import AnyArray
from dpprims.graph.tracer import Tracer
from dpprims.onnx.model import Body, Edge
from dpprims.onnx.operators import OPERATORS


def trace(body: Body, arrays: dict[Edge, AnyArray], tracer: Tracer) -> list[AnyArray]:
    """Returns the body's outputs. `arrays` holds the model's inputs at first, and gains each operation's results."""

    def array_of(edge: Edge) -> AnyArray:
        array = arrays.get(edge, edge.contents)
        assert array is not None, "the parser has resolved every name"
        return array

    for operation in body.operations:
        tracer.label = operation.label
        inputs = [array_of(edge) if edge else None for edge in operation.inputs]
        try:
            results = OPERATORS[operation.op_type](operation, inputs)
        except (ValueError, TypeError, IndexError, ZeroDivisionError, OverflowError) as error:
            raise ValueError(f"{operation.op_type} node {operation.label!r}: {error}") from error
        if operation.branches:  # If returns the branch to take
            results = trace(results[0], arrays, tracer)
        arrays.update(zip(operation.outputs, results, strict=False))
    return list(map(array_of, body.outputs))
