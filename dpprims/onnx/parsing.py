"""A model as plain Python: its nodes checked and in order, and its weights on the device."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from dpprims.core.transfers import uploaded
from dpprims.graph.constants import constant_of
from dpprims.onnx.errors import UnsupportedModelError
from dpprims.onnx.operators import BY_DEFINITION, OPERATORS
from dpprims.onnx.operators.context import widened
from dpprims.onnx.operators.on_host import SMALL
from dpprims.onnx.reading import DTYPES, read_tensor, type_name
from dpprims.runtime.stream import Stream

MAX_NODES = 100_000  # with every function written out
MAX_DEPTH = 32  # of functions that call functions
OLDEST_OPSET = 7


class Reference(NamedTuple):
    """In a function's body, the value of one of the function's own attributes."""

    name: str


@dataclass(frozen=True)
class Operation:
    op_type: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    opset: int
    function: Body | None = None  # if the model defines the operator itself

    @property
    def branches(self) -> list[Body]:
        return [each for each in (*self.attributes.values(), self.function) if isinstance(each, Body)]


@dataclass(eq=False)
class Body:
    inputs: Sequence[str]
    outputs: Sequence[str]
    operations: list[Operation]
    constants: Mapping[str, Any] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of a function's attributes

    def __post_init__(self) -> None:
        self.size: int = sum(1 + sum(each.size for each in op.branches) for op in self.operations)
        if self.size > MAX_NODES:
            raise ValueError(f"a model may have at most {MAX_NODES} nodes, with its functions written out")
        made = [name for op in self.operations for name in op.outputs if name]
        known = {*self.inputs, *self.constants}
        if len(set(made)) < len(made) or not known.isdisjoint(made):
            twice = next(name for name in made if name in known or known.add(name))  # type: ignore[func-returns-value]
            raise ValueError(f"the value {twice!r} is defined twice")
        needed = {*self.outputs, *(name for op in self.operations for name in _needs(op))}
        self.outside: set[str] = needed - known - {"", *made}
        self.operations = _in_order(self.operations)


def _needs(operation: Operation) -> list[str]:
    return [*operation.inputs, *(name for body in operation.branches for name in body.outside)]


def _in_order(operations: list[Operation]) -> list[Operation]:
    """As near to the file's order as their inputs allow."""
    maker = {name: number for number, op in enumerate(operations) for name in op.outputs if name}
    sorter = graphlib.TopologicalSorter(
        {number: [maker[name] for name in _needs(op) if name in maker] for number, op in enumerate(operations)}
    )
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        names = " -> ".join(repr(operations[number].outputs[0]) for number in error.args[1][:8])
        raise ValueError(f"the graph has a cycle: {names}") from None
    ready, ordered = list[int](), []
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, number)
        sorter.done(ready[0])
        ordered.append(operations[heapq.heappop(ready)])
    return ordered


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> int:
    return next((each.version for each in imports if each.domain in ("", "ai.onnx")), 0)


class Parser:
    """Goes on past whatever is unsupported, so that one error can list it all."""

    def __init__(self, stream: Stream, path: Path | None = None, functions: Iterable[onnx.FunctionProto] = ()) -> None:
        self._stream, self._path = stream, path
        self._functions = {(each.domain, each.name, each.overload): each for each in functions}
        self._bodies: dict[Any, Body] = {}
        self._calling: list[Any] = []
        self.missing: dict[str, None] = {}

    def model(self, model: onnx.ModelProto) -> Body:
        opset, newest = _opsets(model.opset_import), onnx.defs.onnx_opset_version()
        if opset and not OLDEST_OPSET <= opset <= newest:
            self.missing[f"opset {opset} (it must be from {OLDEST_OPSET} to {newest})"] = None
        for info in (*model.graph.input, *model.graph.output):
            if (kind := info.type.WhichOneof("value")) not in (None, "tensor_type"):
                self.missing[f"{str(kind).removesuffix('_type')} inputs and outputs"] = None
            elif info.type.tensor_type.elem_type:
                self._supports(info.type.tensor_type.elem_type)
        body = self._graph(model.graph, opset)
        if body.outside and not self.missing:
            raise ValueError(f"the graph reads values that nothing defines: {sorted(body.outside)[:8]}")
        return self.finished(body)

    def finished(self, body: Body) -> Body:
        if self.missing:
            raise UnsupportedModelError(
                f"the model needs what dpprims does not have: {'; '.join(sorted(self.missing))}"
            )
        return body

    def function(self, function: onnx.FunctionProto, opset: int) -> Body:
        operations = self._operations(function.node, _opsets(function.opset_import) or opset)
        defaults = {each.name: self._attribute(each, opset) for each in function.attribute_proto}
        body = Body(list(function.input), list(function.output), operations, defaults=defaults)
        if body.outside:
            raise ValueError(
                f"the function {function.name!r} reads values that nothing defines: {sorted(body.outside)[:8]}"
            )
        return body

    def _supports(self, code: int) -> bool:
        if code not in DTYPES:
            self.missing[f"{type_name(code)} tensors"] = None
        return code in DTYPES

    def _tensor(self, tensor: onnx.TensorProto) -> Any:
        """Small ones stay on the host, where shapes are worked out."""
        if not self._supports(tensor.data_type) or self.missing:
            return None
        host = widened(read_tensor(tensor, self._path), self._stream)
        return host.copy() if host.size <= SMALL else constant_of(uploaded(host, self._stream), tensor.name)

    def _graph(self, graph: onnx.GraphProto, opset: int) -> Body:
        if graph.sparse_initializer:
            self.missing["sparse tensors"] = None
        operations = self._operations(graph.node, opset)
        constants = {tensor.name: self._tensor(tensor) for tensor in graph.initializer}
        inputs = [info.name for info in graph.input if info.name not in constants]
        return Body(inputs, [info.name for info in graph.output], operations, constants)

    def _operations(self, nodes: Sequence[onnx.NodeProto], opset: int) -> list[Operation]:
        if len(nodes) > MAX_NODES:
            raise ValueError(f"a model may have at most {MAX_NODES} nodes, got {len(nodes)}")
        return [self._operation(node, opset) for node in nodes]

    def _attribute(self, attribute: onnx.AttributeProto, opset: int) -> Any:
        if attribute.ref_attr_name:
            return Reference(attribute.ref_attr_name)
        match value := onnx.helper.get_attribute_value(attribute):
            case bytes():
                return value.decode(errors="replace")
            case onnx.TensorProto():
                return self._tensor(value)
            case onnx.GraphProto():
                return self._graph(value, opset)
        return value

    def _called(self, key: Any, opset: int) -> Body:
        if key in self._calling or len(self._calling) > MAX_DEPTH:
            raise ValueError(f"the function {key[1]!r} calls itself in a cycle, or lies over {MAX_DEPTH} calls deep")
        if key not in self._bodies:
            self._calling.append(key)
            self._bodies[key] = self.function(self._functions[key], opset)
            self._calling.pop()
        return self._bodies[key]

    def _operation(self, node: onnx.NodeProto, opset: int) -> Operation:
        attributes = {each.name: self._attribute(each, opset) for each in node.attribute}
        op_type = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        outputs, function = list(node.output), None
        while outputs and not outputs[-1]:
            outputs.pop()
        if (key := (node.domain, node.op_type, node.overload)) in self._functions:
            function = self._called(key, opset)
        elif op_type not in OPERATORS:
            self.missing |= {} if op_type in BY_DEFINITION else {str(op_type): None}
        else:
            stated = {name: value for name, value in attributes.items() if not isinstance(value, Reference)}
            self.missing |= {
                f"{op_type} {reason}": None for reason in OPERATORS[op_type].refusals(stated, len(outputs))
            }
        return Operation(op_type, node.name, tuple(node.input), tuple(outputs), attributes, opset, function)
