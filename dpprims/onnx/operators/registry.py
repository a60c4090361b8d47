"""The table of operators. An operator's signature states what it supports, so models can be checked at load time.

The annotation of an input says in which form the function receives it:

    TracedArray   as a value of the graph
    HostArray     as a NumPy array, so its contents must be known while tracing
    Ints          the same, as a list of integers, which may be symbolic sizes
    Scalar        the same, as an array of one element, which may be a symbolic size
    AnyArray      as it is, on the host or in the graph
    Template      the same, but only its shape and type are used

An attribute that is annotated with `Literal` takes only those values. Older opsets pass some inputs as attributes,
which works if the parameter has the attribute's name. The parameters `opset` and `outputs` (their number) are
filled in for a function that has them.
"""

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, TypeVar, get_args, get_origin

import numpy as np
from onnx import TensorProto

from dpprims.frontend.arithmetic import compute_on_host
from dpprims.frontend.size_arrays import SizeArray, converter, elements
from dpprims.frontend.values import AnyArray, HostArray, on_device, on_host
from dpprims.graph.graph import TracedArray
from dpprims.onnx.model import Operation

Ints: TypeAlias = list[int]
Scalar: TypeAlias = Annotated[AnyArray, "known while tracing"]
Template: TypeAlias = Annotated[AnyArray, "only the shape and the type are used"]
Refusals: TypeAlias = Callable[[Operation], Iterable[str]]  # yields phrases such as "with dilations"
OutputType: TypeAlias = Callable[[Operation], int]  # returns an element type of `onnx.TensorProto`
Function = TypeVar("Function", bound=Callable[..., Any])
T = TypeVar("T")


class InputKind(NamedTuple):
    convert: Callable[[Any], Any]
    is_on_host: bool = False
    reads_contents: bool = True


def _as_array(x: Any) -> AnyArray:
    return x if isinstance(x, TracedArray | SizeArray) else np.asarray(x)


def _known(x: Any) -> SizeArray | HostArray:
    return x if isinstance(x, SizeArray) else on_host(x)


def _integers(x: Any) -> list[int]:
    return list(elements(compute_on_host(converter(np.dtype("int64")), _known(x))))


_INPUT_KINDS: dict[Any, InputKind] = {
    TracedArray: InputKind(on_device),
    HostArray: InputKind(on_host, is_on_host=True),
    Ints: InputKind(_integers, is_on_host=True),
    Scalar: InputKind(_known, is_on_host=True),
    AnyArray: InputKind(_as_array),
    Template: InputKind(_as_array, reads_contents=False),
}
_INPUT_KINDS |= {annotation | None: kind for annotation, kind in _INPUT_KINDS.items()}


class Operator:
    def __init__(
        self,
        function: Callable[..., Any],
        refuses: Refusals | None,
        max_outputs: int | None,
        output_type: OutputType | None,
    ) -> None:
        self.output_type = output_type
        self.function, self._refuses, self._max_outputs = function, refuses, max_outputs
        self._signature = inspect.signature(function)
        self._parameters = self._signature.parameters
        inputs = [each for each in self._parameters.values() if each.kind != each.KEYWORD_ONLY]
        self._input_kinds = {each.name: _INPUT_KINDS[each.annotation] for each in inputs}
        self._is_variadic = any(each.kind == each.VAR_POSITIONAL for each in inputs)

    def match_inputs(self, inputs: Sequence[T]) -> Iterator[tuple[T, InputKind]]:
        kinds = self._input_kinds.values()
        return zip(inputs, itertools.cycle(kinds) if self._is_variadic else kinds, strict=False)

    def refusals(self, operation: Operation) -> Iterator[str]:
        """Everything about the operation that is not supported."""
        for name, value in operation.attributes.items():
            if name not in self._parameters:
                yield f"with the attribute {name!r}"
            elif get_origin(choices := self._parameters[name].annotation) is Literal and value not in get_args(choices):
                yield f"with {name}={value!r}"
        specific = list(self._refuses(operation)) if self._refuses else []
        yield from specific
        if not specific and self._max_outputs is not None and len(operation.outputs) > self._max_outputs:
            yield f"with {len(operation.outputs)} outputs"

    def _bind(self, operation: Operation, inputs: Sequence[Any]) -> inspect.BoundArguments:
        extras = {"opset": operation.opset, "outputs": len(operation.outputs)}
        extras = {name: value for name, value in extras.items() if name in self._parameters}
        return self._signature.bind(*inputs, **{**extras, **operation.attributes})

    def check_arguments(self, operation: Operation) -> None:
        """Raises TypeError if the node has too many inputs, or lacks a required input or attribute."""
        for name, given in self._bind(operation, operation.inputs).arguments.items():
            is_omitted = None in given if isinstance(given, tuple) else given is None
            if is_omitted and type(None) not in get_args(self._parameters[name].annotation):
                raise TypeError(f"the input {name!r} is required")

    def __call__(self, operation: Operation, inputs: Sequence[AnyArray | None]) -> Sequence[Any]:
        bound = self._bind(operation, inputs)
        for name, kind in self._input_kinds.items():
            if (given := bound.arguments.get(name)) is not None:
                bound.arguments[name] = tuple(map(kind.convert, given)) if self._is_variadic else kind.convert(given)
        results = self.function(*bound.args, **bound.kwargs)
        results = results if isinstance(results, list | tuple) else [results]
        return [np.asarray(each) if isinstance(each, np.generic) else each for each in results]


OPERATORS: dict[str, Operator] = {}


def operator(
    *names: str, refuses: Refusals | None = None, max_outputs: int | None = 1, output_type: OutputType | None = None
) -> Callable[[Function], Function]:
    """Registers a function as these operators. `refuses` names what its signature cannot rule out.

    An operator of another domain is named "domain.Name". ONNX has no schema for it, so it needs `output_type`.
    """

    def register(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names, Operator(function, refuses, max_outputs, output_type)))
        return function

    return register


def type_of(position: int, otherwise: int = TensorProto.FLOAT) -> OutputType:
    """The output has the type of the input at `position`, if that is given."""
    return lambda node: edge.type.tensor_type.elem_type if (edge := node.input(position)) else otherwise


def attributes_of(source: Callable[..., Any]) -> Callable[[Function], Function]:
    """Declare that the `**attributes` of an operator are the keyword-only parameters of `source`."""

    def declare(function: Function) -> Function:
        own = [each for each in inspect.signature(function).parameters.values() if each.kind != each.VAR_KEYWORD]
        shared = [each for each in inspect.signature(source).parameters.values() if each.kind == each.KEYWORD_ONLY]
        vars(function)["__signature__"] = inspect.Signature([*own, *shared])
        return function

    return declare
