"""The backward pass: each node's rule, traced in reverse into the graph that holds the forward pass."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dpprims.core.apply import apply
from dpprims.core.primitive import Call, Forward, Primitive
from dpprims.graph import views
from dpprims.graph.graph import Node
from dpprims.graph.passes import PATTERNS
from dpprims.graph.passes.rewrite import rewrite
from dpprims.graph.traced_array import TracedArray
from dpprims.graph.tracer import Tracer
from dpprims.kernels import elementwise
from dpprims.primitives.concatenate import copies
from dpprims.primitives.reduce import summed_to
from dpprims.selector import DType, Loop, Shape, Tensor

Piece = tuple[views.Cuts, TracedArray]  # the gradient of one slice


def _assemble(call: Call, *pieces: Tensor, shape: Shape, order: Shape, cuts: tuple[views.Cuts, ...]) -> Loop:
    """Zeros, with slices that do not overlap."""
    whole = call.result(shape, pieces[0].dtype, order)
    zeros = [(whole, 0.0)] if sum(piece.size for piece in pieces) < whole.size else []
    return copies(call, [*zeros, *((views.sliced(whole, cut), piece) for cut, piece in zip(cuts, pieces, strict=True))])


_ASSEMBLE = Primitive("slice_grad", _assemble, elementwise.VARIANTS)
_OF_VIEWS: dict[views.ViewOp, Callable[..., Any]] = {
    views.RESHAPE: lambda dy, x, _: dy.reshape(x.shape),
    views.TRANSPOSE: lambda dy, x, axes: dy.transpose(np.argsort(axes).tolist()),
    views.BROADCAST: lambda dy, x, _: summed_to(dy, x),
    views.ALIAS: lambda dy, x, _: dy,
}


class _Sums:
    """The gradients that have reached each value. Those of its slices are put together in one array."""

    def __init__(self) -> None:
        self._wholes: dict[TracedArray, Any] = {}
        self.pieces: defaultdict[TracedArray, list[Piece]] = defaultdict(list)

    def add(self, value: TracedArray, gradient: Any) -> None:
        self._wholes[value] = self._wholes[value] + gradient if value in self._wholes else gradient

    def of(self, value: TracedArray | None) -> Any:
        if value is None:
            return None
        pieces = self.pieces.pop(value, [])
        overlap = any(
            all(set(a) & set(b) for a, b in zip(x, y, strict=True))
            for (x, _), (y, _) in itertools.combinations(pieces, 2)
        )
        for group in [[piece] for piece in pieces] if overlap else filter(None, [pieces]):
            cuts, parts = zip(*group, strict=True)
            self.add(value, apply(_ASSEMBLE, parts, (value.shape, value.tensor.order, cuts)))
        gradient = self._wholes.get(value)
        # A scaled loss would overflow float16 before it is shared out.
        return (
            gradient
            if gradient is None or (value.size == 1 and value.dtype == DType.FLOAT16)
            else gradient.astype(value.dtype)
        )


def _varying(
    caller: str, nodes: Sequence[Node], parameters: Sequence[TracedArray], loss: TracedArray
) -> set[TracedArray]:
    """What depends on the parameters. Memory that such a value is written to cannot be followed."""
    varying, written, lost = set(parameters), set[TracedArray](), set[TracedArray]()
    for node in nodes:
        if node.op is views.STOP:
            continue
        floats = [each for each in node.outputs if each.dtype.kind == "f"]
        read = [each for each in node.inputs if not any(each is target for target in node.writes)]
        if any(each in lost or each.root in written for each in read):
            lost.update(floats)
        if not varying.isdisjoint(read):
            varying.update(floats)
            written.update(each.root for each in node.writes if node.op.name == "assign")
    if loss in lost or loss.root in written:
        raise ValueError(f"{caller}: there is no gradient through out=: use the result of a call without it")
    return varying


def backward(tracer: Tracer, loss: Any, parameters: Sequence[TracedArray], seed: Any = 1.0) -> list[Any]:
    """The gradient of `seed * loss` for each parameter, or None where the loss does not depend on it."""
    caller, loss = tracer.caller, tracer.value_of(loss)
    if not isinstance(loss, TracedArray) or loss.size != 1 or loss.dtype.kind != "f":
        got = loss.tensor if isinstance(loss, TracedArray) else type(loss).__name__
        raise (ValueError if isinstance(loss, TracedArray) else TypeError)(
            f"{caller}: fn must return one floating number in an array, got {got}"
        )
    loss = rewrite(tracer, PATTERNS).get(loss, loss)
    nodes, sums, overwritten = list(tracer.graph.nodes), _Sums(), set[TracedArray]()
    varying = _varying(caller, nodes, parameters, loss)
    sums.add(loss, (loss == loss).astype(DType.FLOAT64 if loss.dtype == DType.FLOAT64 else DType.FLOAT32) * 0 + seed)
    for node in reversed(nodes):
        dy, *others = map(sums.of, node.results or [None])
        if any(each is not None for each in others):
            raise ValueError(
                f"{caller}: only the first result of {node.op.name} has a gradient: use stop_gradient on the others"
            )
        if dy is not None and node.results[0] in varying and not any(node.results[0] is each for each in parameters):
            own = set(node.writes)
            if isinstance(node.op, Primitive) and any(
                x.root in overwritten for x in node.inputs + node.outputs if x not in own
            ):
                raise ValueError(f"{caller}: the gradient of {node.op.name} needs an array that is overwritten later")
            _propagate(caller, node, dy, varying, sums)
        overwritten.update(each.root for each in node.writes)
    return [None if (gradient := sums.of(each)) is None else gradient.astype(each.dtype) for each in parameters]


def _propagate(caller: str, node: Node, dy: TracedArray, varying: set[TracedArray], sums: _Sums) -> None:
    op, wanted = node.op, tuple(isinstance(each, TracedArray) and each in varying for each in node.operands)
    if op is views.SLICE:
        sums.pieces[node.operands[0]].append((node.options[0], dy))
    elif isinstance(op, views.ViewOp):
        sums.add(node.operands[0], _OF_VIEWS[op](dy, node.operands[0], *node.options))
    else:
        gradients = (
            op.gradient(dy, Forward(op, node.operands, node.options, node.results, wanted)) if op.gradient else ()
        )
        for slot in itertools.compress(range(len(wanted)), wanted):
            if slot >= len(gradients) or gradients[slot] is None:
                name = op.operand_name(slot, len(wanted))
                raise ValueError(f"{caller}: {op.name} has no gradient with respect to {name}: use stop_gradient on it")
            sums.add(node.operands[slot], gradients[slot])
