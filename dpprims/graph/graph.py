"""The graph: calls of primitives and views, in the order in which they were made."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

from dpprims.core.modes import current_precision
from dpprims.core.primitive import Primitive
from dpprims.graph.array_methods import ArrayMethods
from dpprims.graph.views import ViewOp
from dpprims.selector import DType, Tensor
from dpprims.selector.sizes import is_size, is_symbolic, key_of


class Recipe(NamedTuple):
    """An array that depends only on sizes, such as a range. `function` computes it on the host for each new shape."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class TracedArray(ArrayMethods):
    """An edge of the graph, and what a traced function sees in place of an array.

    Its description is the one that a plain call would give. Lowering may choose another layout.
    """

    def __init__(
        self, tensor: Tensor, node: Node | None = None, base: TracedArray | None = None, name: str = ""
    ) -> None:
        self.tensor, self.node, self.name = tensor, node, name
        self.base = base  # the array that this is a view of
        self.constant = False  # known before any run
        self.volatile = False  # its memory is written in place, so it is not one value throughout
        self.array: Any = None  # set for a captured array, and for a constant once it is evaluated
        self.read: Callable[[], Any] | None = None  # gives the array of a constant that is kept on disk
        self.recipe: Recipe | None = None
        self.reordered: dict[object, Any] = {}  # a constant's packed copies, by layout

    @property
    def root(self) -> TracedArray:
        return self if self.base is None else self.base.root


@dataclass(eq=False)
class Scalar:
    """A number that changes from run to run, such as a learning rate."""

    dtype: DType


@dataclass(eq=False)
class Node:
    op: Primitive | ViewOp
    operands: tuple[Any, ...]  # each a TracedArray, a Scalar, a number or None
    options: tuple[Any, ...]
    results: tuple[TracedArray | None, ...] = ()
    writes: tuple[TracedArray, ...] = ()  # the operands that it changes
    label: str = ""  # from a model's file
    is_post_op: bool = False  # it is another call's `activation=`, whose input a plain call does not round
    precision: DType = field(default_factory=current_precision.get)

    @property
    def arguments(self) -> SimpleNamespace:
        """The operands and options by name. Those of a view are `x` and `option`."""
        if isinstance(self.op, ViewOp):
            (x,), (option,) = self.operands, self.options
            return SimpleNamespace(x=x, option=option)
        return self.op.bind(self.operands, self.options)

    @property
    def inputs(self) -> list[TracedArray]:
        return [each for each in self.operands if isinstance(each, TracedArray)]

    @property
    def outputs(self) -> list[TracedArray]:
        return [each for each in self.results if each is not None]

    @property
    def pure(self) -> bool:
        """Whether none of its operands or results is ever written in place, so that it may be moved freely."""
        return not any(each.root.volatile for each in self.inputs + self.outputs)

    @property
    def constant(self) -> bool:
        changing = any(isinstance(each, Scalar) for each in self.operands)
        if changing or not all(each.constant for each in self.inputs) or not self.pure:
            return False
        return not is_symbolic((self.operands, self.options)) and not any(x.tensor.is_symbolic for x in self.outputs)

    @property
    def key(self) -> tuple[Any, ...]:
        """A key that is equal for pure nodes with the same result. It tells 1 from 1.0, and 0.0 from -0.0."""
        operands = (
            id(each) if isinstance(each, TracedArray | Scalar) else each.key if is_size(each) else repr(each)
            for each in self.operands
        )
        return self.op, key_of(self.options), self.precision, *operands


@dataclass(eq=False)
class Graph:
    inputs: list[TracedArray] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[TracedArray] = field(default_factory=list)
    # The numbers of the inputs that have room for more rows, or None if the caller takes no part in `appends.py`.
    with_room: Collection[int] | None = None

    def uses(self) -> Counter[TracedArray]:
        return Counter([*(each for node in self.nodes for each in node.inputs), *self.outputs])

    def walk(self, replacements: dict[TracedArray, TracedArray]) -> Iterator[Node]:
        """Empty the graph and yield each node, with the `replacements` so far applied to its operands.

        The caller may add replacements as it goes, and must append the nodes that it wants to keep.
        """
        nodes, self.nodes = self.nodes, []
        for node in nodes:
            node.operands = tuple(replacements.get(x, x) if isinstance(x, TracedArray) else x for x in node.operands)
            node.writes = tuple(replacements.get(each, each) for each in node.writes)
            yield node
        self.outputs = [replacements.get(each, each) for each in self.outputs]


def ancestors(values: Iterable[TracedArray]) -> list[Node]:
    """Return the nodes that compute `values`, in topological order. The search stops at values that have an array."""
    done: dict[Node, None] = {}
    stack = [each.node for each in values if each.node and each.array is None]
    while stack:
        waiting = [x.node for x in stack[-1].inputs if x.node and x.array is None and x.node not in done]
        if waiting:
            stack += waiting
        else:
            done[stack.pop()] = None
    return list(done)


def view_nodes(value: TracedArray) -> list[Node]:
    """The views that lead from a value's root to the value."""
    nodes = []
    while value.node and value.root is not value:
        nodes.append(value.node)
        (value,) = value.node.inputs
    return nodes[::-1]
