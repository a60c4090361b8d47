"""`value_and_grad` and `stop_gradient`."""

import contextvars
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import dpnp

from dpprims.core.modes import current_mode
from dpprims.core.operands import Packed, not_an_array
from dpprims.graph import trees, views
from dpprims.graph.compiled import trace
from dpprims.graph.evaluate import run_nodes
from dpprims.graph.feeds import commits
from dpprims.graph.functional import functionalise
from dpprims.graph.graph import TracedArray
from dpprims.graph.passes.post_ops import restore_post_ops
from dpprims.graph.passes.simplify import remove_dead_nodes
from dpprims.graph.tracer import Tracer
from dpprims.runtime.stream import run_atomically
from dpprims.training.backward import backward


def stop_gradient(x: Any) -> Any:
    """`x`, as a constant to the gradient. It may be an array, or lists and dicts of them."""
    tracer = current_mode.get().tracer
    leaves, structure = trees.flatten(x)
    values = map(tracer.value_of, leaves) if tracer else leaves
    return structure.unflatten(
        each.view(views.STOP, None) if isinstance(each, TracedArray) else each for each in values
    )


def check_parameters(caller: str, leaves: Sequence[Any]) -> None:
    for leaf in leaves:
        if hasattr(leaf, "shape") and not isinstance(leaf, dpnp.ndarray | TracedArray | Packed):
            raise TypeError(f"{caller}: {not_an_array('a parameter', type(leaf))}")


def is_learnable(leaf: Any) -> bool:
    """Whether a parameter gets a gradient. Ask after tracing: what the function writes to is state instead."""
    return (
        isinstance(leaf, TracedArray) and leaf.dtype.kind == "f" and not leaf.tensor.packed and not leaf.root.volatile
    )


def _stand_in(parameter: Any) -> Any:
    """Return a distinct value for a parameter, so that uses of the same array as data get no gradient.

    One that was written earlier in the trace is copied, so that only a write by the function itself makes it state.
    """
    if not isinstance(parameter, TracedArray):
        return parameter
    return parameter.copy() if parameter.root.volatile else parameter.view(views.ALIAS, None)


def value_and_grad(fn: Callable[..., Any], *, has_aux: bool = False) -> Callable[..., Any]:
    """From `fn(params, *args) -> loss` to a function that returns `(loss, grads)`, with `grads` shaped like `params`.

    With `has_aux`, `fn` returns `(loss, aux)` and the result is `((loss, aux), grads)`. An unused parameter gets zeros.
    An entry that `fn` writes to, or that holds no floats, gets None. `fn` is traced at every call: `compile` the result
    to trace once and fuse.
    """
    if not callable(fn):
        raise TypeError(f"value_and_grad: fn must be a function, got {type(fn).__name__}")

    def in_trace(params: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        tracer = current_mode.get().tracer
        leaves, structure = trees.flatten(params)
        check_parameters("value_and_grad", leaves)
        given = list(map(tracer.value_of, leaves))
        stand_ins = list(map(_stand_in, given))
        with trees.unchanged("value_and_grad", tree := structure.unflatten(stand_ins)):
            result = fn(tree, *args, **kwargs)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError("value_and_grad: with has_aux, fn must return (loss, aux)")
        learned = list(filter(is_learnable, stand_ins))
        found = dict(zip(learned, backward(tracer, result[0] if has_aux else result, learned), strict=True))
        for parameter, stand_in in zip(given, stand_ins, strict=True):
            if isinstance(stand_in, TracedArray) and stand_in.volatile:  # a copy that `fn` has written to
                parameter[...] = stand_in
        # An unused parameter gets zeros, which x < x gives even where x is NaN.
        gradients = {x: (x < x).astype(x.dtype) if gradient is None else gradient for x, gradient in found.items()}
        return result, structure.unflatten(gradients[each] if is_learnable(each) else None for each in stand_ins)

    def eagerly(args: Any, kwargs: Any) -> Any:
        tracer = Tracer("value_and_grad", is_replayed=False)
        (nest, _), graph = trace(tracer, in_trace, *trees.flatten((args, kwargs))), tracer.graph
        graph.outputs = functionalise(tracer, graph.outputs, keeps_writes=False)
        uses = Counter(graph.outputs)
        with tracer.active():
            graph.outputs = [
                each.copy() if each.root is not each or not each.node or uses[each] > 1 else each
                for each in graph.outputs
            ]
        restore_post_ops(graph)
        remove_dead_nodes(graph)
        numbers = {scalar: x for feed in tracer.feeds for scalar, x in zip(feed.scalars, feed.read(), strict=True)}
        arrays = run_nodes(graph.nodes, tracer.arguments | numbers, graph.outputs)
        run_atomically(commits(tracer.feeds))
        return nest(arrays)

    # Two gradients can be one value, or a view of the seed, but each result must be an array of its own.
    @functools.wraps(fn)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        if not current_mode.get().tracer:
            # The copy of the context is thrown away, so a Ctrl-C cannot leave this thread in a tracing mode.
            return contextvars.copy_context().run(eagerly, args, kwargs)
        result, gradients = in_trace(*args, **kwargs)
        leaves, structure = trees.flatten(gradients)
        return result, structure.unflatten(each.copy() for each in leaves)

    return differentiated
