"""Applies rules that each look at one result, and may trace something better in its place."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from dpprims.graph.graph import Node
from dpprims.graph.traced_array import TracedArray
from dpprims.graph.tracer import Tracer
from dpprims.kernels.activations import FORMULAS

Uses = Counter[TracedArray]
Rule = Callable[[TracedArray, Uses], Any]


def rewrite(tracer: Tracer, rules: Sequence[Rule]) -> dict[TracedArray, TracedArray]:
    """What a rule replaces stays in the graph, for `remove_dead_nodes` to take if nothing else needs it."""
    graph, replacements = tracer.graph, dict[TracedArray, TracedArray]()
    uses = graph.uses()
    label = tracer.label
    with tracer.active():
        for node in graph.walk(replacements):
            graph.nodes.append(node)
            if not node.pure or len(node.results) != 1:
                continue
            (old,), tracer.label = node.outputs, node.label
            new = next((found for rule in rules if (found := rule(old, uses)) is not None), None)
            if new is not None:
                replacements[old] = new.astype(old.dtype)
                uses[replacements[old]] += uses[old]
    tracer.label = label
    return replacements


def made_by(value: Any, name: str, *options: Any) -> Node | None:
    """The node that `value` is the first result of, if it is `name` and its options begin so."""
    node = value.node if isinstance(value, TracedArray) else None
    fits = node and node.op.name == name and node.options[: len(options)] == options and node.results[0] is value
    return node if node and fits and node.pure else None


def binary(value: Any, mode: str) -> tuple[Any, ...]:
    """The two inputs of an `eltwise`, or nothing."""
    node = made_by(value, "eltwise", mode)
    return node.operands[2:] if node and len(node.operands) == 4 else ()


def either_way(value: Any, mode: str) -> list[tuple[Any, ...]]:
    return [pair, pair[::-1]] if (pair := binary(value, mode)) else []


def activated(value: Any, function: str) -> TracedArray | None:
    """The input of a built-in activation."""
    node = made_by(value, "activation", FORMULAS[function])
    return node.operands[0] if node else None


def is_number(operand: Any) -> bool:
    return isinstance(operand, int | float)
