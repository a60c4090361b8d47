"""Replaces writes to intermediate results by new values, since memory that is written cannot be fused or folded.

In functional form, `y += x` is an ordinary addition whose result the later nodes read in place of `y`.
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from dpprims.core.apply import COPY
from dpprims.graph import views
from dpprims.graph.graph import Graph, Node, TracedArray, view_nodes
from dpprims.graph.tracer import ASSIGN, Tracer


def functionalise(tracer: Tracer, results: Sequence[TracedArray], keeps_writes: bool) -> list[TracedArray]:
    """Returns the values that take the place of `results`.

    If the trace is to go on, `keeps_writes` leaves the writes in the graph too, for whatever reads the memory later.
    """
    if not (roots := _assigned_whole(tracer.graph)):
        return list(results)
    rewriter = _Rewriter(tracer, roots, keeps_writes)
    with tracer.active():
        for node in tracer.graph.walk({}):
            rewriter.visit(node)
        return list(map(rewriter.read, results))


def _assigned_whole(graph: Graph) -> set[TracedArray]:
    """The intermediate results that are only ever assigned whole. Replacing a slice would copy the whole array."""
    found, excluded = set[TracedArray](), set[TracedArray]()
    for node in graph.nodes:
        for target in node.writes:
            is_whole = all(each.op in (views.RESHAPE, views.TRANSPOSE) for each in view_nodes(target))
            (found if node.op is ASSIGN and is_whole and target.root.node else excluded).add(target.root)
    return found - excluded


class _Rewriter:
    def __init__(self, tracer: Tracer, roots: set[TracedArray], keeps_writes: bool) -> None:
        self._tracer, self._roots, self._keeps_writes = tracer, roots, keeps_writes
        self._contents: dict[
            TracedArray, dict[TracedArray, TracedArray]
        ] = {}  # by root, then by view: its current value

    def visit(self, node: Node) -> None:
        if any(each.root in self._roots and each.root is not each for each in node.outputs):
            self._keep(node)  # a view of the memory
            return
        node.operands = tuple(x if any(x is each for each in node.writes) else self.read(x) for x in node.operands)
        if node.op is ASSIGN and node.arguments.out.root in self._roots:
            self._write(node.arguments.out, node.arguments.x)
            self._keep(node)
            return
        pure = {each: self._tracer.adopt(copy.copy(each)) for each in node.outputs if each in self._roots}
        node.results = tuple(each if each is None else pure.get(each, each) for each in node.results)
        self._tracer.graph.nodes.append(node)
        for root, value in pure.items():
            value.volatile, self._contents[root] = False, {root: value}
            root.node = Node(COPY, (value,), (root.tensor.order,), (root,), label=node.label)
            self._keep(root.node)

    def _keep(self, node: Node) -> None:
        if self._keeps_writes:
            self._tracer.graph.nodes.append(node)

    def read(self, operand: Any) -> Any:
        """A pure value with the present contents of `operand`."""
        if not isinstance(operand, TracedArray) or operand.root not in self._roots:
            return operand
        contents = self._contents[operand.root]
        for node in view_nodes(operand):
            (base,), (view,) = node.inputs, node.outputs
            if view not in contents and isinstance(node.op, views.ViewOp):
                contents[view] = contents[base].view(node.op, node.arguments.option)
        return contents[operand]

    def _write(self, target: TracedArray, new: TracedArray) -> None:
        for node in reversed(view_nodes(target)):
            if node.op is views.TRANSPOSE:
                new = new.transpose(np.argsort(node.arguments.option).tolist())
            new = new.reshape(node.arguments.x.shape)
        self._contents[target.root] = {target.root: new}
