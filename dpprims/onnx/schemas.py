"""What the `onnx` package knows about an operator: the types of its outputs, and its definition in simpler ones."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np
import onnx

from dpprims.onnx.model import Edge

NEWEST_OPSET = onnx.defs.onnx_opset_version()
_INFERENCE_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError)


@functools.cache
def _schema(op_type: str, opset: int) -> Any:
    """An operator that is newer than the model's opset has its newest meaning."""
    if not onnx.defs.has(op_type):
        raise ValueError(f"the installed onnx {onnx.__version__} does not know this operator")
    return onnx.defs.get_schema(op_type, opset if onnx.defs.has(op_type, opset) else NEWEST_OPSET)


def _without_shape(type_: onnx.TypeProto) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(type_.tensor_type.elem_type, None)


def output_types(node: onnx.NodeProto, inputs: Sequence[Edge | None], opset: int) -> dict[str, onnx.TypeProto]:
    """The element type of each output by name, with as much of its shape as follows from the inputs."""
    edges = {name: edge for name, edge in zip(node.input, inputs, strict=True) if edge}
    types, schema = {name: edge.type for name, edge in edges.items()}, _schema(node.op_type, opset)
    contents = {
        name: onnx.numpy_helper.from_array(edge.contents)
        for name, edge in edges.items()
        if isinstance(edge.contents, np.ndarray) and edge.dtype == np.int64  # axes and sizes
    }
    # A clash of shapes is not an error yet: it may lie in a branch that is never taken.
    with suppress(*_INFERENCE_ERRORS):
        return onnx.shape_inference.infer_node_outputs(schema, node, types, contents)
    types = {name: _without_shape(each) for name, each in types.items()}
    try:
        return onnx.shape_inference.infer_node_outputs(schema, node, types)
    except _INFERENCE_ERRORS as error:
        with suppress(*_INFERENCE_ERRORS):  # exporters sometimes use a type that only a later opset allows
            return onnx.shape_inference.infer_node_outputs(_schema(node.op_type, NEWEST_OPSET), node, types)
        raise ValueError(" ".join(str(error).split())) from None


def attribute_names(op_type: str, opset: int) -> set[str]:
    return set(_schema(op_type, opset).attributes)


def definition(node: onnx.NodeProto, inputs: Sequence[Edge | None], opset: int) -> onnx.FunctionProto:
    """The node as a function of simpler operators. It has no nodes if ONNX gives none for these inputs."""
    schema = _schema(node.op_type, opset)
    if schema.has_context_dependent_function:
        types = [(edge or Edge()).type.SerializeToString() for edge in inputs]
        function = onnx.FunctionProto.FromString(schema.get_context_dependent_function(node.SerializeToString(), types))
    else:
        function = schema.function_body
    defined = {*function.input, *(name for each in function.node for name in each.output)}
    function.output[:] = [name if name in defined else "" for name in function.output]
    function.attribute_proto.extend(
        each.default_value for each in schema.attributes.values() if each.default_value.type
    )
    return cast(onnx.FunctionProto, function)
