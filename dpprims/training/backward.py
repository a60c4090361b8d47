"""Reverse-mode differentiation: traces each node's gradient rule into the graph that holds the forward pass.

Memory that is written in place holds different values at different times. Its gradient is kept for the root array, not
for each view, and always belongs to the contents at the node that the reverse sweep has reached.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from dpprims.core.apply import apply
from dpprims.core.modes import at_precision
from dpprims.core.primitive import PRIMITIVES, Call, Forward, Primitive
from dpprims.graph import views
from dpprims.graph.functional import functionalise
from dpprims.graph.graph import Node, Scalar, TracedArray, view_nodes
from dpprims.graph.passes import PATTERNS
from dpprims.graph.passes.rewrite import rewrite
from dpprims.graph.tracer import ASSIGN, Tracer
from dpprims.kernels import elementwise
from dpprims.primitives.concatenate import copies
from dpprims.primitives.eltwise import where
from dpprims.primitives.reduce import summed_to
from dpprims.primitives.update_cache import cache_gradients
from dpprims.selector import DType, Loop, Shape, Tensor
from dpprims.selector.sizes import hint, pin


def _slice_grad(call: Call, *parts: Tensor, shape: Shape, order: Shape, cuts: tuple[views.Cuts, ...]) -> Loop:
    """An array of zeros with `parts` copied into its slices `cuts`, which must be disjoint."""
    whole = call.result(shape, parts[0].dtype, order)
    zeros = [(whole, 0.0)] if sum(part.size for part in parts) < whole.size else []
    return copies(call, [*zeros, *((views.sliced(whole, cut), part) for cut, part in zip(cuts, parts, strict=True))])


_SLICE_GRAD = Primitive("slice_grad", _slice_grad, elementwise.VARIANTS)
_ASSIGNMENTS = ASSIGN, PRIMITIVES["update_cache"]  # each writes its second operand to its first


def _view_gradient(node: Node, dy: TracedArray) -> TracedArray:
    """The gradient of a view's input."""
    x, option = node.arguments.x, node.arguments.option
    gradient: TracedArray = dy
    if node.op is views.SLICE:
        gradient = apply(_SLICE_GRAD, (dy,), (x.shape, x.tensor.order, (option,)))
    elif node.op is views.TRANSPOSE:
        gradient = dy.transpose(np.argsort(option).tolist())
    elif node.op is views.BROADCAST:
        gradient = summed_to(dy, x)
    return gradient.reshape(x.shape)


def _view_chain(value: TracedArray) -> list[Node]:
    """The views that lead from `value` back to its root, if that is written in place; otherwise none."""
    return view_nodes(value)[::-1] if value.root.volatile else []


def _to_root(chain: Iterable[Node], gradient: TracedArray) -> TracedArray:
    """Turn the gradient of a view into the gradient of its root."""
    for node in chain:
        gradient = _view_gradient(node, gradient)
    return gradient


def _ranges_are_disjoint(ranges: Collection[views.Cut]) -> bool:
    if all(each.step == 1 for each in ranges):
        return all(a.start + a.length <= b.start for a, b in itertools.pairwise(sorted(ranges, key=hint)))
    indices = np.concatenate([each.start + np.arange(each.length) * each.step for each in pin(tuple(ranges))])
    return bool(np.bincount(indices).max() == 1)


def _are_disjoint(slices: Collection[views.Cuts]) -> bool:
    """Whether slices that are not empty can be told apart one axis at a time, which takes linear time.

    False for a few arrangements that do not overlap, which then only take more launches.
    """
    if len(slices) == 1:
        return True
    for axis in range(len(next(iter(slices)))):
        by_range = defaultdict[views.Cut, list[views.Cuts]](list)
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
        if chain := _view_chain(value):
            value, gradient = value.root, _to_root(chain, gradient)
        self._sums[value] = self._sums[value] + gradient if value in self._sums else gradient

    def add_to_slice(self, value: TracedArray, cuts: views.Cuts, gradient: TracedArray) -> None:
        sums = self._slice_sums[value]
        sums[cuts] = sums[cuts] + gradient if cuts in sums else gradient

    def pop(self, value: TracedArray | None) -> TracedArray | None:
        """Removes and returns the gradient of `value`, once all the nodes that read it have been visited."""
        if value is None:
            return None
        if parts := self._slice_sums.pop(value, None):
            none_is_empty = all(cut.length for cuts in parts for cut in cuts)
            together = none_is_empty and _are_disjoint(parts)
            for cuts in [tuple(parts)] if together else [(each,) for each in parts]:
                operands = tuple(parts[each].astype(value.dtype, copy=False) for each in cuts)
                self.add(value, apply(_SLICE_GRAD, operands, (value.shape, value.tensor.order, cuts)))
        gradient = self._sums.pop(value, None)
        # The gradient of a scaled loss would overflow float16 before a mean has divided it among the samples.
        stays_wide = value.size == 1 and value.dtype == DType.FLOAT16
        return gradient if gradient is None or stays_wide else gradient.astype(value.dtype, copy=False)


def _recognise_layers(tracer: Tracer, parameters: Iterable[TracedArray]) -> int:
    """Applies the patterns from the earliest parameter's node on, and returns the position of that node."""
    graph, unseen = tracer.graph, {each.node for each in parameters}
    start = len(graph.nodes)
    while start and unseen:
        start -= 1
        unseen.discard(graph.nodes[start])
    nodes, graph.nodes = graph.nodes, graph.nodes[start:]
    rewrite(tracer, PATTERNS)
    nodes[start:], graph.nodes = graph.nodes, nodes
    return start


def _wanted_gradients(nodes: Sequence[Node], parameters: Iterable[TracedArray]) -> dict[Node, tuple[bool, ...]]:
    """Return, by node, a flag for each operand that says whether it depends on the parameters.

    Nodes with no such operand are left out, except for assignments.
    """
    dependent, wanted = set(parameters), dict[Node, tuple[bool, ...]]()

    def depends(operand: object) -> bool:
        if not isinstance(operand, TracedArray):
            return False
        chain = _view_chain(operand)
        return (operand.root if chain else operand) in dependent and all(each.op is not views.STOP for each in chain)

    for node in nodes:
        if node.op in _ASSIGNMENTS:
            target, source, *_ = node.operands
            keeps_old_contents = target.root in dependent and source.size < target.root.size
            wanted[node] = keeps_old_contents, depends(source)
            (dependent.add if any(wanted[node]) else dependent.discard)(target.root)
        elif node.op is not views.STOP and any(flags := tuple(map(depends, node.operands))):
            wanted[node] = flags
            dependent.update(each for each in node.outputs if each.tensor.dtype.is_float)
    return wanted


class _ReverseSweep:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self.sums = tracer, _Accumulator()
        self._overwritten = set[TracedArray]()  # the roots that the nodes after the present one write
        self.saves = dict[Node, list[Node]]()  # the copies that must run straight after a forward node

    def visit(self, node: Node, wanted: tuple[bool, ...] | None) -> None:
        if wanted and node.op in _ASSIGNMENTS:
            self._differentiate_assignment(node, *wanted)
        elif wanted:
            with at_precision(node.precision):
                self._differentiate_call(node, wanted)
        self._overwritten.update(each.root for each in node.writes)

    def _differentiate_assignment(self, node: Node, wants_old_contents: bool, wants_source: bool) -> None:
        target, source, *_ = node.operands
        if (whole := self.sums.pop(target.root)) is None:
            return
        chain, part = _view_chain(target), whole
        for view in reversed(chain):
            assert isinstance(view.op, views.ViewOp)
            part = part.view(view.op, view.arguments.option)
        # Ones in the shape of the target, mapped back to the root, mark the elements that were overwritten.
        marks = (part < part).astype(part.dtype) + 1
        if node.op is not ASSIGN:
            rows = source, self._saved(node.arguments.position, node), node.arguments.axis
            marks, part = marks - cache_gradients(marks, *rows)[0], cache_gradients(part, *rows)[1]
        if wants_old_contents:
            is_written = _to_root(chain, marks) > 0
            self.sums.add(target.root, where(is_written, 0, whole))
        if wants_source:
            self.sums.add(source, summed_to(part, source))

    def _differentiate_call(self, node: Node, wanted: tuple[bool, ...]) -> None:
        op, caller = node.op, self._tracer.caller
        dy, *others = map(self.sums.pop, node.results or [None])
        if any(each is not None for each in others):
            raise ValueError(
                f"{caller}: only the first result of {op.name} has a gradient: use stop_gradient on the others"
            )
        updated = set(itertools.compress(node.operands, wanted)).intersection(node.writes)
        if any(self.sums.pop(each.root) is not None for each in updated):
            raise ValueError(f"{caller}: there is no gradient through an array that {op.name} updates in place")
        if dy is None:
            return
        if op is views.SLICE:
            self.sums.add_to_slice(node.arguments.x, node.arguments.option, dy)
        elif isinstance(op, views.ViewOp):
            self.sums.add(node.arguments.x, _view_gradient(node, dy))
        else:
            operands, results = (tuple(self._saved(x, node) for x in each) for each in (node.operands, node.results))
            gradients = op.gradient(dy, Forward(op, operands, node.options, results, wanted)) if op.gradient else ()
            for slot in itertools.compress(range(len(wanted)), wanted):
                if slot >= len(gradients) or gradients[slot] is None:
                    name = op.operand_name(slot, len(wanted))
                    raise ValueError(
                        f"{caller}: {op.name} has no gradient with respect to {name}: use stop_gradient on it"
                    )
                self.sums.add(node.operands[slot], gradients[slot])

    def _saved(self, value: object, node: Node) -> object:
        """Return an operand or result of `node`, or a copy taken straight after `node` if it is overwritten later.

        The copy is a dead node unless a gradient rule reads it.
        """
        if not isinstance(value, TracedArray) or value.root not in self._overwritten:
            return value
        copy = value.copy()
        self.saves.setdefault(node, []).append(self._tracer.graph.nodes.pop())
        return copy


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
    loss = _checked_loss(tracer.caller, tracer.value_of(loss))
    (loss,) = functionalise(tracer, [loss], keeps_writes=True)
    graph, start = tracer.graph, _recognise_layers(tracer, parameters)
    forward, sweep = graph.nodes[start:], _ReverseSweep(tracer)
    wanted = _wanted_gradients(forward, parameters)
    if all(each.op is not views.STOP for each in _view_chain(loss)):
        zero = (loss < loss).astype(
            loss.tensor.dtype.compute_type
        )  # unlike loss * 0, this is 0 even if the loss is NaN
        sweep.sums.add(loss, zero + seed)
    for node in reversed(forward):
        sweep.visit(node, wanted.get(node))
    graph.nodes[start : start + len(forward)] = [x for node in forward for x in (node, *sweep.saves.get(node, ()))]
    gradients = {each: sweep.sums.pop(each) for each in dict.fromkeys(parameters)}
    results: list[TracedArray | None] = []
    for parameter in parameters:
        gradient = gradients[parameter]
        results.append(None if gradient is None else gradient.astype(parameter.dtype, copy=False))
    return results
