"""`value_and_grad` and `stop_gradient`."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import dpnp
import optree

from dpprims.core.modes import current_mode
from dpprims.core.operands import Packed, not_an_array
from dpprims.graph import views
from dpprims.graph.compiled import trace
from dpprims.graph.evaluate import run_nodes
from dpprims.graph.feeds import commits
from dpprims.graph.passes.simplify import remove_dead_nodes
from dpprims.graph.traced_array import TracedArray
from dpprims.graph.tracer import Tracer
from dpprims.runtime.stream import run_atomically
from dpprims.training.backward import backward


def stop_gradient(x: Any) -> Any:
    """`x`, as a constant to the gradient. It may be an array, or lists and dicts of them."""
    tracer = current_mode.get().tracer
    leaves, structure = optree.tree_flatten(x)
    values = map(tracer.value_of, leaves) if tracer else leaves
    return structure.unflatten(
        each.view(views.STOP, None) if isinstance(each, TracedArray) else each for each in values
    )


def check_parameters(caller: str, leaves: Sequence[Any]) -> None:
    for leaf in leaves:
        if hasattr(leaf, "shape") and not isinstance(leaf, dpnp.ndarray | TracedArray | Packed):
            raise TypeError(f"{caller}: {not_an_array('a parameter', type(leaf))}")


def is_learnable(leaf: Any) -> bool:
    """Once its function is traced. What that writes to, such as running statistics, is state."""
    return (
        isinstance(leaf, TracedArray) and leaf.dtype.kind == "f" and not leaf.tensor.packed and not leaf.root.volatile
    )


def value_and_grad(fn: Callable[..., Any], *, has_aux: bool = False) -> Callable[..., Any]:
    """From `fn(params, *args) -> loss` to a function that returns `(loss, grads)`, with `grads` shaped like `params`.

    With `has_aux`, `fn` returns `(loss, aux)` and the result is `((loss, aux), grads)`. An unused parameter gets zeros.
    An entry that `fn` writes to, or that holds no floats, gets None. `fn` is traced at every call: `compile` the result
    to trace once and fuse.
    """
    if not callable(fn):
        raise TypeError(f"value_and_grad: fn must be a function, got {type(fn).__name__}")

    def in_trace(params: Any, *args: Any, **kwargs: Any) -> Any:
        tracer = current_mode.get().tracer
        leaves, structure = optree.tree_flatten(params)
        check_parameters("value_and_grad", leaves)
        # An alias tells a parameter from the same array where it is also used as data.
        own = [
            each.view(views.ALIAS, None) if isinstance(each, TracedArray) else each
            for each in map(tracer.value_of, leaves)
        ]
        result = fn(structure.unflatten(own), *args, **kwargs)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError("value_and_grad: with has_aux, fn must return (loss, aux)")
        learned = list(filter(is_learnable, own))
        found = dict(zip(learned, backward(tracer, result[0] if has_aux else result, learned), strict=True))
        gradients = {x: (x < x).astype(x.dtype) if gradient is None else gradient for x, gradient in found.items()}
        return result, structure.unflatten(gradients[each] if is_learnable(each) else None for each in own)

    @functools.wraps(fn)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        if current_mode.get().tracer:
            return in_trace(*args, **kwargs)
        tracer = Tracer("value_and_grad")
        pack, graph = trace(tracer, in_trace, *optree.tree_flatten((args, kwargs))), tracer.graph
        # Two gradients can be one value, or a view of the seed, but each result must be an array of its own.
        uses = Counter(graph.outputs)
        with tracer.active():
            graph.outputs = [
                each.copy() if each.root is not each or not each.node or uses[each] > 1 else each
                for each in graph.outputs
            ]
        remove_dead_nodes(graph)
        numbers = {scalar: x for feed in tracer.feeds for scalar, x in zip(feed.scalars, feed.read(), strict=True)}
        arrays = run_nodes(graph.nodes, tracer.arguments | numbers, graph.outputs)
        run_atomically(commits(tracer.feeds))
        return pack(arrays)

    return differentiated
