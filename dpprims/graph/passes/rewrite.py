"""Applies rewrite rules, and holds the matchers that rules are written with.

A rule looks at one value. If it recognises how that was computed, it traces a replacement and returns it.
The matchers never look through an in-place write, a type conversion, an alias or `stop_gradient`.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import NDArray

from dpprims.core.modes import PLAIN, changed_mode
from dpprims.core.transfers import downloaded
from dpprims.graph.evaluate import evaluate
from dpprims.graph.graph import Node, TracedArray
from dpprims.graph.tracer import Tracer
from dpprims.kernels.activations import FORMULAS
from dpprims.selector.compression import Compression
from dpprims.selector.dtype import promote
from dpprims.selector.sizes import is_size

Operand: TypeAlias = Any  # a TracedArray, a run-time Scalar, a Python number or None
Uses = Counter[TracedArray]
Rule = Callable[[TracedArray, Uses], TracedArray | None]
# The primitives that rules replace or make, and whose results depend on the precision.
_PRODUCTS = frozenset({"attention", "convolution", "deconvolution", "fully_connected", "gemm"})


def _inherit_precision(old: Node, added: Sequence[Node]) -> None:
    """Give the nodes that replace `old` the widest precision of the products that they replace."""
    if not any(node.op.name in _PRODUCTS for node in added):
        return
    kept = {each.node for node in added for each in node.inputs}
    replaced = [old]
    for node in replaced:
        earlier = {each.node for each in node.inputs if each.node} - kept
        kept |= earlier
        replaced += earlier
    precision = promote(node.precision for node in replaced if node.op.name in _PRODUCTS)
    for node in added:
        node.precision = precision if precision.is_float else old.precision


def rewrite(tracer: Tracer, rules: Sequence[Rule]) -> None:
    """Applies the first rule that matches to each node. `remove_dead_nodes` then drops what is no longer needed."""
    graph, replacements = tracer.graph, dict[TracedArray, TracedArray]()
    uses, label = graph.uses(), tracer.label
    with tracer.active():
        for node in graph.walk(replacements):
            new, count = None, len(graph.nodes)
            if node.pure and len(node.results) == 1:
                (old,), tracer.label = node.outputs, node.label
                new = next((found for rule in rules if (found := rule(old, uses)) is not None), None)
            if new is None:
                graph.nodes.append(node)
                continue
            assert (new.shape, new.dtype) == (old.shape, old.dtype), f"{old} was rewritten to {new}"
            _inherit_precision(node, graph.nodes[count:])
            if len(graph.nodes) > count and new.node is graph.nodes[-1]:
                # The new node takes over the old value, which a function that is still being traced may hold.
                old.node, new.node.results = new.node, (old,)
            else:
                replacements[old] = new
                uses[new] += uses[old] - 1
    tracer.label = label


def made_by(value: Operand, name: str, **options: object) -> Node | None:
    """The node whose first result is `value`, if it is the operation `name` with these options."""
    node = value.node if isinstance(value, TracedArray) else None
    if node is None or node.op.name != name or node.results[0] is not value or not node.pure:
        return None
    if any(isinstance(option, Compression) for option in node.options):  # its weights are not an array of numbers
        return None
    pairs = ((getattr(node.arguments, option), wanted) for option, wanted in options.items())
    return node if all(given is None if wanted is None else given == wanted for given, wanted in pairs) else None


def binary(value: Operand, mode: str) -> tuple[Operand, ...]:
    """The two inputs of an `eltwise` of this mode, or an empty tuple."""
    node = made_by(value, "eltwise", mode=mode)
    inputs = node.arguments.inputs if node else ()
    return inputs if len(inputs) == 2 else ()


def commuted(value: Operand, mode: str) -> list[tuple[Operand, ...]]:
    """The two inputs of a commutative `eltwise` in both orders, or an empty list."""
    return [pair, pair[::-1]] if (pair := binary(value, mode)) else []


def activation_input(value: Operand, function: str) -> TracedArray | None:
    """The input of a built-in activation."""
    node = made_by(value, "activation", function=FORMULAS[function])
    return node.arguments.x if node else None


def is_number(operand: Operand) -> TypeGuard[float]:
    """Whether it is a number that is the same in every run."""
    return isinstance(operand, int | float) and not is_size(operand)


def is_constant(operand: Operand) -> bool:
    return operand is None or is_number(operand) or (isinstance(operand, TracedArray) and operand.constant)


def contents(operand: Operand) -> NDArray[np.generic]:
    """A number or a constant, on the host."""
    if not isinstance(operand, TracedArray):
        return np.asarray(float(operand))
    with changed_mode(lambda _: vars(PLAIN)):  # not traced, profiled or tuned
        return downloaded(evaluate(operand))
