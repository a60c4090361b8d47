"""Merges the products of one input with several constant matrices, such as attention's three projections."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from dpprims.graph.graph import Graph, Node, TracedArray
from dpprims.graph.passes.rewrite import Uses, commuted, made_by, rewrite
from dpprims.graph.tracer import Tracer
from dpprims.graph.views import RESHAPE, SLICE, Cut
from dpprims.primitives.concatenate import concatenate
from dpprims.primitives.fully_connected import fully_connected
from dpprims.selector import DType


class _Kind(NamedTuple):
    """What the projections that can be merged have in common."""

    x: TracedArray
    is_layer: bool  # whether they are `fully_connected`, whose matrix is transposed
    has_bias: bool
    dtype: DType
    precision: DType


class _Projection(NamedTuple):
    """x @ matrix + bias, or a fully connected layer"""

    node: Node  # of the product
    matrix: TracedArray
    bias: TracedArray | None

    @property
    def kind(self) -> _Kind:
        is_layer, dtype = self.node.op.name == "fully_connected", self.matrix.tensor.dtype
        return _Kind(self.node.operands[0], is_layer, self.bias is not None, dtype, self.node.precision)


def _readings(value: TracedArray, uses: Uses) -> Iterator[_Projection]:
    if node := made_by(value, "fully_connected"):
        yield _Projection(node, node.arguments.weights, node.arguments.bias)
    for product, bias in [(value, None), *commuted(value, "add")]:
        is_plain = product is value or (isinstance(bias, TracedArray) and uses[product] == 1)
        if is_plain and (node := made_by(product, "gemm")):
            yield _Projection(node, node.arguments.b, bias)


def _is_constant(projection: _Projection, value: TracedArray) -> bool:
    _, matrix, bias = projection
    has_fitting_bias = bias is None or (bias.constant and bias.shape == value.shape[-1:] and bias.dtype == matrix.dtype)
    return matrix.constant and matrix.ndim == 2 and has_fitting_bias


def _better_apart(graph: Graph) -> set[TracedArray]:
    """The values that, as part of a larger one, would need a launch of their own to be copied or computed on.

    A gated layer is an example: apart, its activation and its multiplication are the epilogues of its two products.
    """
    found = set(graph.outputs)
    for node in reversed(graph.nodes):
        if node.op.name in ("activation", "eltwise") or (node.op is RESHAPE and node.outputs[0] in found):
            found.update(node.inputs)
    return found


def _merged(kind: _Kind, siblings: Collection[_Projection]) -> TracedArray:
    matrix = concatenate([each.matrix for each in siblings], 0 if kind.is_layer else 1)
    bias = concatenate([each.bias for each in siblings]) if kind.has_bias else None
    if kind.is_layer:
        return fully_connected(kind.x, matrix, bias)  # type: ignore[no-any-return]
    return kind.x @ matrix if bias is None else kind.x @ matrix + bias  # type: ignore[no-any-return]


def merge_projections(tracer: Tracer) -> None:
    uses, apart = tracer.graph.uses(), _better_apart(tracer.graph)
    by_input = defaultdict[_Kind, dict[TracedArray, _Projection]](dict)
    for value in (each for node in tracer.graph.nodes for each in node.outputs if each not in apart):
        for found in _readings(value, uses):
            if _is_constant(found, value):
                by_input[found.kind][value] = found
    siblings_of = {value: siblings for siblings in by_input.values() if len(siblings) > 1 for value in siblings}
    columns_of: dict[TracedArray, tuple[TracedArray, slice]] = {}

    def slice_of_merged(value: TracedArray, uses: Uses) -> TracedArray | None:
        if value not in siblings_of:
            return None
        if value not in columns_of:
            siblings = siblings_of[value]
            merged = _merged(siblings[value].kind, siblings.values())
            edges = itertools.pairwise(itertools.accumulate((each.shape[-1] for each in siblings), initial=0))
            columns_of.update(zip(siblings, ((merged, slice(*each)) for each in edges), strict=True))
        merged, columns = columns_of[value]
        # Slicing all the columns would give `merged` itself, which the other siblings still need.
        return merged.view(SLICE, (*Cut.all_of(merged.shape[:-1]), Cut.of(merged.shape[-1], columns)))

    rewrite(tracer, [slice_of_merged])
