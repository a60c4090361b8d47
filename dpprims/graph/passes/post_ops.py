"""Joins each activation to the call that it was an argument of, for graphs that run without fusion.

A trace records the two apart, for their gradients. Left so, a float16 result would be rounded in between.
"""

from dpprims.graph.graph import Graph


def restore_post_ops(graph: Graph) -> None:
    """Merge each float16 call with its activation. The call without it is kept only if a gradient reads its result."""
    inputs = set()
    for node in (each for each in graph.nodes if each.is_post_op):
        x, *parameters = node.operands
        call, is_rounded = x.node, x.tensor.dtype.is_narrow_float
        if is_rounded and len(call.results) == 1 and (at := call.op.activation_at) is not None:
            node.operands = *call.operands[:at], *parameters, *call.operands[at + len(parameters) :]
            node.op, node.options, node.is_post_op = call.op, (*call.options[:-1], *node.options), False
            inputs.add(x)
    unused = {x.node for x in inputs - graph.uses().keys()}
    graph.nodes = [node for node in graph.nodes if node not in unused]
