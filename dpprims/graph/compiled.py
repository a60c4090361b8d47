"""`compile`: a Python function of arrays as one replayed program for each look of its arguments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import dpnp
import numpy as np
import optree

from dpprims.core.modes import current_mode
from dpprims.core.operands import not_an_array, signature_of
from dpprims.graph.cache import Entry, GraphCache
from dpprims.graph.explanation import GraphExplanation
from dpprims.graph.traced_array import TracedArray
from dpprims.graph.tracer import Tracer
from dpprims.runtime import fork
from dpprims.runtime.stream import Bindings


def _key_of(caller: str, leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray) or hasattr(leaf, "__dlpack__"):
        raise TypeError(f"{caller}: {not_an_array('an argument', type(leaf))}")
    try:
        hash(leaf)
    except TypeError:
        raise TypeError(
            f"{caller}: an argument that is not an array must be hashable, got {type(leaf).__name__}"
        ) from None
    return type(leaf), repr(leaf) if isinstance(leaf, float) else leaf


def trace(tracer: Tracer, function: Callable[..., Any], leaves: Sequence[Any], structure: Any) -> Callable[..., Any]:
    """Record `function` on (args, kwargs), flattened. Returns what puts arrays back in the shape of its result."""
    given = [tracer.argument(leaf) if isinstance(leaf, dpnp.ndarray) else leaf for leaf in leaves]
    with tracer.active():
        args, kwargs = structure.unflatten(given)
        returned, shape = optree.tree_flatten(function(*args, **kwargs))
        returned = list(map(tracer.value_of, returned))
    tracer.graph.outputs = [each for each in returned if isinstance(each, TracedArray)]
    others = {place: each for place, each in enumerate(returned) if not isinstance(each, TracedArray)}

    def pack(arrays: list[Any]) -> Any:
        for place, each in others.items():
            arrays.insert(place, each)
        return shape.unflatten(arrays)

    return pack


class Compiled:
    """Made by `compile`."""

    def __init__(
        self,
        function: Callable[..., Any],
        freeze: bool = False,
        optimize: bool = True,
        new_tracer: Callable[[], Tracer] = lambda: Tracer("compile"),
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._new_tracer = function, new_tracer
        self._programs = GraphCache(freeze, optimize)

    def _entry(self, args: Any, kwargs: Any) -> tuple[Entry, list[Any], Bindings]:
        fork.check()
        leaves, structure = optree.tree_flatten((args, kwargs))
        arrays, values = [leaf for leaf in leaves if isinstance(leaf, dpnp.ndarray)], dict[int, Any]()
        key: tuple[Any, ...] = structure, *signature_of(tuple(arrays), values)
        if len(arrays) < len(leaves):
            key += tuple(None if isinstance(leaf, dpnp.ndarray) else _key_of("compile", leaf) for leaf in leaves)

        def traced() -> tuple[Tracer, Any]:
            tracer = self._new_tracer()
            return tracer, trace(tracer, self._function, leaves, structure)

        return self._programs.get(key, arrays, traced), arrays, values

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current_mode.get().tracer:
            return self._function(*args, **kwargs)
        entry, arrays, _ = self._entry(args, kwargs)
        return entry.packing(entry.program.run(arrays))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def explain(self, *args: Any, **kwargs: Any) -> GraphExplanation:
        """The kernel and the fusions of each step that a call with these arguments takes. Runs none of them."""
        return GraphExplanation.of(self._entry(args, kwargs)[0].program)


def compile(fn: Callable[..., Any], *, freeze: bool = False, optimize: bool = True) -> Compiled:
    """`fn`, traced once for each look of its arguments, then optimised as a whole and replayed.

    Arrays may be nested in lists, tuples and dicts. Other arguments are part of the look. Changes that are made in
    place to arrays that `fn` captures are seen at every call, unless `freeze` takes snapshots of them at the first,
    which can then be folded and packed. Without `optimize`, each call keeps its own launches.
    """
    if not callable(fn):
        raise TypeError(f"compile: fn must be a function, got {type(fn).__name__}")
    return Compiled(fn, freeze, optimize)
