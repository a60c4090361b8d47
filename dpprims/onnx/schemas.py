"""What the `onnx` package knows about an operator: the types of its outputs, and its definition in simpler ones."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, cast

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


def standalone_node(
    op_type: str, inputs: Sequence[Edge | None], outputs: Sequence[str], attributes: Mapping[str, onnx.AttributeProto]
) -> onnx.NodeProto:
    """A node whose values are named by position, so that similar nodes are equal. Omitted values stay unnamed."""
    node = onnx.NodeProto(
        op_type=op_type,
        input=[f"in{position}" if edge else "" for position, edge in enumerate(inputs)],
        output=[name and f"out{position}" for position, name in enumerate(outputs)],
        attribute=attributes.values(),
    )
    for attribute, name in zip(node.attribute, attributes, strict=True):
        attribute.name = name  # a function may know it by another
    return node


class _Input(NamedTuple):
    """All that type inference looks at, in a hashable form."""

    type: bytes
    integers: tuple[int, ...] | None  # the contents of a small constant, which may be axes or sizes

    @classmethod
    def of(cls, edge: Edge) -> "_Input":
        small = edge.contents if isinstance(edge.contents, np.ndarray) and edge.contents.dtype == np.int64 else None
        return cls(edge.type.SerializeToString(), None if small is None else tuple(small.ravel().tolist()))


@functools.lru_cache(maxsize=1024)  # models repeat a few kinds of node, and inference is most of the cost of parsing
def _infer(serialized: bytes, inputs: tuple[_Input, ...], opset: int) -> dict[str, onnx.TypeProto]:
    node = onnx.NodeProto.FromString(serialized)
    schema, types, contents = _schema(node.op_type, opset), {}, {}
    for name, each in zip(filter(None, node.input), inputs, strict=True):
        types[name] = onnx.TypeProto.FromString(each.type)
        if each.integers is not None:
            shape = [size.dim_value for size in types[name].tensor_type.shape.dim]
            contents[name] = onnx.TensorProto(data_type=onnx.TensorProto.INT64, dims=shape, int64_data=each.integers)
    # A clash of shapes is not an error yet: it may lie in a branch that is never taken.
    with suppress(*_INFERENCE_ERRORS):
        return onnx.shape_inference.infer_node_outputs(schema, node, types, contents)
    for type_ in types.values():
        type_.tensor_type.ClearField("shape")
    try:
        return onnx.shape_inference.infer_node_outputs(schema, node, types)
    except _INFERENCE_ERRORS as error:
        with suppress(*_INFERENCE_ERRORS):  # exporters sometimes use a type that only a later opset allows
            return onnx.shape_inference.infer_node_outputs(_schema(node.op_type, NEWEST_OPSET), node, types)
        raise ValueError(" ".join(str(error).split())) from None


def output_types(node: onnx.NodeProto, inputs: Sequence[Edge | None], opset: int) -> list[onnx.TypeProto]:
    """The element type of each output of a `standalone_node`, with as much of its shape as follows from the inputs."""
    types = _infer(node.SerializeToString(), tuple(_Input.of(edge) for edge in inputs if edge), opset)
    return [types.get(name) or onnx.TypeProto() for name in node.output]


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
