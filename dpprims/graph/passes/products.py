"""Merges the products of one input with several constant matrices, such as attention's three projections."""

import itertools
from collections import defaultdict
from typing import NamedTuple

from dpprims.graph.graph import TracedArray
from dpprims.graph.passes.rewrite import Uses, commuted, made_by, rewrite
from dpprims.graph.tracer import Tracer
from dpprims.graph.views import SLICE, Cut
from dpprims.primitives.concatenate import concatenate
from dpprims.selector import DType


class _Projection(NamedTuple):
    """x @ matrix + bias"""

    x: TracedArray
    matrix: TracedArray
    bias: TracedArray
    precision: DType


def _projection(value: TracedArray, uses: Uses) -> _Projection | None:
    for product, bias in commuted(value, "add"):
        node = made_by(product, "gemm")
        if node and uses[product] == 1 and isinstance(bias, TracedArray) and bias.constant:
            x, matrix = node.arguments.a, node.arguments.b
            if matrix.constant and matrix.ndim == 2 and bias.shape == matrix.shape[1:] and bias.dtype == matrix.dtype:
                return _Projection(x, matrix, bias, node.precision)
    return None


def merge_projections(tracer: Tracer) -> None:
    uses = tracer.graph.uses()
    by_input = defaultdict[tuple[TracedArray, DType, DType], dict[TracedArray, _Projection]](dict)
    for value in (each for node in tracer.graph.nodes for each in node.outputs):
        if found := _projection(value, uses):
            by_input[found.x, found.matrix.tensor.dtype, found.precision][value] = found
    siblings_of = {value: siblings for siblings in by_input.values() if len(siblings) > 1 for value in siblings}
    columns_of: dict[TracedArray, tuple[TracedArray, slice]] = {}

    def slice_of_merged(value: TracedArray, uses: Uses) -> TracedArray | None:
        if value not in siblings_of:
            return None
        if value not in columns_of:
            siblings = siblings_of[value]
            matrices, biases = [each.matrix for each in siblings.values()], [each.bias for each in siblings.values()]
            merged = siblings[value].x @ concatenate(matrices, 1) + concatenate(biases)
            edges = itertools.pairwise(itertools.accumulate(map(len, biases), initial=0))
            columns_of.update(zip(siblings, ((merged, slice(*each)) for each in edges), strict=True))
        merged, columns = columns_of[value]
        # Slicing all the columns would give `merged` itself, which the other siblings still need.
        return merged.view(SLICE, (*Cut.all_of(merged.shape[:-1]), Cut.of(merged.shape[-1], columns)))

    rewrite(tracer, [slice_of_merged])
