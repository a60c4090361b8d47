"""Traces a model, node by node. Shapes and small constants are NumPy arrays, and all else is values of the graph."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from dpprims.onnx.errors import UnsupportedModelError
from dpprims.onnx.operators import BY_DEFINITION, OPERATORS
from dpprims.onnx.operators.context import context, widened
from dpprims.onnx.operators.on_host import ON_HOST, SMALL
from dpprims.onnx.parsing import Body, Operation, Parser, Reference


def run(
    body: Body, inputs: Sequence[Any], attributes: Mapping[str, Any], outer: Mapping[str, Any], name: str = ""
) -> list[Any]:
    """`name` is that of the node whose function this is."""
    given = dict.fromkeys(["", *body.inputs]) | dict(zip(body.inputs, inputs, strict=False))
    values = ChainMap(given | dict(body.constants), outer)  # type: ignore[arg-type]
    for operation in body.operations:
        label = context().tracer.label = name or operation.name or next(iter(operation.outputs), "")
        try:
            results = _apply(operation, values, attributes, label)
        except (ValueError, TypeError, IndexError, ZeroDivisionError, OverflowError) as error:
            kind = UnsupportedModelError if isinstance(error, UnsupportedModelError) else ValueError
            raise kind(f"{operation.op_type} node {label!r}: {error}") from error
        if len(results) < len(operation.outputs):
            raise UnsupportedModelError(f"{operation.op_type} with {len(operation.outputs)} outputs is not supported")
        values.update(
            (output, widened(result, context().stream))
            for output, result in zip(operation.outputs, results, strict=False)
            if output
        )
    return [values[output] for output in body.outputs]


def _apply(operation: Operation, values: Mapping[str, Any], callers: Mapping[str, Any], label: str) -> Sequence[Any]:
    inputs, op_type = [values[name] for name in operation.inputs], operation.op_type
    stated = {k: callers.get(v.name) if isinstance(v, Reference) else v for k, v in operation.attributes.items()}
    attributes = {name: value for name, value in stated.items() if value is not None}
    if operation.function or op_type in BY_DEFINITION:
        function = operation.function or _definition(operation, inputs, attributes)
        return run(function, inputs, {**function.defaults, **attributes}, {}, "" if operation.function else label)
    if op_type in ON_HOST and all(isinstance(each, np.ndarray) and each.size <= SMALL for each in inputs):
        with np.errstate(all="ignore"):
            if (result := ON_HOST[op_type](*inputs, **attributes)) is not None:
                return [np.asarray(result)]
    results = OPERATORS[op_type](inputs, attributes, operation.opset, len(operation.outputs))
    if isinstance(results, Body):
        return run(results, (), callers, values)
    results = results if isinstance(results, list | tuple) else [results]
    return [np.asarray(each) if isinstance(each, np.generic) else each for each in results]


def _definition(operation: Operation, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Body:
    """ONNX's own definition of an operator in simpler ones, for inputs like these."""
    try:
        schema: Any = onnx.defs.get_schema(operation.op_type, operation.opset)
    except onnx.defs.SchemaError:
        raise ValueError(f"opset {operation.opset} has no such operator") from None
    if schema.has_context_dependent_function:
        types = [
            onnx.TypeProto()
            if each is None
            else onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(each.dtype), each.shape)
            for each in inputs
        ]
        node = onnx.helper.make_node(operation.op_type, operation.inputs, operation.outputs, **attributes)
        described = [each.SerializeToString() for each in types]
        function = onnx.FunctionProto.FromString(
            schema.get_context_dependent_function(node.SerializeToString(), described)
        )
    else:
        function = schema.function_body
    if not function.node:
        raise UnsupportedModelError("ONNX does not define it in simpler operators for these inputs")
    defined = {*function.input, *(name for node in function.node for name in node.output)}
    function.output[:] = [name if name in defined else "" for name in function.output]
    function.attribute_proto.extend(
        each.default_value for each in schema.attributes.values() if each.default_value.type
    )
    parser = Parser(context().stream)
    return parser.finished(parser.function(function, operation.opset))
