"""The table of operators. An operator's signature says what it takes, and so what a model is refused for."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, get_args

from dpprims.graph.traced_array import TracedArray
from dpprims.onnx.operators.context import Host, on_device, on_host

Ints: TypeAlias = list[int]
Refusal = Callable[[Mapping[str, Any], int], str | None]  # from a node's attributes and its number of outputs
F = TypeVar("F", bound=Callable[..., Any])

# An input's annotation says where it is wanted. Any other comes as it is, from the host or the graph.
_CONVERSIONS: dict[Any, Callable[[Any], Any]] = {
    TracedArray: on_device,
    Host: on_host,
    Ints: lambda x: on_host(x).astype("int64").ravel().tolist(),
}


class Operator:
    """A function may also ask for `opset`, and for the number of `outputs`. An input may come as an attribute."""

    def __init__(self, function: Callable[..., Any], refuses: Refusal | None) -> None:
        self._function, self._refuses = function, refuses
        self._signature = inspect.signature(function)

    def refusals(self, attributes: Mapping[str, Any], outputs: int) -> Iterator[str]:
        yield from (f"with the attribute {name!r}" for name in attributes if name not in self._signature.parameters)
        if self._refuses and (reason := self._refuses(attributes, outputs)):
            yield reason

    def __call__(self, inputs: Sequence[Any], attributes: Mapping[str, Any], opset: int, outputs: int) -> Any:
        parameters = self._signature.parameters
        extras = {name: value for name, value in (("opset", opset), ("outputs", outputs)) if name in parameters}
        bound = self._signature.bind(*inputs, **{**attributes, **extras})
        for name, given in list(bound.arguments.items()):
            parameter = parameters[name]
            kinds = (parameter.annotation, *get_args(parameter.annotation))
            convert = next((_CONVERSIONS[kind] for kind in kinds if kind in _CONVERSIONS), lambda x: x)
            if parameter.kind == parameter.VAR_POSITIONAL:
                bound.arguments[name] = tuple(map(convert, given))
            elif given is None and parameter.default is not parameter.empty:
                bound.arguments[name] = parameter.default
            elif parameter.kind != parameter.KEYWORD_ONLY:
                bound.arguments[name] = convert(given)
        return self._function(*bound.args, **bound.kwargs)


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, refuses: Refusal | None = None) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATORS.update(dict.fromkeys(names, Operator(function, refuses)))
        return function

    return register
