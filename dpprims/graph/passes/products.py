"""Products of one input with several constant matrices, such as attention's three projections, as one product."""

import itertools
from collections import defaultdict
from typing import Any

from dpprims.graph.passes.rewrite import Uses, either_way, made_by, rewrite
from dpprims.graph.traced_array import TracedArray
from dpprims.graph.tracer import Tracer
from dpprims.primitives.concatenate import concatenate


def _projection(value: TracedArray, uses: Uses) -> tuple[TracedArray, TracedArray, TracedArray] | None:
    """The input, matrix and bias of `x @ matrix + bias`."""
    for product, bias in either_way(value, "add"):
        if (
            (node := made_by(product, "gemm"))
            and uses[product] == 1
            and isinstance(bias, TracedArray)
            and bias.constant
        ):
            x, matrix, *_ = node.operands
            if matrix.constant and matrix.ndim == 2 and bias.shape == matrix.shape[1:] and bias.dtype == matrix.dtype:
                return x, matrix, bias
    return None


def merge_projections(tracer: Tracer) -> None:
    uses, siblings = tracer.graph.uses(), defaultdict[Any, dict[TracedArray, Any]](dict)
    for value in (each for node in tracer.graph.nodes for each in node.outputs):
        if found := _projection(value, uses):
            siblings[found[0], found[1].dtype][value] = found[1:]
    groups = {value: group for group in siblings.values() if len(group) > 1 for value in group}
    parts: dict[TracedArray, TracedArray] = {}

    def part_of(value: TracedArray, uses: Uses) -> TracedArray | None:
        if value in groups and value not in parts and (found := _projection(value, uses)):
            matrices, biases = zip(*groups[value].values(), strict=True)
            whole = found[0] @ concatenate(matrices, 1) + concatenate(biases)
            edges = itertools.pairwise(itertools.accumulate(map(len, biases), initial=0))
            parts.update(zip(groups[value], (whole[..., start:end] for start, end in edges), strict=True))
        return parts.get(value)

    rewrite(tracer, [part_of])
