"""`compile`: a Python function of arrays as compiled graphs, each of which serves many sizes of its arguments."""

import builtins
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dpnp
import numpy as np

from dpprims.core.modes import at_precision, checked_precision, current_mode
from dpprims.core.operands import identity_of, not_an_array, signature_of
from dpprims.graph import trees
from dpprims.graph.cache import Found, GraphCache, Trace
from dpprims.graph.captures import resolve_written_captures
from dpprims.graph.explanation import GraphExplanation
from dpprims.graph.families import Sizes, SplitSignature, split_geometry
from dpprims.graph.graph import TracedArray
from dpprims.graph.guards import PLAIN_TYPES, Guard, Guards, plain_key
from dpprims.graph.reachable import Reachable
from dpprims.graph.tracer import Tracer
from dpprims.runtime import fork
from dpprims.selector import DType
from dpprims.selector.sizes import is_size, pin_all

_ONLY_ARRAYS = {dpnp.ndarray}


def _key_of(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray) or hasattr(leaf, "__dlpack__"):
        raise TypeError(f"compile: {not_an_array('an argument', type(leaf))}")
    try:
        hash(leaf)
    except TypeError:
        raise TypeError(
            f"compile: an argument that is not an array must be hashable, got {type(leaf).__name__}"
        ) from None
    return plain_key(leaf)


def _distinct_arrays(leaves: Sequence[Any]) -> list[Any]:
    """The inputs of the graph, in order. An array that is passed twice is one input."""
    return [*{id(leaf): leaf for leaf in leaves if isinstance(leaf, dpnp.ndarray)}.values()]


def _split(key: tuple[Any, ...]) -> SplitSignature:
    """The sizes are those of each array, and then each integer argument."""
    structure, others, *signatures = key
    forms, sizes = list[Any](), list[Sizes]()
    for shape, strides, *rest in signatures:
        layout, numbers = split_geometry(shape, strides)
        forms.append((layout, *rest))
        sizes.append(numbers)
    for other in others:
        match other:
            case builtins.int, value:
                forms.append(int)
                sizes.append((value,))
            case _:
                forms.append(other)
    return SplitSignature((structure, *forms), sizes)


def _with_sizes(tracer: Tracer, leaves: Sequence[Any], sizes: Sequence[Sizes]) -> list[Any]:
    """Add the arrays to the trace as its inputs, and return `leaves` with the sizes of `_split` put in."""
    remaining = iter(sizes)
    for array in _distinct_arrays(leaves):
        tracer.argument(array, next(remaining))
    return [next(remaining)[0] if type(leaf) is int else leaf for leaf in leaves]


def trace(
    tracer: Tracer, function: Callable[..., Any], leaves: Sequence[Any], structure: Any
) -> tuple[Callable[[list[Any]], Any], list[Any]]:
    """Record `function` on its flattened (args, kwargs).

    Return a function that makes its nested result from the graph's outputs followed by the symbolic sizes that it
    returns, and those sizes.
    """
    given = [tracer.argument(leaf) if isinstance(leaf, dpnp.ndarray) else leaf for leaf in leaves]
    args, kwargs = structure.unflatten(given)
    with tracer.active(), trees.unchanged(tracer.caller, (args, kwargs)):
        try:
            result = function(*args, **kwargs)
        except (TypeError, AttributeError) as error:
            if TracedArray.__name__ not in str(error) or "dp.activation" in str(error):
                raise
            raise TypeError(
                f"{tracer.caller}: dpnp and NumPy cannot take a traced array, which has only some of an array's "
                f"methods: use dpprims's functions, such as dp.activation(x, 'sqrt') or dp.eltwise ({error})"
            ) from error
        returned, nesting = trees.flatten(result)
        returned = list(map(tracer.value_of, returned))
    tracer.graph.outputs = [each for each in returned if isinstance(each, TracedArray)]
    numbers = [each for each in returned if is_size(each)]
    others = [each for each in returned if not isinstance(each, TracedArray) and not is_size(each)]
    if not all(isinstance(each, PLAIN_TYPES) for each in others):
        pin_all()  # an object of another kind may hold a size, which would keep its traced value
    kinds = [0 if isinstance(each, TracedArray) else 1 if is_size(each) else 2 for each in returned]
    count = len(tracer.graph.outputs)

    def nest(values: list[Any]) -> Any:
        sources = iter(values), iter(values[count:]), iter(others)
        return nesting.unflatten([next(sources[kind]) for kind in kinds])

    return operator.itemgetter(0) if isinstance(result, TracedArray) else nest, numbers


def _undo_stores_of_traced_arrays(guards: Sequence[Guard]) -> list[str]:
    """Restore each variable that now holds a traced array, and name those for which that loses a new value."""
    lost = []
    for guard in guards:
        if guard.write and isinstance(traced := guard.current(), TracedArray):
            guard.write(guard.value)
            is_captured = traced.array is not None and isinstance(guard.value, dpnp.ndarray)
            lost += [] if is_captured and identity_of(traced.array) == identity_of(guard.value) else [guard.name]
    return lost


class Compiled:
    """Made by `compile`. If `function` is a wrapper of ours, `reads` names the user's code and data to guard."""

    def __init__(
        self,
        function: Callable[..., Any],
        freeze: bool = False,
        optimize: bool = True,
        new_tracer: Callable[[], Tracer] = lambda: Tracer("compile"),
        reads: Mapping[str, Any] | None = None,
        precision: DType | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._new_tracer = at_precision(precision)(function) if precision else function, new_tracer
        self._reads = {getattr(function, "__name__", "fn"): function} if reads is None else reads
        self._graphs = GraphCache(freeze, optimize)

    def _find(self, args: Any, kwargs: Any) -> tuple[Found, Sequence[Any]]:
        """The graph for these arguments, and its inputs."""
        if fork.device_is_lost:
            fork.check()
        others: tuple[Any, ...]
        if not kwargs and set(map(type, args)) == _ONLY_ARRAYS and len(set(map(id, args))) == len(args):
            arrays, structure, others = args, None, ()  # the usual call, which needs no flattening
        else:
            leaves, structure = trees.flatten((args, kwargs))
            arrays = _distinct_arrays(leaves)
            numbers = {id(array): number for number, array in enumerate(arrays)}
            others = tuple(numbers[id(leaf)] if id(leaf) in numbers else _key_of(leaf) for leaf in leaves)
        key = structure, others, *signature_of(arrays, {})
        split, trace = functools.partial(_split, key), functools.partial(self._trace, args, kwargs)
        return self._graphs.get(key, arrays, split, trace), arrays

    def _trace(self, args: Any, kwargs: Any, sizes: Sequence[Sizes]) -> Trace:
        leaves, structure = trees.flatten((args, kwargs))
        objects = (leaf for leaf in leaves if not isinstance(leaf, dpnp.ndarray))
        roots = {**self._reads, **{f"<{type(each).__name__} argument {n}>": each for n, each in enumerate(objects)}}
        tracer, before = self._new_tracer(), Reachable(roots)
        try:
            nest, numbers = trace(tracer, self._function, _with_sizes(tracer, leaves, sizes), structure)
        finally:
            lost = _undo_stores_of_traced_arrays(before.guards + before.counters)
        if lost:
            raise TypeError(
                f"{tracer.caller}: the function stores an array in {lost[0]}, which a compiled function cannot repeat: "
                "update the array in place, as in `x[...] = new`, or return the new one"
            )
        # A function that changes what it reads, or draws random numbers, does something else at its next call.
        changed = [each.name for each in before.guards if not each.holds()] + before.iterators
        changed += [each.name for each in before.random_states if not each.holds()]
        after = Reachable(roots)
        resolve_written_captures(tracer, after.arrays)
        return Trace(tracer, nest, Guards(after.guards), changed, numbers)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current_mode.get().tracer:
            return self._function(*args, **kwargs)
        (entry, sizing), arrays = self._find(args, kwargs)
        return entry.nest([*entry.graph.run(arrays, sizing), *sizing.numbers])

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def explain(self, *args: Any, **kwargs: Any) -> GraphExplanation:
        """The kernel and the fusions of each step that a call with these arguments takes. Runs none of them."""
        (entry, sizing), _ = self._find(args, kwargs)
        return GraphExplanation.of(entry.graph, sizing)


def compile(
    fn: Callable[..., Any], *, freeze: bool = False, optimize: bool = True, precision: str | None = None
) -> Compiled:
    """`fn`, traced, then optimised as a whole and replayed. Sizes and integers that change become symbolic.

    Arrays may be nested in lists, tuples and dicts. Other arguments are part of the signature. `fn` is traced again
    when a variable or attribute that it reads has been rebound. Changes in place to the arrays that it captures are
    seen at every call, unless `freeze` takes snapshots of them at the first, which can then be folded and packed.
    Without `optimize`, each primitive keeps its own launches. `precision` is as `dp.precision` around `fn`.
    """
    if not callable(fn):
        raise TypeError(f"compile: fn must be a function, got {type(fn).__name__}")
    return Compiled(fn, freeze, optimize, precision=checked_precision("compile", precision))
