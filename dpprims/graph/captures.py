"""Gives the arrays that a traced function captured the meaning that they have in plain calls."""

import gc
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import dpnp

from dpprims.core.apply import COPY
from dpprims.core.operands import allocation_of, count_holders, overlap
from dpprims.graph import views
from dpprims.graph.constants import constant_of
from dpprims.graph.graph import Node, TracedArray
from dpprims.graph.tracer import Tracer
from dpprims.runtime.internals import element_offset, new_array


def resolve_written_captures(tracer: Tracer, reachable: Iterable[Any]) -> None:
    """Call this once the function has returned. `reachable` are arrays that are known to outlive the call.

    Overlapping views of one array become views in the graph. An array that the function created itself, which
    is one that nothing else refers to, is reset at each run.
    """
    by_allocation = defaultdict[int, list[TracedArray]](list)
    for value in tracer.captured.values():
        if isinstance(value.array, dpnp.ndarray) and value.size:
            by_allocation[allocation_of(value.array)].append(value)
    lasting = set(map(allocation_of, reachable)) - tracer.optimised
    written = {
        allocation: values
        for allocation, values in by_allocation.items()
        if any(each.volatile for each in values) and allocation not in tracer.optimised
    }
    if any(allocation not in lasting and not _is_temporary(values) for allocation, values in written.items()):
        gc.collect()  # the holder may be a reference cycle that the function has left behind
    prologue = list[Node]()
    for values in written.values():
        is_temporary, viewing = _is_temporary(values), list[Node]()
        if _need_one_root(values):
            root, viewing = _as_views_of_one_root(values)
            values = [root]
        prologue += [_reset_at_each_run(each) for each in values if is_temporary and each.volatile] + viewing
    tracer.graph.nodes[:0] = prologue


def _is_temporary(values: Sequence[TracedArray]) -> bool:
    return count_holders(values[0].array) == len(values)


def _need_one_root(values: Sequence[TracedArray]) -> bool:
    """Views of another type cannot share a root, and a read-only view must stay so. Their overlap raises later."""
    if len({each.dtype for each in values}) > 1 or not all(each.array.flags.writable for each in values):
        return False
    return any(x.volatile and x is not y and overlap(x.array, y.array) for x in values for y in values)


def _as_views_of_one_root(values: Sequence[TracedArray]) -> tuple[TracedArray, list[Node]]:
    """Make `values` views of one flat array over their whole allocation. Return that, and the view nodes."""
    first = values[0].array.get_array()
    size = first.usm_data.nbytes // first.itemsize
    root = TracedArray(replace(values[0].tensor, shape=(size,), strides=(1,)))
    root.array, root.volatile = new_array((size,), first.dtype.name, (1,), first.usm_data), True
    nodes = []
    for value in values:
        layout = replace(value.tensor, start=element_offset(value.array.get_array()))
        value.node, value.base, value.array = Node(views.STRIDED, (root,), (layout,), (value,)), root, None
        value.volatile = False
        nodes.append(value.node)
    return root, nodes


def _reset_at_each_run(value: TracedArray) -> Node:
    initial, value.array = constant_of(value.array), None
    value.node = Node(COPY, (initial,), (value.tensor.order,), (value,))
    return value.node
