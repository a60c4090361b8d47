"""Turns a ModelProto into a `Model`: inlines its functions, infers its types and uploads its weights.

Everything that dpprims does not support is found here, so a model that loads is never refused later.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from dpprims.core.primitive import MAX_RANK
from dpprims.frontend.values import MAX_HOST_ELEMENTS
from dpprims.graph.weight_file import WeightFile
from dpprims.onnx import schemas
from dpprims.onnx.errors import UnsupportedModelError
from dpprims.onnx.model import Body, Edge, Model, Operation
from dpprims.onnx.operators import BY_DEFINITION, OPERATORS
from dpprims.onnx.operators.attention import PAST_KEY, SEQUENCE, TOTAL_LENGTH
from dpprims.onnx.ordering import in_execution_order, subgraphs
from dpprims.onnx.reading import DTYPES, Port, read_tensor, type_name
from dpprims.onnx.shape_inputs import needed_while_tracing
from dpprims.runtime.stream import Stream

MAX_NODES = 100_000  # with the model's functions inlined
MAX_CALL_DEPTH = 32
MAX_SHAPE_INPUT_ELEMENTS = 64  # each new value of a shape input compiles the model again, which suits no bulk data
OLDEST_OPSET = 7
_STANDARD_DOMAINS = ("", "ai.onnx")


class _FunctionName(NamedTuple):
    domain: str
    name: str
    overload: str

    @classmethod
    def called_by(cls, node: onnx.NodeProto) -> _FunctionName:
        return cls(node.domain, node.op_type, node.overload)


class _Attribute(NamedTuple):
    proto: onnx.AttributeProto
    scope: _Scope  # where it was written, which gives the names in a subgraph their meaning


@dataclass(frozen=True)
class _Scope:
    """What the nodes of one graph, or of one call of a function, can refer to."""

    opset: int
    edges: ChainMap[str, Edge | None] = field(default_factory=ChainMap)
    attributes: Mapping[str, _Attribute] = field(default_factory=dict)  # of the function's call
    label: str = ""  # inside an operator's definition, the label of the node that it defines

    def define(self, name: str, edge: Edge | None) -> None:
        if name in self.edges.maps[0]:
            raise ValueError(f"the value {name!r} is defined twice")
        if name:
            self.edges[name] = edge

    def attributes_of(self, node: onnx.NodeProto) -> dict[str, _Attribute]:
        """With references to the function's attributes resolved. One that the caller omitted is omitted too."""
        found = {
            each.name: self.attributes.get(each.ref_attr_name) if each.ref_attr_name else _Attribute(each, self)
            for each in node.attribute
        }
        return {name: attribute for name, attribute in found.items() if attribute}


def _standard_opset(imports: Iterable[onnx.OperatorSetIdProto]) -> int:
    return next((each.version for each in imports if each.domain in _STANDARD_DOMAINS), 0)


def _standalone(node: onnx.NodeProto, operation: Operation, attributes: Mapping[str, _Attribute]) -> onnx.NodeProto:
    protos = {name: attribute.proto for name, attribute in attributes.items()}
    return schemas.standalone_node(operation.op_type, operation.inputs, node.output, protos)


def _type_of_either(first: Edge, second: Edge) -> onnx.TypeProto:
    """The type of an If's output, from those in its two branches."""
    shape = [None] * first.rank if first.rank is not None and first.rank == second.rank else None
    return onnx.helper.make_tensor_type_proto(first.type.tensor_type.elem_type, shape)


class Parser:
    """Continues past anything unsupported, so that one error can list it all."""

    def __init__(self, model: onnx.ModelProto, path: Path | None, stream: Stream) -> None:
        self._model, self._path, self._weights = model, path, WeightFile(stream)
        self._functions = {_FunctionName(each.domain, each.name, each.overload): each for each in model.functions}
        self._function_sizes: dict[_FunctionName, int] = {}
        self._unsupported: set[str] = set()
        self._undefined: set[str] = set()
        self._total_lengths: set[Edge | None] = set()  # each is a shape input if it is an input of the model itself

    def parse(self) -> Model:
        graph, opset = self._model.graph, _standard_opset(self._model.opset_import)
        if opset and not OLDEST_OPSET <= opset <= schemas.NEWEST_OPSET:
            self._unsupported.add(f"opset {opset} (it must be from {OLDEST_OPSET} to {schemas.NEWEST_OPSET})")
        self._inlined_size(graph.node, ())
        for info in (*graph.input, *graph.output):
            self._check_type(info.type)
        scope, initializers = _Scope(opset or schemas.NEWEST_OPSET), {each.name for each in graph.initializer}
        for info in (each for each in graph.input if each.name not in initializers):
            if not info.type.tensor_type.elem_type and not self._unsupported:
                raise ValueError(f"the input {info.name!r} has no element type")
            scope.define(info.name, Edge(info.type))
        body = self._graph(graph, scope)
        inputs = {info.name: self._edge(info.name, scope) or Edge() for info in graph.input}
        if self._undefined and not self._unsupported:
            raise ValueError(f"the graph reads values that nothing defines: {sorted(self._undefined)[:8]}")
        model = Model(body, inputs, self._shape_inputs(body, inputs))
        if self._unsupported:
            listed = "; ".join(sorted(self._unsupported))
            raise UnsupportedModelError(f"the model needs what dpprims does not have: {listed}")
        return model

    def _inlined_size(self, nodes: Sequence[onnx.NodeProto], callers: tuple[_FunctionName, ...]) -> int:
        """Counts nodes before any is inlined, as a small file can describe exponentially many."""
        size = len(nodes)
        for node in nodes:
            size += sum(self._inlined_size(graph.node, callers) for graph in subgraphs(node))
            if (name := _FunctionName.called_by(node)) not in self._functions:
                continue
            if name in callers or len(callers) > MAX_CALL_DEPTH:
                raise ValueError(f"the function {name.name!r} calls itself, or is over {MAX_CALL_DEPTH} calls deep")
            if name not in self._function_sizes:
                self._function_sizes[name] = self._inlined_size(self._functions[name].node, (*callers, name))
            size += self._function_sizes[name]
        if size > MAX_NODES:
            raise ValueError(f"a model may have at most {MAX_NODES} nodes, with its functions inlined")
        return size

    def _shape_inputs(self, body: Body, inputs: Mapping[str, Edge]) -> frozenset[str]:
        needed = needed_while_tracing(body) | self._total_lengths
        ports = [Port.of(info) for info in self._model.graph.input if inputs[info.name] in needed]
        for port in (each for each in ports if inputs[each.name].contents is None):
            if math.prod(size for size in port.shape or () if isinstance(size, int)) > MAX_SHAPE_INPUT_ELEMENTS:
                self._unsupported.add(
                    f"a shape or an If that depends on the contents of {port.name!r}, "
                    f"an input of over {MAX_SHAPE_INPUT_ELEMENTS} elements"
                )
        return frozenset(port.name for port in ports)

    def _check_type(self, type_: onnx.TypeProto) -> None:
        tensor = type_.tensor_type
        if (kind := type_.WhichOneof("value")) not in (None, "tensor_type"):
            self._unsupported.add(f"{str(kind).removesuffix('_type')} inputs and outputs")
        if tensor.elem_type and tensor.elem_type not in DTYPES:
            self._unsupported.add(f"{type_name(tensor.elem_type)} tensors")
        if len(tensor.shape.dim) > MAX_RANK:
            self._unsupported.add(f"tensors of over {MAX_RANK} axes")

    def _constant(self, tensor: onnx.TensorProto) -> Edge:
        """Small constants stay on the host, for shape arithmetic. A model that will be refused uploads no weights."""
        edge = Edge(onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims))
        self._check_type(edge.type)
        is_small = math.prod(tensor.dims) <= MAX_HOST_ELEMENTS
        if not tensor.data_type:
            raise ValueError(f"the tensor {tensor.name!r} has no element type")
        if edge.dtype is not None and (is_small or not self._unsupported):
            host = read_tensor(tensor, self._path)
            edge.contents = host.copy() if is_small else self._weights.constant(host, tensor.name)
        return edge

    def _edge(self, name: str, scope: _Scope) -> Edge | None:
        if name and name not in scope.edges:
            self._undefined.add(name)
            return Edge()
        return scope.edges.get(name)

    def _graph(self, graph: onnx.GraphProto, scope: _Scope) -> Body:
        if graph.sparse_initializer:
            self._unsupported.add("sparse tensors")
        scope.edges.update((tensor.name, self._constant(tensor)) for tensor in graph.initializer)
        operations = self._operations(graph.node, scope)
        outputs = [self._edge(info.name, scope) for info in graph.output]
        if None in outputs:
            raise ValueError(f"an output of the graph {graph.name!r} has no value")
        return Body(operations, list(filter(None, outputs)))

    def _operations(self, nodes: Sequence[onnx.NodeProto], scope: _Scope) -> list[Operation]:
        operations: list[Operation] = []
        for node in in_execution_order(nodes):
            inlined = self._node(node, scope)
            operations += inlined.operations
            for position, name in enumerate(node.output):
                scope.define(name, inlined.outputs[position] if position < len(inlined.outputs) else Edge())
        return operations

    def _attribute_value(self, attribute: _Attribute) -> Any:
        match value := onnx.helper.get_attribute_value(attribute.proto):
            case bytes():
                return value.decode(errors="replace")
            case onnx.TensorProto():
                return self._constant(value).contents
            case onnx.GraphProto():
                scope = replace(attribute.scope, edges=attribute.scope.edges.new_child())
                scope.edges.update((info.name, Edge()) for info in value.input)
                return self._graph(value, scope)
        return value

    def _node(self, node: onnx.NodeProto, scope: _Scope) -> Body:
        """The operations that a node stands for, and its outputs. An unsupported node has neither."""
        inputs, attributes = [self._edge(name, scope) for name in node.input], scope.attributes_of(node)
        if function := self._functions.get(_FunctionName.called_by(node)):
            return self._inline(function, node, inputs, _Scope(scope.opset, attributes=attributes))
        op_type = node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
        label = scope.label or node.name or next(iter(node.output), "")
        values = {name: self._attribute_value(each) for name, each in attributes.items()}
        if op_type not in OPERATORS and op_type not in BY_DEFINITION:
            self._unsupported.add(op_type)
            return Body((), ())
        count = max((position for position, name in enumerate(node.output, 1) if name), default=0)
        while op_type in OPERATORS and OPERATORS[op_type].output_type and inputs and not inputs[-1]:
            inputs.pop()
        operation = Operation(op_type, label, inputs, [Edge() for _ in range(count)], values, scope.opset)
        if not count:
            return Body((), ())
        try:
            reasons = list(OPERATORS[op_type].refusals(operation)) if op_type in OPERATORS else []
            if op_type in BY_DEFINITION and (reasons or op_type not in OPERATORS):
                return self._by_definition(operation, _standalone(node, operation, attributes), attributes)
            if reasons:
                self._unsupported.update(f"{op_type} {reason}" for reason in reasons)
                return Body((), ())
            if self._has_typed_inputs(operation) and all(each is not None for each in values.values()):
                OPERATORS[op_type].check_arguments(operation)
                self._infer(operation, node, attributes)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{op_type} node {label!r}: {error}") from None
        if op_type == "com.microsoft.GroupQueryAttention":
            self._note_cache(operation, values)
        return Body([operation], operation.outputs)

    def _note_cache(self, operation: Operation, attributes: dict[str, Any]) -> None:
        """Record what decides the length of the present cache: the total length, or else a fixed capacity."""
        self._total_lengths.add(operation.input(TOTAL_LENGTH))
        sizes = (operation.input(PAST_KEY) or Edge()).type.tensor_type.shape.dim
        attributes["has_capacity"] = len(sizes) > SEQUENCE and sizes[SEQUENCE].dim_value > 0

    def _has_typed_inputs(self, operation: Operation) -> bool:
        """A type is unknown only downstream of something that is unsupported or undefined."""
        return not (self._unsupported or self._undefined) or all(e.dtype is not None for e in operation.inputs if e)

    def _infer(self, operation: Operation, node: onnx.NodeProto, attributes: Mapping[str, _Attribute]) -> None:
        """Fills in the types of the operation's outputs, and the contents of constants."""
        first = operation.outputs[0]
        if operation.op_type == "Constant":
            (contents,) = OPERATORS["Constant"](operation, ())
            first.type, first.contents = Edge.of_constant(contents).type, contents
            if "value" in attributes:  # the contents of a bfloat16 tensor are float32
                first.type.tensor_type.elem_type = attributes["value"].proto.t.data_type
        elif operation.op_type == "Identity" and (source := operation.input(0)):
            first.type, first.contents = source.type, source.contents
        elif operation.branches:
            if any(len(branch.outputs) != len(operation.outputs) for branch in operation.branches):
                raise ValueError(f"both branches must have {len(operation.outputs)} outputs")
            for edge, *choices in zip(operation.outputs, *(each.outputs for each in operation.branches), strict=True):
                edge.type = _type_of_either(*choices)
        elif output_type := OPERATORS[operation.op_type].output_type:
            for edge in operation.outputs:
                edge.type = onnx.helper.make_tensor_type_proto(output_type(operation), None)
        else:
            types = schemas.output_types(_standalone(node, operation, attributes), operation.inputs, operation.opset)
            for edge, type_ in zip(operation.outputs, types, strict=False):
                edge.type = type_
                self._check_type(type_)

    def _by_definition(self, operation: Operation, node: onnx.NodeProto, attributes: Mapping[str, _Attribute]) -> Body:
        op_type, opset = operation.op_type, operation.opset
        if unknown := attributes.keys() - schemas.attribute_names(op_type, opset):
            self._unsupported.update(f"{op_type} with the attribute {name!r}" for name in unknown)
        elif self._has_typed_inputs(operation):
            schemas.output_types(node, operation.inputs, opset)  # rejects an invalid node
            if (function := schemas.definition(node, operation.inputs, opset)).node:
                scope = _Scope(opset, attributes=attributes, label=operation.label)
                return self._inline(function, node, operation.inputs, scope)
            self._unsupported.add(f"{op_type} with inputs and attributes for which ONNX gives no definition")
        return Body((), ())

    def _inline(
        self, function: onnx.FunctionProto, call: onnx.NodeProto, inputs: Sequence[Edge | None], scope: _Scope
    ) -> Body:
        if len(inputs) > len(function.input) or any(call.output[len(function.output) :]):
            raise ValueError(f"the function {function.name!r} is called with too many inputs or outputs")
        scope = replace(scope, opset=_standard_opset(function.opset_import) or scope.opset)
        defaults = {each.name: _Attribute(each, scope) for each in function.attribute_proto}
        scope = replace(scope, attributes={**defaults, **scope.attributes})
        for position, name in enumerate(function.input):
            scope.define(name, inputs[position] if position < len(inputs) else None)
        operations = self._operations(function.node, scope)
        outputs = [self._edge(name, scope) for name in function.output]
        if any(name and not edge for name, edge in zip(call.output, outputs, strict=False)):
            raise ValueError(f"the function {function.name!r} does not compute an output that its caller needs")
        return Body(operations, [edge or Edge() for edge in outputs])
