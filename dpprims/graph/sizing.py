"""What a compiled graph needs to know of one call's sizes, and how that follows from the values of its symbols."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dpprims.core.operands import Allocation
from dpprims.graph.appends import Extension, FirstResult
from dpprims.graph.graph import TracedArray
from dpprims.graph.steps import Lowered
from dpprims.runtime.stream import Bindings, Stream
from dpprims.runtime.tables import Words
from dpprims.selector import Shape, Tensor
from dpprims.selector.evaluator import compile_evaluator
from dpprims.selector.sizes import Scope, hint, key_of
from dpprims.selector.tensor import dense_strides

T = TypeVar("T")

# Variants and block sizes are chosen for the traced sizes. A graph serves calls that move up to this many times more,
# or fewer, bytes than those. Below the third number, any choice is fast enough.
MAX_GROWTH, MAX_SHRINKAGE, SMALL_BYTES = 8, 32, 1 << 20


class Sizing(NamedTuple):
    symbols: tuple[int, ...]
    integers: Words  # at the places that `Sizer.places_of` gave
    outputs: Sequence[Allocation | Extension]
    bindings: Bindings  # the arrays that are computed from the sizes
    numbers: Sequence[Any]  # the sizes that the traced function returns


class _Output(NamedTuple):
    shape: Shape
    strides: Shape
    nbytes: int


class Sizer:
    """Call `places_of` for all the integers that runs will need, then `finish`, and then `sizing` for each shape."""

    def __init__(self, scope: Scope, lowered: Lowered, stream: Stream) -> None:
        self._scope, self._lowered, self._stream = scope, lowered, stream
        self._integers, self._places = list[int](), dict[Hashable, int]()
        leaves = lowered.leaves.items()
        self._recipes = {slot: leaf.recipe for slot, leaf in leaves if isinstance(leaf, TracedArray) and leaf.recipe}
        kinds = {each.output: Extension if each.is_in_place else FirstResult for each in lowered.appends}
        self._kinds = [kinds.get(number, Allocation) for number in range(len(lowered.outputs))]

    def places_of(self, integers: Sequence[int]) -> np.ndarray[Any, np.dtype[np.intp]]:
        """Return where a sizing's `integers` will hold these. Layers repeat, so most have a place already."""
        for each in integers:
            if self._places.setdefault(key_of(each), len(self._integers)) == len(self._integers):
                self._integers.append(each)
        return np.array([self._places[key_of(each)] for each in integers], np.intp)

    def finish(self, numbers: Sequence[Any]) -> None:
        """`numbers` are returned with each sizing. No guard may be added after this."""
        outputs = tuple((x.shape, dense_strides(x.shape, x.order), x.nbytes) for x in self._lowered.outputs)
        arguments = tuple(recipe.arguments for recipe in self._recipes.values())
        tensors = (tensor for step in self._lowered.steps for tensor in (*step.work.sources, *step.work.targets))
        traffic = sum(tensor.nbytes for tensor in tensors) if self._scope.symbols else 0
        self._traced_traffic = max(hint(traffic), SMALL_BYTES)
        wanted = traffic, tuple(self._integers), outputs, arguments, tuple(numbers)
        guards = self._scope.guards.values()
        self._evaluate = compile_evaluator(self._scope, wanted, guards) if self._scope.symbols else lambda _: wanted

    def sizing(self, symbols: tuple[int, ...]) -> Sizing | None:
        """Return None if the graph is wrong for these values of its symbols, or was planned for very different ones."""
        if (values := self._evaluate(symbols)) is None:
            return None
        traffic, integers, outputs, arguments, numbers = values
        if not 1 / MAX_SHRINKAGE <= max(traffic, SMALL_BYTES) / self._traced_traffic <= MAX_GROWTH:
            return None
        bindings = {}
        for (slot, recipe), given in zip(self._recipes.items(), arguments, strict=True):
            host = np.asarray(recipe.function(*given), self._lowered.leaves[slot].dtype)
            bindings[slot] = self._stream.pool.allocate(host.nbytes)
            self._stream.upload(host, bindings[slot])
        makers = list(map(self._maker, self._kinds, self._lowered.outputs, map(_Output._make, outputs)))
        return Sizing(symbols, np.array(integers, np.int64), makers, bindings, numbers)

    def _maker(self, kind: type, tensor: Tensor, output: _Output) -> Any:
        if kind is Extension:
            return Extension(tensor.slot, tensor.dtype, output.shape)
        return kind(tensor.slot, tensor.dtype, *output, self._stream)

    def resolve(self, item: T, sizing: Sizing) -> T:
        """Return sizes, or nested tuples of them, as they are in one call. This is slow, and is meant for messages."""
        values = compile_evaluator(self._scope, [item], guards=())(sizing.symbols)
        assert values is not None
        return values[0]  # type: ignore[no-any-return]
