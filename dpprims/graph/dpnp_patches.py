"""dpnp during a trace. It has no hooks, so it is patched while any thread is tracing; other threads see no change.

Writes to dpnp arrays are recorded. Anything that dpnp computed or read during the trace would go stale, so that raises.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import dpnp
import dpnp.random.dpnp_iface_random
import numpy as np

from dpprims.core.modes import current_mode, untraced
from dpprims.core.operands import Symbolic
from dpprims.graph.graph import Recipe
from dpprims.runtime.internals import ARRAY_FROM_NUMPY, OrderManager
from dpprims.selector import DType, ceil_div
from dpprims.selector.sizes import as_index, is_symbolic

Handler = Callable[..., Any]  # takes the tracer, the original function and its arguments
_ARITHMETIC = ("add", "sub", "mul", "truediv", "mod", "pow", "matmul", "and", "or")
_BINARY = [f"__{name}__" for name in (*_ARITHMETIC, "lt", "le", "gt", "ge", "eq", "ne")]
_WRITING = [*(f"__i{name}__" for name in _ARITHMETIC), "__setitem__", "fill"]
_READING = ("__bool__", "__complex__", "__float__", "__index__", "__int__", "asnumpy", "item", "tobytes", "tolist")
_SAMPLING = ("normal", "randint", "uniform")  # RandomState's other methods call these


def _compute(tracer: Any, original: Any, *_: Any) -> Any:
    raise TypeError(
        f"{tracer.caller}: dpnp cannot compute during a trace, as its result would go stale: "
        "use dpprims's functions, such as dp.eltwise, or compute it outside"
    )


def _binary(tracer: Any, original: Any, array: Any, other: Any) -> Any:
    """`array + traced` is left to the traced array's own operator."""
    return NotImplemented if isinstance(other, Symbolic) else _compute(tracer, original)


def _create(tracer: Any, original: Any, *arguments: Any, **options: Any) -> Any:
    """Filling a new array reads nothing on the device."""
    with untraced():
        return original(*arguments, **options)


def _filled(tracer: Any, original: Any, shape: Any, *arguments: Any, **options: Any) -> Any:
    """`zeros` and its kind, of a symbolic shape, broadcast one element."""
    sizes = tuple(shape) if isinstance(shape, list | tuple) else (shape,)
    if not is_symbolic(sizes) or "order" in options or any(size < 0 for size in sizes):
        return original(shape, *arguments, **options)
    return tracer.value_of(original((), *arguments, **options)).broadcast_to(tuple(map(as_index, sizes))).copy()


def _range(tracer: Any, original: Any, *bounds: Any, **options: Any) -> Any:
    if not is_symbolic(bounds) or not all(isinstance(x, int) for x in bounds) or options.keys() - {"dtype"}:
        return original(*bounds, **options)
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    dtype = DType(original(0, **options).dtype.name)
    return tracer.computed((max(ceil_div(stop - start, step), 0),), dtype, Recipe(np.arange, bounds)).copy()


def _write(tracer: Any, original: Any, array: Any, *arguments: Any) -> Any:
    if original.__name__ == "fill" and sys._getframe(2).f_globals["__name__"].endswith("arraycreation"):
        return _create(tracer, original, array, *arguments)  # for zeros_like or ones_like
    result = getattr(tracer.value_of(array), original.__name__)(*arguments)
    return None if result is None else array


def _index(tracer: Any, original: Any, array: Any, key: Any) -> Any:
    """A view at symbolic sizes is part of the graph. dpnp would fix them at their present values."""
    items = key if isinstance(key, tuple) else (key,)
    bounds = tuple((each.start, each.stop) if isinstance(each, slice) else each for each in items)
    return tracer.value_of(array)[key] if is_symbolic(bounds) else original(array, key)


def _read(tracer: Any, original: Any, array: Any, *arguments: Any, **options: Any) -> Any:
    if tracer.is_replayed or tracer.has_written(array):
        raise TypeError(
            f"{tracer.caller}: Python cannot read an array's contents during a trace, as they would go stale: "
            "use the array itself, or pass the number as an argument"
        )
    return original(array, *arguments, **options)


def _sample(tracer: Any, original: Any, *arguments: Any, **options: Any) -> Any:
    if tracer.is_replayed:
        raise TypeError(
            f"{tracer.caller}: dpnp.random cannot be used during a trace, as every call would get the same numbers: "
            "draw them outside and pass them as an argument"
        )
    return original(*arguments, **options)


def _while_tracing(original: Any, handler: Handler) -> Any:
    if isinstance(original, property):
        return property(_while_tracing(original.fget, handler))

    @functools.wraps(original)
    def patched(*arguments: Any, **options: Any) -> Any:
        tracer = current_mode.get().tracer
        return original(*arguments, **options) if tracer is None else handler(tracer, original, *arguments, **options)

    return patched


@functools.cache
def _patches() -> list[tuple[Any, str, Any, Any]]:
    """The owner and name of each attribute, with its original and its patched value."""
    sampling = dpnp.random.dpnp_iface_random
    targets: list[tuple[Any, Sequence[str], Handler]] = [
        (dpnp.ndarray, _BINARY, _binary),
        (dpnp.ndarray, _WRITING, _write),
        (dpnp.ndarray, ["__getitem__"], _index),
        (dpnp.ndarray, _READING, _read),
        (dpnp.random.RandomState, _SAMPLING, _sample),
        (sampling, [name for name in vars(sampling) if name.startswith("dpnp_rng_") or name == "call_origin"], _sample),
        (*ARRAY_FROM_NUMPY, _create),
        (dpnp, ("zeros", "ones", "full"), _filled),
        (dpnp, ["arange"], _range),
        # Every dpnp kernel that reads an array asks for this first. Those that only fill a new array do not.
        (OrderManager, ["submitted_events"], _compute),
    ]
    return [
        (owner, name, vars(owner)[name], _while_tracing(vars(owner)[name], handler))
        for owner, names, handler in targets
        for name in names
    ]


_lock, _traces = threading.RLock(), set[object]()


@contextlib.contextmanager
def patched_dpnp() -> Iterator[None]:
    trace = object()
    try:
        with _lock:
            _traces.add(trace)
            for owner, name, _, patched in _patches():
                setattr(owner, name, patched)
        yield
    finally:
        with _lock:
            _traces.discard(trace)
            for owner, name, original, _ in () if _traces else _patches():
                setattr(owner, name, original)
