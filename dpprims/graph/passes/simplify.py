"""Passes that remove unused, repeated, constant and trivial operations."""

import functools
import operator
from collections.abc import Hashable
from dataclasses import dataclass, field

from dpprims.graph.constants import ConstantPool
from dpprims.graph.graph import Graph, Node, TracedArray
from dpprims.graph.passes.rewrite import Uses, activation_input, binary, commuted, is_number, made_by
from dpprims.primitives.concatenate import concatenate


def remove_dead_nodes(graph: Graph) -> None:
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if node.writes or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    graph.nodes = kept[::-1]


def merge_duplicates(graph: Graph) -> None:
    """Common subexpression elimination. It skips nodes whose operands or results are ever written in place."""
    seen: dict[Hashable, Node] = {}
    replacements: dict[TracedArray, TracedArray] = {}
    for node in graph.walk(replacements):
        first = seen.setdefault(node.key, node) if node.pure else node
        if first is node:
            graph.nodes.append(node)
        else:
            replacements.update(zip(node.outputs, first.outputs, strict=True))


def fold_constants(graph: Graph, constants: ConstantPool) -> None:
    """Removes the nodes that depend only on constants. Each is evaluated when a graph first needs its contents."""
    replacements: dict[TracedArray, TracedArray] = {}
    for node in graph.walk(replacements):
        constant = node.constant
        for result in node.outputs:
            result.constant = constant
        if constant:
            replacements.update(zip(node.outputs, constants.shared(node).outputs, strict=True))
        else:
            graph.nodes.append(node)


def expand_power(value: TracedArray, uses: Uses) -> TracedArray | None:
    """x**2 and x**3 as multiplications, and x**-1 as a division."""
    base, power = binary(value, "pow") or (None, None)
    if not is_number(power) or not isinstance(base, TracedArray) or base.dtype != value.dtype:
        return None
    if power == -1 and value.tensor.dtype.is_float:
        return 1 / base  # type: ignore[no-any-return]
    return functools.reduce(operator.mul, [base] * int(power)) if power in (2, 3) else None


def skip_identity(value: TracedArray, uses: Uses) -> TracedArray | None:
    """Removes operations that return their input. It runs after differentiation, for which aliases matter."""
    node = (
        made_by(value, "alias")
        or made_by(value, "stop_gradient")
        or made_by(value, "reorder", layout=None, dtype=None)
        or made_by(value, "concatenate")
    )
    if node and len(node.inputs) == 1:
        return node.inputs[0]
    for x, one in filter(None, [*commuted(value, "mul"), binary(value, "pow")]):
        if is_number(one) and one == 1 and x.dtype == value.dtype:
            return x  # type: ignore[no-any-return]
    return activation_input(value, "identity")


def drop_empty_parts(value: TracedArray, uses: Uses) -> TracedArray | None:
    """A concatenation without its empty constants, with which exporters start a cache."""
    if node := made_by(value, "concatenate"):
        parts = [each for each in node.inputs if not each.constant or each.shape[node.arguments.axis]]
        if 0 < len(parts) < len(node.inputs):
            return parts[0] if len(parts) == 1 else concatenate(parts, node.arguments.axis)
    return None


def merge_views(value: TracedArray, uses: Uses) -> TracedArray | None:
    """Two reshapes or two transposes in a row as one."""
    if (node := made_by(value, "reshape")) and (earlier := made_by(node.arguments.x, "reshape")):
        return earlier.inputs[0].reshape(value.shape)
    if (node := made_by(value, "transpose")) and (earlier := made_by(node.arguments.x, "transpose")):
        earlier_axes = earlier.arguments.option
        return earlier.inputs[0].transpose([earlier_axes[axis] for axis in node.arguments.option])
    return None


@dataclass
class _Prefix:
    """A node of a trie of the concatenations' lists of inputs."""

    extensions: dict[TracedArray, "_Prefix"] = field(default_factory=dict)
    result: TracedArray | None = None  # of the concatenation of exactly these inputs, if there is one


def nest_concatenations(graph: Graph) -> None:
    """A concatenation that starts with all the inputs of an earlier one, as in DenseNet, extends that one in place."""
    tries: dict[int, _Prefix] = {}  # by axis
    for node in graph.nodes:
        if node.op.name != "concatenate" or not node.pure:
            continue
        inputs, prefix = node.inputs, tries.setdefault(node.arguments.axis, _Prefix())
        longest: tuple[TracedArray, int] | None = None
        for count, each in enumerate(inputs):
            if count > 1 and prefix.result is not None:
                longest = prefix.result, count
            prefix = prefix.extensions.setdefault(each, _Prefix())
        (prefix.result,) = node.outputs
        if longest:
            earlier, count = longest
            node.operands = earlier, *inputs[count:]
