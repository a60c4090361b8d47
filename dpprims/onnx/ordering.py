"""Sorts the nodes of a graph, since files do not always list them in execution order."""

import graphlib
import heapq
from collections.abc import Iterator, Sequence

import onnx


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _names_read(node: onnx.NodeProto) -> Iterator[str]:
    """The node's inputs, and the names that its subgraphs take from the enclosing graph."""
    yield from node.input
    for graph in subgraphs(node):
        defined = {each.name for each in graph.initializer}.union(*(inner.output for inner in graph.node))
        read = [*(name for inner in graph.node for name in _names_read(inner)), *(each.name for each in graph.output)]
        yield from (name for name in read if name not in defined)


def in_execution_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The topological order that is closest to the file's."""
    producer = {name: number for number, node in enumerate(nodes) for name in node.output if name}
    needs = [[producer[name] for name in _names_read(node) if name in producer] for node in nodes]
    if all(earlier < number for number, needed in enumerate(needs) for earlier in needed):
        return list(nodes)
    sorter = graphlib.TopologicalSorter(dict(enumerate(needs)))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        names = " -> ".join(repr(nodes[number].output[0]) for number in error.args[1][:8])
        raise ValueError(f"the graph has a cycle: {names}") from None
    ready, ordered = list[int](), []
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, number)
        earliest = heapq.heappop(ready)
        sorter.done(earliest)
        ordered.append(nodes[earliest])
    return ordered
