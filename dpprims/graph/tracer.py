"""Records the calls that a function makes. It checks each as a plain call would, and runs none."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import dpnp

from dpprims.core.modes import changed_mode, untraced
from dpprims.core.operands import Compressed, Packed, allocation_of, description_of, identity_of, own_view, signature_of
from dpprims.core.prepared import check_writable, describe_all
from dpprims.core.primitive import PRIMITIVES, Call, Primitive, check_limits, hashable_options
from dpprims.graph.dpnp_patches import patched_dpnp
from dpprims.graph.families import Sizes, with_sizes
from dpprims.graph.feeds import Feed, NumberFeed, OptimizerFeed
from dpprims.graph.graph import Graph, Node, Recipe, Scalar, TracedArray
from dpprims.graph.views import STOP, ViewOp
from dpprims.kernels import elementwise
from dpprims.optimizers.optimizer import Optimizer
from dpprims.selector import DType, Loop, Number, Shape, Tensor
from dpprims.selector.expression import lift
from dpprims.selector.sizes import is_tracing_sizes, key_of
from dpprims.selector.tensor import Slots


def _assign(call: Call, out: Tensor, x: Tensor) -> Loop:
    return Loop(x.shape, ((out, lift(x)),))


def _fill(call: Call, like: Tensor, value: Number) -> Loop:
    return Loop(like.shape, ((call.result_like(like), lift(value)),))


ASSIGN = Primitive("assign", _assign, elementwise.VARIANTS)
FILL = Primitive("fill", _fill, elementwise.VARIANTS)


def traced_signature(operand: Any) -> Any:
    if isinstance(operand, TracedArray):
        return replace(operand.tensor, start=0, offset=False)
    return operand.dtype if isinstance(operand, Scalar) else signature_of((operand,), {})[0]


_Checked = tuple[list[Tensor | None], list[int]]


def _check(primitive: Primitive, options: tuple[Any, ...], *signatures: Any) -> _Checked:
    """Check a call, and return the descriptions of its results and the slots of the operands that it writes."""
    operands, out = describe_all(primitive, signatures)
    call = primitive.check(operands, options, out)
    written = sorted({target.slot for work in call.works for target in work.targets if target.slot < len(signatures)})
    for slot in written:
        check_writable(f"{primitive.name}: {primitive.operand_name(slot, len(operands))}", [*operands, out][slot])
    return call.results, written


_check_once = functools.lru_cache(maxsize=4096)(_check)


def _symbolic_key(signature: Any) -> Any:
    if not isinstance(signature, Tensor):
        return signature
    return key_of((signature.shape, signature.strides)), signature.dtype, signature.packed


class Tracer:
    def __init__(
        self,
        caller: str,
        queue: Any = None,
        rng_counter: Callable[[], tuple[int, ...]] | None = None,
        is_replayed: bool = True,
    ) -> None:
        """`rng_counter` tells apart the runs whose random numbers should differ.

        A trace that `is_replayed` serves later calls too, so it must not depend on the present contents of an array.
        """
        self.caller, self.queue, self.graph, self.is_replayed = caller, queue, Graph(), is_replayed
        self.captured: dict[Any, TracedArray] = {}
        self.arguments: dict[TracedArray, Any] = {}  # the arrays of the call that is traced
        self.feeds: list[Feed] = []
        self.write_counts = Counter[TracedArray]()  # for each root
        self.optimised: set[int] = set()  # the allocations of the optimizers' parameters and buffers
        self.label = ""  # for the nodes that are added next
        self._rng_counter, self._random_calls = rng_counter, itertools.count()
        self._values: set[TracedArray] = set()
        self._checks: dict[Any, _Checked] = {}
        self._computed: dict[Any, TracedArray] = {}
        self._by_argument: dict[int, TracedArray] = {}
        self._last_steps: dict[Any, OptimizerFeed] = {}  # by optimizer and parameter

    @contextmanager
    def active(self) -> Iterator[Tracer]:
        with patched_dpnp(), changed_mode(lambda _: {"tracer": self}):
            yield self

    def input(self, tensor: Tensor, name: str = "") -> TracedArray:
        self.graph.inputs.append(self.adopt(TracedArray(replace(tensor, slot=0), name=name)))
        return self.graph.inputs[-1]

    def argument(self, array: Any, sizes: Sizes = ()) -> TracedArray:
        """Return the graph input for an argument, with `sizes` for its own. An array passed twice is one input."""
        if id(array) not in self._by_argument:
            tensor = self._describe(array)
            value = self._by_argument[id(array)] = self.input(with_sizes(tensor, sizes) if sizes else tensor)
            self.arguments[value] = array
        return self._by_argument[id(array)]

    def has_written(self, array: dpnp.ndarray) -> bool:
        """Whether the trace has recorded a write, which has not happened yet, to the array's allocation."""
        targets = (self.arguments.get(root, root.array) for root in self.write_counts)
        return allocation_of(array) in (allocation_of(each) for each in targets if each is not None)

    def value_of(self, operand: Any) -> Any:
        """Return the traced value of a captured dpnp array, which becomes a leaf of the graph. Others pass through."""
        if isinstance(operand, TracedArray) and operand not in self._values and not operand.constant:
            raise TypeError(f"{self.caller}: {operand!r} belongs to another trace: return it from there instead")
        if not isinstance(operand, dpnp.ndarray | Packed) or isinstance(operand, Compressed):
            return operand
        key = identity_of(operand), operand.dtype
        if key not in self.captured:
            value = self.captured[key] = self.adopt(TracedArray(self._describe(operand)))
            value.array = operand if isinstance(operand, Packed) else own_view(operand)
            if isinstance(operand, Packed):
                value.constant, value.reordered = True, operand.reordered
        return self.captured[key]

    def _describe(self, array: Any) -> Tensor:
        queue = array.get_array().sycl_queue
        if self.queue is not None and queue != self.queue:
            raise ValueError(f"{self.caller}: the arrays are on different queues: move them with .to_device")
        self.queue = queue
        return description_of(self.caller, "an array", array)

    def adopt(self, value: TracedArray) -> TracedArray:
        """Make a new value part of this trace."""
        self._values.add(value)
        return value

    def _checked(self, primitive: Primitive, options: tuple[Any, ...], *signatures: Any) -> _Checked:
        """Only this trace may reuse a check of symbolic sizes, since the guards that it added are this trace's."""
        if not is_tracing_sizes():
            return _check_once(primitive, options, *signatures)
        key = primitive, key_of(options), *map(_symbolic_key, signatures)
        if key not in self._checks:
            self._checks[key] = _check(primitive, options, *signatures)
        return self._checks[key]

    def computed(self, shape: Shape, dtype: DType, recipe: Recipe) -> TracedArray:
        """Return an array that depends only on symbolic sizes."""
        if (key := (key_of((shape, recipe)), dtype)) not in self._computed:
            tensor = Slots(0).new(shape, dtype)
            check_limits("an array that is computed from sizes", tensor)
            self._computed[key] = self.adopt(TracedArray(tensor))
            self._computed[key].recipe = recipe
        return self._computed[key]

    def record(self, primitive: Primitive, operands: tuple[Any, ...], options: tuple[Any, ...], out: Any) -> Any:
        """Add a call to the graph, in place of running it, and return what `apply` would."""
        *given, target = map(self.value_of, (*operands, out))
        with hashable_options(primitive.name):
            self._checked(primitive, options, *map(traced_signature, (*given, target)))
        if (at := primitive.activation_at) is not None and options[-1] is not None:
            # A fused activation is recorded as a node of its own, so that gradient rules need not handle it.
            plain = self._add(primitive, (*given[:at], None, None, *given[at + 2 :]), (*options[:-1], None))
            results = *self._add(PRIMITIVES["activation"], (plain[0], *given[at : at + 2]), options[-1:]), *plain[1:]
            results[0].node.is_post_op = True
        else:
            results = self._add(primitive, tuple(given), options, target)
        if target is None:
            return results[0] if len(results) == 1 else results or None
        self._add(ASSIGN, (target, results[0]), ())
        return target

    def assign(self, target: TracedArray, value: Any) -> None:
        """Write a number, or a new array of the target's shape and type that nothing else holds."""
        if not isinstance(value, TracedArray):
            value = self.record(FILL, (self.view(STOP, target, None), value), (), None)
        self._add(ASSIGN, (self.value_of(target), value), ())

    def _add(self, primitive: Primitive, operands: tuple[Any, ...], options: tuple[Any, ...], like: Any = None) -> Any:
        if like is not None and primitive is PRIMITIVES["reorder"]:  # the result's type may come from `out`
            options = options[0], like.dtype.name
        elif like is not None and primitive is PRIMITIVES["fully_connected_grad_input"]:  # so may this one's shape
            options = options[0], like.shape
        tensors, written = self._checked(primitive, options, *map(traced_signature, operands), None)
        node = Node(primitive, operands, options, writes=tuple(operands[slot] for slot in written), label=self.label)
        node.results = tuple(self.adopt(TracedArray(replace(each, slot=0), node)) if each else None for each in tensors)
        for each in node.writes:
            each.root.volatile = True
            self.write_counts[each.root] += 1
        return self._append(node)

    def _append(self, node: Node) -> tuple[Any, ...]:
        self.graph.nodes.append(node)
        constant = node.constant
        for result in node.outputs:
            result.constant = constant
        return node.results

    def view(self, view: ViewOp, x: TracedArray, option: Any) -> TracedArray:
        node, tensor = Node(view, (self.value_of(x),), (option,), label=self.label), view.of(x.tensor, option)
        base = None if tensor is None else x.root
        tensor = tensor or Slots(0).new(option, x.tensor.dtype)
        check_limits(f"{view.name}: the result", tensor)
        node.results = (self.adopt(TracedArray(tensor, node, base)),)
        return self._append(node)[0]  # type: ignore[no-any-return]

    def step(self, optimizer: Optimizer, parameter: Any) -> tuple[Any, ...]:
        """The optimizer's operands for one parameter, whose numbers are asked for again at each run."""
        value = self.value_of(parameter)
        if isinstance(value, TracedArray) and value.node:
            raise TypeError(f"{self.caller}: an optimizer needs a whole argument or captured array, got {value!r}")
        array = self.arguments.get(value, value.array) if isinstance(value, TracedArray) else value
        with untraced():
            key = id(optimizer), optimizer.identity_of(array)
            feed = self._last_steps[key] = OptimizerFeed(optimizer, array, value, self._last_steps.get(key))
        self.feeds.append(feed)
        self.optimised.update(map(allocation_of, (array, *feed.state.buffers.values())))
        return feed.operands

    def numbers(self, read: Callable[[], Sequence[Any]]) -> tuple[Scalar, ...]:
        """Return run-time scalars, whose values are taken from `read()` at each run."""
        self.feeds.append(NumberFeed(read))
        return tuple(self.feeds[-1].scalars)

    def random(self, key: Callable[..., tuple[int, ...]]) -> tuple[Any, ...]:
        """Return a random key as operands: `key(*rng_counter(), index of this call)`, or `key()` without a counter."""
        counter, call = self._rng_counter, next(self._random_calls)
        return key() if counter is None else self.numbers(lambda: key(*counter(), call))
