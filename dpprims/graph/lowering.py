"""Gives every value its place and layout, and has each primitive say what work that leaves."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dpprims.core.apply import COPY, COUNT_OUTSIDE, check_range
from dpprims.core.modes import untraced
from dpprims.core.operands import description_of, signature_of
from dpprims.core.primitive import Call, Primitive
from dpprims.graph.evaluate import evaluate
from dpprims.graph.graph import Graph, Node, Scalar
from dpprims.graph.steps import Check, Lowered, Step
from dpprims.graph.traced_array import TracedArray
from dpprims.graph.views import ViewOp, order_for_reshape
from dpprims.selector import Loop, Number, Shape, Tensor
from dpprims.selector.expression import lift
from dpprims.selector.tensor import Slots
from dpprims.selector.window import Convolution


def features_last(rank: int) -> Shape:
    return 0, *range(2, rank), 1


def _homes(graph: Graph) -> dict[TracedArray, tuple[Node, int]]:
    """The results that can be written straight into a concatenation, each with where in it they start."""
    homes: dict[TracedArray, tuple[Node, int]] = {}
    for node in graph.nodes:
        if node.op.name == "concatenate" and node.pure:
            starts = itertools.accumulate((each.shape[node.options[0]] for each in node.inputs), initial=0)
            for part, start in zip(node.inputs, starts, strict=False):
                maker = None if part.constant else part.node
                if maker and isinstance(maker.op, Primitive) and len(maker.results) == 1:
                    homes.setdefault(part, (node, start))
    return {part: home for part, home in homes.items() if part not in set(graph.outputs)}


class _Lowering:
    def __init__(self, graph: Graph, arranges: bool) -> None:
        self.lowered = Lowered(Slots(len(graph.inputs) + 1), leaves=dict(enumerate(graph.inputs)))
        self.tensors = {value: replace(value.tensor, slot=slot) for slot, value in enumerate(graph.inputs)}
        self.arranges, self.homes = arranges, _homes(graph) if arranges else {}
        self.checked: set[Any] = set()

    def leaf(self, content: Any) -> int:
        slots = self.lowered.slots
        self.lowered.leaves[slots.count] = content
        slots.count += 1
        return slots.count - 1

    def describe(self, operand: Any) -> Any:
        if operand is None:
            return None
        if not isinstance(operand, TracedArray):
            return Number(
                self.leaf(operand), operand.dtype if isinstance(operand, Scalar) else signature_of((operand,), {})[0]
            )
        if operand not in self.tensors:
            self.tensors[operand] = self.from_outside(operand)
        return self.tensors[operand]

    def from_outside(self, value: TracedArray) -> Tensor:
        """A captured array or a constant. One that is not worked out yet will be dense."""
        if value.node and isinstance(value.node.op, ViewOp):
            tensor = value.node.op.of(self.describe(value.node.operands[0]), *value.node.options)
            if tensor is not None:
                return tensor
        dense = Slots(0).new(value.shape, value.tensor.dtype, value.tensor.order)
        tensor = dense if value.array is None else description_of("compile", "an array", value.array)
        return replace(tensor, slot=self.leaf(value), packed=value.constant)

    def check(self, primitive: Primitive, operands: Sequence[Any], options: Any, out: Tensor | None = None) -> Call:
        return primitive.check(operands, options, out, self.lowered.slots.count)

    def add(self, primitive: Primitive, call: Call, node: Node) -> None:
        slots = self.lowered.slots
        slots.count = max(slots.count, call.slots.count)
        slots.tensors += call.slots.tensors
        caller = f"{primitive.name} at {node.label!r}" if node.label else primitive.name
        for limits in call.ranges:
            if limits.indices.packed:
                with untraced():
                    check_range(
                        caller, limits, evaluate(next(x for x in node.inputs if self.tensors[x] == limits.indices))
                    )
            elif (key := limits[1:]) not in self.checked:
                self.checked.add(key)
                counting = self.check(COUNT_OUTSIDE, [limits.indices], (limits.low, limits.high))
                self.add(COUNT_OUTSIDE, counting, Node(COUNT_OUTSIDE, (), (), label=node.label))
                self.lowered.checks.append(Check(caller, limits, counting.slots.tensors[0]))
        steps = [Step(call.params.work, primitive.variants, (node,), call.params)]
        steps += [Step(work, variants, (node,)) for work, variants in call.followers]
        self.lowered.steps += [step for step in steps if not _copies_in_place(step)]

    def copy(self, tensor: Tensor, order: Shape, label: str) -> Tensor:
        call = self.check(COPY, [tensor], (order,))
        self.add(COPY, call, Node(COPY, (), (), label=label))
        return call.slots.tensors[0]

    def place(self, value: TracedArray, order: Shape) -> Tensor:
        """New memory, or its part of the concatenation that it goes into."""
        if value in self.tensors:
            return self.tensors[value]
        if value not in self.homes:
            return self.lowered.slots.new(value.shape, value.tensor.dtype, order)
        node, start = self.homes[value]
        whole, axis = node.outputs[0], node.options[0] % value.ndim
        self.tensors[whole] = self.place(whole, order)
        self.lowered.joined.add(self.tensors[whole].slot)
        return self.tensors[whole].narrow(axis, start, value.shape[axis])

    def order_for(self, node: Node, call: Call) -> Shape:
        """Convolutions give features last, and arithmetic on their results keeps that."""
        value, work = node.outputs[0], call.params.work
        if value.volatile or not self.arranges:
            return value.tensor.order
        if isinstance(work, Convolution):
            return features_last(value.ndim)
        arithmetic = type(work) is Loop and not work.reduces and node.op.name not in ("reorder", "copy")
        full = [self.tensors[each] for each in node.inputs if each.shape == value.shape]
        if arithmetic and any(each.layouts == ("byxf",) for each in full):
            return features_last(4)
        return next(filter(None, call.results)).order

    def lower(self, node: Node) -> None:
        operands = list(map(self.describe, node.operands))
        if isinstance(node.op, ViewOp):
            (value,), (x,), (option,) = node.outputs, operands, node.options
            tensor = None if value.volatile else node.op.of(x, option)
            order = tuple(range(x.rank)) if value.volatile or tensor else order_for_reshape(x, option)
            self.tensors[value] = tensor or node.op.of(self.copy(x, order, node.label), option)  # type: ignore[assignment]
            return
        call = self.check(node.op, operands, node.options)
        if len(node.results) == 1:
            value, order = node.outputs[0], self.order_for(node, call)
            if value in self.homes or value in self.tensors or order != next(filter(None, call.results)).order:
                call = self.check(node.op, operands, node.options, self.place(value, order))
        self.add(node.op, call, node)
        self.tensors.update(zip(node.outputs, filter(None, call.results), strict=True))

    def hand_out(self, value: TracedArray, wanted: Tensor) -> None:
        """In memory of its own, with the layout that plain calls would have given."""
        tensor, lowered = self.describe(value), self.lowered
        whole = next((each for each in lowered.slots.tensors if each.slot == tensor.slot), None)
        dense = Slots(0).new(wanted.shape, wanted.dtype, wanted.order)
        taken = any(each.slot == tensor.slot for each in lowered.outputs)
        fits = whole and not taken and whole.size == tensor.size and tensor.strides == dense.strides
        lowered.outputs.append(
            tensor if fits else self.copy(tensor, wanted.order, value.node.label if value.node else "")
        )


def _copies_in_place(step: Step) -> bool:
    return step.is_elementwise and all(value is lift(target) for target, value in step.work.stores)  # type: ignore[attr-defined]


def lower(graph: Graph, wanted: Sequence[Tensor], arranges: bool = True) -> Lowered:
    """`wanted` describes the outputs. Unless it `arranges`, each value gets its own memory and its traced layout."""
    lowering = _Lowering(graph, arranges)
    for node in graph.nodes:
        lowering.lower(node)
    for value, description in zip(graph.outputs, wanted, strict=True):
        lowering.hand_out(value, description)
    return lowering.lowered
