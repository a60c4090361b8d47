"""A parsed model: one list of operations in execution order, with its functions inlined and its names resolved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx

from dpprims.frontend.values import AnyArray
from dpprims.onnx.reading import DTYPES


@dataclass(eq=False)
class Edge:
    """One tensor of the model, with what is known about it at load time."""

    type: onnx.TypeProto = field(default_factory=onnx.TypeProto)  # empty after an unsupported operator
    contents: AnyArray | None = None  # of an initializer or a Constant node

    @classmethod
    def of_constant(cls, contents: AnyArray | None) -> "Edge":
        if contents is None:
            return cls()
        element_type = onnx.helper.np_dtype_to_tensor_dtype(contents.dtype)
        return cls(onnx.helper.make_tensor_type_proto(element_type, contents.shape), contents)

    @property
    def dtype(self) -> np.dtype[Any] | None:
        return DTYPES.get(self.type.tensor_type.elem_type)

    @property
    def rank(self) -> int | None:
        tensor = self.type.tensor_type
        return len(tensor.shape.dim) if tensor.HasField("shape") else None

    @property
    def number(self) -> float | None:
        """The value of a one-element constant."""
        return self.contents.item() if isinstance(self.contents, np.ndarray) and self.contents.size == 1 else None


class Operation(NamedTuple):
    op_type: str
    label: str  # names the node in errors, profiles and explanations
    inputs: Sequence[Edge | None]  # None for an optional input that is omitted
    outputs: Sequence[Edge]
    attributes: Mapping[str, Any]
    opset: int

    def input(self, position: int) -> Edge | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def branches(self) -> "list[Body]":
        return [each for each in self.attributes.values() if isinstance(each, Body)]


@dataclass(frozen=True)
class Body:
    """The model's graph, or one branch of an If."""

    operations: Sequence[Operation]
    outputs: Sequence[Edge]


class Model(NamedTuple):
    body: Body
    inputs: Mapping[str, Edge]  # one that is also an initializer has contents, which are its default
    shape_inputs: frozenset[str]  # the inputs whose contents decide a shape or a branch
