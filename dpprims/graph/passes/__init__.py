"""Rewrites of a graph. None changes a result or a gradient beyond rounding, NaN and infinity included."""

from dpprims.graph.constants import ConstantPool
from dpprims.graph.passes import quantisation
from dpprims.graph.passes.decoders import group_heads, recognise_rms_norm, recognise_rotary
from dpprims.graph.passes.patterns import (
    recognise_attention,
    recognise_gelu,
    recognise_layer_norm,
    recognise_log_softmax,
)
from dpprims.graph.passes.products import merge_projections
from dpprims.graph.passes.rewrite import rewrite
from dpprims.graph.passes.simplify import (
    drop_empty_parts,
    expand_power,
    fold_constants,
    merge_duplicates,
    merge_views,
    nest_concatenations,
    remove_dead_nodes,
    skip_identity,
)
from dpprims.graph.passes.weights import expand_batch_norm, fold_into_weights
from dpprims.graph.tracer import Tracer

# These also run before differentiation, so that the backward pass uses the fused gradients.
PATTERNS = (
    expand_power,
    recognise_layer_norm,
    recognise_rms_norm,
    recognise_rotary,
    recognise_gelu,
    recognise_log_softmax,
    recognise_attention,
)


def optimise(tracer: Tracer, constants: ConstantPool) -> None:
    graph = tracer.graph
    remove_dead_nodes(graph)
    merge_duplicates(graph)
    fold_constants(graph, constants)
    for rules in (
        (skip_identity, drop_empty_parts, merge_views, *PATTERNS),
        quantisation.RULES,
        (group_heads, fold_into_weights, expand_batch_norm),
    ):
        rewrite(tracer, rules)
        remove_dead_nodes(graph)
    merge_duplicates(graph)
    merge_projections(tracer)
    rewrite(tracer, [quantisation.multiply_integers])
    remove_dead_nodes(graph)
    nest_concatenations(graph)
    fold_constants(graph, constants)
