"""Passes that take work away."""

import functools
import operator
from typing import Any

from dpprims.graph.constants import ConstantPool
from dpprims.graph.graph import Graph, Node
from dpprims.graph.passes.rewrite import Uses, activated, binary, either_way, is_number, made_by
from dpprims.graph.traced_array import TracedArray


def remove_dead_nodes(graph: Graph) -> None:
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if node.writes or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    graph.nodes = kept[::-1]


def merge_duplicates(graph: Graph) -> None:
    seen: dict[Any, Node] = {}
    replacements: dict[TracedArray, TracedArray] = {}
    for node in graph.walk(replacements):
        first = seen.setdefault(node.key, node) if node.pure else node
        if first is node:
            graph.nodes.append(node)
        else:
            replacements.update(zip(node.outputs, first.outputs, strict=True))


def fold_constants(graph: Graph, constants: ConstantPool) -> None:
    """Their nodes leave the graph. Each is worked out when a program first needs its contents."""
    replacements: dict[TracedArray, TracedArray] = {}
    for node in graph.walk(replacements):
        for result in node.outputs:
            result.constant = node.constant
        if node.constant:
            replacements.update(zip(node.outputs, constants.shared(node).outputs, strict=True))
        else:
            graph.nodes.append(node)


def expand_power(value: TracedArray, uses: Uses) -> Any:
    """Those that take only a multiplication or two, or a division."""
    base, power = binary(value, "pow") or (None, None)
    if not is_number(power) or not isinstance(base, TracedArray) or base.dtype != value.dtype:
        return None
    if power == -1 and value.dtype.kind == "f":
        return 1 / base
    return functools.reduce(operator.mul, [base] * int(power)) if power in (1, 2, 3) else None


def skip_identity(value: TracedArray, uses: Uses) -> Any:
    for name, options in (("alias", ()), ("stop_gradient", ()), ("reorder", (None, None))):
        if (node := made_by(value, name, *options)) and not value.constant:
            return node.operands[0]
    if (node := made_by(value, "concatenate")) and len(node.operands) == 1:
        return node.operands[0]
    for x, other in either_way(value, "mul"):
        if is_number(other) and other == 1 and x.dtype == value.dtype:
            return x
    if (node := made_by(value, "reshape")) and (earlier := made_by(node.operands[0], "reshape")):
        return earlier.operands[0].reshape(value.shape)
    if (node := made_by(value, "transpose")) and (earlier := made_by(node.operands[0], "transpose")):
        return earlier.operands[0].transpose([earlier.options[0][axis] for axis in node.options[0]])
    return activated(value, "identity")


def nest_concatenations(graph: Graph) -> None:
    """Where one begins with all the inputs of an earlier one, as in DenseNet, it extends that one in place."""
    seen: dict[Any, TracedArray] = {}
    for node in graph.nodes:
        if node.op.name == "concatenate" and node.pure:
            inputs = node.operands
            seen[node.options, *map(id, inputs)] = node.outputs[0]
            for count in range(len(inputs) - 1, 1, -1):
                if (start := seen.get((node.options, *map(id, inputs[:count])))) is not None:
                    node.operands = start, *inputs[count:]
                    break
