"""What became of a graph, as a table or a drawing."""

from __future__ import annotations

from dataclasses import dataclass

import graphviz

from dpprims.graph.compiled_graph import CompiledGraph
from dpprims.graph.graph import Node
from dpprims.graph.sizing import Sizing
from dpprims.graph.steps import Step
from dpprims.selector import Shape


def printable(text: str) -> str:
    """Escape control characters. Names come from model files, and could hold terminal escape sequences."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def _name(node: Node) -> str:
    return str(node.options[0]) if node.op.name in ("activation", "eltwise") else node.op.name


def _result_shape(step: Step) -> Shape:
    return next((node.outputs[0].shape for node in step.nodes[::-1] if node.outputs), step.work.targets[0].shape)


@dataclass(frozen=True)
class Layer:
    name: str  # of the node in the model's file, if there is one
    primitive: str
    fused: tuple[str, ...]
    kernel: str
    launches: int
    result: str
    notes: tuple[str, ...]
    after: tuple[int, ...]  # the layers whose results it reads


@dataclass(frozen=True, repr=False)
class GraphExplanation:
    layers: tuple[Layer, ...]
    nbytes: int  # of all the temporaries
    packed_bytes: int  # of the weights in the layouts that the kernels read

    @classmethod
    def of(cls, graph: CompiledGraph, sizing: Sizing) -> GraphExplanation:
        layers, writers = [], dict[int, list[int]]()
        shapes = graph.sizer.resolve(tuple(_result_shape(each.step) for each in graph.planned), sizing)
        for number, (each, shown) in enumerate(zip(graph.planned, shapes, strict=True)):
            step, (first, *fused) = each.step, each.step.nodes
            after = tuple(sorted({writer for slot in step.reads for writer in writers.get(slot, ())}))
            result, notes = f"{step.work.targets[0].dtype}{list(shown)}", each.plan.notes
            names = first.label, _name(first), tuple(map(_name, fused))
            layers.append(Layer(*names, each.variant, len(each.plan.launches), result, notes, after))
            for slot in step.writes:
                writers.setdefault(slot, []).append(number)
        packed = {(x.source.slot, x.layout): x.target.nbytes for each in graph.planned for x in each.plan.reorders}
        return cls(tuple(layers), graph.nbytes(sizing), sum(packed.values()))

    @property
    def launches(self) -> int:
        return sum(layer.launches for layer in self.layers)

    def __repr__(self) -> str:
        rows = [("computes", "kernel", "launches", "result", "name")]
        for each in self.layers:
            computes = " + ".join((each.primitive, *each.fused))
            rows.append((computes, each.kernel, str(each.launches), each.result, printable(each.name)))
        widths = [min(max(map(len, column)), 48) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        total = f"{len(self.layers)} steps, {self.launches} launches, {self.nbytes / 2**20:.1f} MiB of temporaries"
        return "\n".join([*lines, total])

    def graphviz(self) -> str:
        """Return the graph in the DOT language."""
        drawing = graphviz.Digraph(node_attr={"shape": "box", "style": "rounded"})
        for number, each in enumerate(self.layers):
            lines = each.name, " + ".join((each.primitive, *each.fused)), each.kernel, each.result
            text = (graphviz.escape(printable(line)).replace("&", "&amp;") for line in lines if line)
            drawing.node(str(number), graphviz.nohtml(r"\n".join(text)))
            drawing.edges((str(earlier), str(number)) for earlier in each.after)
        return str(drawing.source)
