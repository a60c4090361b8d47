"""Lowers a graph to steps: gives every value a slot and a layout, and asks each primitive for its work."""

import itertools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dpprims.core.apply import COPY, COUNT_OUTSIDE, check_range
from dpprims.core.modes import at_precision, current_precision, untraced
from dpprims.core.operands import description_of, signature_of
from dpprims.core.primitive import Call, Description, Primitive, Range
from dpprims.graph.evaluate import evaluate
from dpprims.graph.graph import Graph, Node, Scalar, TracedArray
from dpprims.graph.steps import Append, Check, Lowered, Step
from dpprims.graph.views import ViewOp, order_for_reshape
from dpprims.selector import Number, Shape, Tensor, Work
from dpprims.selector.expression import lift
from dpprims.selector.sizes import is_size, is_symbolic, key_of
from dpprims.selector.tensor import NO_SLOT, Slots, dense_strides

Operand = TracedArray | Scalar | float | None


class _Part(NamedTuple):
    """Where a value lies in the result of a concatenation."""

    whole: TracedArray
    axis: int
    start: int


def _concatenation_aliases(graph: Graph) -> dict[TracedArray, _Part]:
    """Find the results that can be written straight into a concatenation, which saves copying them there."""
    aliases: dict[TracedArray, _Part] = {}
    outputs = set(graph.outputs)
    for node in graph.nodes:
        if node.op.name == "concatenate" and node.pure:
            (whole,), (axis,) = node.outputs, node.options
            starts = itertools.accumulate((each.shape[axis] for each in node.inputs), initial=0)
            for part, start in zip(node.inputs, starts, strict=False):
                producer = None if part.constant or part in outputs else part.node
                if producer and isinstance(producer.op, Primitive) and len(producer.results) == 1:
                    aliases.setdefault(part, _Part(whole, axis % whole.ndim, start))
    return aliases


class _Lowering:
    def __init__(self, graph: Graph, arranges: bool) -> None:
        self.lowered = Lowered(Slots(len(graph.inputs) + 1), leaves=dict(enumerate(graph.inputs)))
        self.tensors = {value: replace(value.tensor, slot=slot) for slot, value in enumerate(graph.inputs)}
        self.arranges, self.aliases = arranges, _concatenation_aliases(graph) if arranges else {}
        self.checked: set[tuple[Tensor, Hashable]] = set()

    def new_leaf(self, content: Operand) -> int:
        slots = self.lowered.slots
        self.lowered.leaves[slots.count] = content
        slots.count += 1
        return slots.count - 1

    def describe(self, operand: Operand) -> Description:
        if operand is None:
            return None
        if isinstance(operand, TracedArray):
            return self.tensor_of(operand)
        dtype = operand.dtype if isinstance(operand, Scalar) else signature_of((operand,), {})[0]
        return Number(NO_SLOT, dtype, operand) if is_size(operand) else Number(self.new_leaf(operand), dtype)

    def tensor_of(self, value: TracedArray) -> Tensor:
        """Return the tensor of a value. One that no step computes is a captured array, a constant or a view of one."""
        views = []
        while value not in self.tensors and value.node and isinstance(value.node.op, ViewOp):
            views.append((value, value.node.op, value.node.options))
            value = value.node.operands[0]
        if value not in self.tensors:
            self.tensors[value] = self.as_leaf(value)
        for viewed, view, options in reversed(views):
            self.tensors[viewed] = view.of(self.tensors[value], *options) or self.as_leaf(viewed)
            value = viewed
        return self.tensors[value]

    def as_leaf(self, value: TracedArray) -> Tensor:
        """Give a captured array or a constant a slot. A constant that is not evaluated yet will be dense."""
        dense = Slots(0).new(value.shape, value.tensor.dtype, value.tensor.order)
        tensor = dense if value.array is None else description_of("compile", "an array", value.array)
        return replace(tensor, slot=self.new_leaf(value), packed=value.constant)

    def infer(
        self, primitive: Primitive, operands: Sequence[Description], options: Sequence[Any], out: Tensor | None = None
    ) -> Call:
        return primitive.check(operands, options, out, self.lowered.slots.count, current_precision.get())

    def add_steps(self, primitive: Primitive, call: Call, node: Node) -> None:
        slots = self.lowered.slots
        slots.count = max(slots.count, call.slots.count)
        slots.tensors += call.slots.tensors
        for limits in call.ranges:
            self.add_bounds_check(limits, node)
        steps = [Step(call.params.work, primitive.variants, (node,), call.params)]
        steps += [
            Step(work, variants, (node,), windowed=primitive.windowed, precision=call.params.precision)
            for work, variants in call.followers
        ]
        self.lowered.steps += [step for step in steps if not _copies_to_itself(step.work)]

    def add_bounds_check(self, limits: Range, node: Node) -> None:
        """Check constant indices now, and add a step that counts the bad ones among any others."""
        caller = f"{node.op.name} at {node.label!r}" if node.label else node.op.name
        indices = next(each for each in node.inputs if self.tensors[each] == limits.indices)
        if limits.indices.packed and not is_symbolic((limits.low, limits.high)):
            with untraced():
                check_range(caller, limits, evaluate(indices))
            return
        if indices.root.volatile:  # they may be overwritten before the check is read back, or before their next use
            limits = limits._replace(indices=self.copy(limits.indices, limits.indices.order, node.label))
        if (key := (limits.indices, key_of((limits.low, limits.high)))) not in self.checked:
            self.checked.add(key)
            counting = self.infer(COUNT_OUTSIDE, [limits.indices], (limits.low, limits.high))
            self.add_steps(COUNT_OUTSIDE, counting, Node(COUNT_OUTSIDE, (), (), label=node.label))
            self.lowered.checks.append(Check(caller, limits, counting.slots.tensors[0]))

    def copy(self, tensor: Tensor, order: Shape, label: str) -> Tensor:
        call = self.infer(COPY, [tensor], (order,))
        self.add_steps(COPY, call, Node(COPY, (), (), label=label))
        return call.slots.tensors[0]

    def allocate(self, value: TracedArray, order: Shape) -> Tensor:
        """Return new memory for `value`, or its part of the concatenation that it goes into, which may be nested."""
        parts = []
        while value not in self.tensors and value in self.aliases:
            parts.append(value)
            value = self.aliases[value].whole
        if value not in self.tensors:
            self.tensors[value] = self.lowered.slots.new(value.shape, value.tensor.dtype, order)
        tensor = self.tensors[value]
        for part in reversed(parts):
            _, axis, start = self.aliases[part]
            tensor = self.tensors[part] = tensor.narrow(axis, start, part.shape[axis])
            self.lowered.concatenations.add(tensor.slot)
        return tensor

    def order_for(self, node: Node, call: Call) -> Shape:
        """Choose the layout of a single result. One that is written to keeps the traced layout, as its views must."""
        value, result = node.outputs[0], next(filter(None, call.results))
        if value.volatile or not self.arranges:
            return value.tensor.order
        if node.op.name in ("reorder", "copy"):  # a layout is what these were asked for
            return result.order
        work: Work = call.params.work
        return work.preferred_order(result, [self.tensors[each] for each in node.inputs])

    def lower_view(self, view: ViewOp, node: Node) -> None:
        (value,), x, (option,) = node.outputs, self.tensor_of(node.operands[0]), node.options
        # A view that is volatile itself, rather than through its base, was a copy in the trace and must stay one.
        tensor = None if value.volatile else view.of(x, option)
        if tensor is None:
            order = tuple(range(x.rank)) if value.volatile else order_for_reshape(x, option)
            tensor = view.of(self.copy(x, order, node.label), option)
        assert tensor is not None
        # A view of a constant is none itself if its sizes are symbolic.
        self.tensors[value] = replace(tensor, packed=False) if tensor.is_symbolic else tensor

    def lower_call(self, primitive: Primitive, node: Node) -> None:
        operands = list(map(self.describe, node.operands))
        call = self.infer(primitive, operands, node.options)
        if len(node.results) == 1:
            value, order = node.outputs[0], self.order_for(node, call)
            if value in self.aliases or value in self.tensors or order != next(filter(None, call.results)).order:
                out = self.allocate(value, order)
                try:
                    call = self.infer(primitive, operands, node.options, out)
                except ValueError:  # it insists on another layout, so the concatenation will copy its result
                    call = self.infer(primitive, operands, node.options)
        self.add_steps(primitive, call, node)
        for value, tensor in zip(node.outputs, filter(None, call.results), strict=True):
            keeps_views = not value.volatile or tensor.strides == value.tensor.strides
            self.tensors[value] = tensor if keeps_views else self.copy(tensor, value.tensor.order, node.label)

    def find_appends(self, graph: Graph, with_room: Collection[int]) -> None:
        """Lay each output that extends an input out in row-major order, and on top of that input if it has room."""
        waiting = {value: slot for slot, value in enumerate(graph.inputs)}
        for number, whole in enumerate(graph.outputs):
            node = whole.node
            if node and node.op.name == "concatenate" and node.pure and node.inputs[0] in waiting:
                past, slot, axis = self.tensors[node.inputs[0]], waiting.pop(node.inputs[0]), node.options[0]
                append = Append(slot, number, axis % whole.ndim, is_in_place=slot in with_room and past.size > 0)
                self.lowered.appends.append(append)
                if append.is_in_place:
                    # With one row, the past has no stride along the axis.
                    strides = *past.strides[: append.axis], *dense_strides(whole.shape)[append.axis :]
                    self.tensors[whole] = past.view(whole.shape, strides)
                    self.lowered.concatenations.add(slot)
                else:
                    self.allocate(whole, tuple(range(whole.ndim)))

    def add_outputs(self, values: Sequence[TracedArray], wanted: Sequence[Tensor]) -> None:
        """Give each output memory of its own, in the layout that plain calls would have given."""
        unclaimed = {tensor.slot: tensor.size for tensor in self.lowered.slots.tensors}
        in_place = {each.output for each in self.lowered.appends if each.is_in_place}
        for number, (value, description) in enumerate(zip(values, wanted, strict=True)):
            tensor, dense = self.tensor_of(value), Slots(0).new(description.shape, order=description.order)
            if unclaimed.get(tensor.slot) == tensor.size and tensor.strides == dense.strides:
                del unclaimed[tensor.slot]
            elif number not in in_place:
                tensor = self.copy(tensor, description.order, value.node.label if value.node else "")
            self.lowered.outputs.append(tensor)


def _copies_to_itself(work: Work) -> bool:
    loop = work.epilogue if work.is_elementwise else None
    return loop is not None and all(value is lift(target) for target, value in loop.stores)


def lower(graph: Graph, wanted: Sequence[Tensor], arranges: bool = True) -> Lowered:
    """Lower `graph`, whose outputs `wanted` describes.

    Unless it `arranges`, each value gets memory of its own and the layout that it was traced with.
    """
    lowering = _Lowering(graph, arranges)
    if graph.with_room is not None:
        lowering.find_appends(graph, graph.with_room)
    for node in graph.nodes:
        if isinstance(node.op, ViewOp):
            lowering.lower_view(node.op, node)
        else:
            with at_precision(node.precision):
                lowering.lower_call(node.op, node)
    lowering.add_outputs(graph.outputs, wanted)
    return lowering.lowered
