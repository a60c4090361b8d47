"""Reverse-mode differentiation: traces each node's gradient rule into the graph that holds the forward pass."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from dpprims.core.apply import apply
from dpprims.core.primitive import Call, Forward, Primitive
from dpprims.graph import views
from dpprims.graph.graph import Node, Scalar
from dpprims.graph.passes import PATTERNS
from dpprims.graph.passes.rewrite import rewrite
from dpprims.graph.traced_array import TracedArray
from dpprims.graph.tracer import Tracer
from dpprims.kernels import elementwise
from dpprims.primitives.concatenate import copies
from dpprims.primitives.reduce import summed_to
from dpprims.selector import DType, Loop, Shape, Tensor


def _slice_grad(call: Call, *parts: Tensor, shape: Shape, order: Shape, cuts: tuple[views.Cuts, ...]) -> Loop:
    """An array of zeros with `parts` copied into its slices `cuts`, which must be disjoint."""
    whole = call.result(shape, parts[0].dtype, order)
    zeros = [(whole, 0.0)] if sum(part.size for part in parts) < whole.size else []
    return copies(call, [*zeros, *((views.sliced(whole, cut), part) for cut, part in zip(cuts, parts, strict=True))])


_SLICE_GRAD = Primitive("slice_grad", _slice_grad, elementwise.VARIANTS)
# Each takes the view's gradient, its input and its option.
_VIEW_GRADIENTS: dict[views.ViewOp, Callable[[TracedArray, TracedArray, Any], TracedArray]] = {
    views.RESHAPE: lambda dy, x, _: dy.reshape(x.shape),
    views.TRANSPOSE: lambda dy, x, axes: dy.transpose(np.argsort(axes).tolist()),
    views.BROADCAST: lambda dy, x, _: summed_to(dy, x),
    views.ALIAS: lambda dy, x, _: dy,
}


def _ranges_are_disjoint(ranges: Collection[range]) -> bool:
    indices = np.concatenate([np.arange(each.start, each.stop, each.step) for each in ranges])
    return bool(np.bincount(indices).max() == 1)


def _are_disjoint(slices: Collection[views.Cuts]) -> bool:
    """Whether slices that are not empty can be told apart one axis at a time, which takes linear time.

    False for a few arrangements that do not overlap, which then only take more launches.
    """
    if len(slices) == 1:
        return True
    for axis in range(len(next(iter(slices)))):
        by_range = defaultdict[range, list[views.Cuts]](list)
        for cuts in slices:
            by_range[cuts[axis]].append(cuts)
        if len(by_range) > 1 and _ranges_are_disjoint(by_range):
            return all(map(_are_disjoint, by_range.values()))
    return False


class _Accumulator:
    """Sums the gradients that reach each value. Those of its disjoint slices are assembled in one array."""

    def __init__(self) -> None:
        self._sums: dict[TracedArray, TracedArray] = {}
        self._slice_sums = defaultdict[TracedArray, dict[views.Cuts, TracedArray]](dict)

    def add(self, value: TracedArray, gradient: TracedArray) -> None:
        self._sums[value] = self._sums[value] + gradient if value in self._sums else gradient

    def add_to_slice(self, value: TracedArray, cuts: views.Cuts, gradient: TracedArray) -> None:
        sums = self._slice_sums[value]
        sums[cuts] = sums[cuts] + gradient if cuts in sums else gradient

    def total(self, value: TracedArray | None) -> TracedArray | None:
        """The gradient of `value`, once all the nodes that read it have been visited."""
        if value is None:
            return None
        if parts := self._slice_sums.pop(value, None):
            together = all(map(all, parts)) and _are_disjoint(parts)
            for cuts in [tuple(parts)] if together else [(each,) for each in parts]:
                operands = tuple(parts[each].astype(value.dtype) for each in cuts)
                self.add(value, apply(_SLICE_GRAD, operands, (value.shape, value.tensor.order, cuts)))
        gradient = self._sums.get(value)
        # The gradient of a scaled loss would overflow float16 before a mean has divided it among the samples.
        stays_wide = value.size == 1 and value.dtype == DType.FLOAT16
        return gradient if gradient is None or stays_wide else gradient.astype(value.dtype)


def _differentiated_nodes(tracer: Tracer, parameters: Iterable[TracedArray]) -> list[Node]:
    """The nodes from the earliest parameter's on, after layers that were written in pieces have been recognised."""
    graph, unseen = tracer.graph, {each.node for each in parameters}
    start = len(graph.nodes)
    while start and unseen:
        start -= 1
        unseen.discard(graph.nodes[start])
    earlier, graph.nodes = graph.nodes, graph.nodes[start:]
    rewrite(tracer, PATTERNS)
    nodes, graph.nodes = graph.nodes, earlier
    graph.nodes[start:] = nodes
    return nodes


def _requiring_grad(
    caller: str, nodes: Sequence[Node], parameters: Iterable[TracedArray], loss: TracedArray
) -> set[TracedArray]:
    """The values that depend on the parameters. Raises if the loss depends on them through an in-place write."""
    dependent, written, untracked = set(parameters), set[TracedArray](), set[TracedArray]()
    for node in nodes:
        if node.op is views.STOP:
            continue
        floats = [each for each in node.outputs if each.tensor.dtype.is_float]
        read = set(node.inputs).difference(node.writes)
        if any(each in untracked or each.root in written for each in read):
            untracked.update(floats)
        if not dependent.isdisjoint(read):
            dependent.update(floats)
            written.update(each.root for each in node.writes if node.op.name == "assign")
    if loss in untracked or loss.root in written:
        raise ValueError(f"{caller}: there is no gradient through out=: use the result of a call without it")
    return dependent


def _propagate(caller: str, node: Node, dy: TracedArray, dependent: set[TracedArray], sums: _Accumulator) -> None:
    """Adds the gradients of the node's operands to `sums`."""
    op = node.op
    if isinstance(op, views.ViewOp):
        x, option = node.arguments.x, node.arguments.option
        if op is views.SLICE:
            sums.add_to_slice(x, option, dy)
        else:
            sums.add(x, _VIEW_GRADIENTS[op](dy, x, option))
        return
    wanted = tuple(isinstance(each, TracedArray) and each in dependent for each in node.operands)
    gradients = op.gradient(dy, Forward(op, node.operands, node.options, node.results, wanted)) if op.gradient else ()
    for slot in itertools.compress(range(len(wanted)), wanted):
        if slot >= len(gradients) or gradients[slot] is None:
            name = op.operand_name(slot, len(wanted))
            raise ValueError(f"{caller}: {op.name} has no gradient with respect to {name}: use stop_gradient on it")
        sums.add(node.operands[slot], gradients[slot])


def _checked_loss(caller: str, loss: object) -> TracedArray:
    rule = f"{caller}: fn must return one floating number in an array"
    if not isinstance(loss, TracedArray):
        raise TypeError(f"{rule}, got {type(loss).__name__}")
    if loss.size != 1 or not loss.tensor.dtype.is_float:
        raise ValueError(f"{rule}, got {loss.tensor}")
    return loss


def backward(
    tracer: Tracer, loss: object, parameters: Sequence[TracedArray], seed: float | Scalar = 1.0
) -> list[TracedArray | None]:
    """The gradient of `seed * loss` for each parameter, or None where the loss does not depend on it."""
    caller, leaves = tracer.caller, set(parameters)
    loss = _checked_loss(caller, tracer.value_of(loss))
    nodes, sums, overwritten = _differentiated_nodes(tracer, leaves), _Accumulator(), set[TracedArray]()
    dependent = _requiring_grad(caller, nodes, leaves, loss)
    zero = (loss < loss).astype(loss.tensor.dtype.compute_type)  # even where the loss is NaN
    sums.add(loss, zero + seed)
    for node in reversed(nodes):
        first, *others = node.results or [None]
        if any(sums.total(each) is not None for each in others):
            raise ValueError(
                f"{caller}: only the first result of {node.op.name} has a gradient: use stop_gradient on the others"
            )
        if first in dependent and first not in leaves and (dy := sums.total(first)) is not None:
            saved = {*node.inputs, *node.outputs}.difference(node.writes) if isinstance(node.op, Primitive) else ()
            if any(each.root in overwritten for each in saved):
                raise ValueError(f"{caller}: the gradient of {node.op.name} needs an array that is overwritten later")
            _propagate(caller, node, dy, dependent, sums)
        overwritten.update(each.root for each in node.writes)
    return [None if (gradient := sums.total(each)) is None else gradient.astype(each.dtype) for each in parameters]
