"""The two places where a model's tensor can be during tracing, and the conversions between them.

Shapes and small constants are NumPy arrays on the host, so shape arithmetic needs no kernel. A `SizeArray` stands in
for one that holds symbolic sizes. Every other tensor is a traced array in the graph.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from dpprims.core.modes import current_mode, untraced
from dpprims.frontend.size_arrays import SizeArray, elements
from dpprims.graph.constants import ConstantPool
from dpprims.graph.evaluate import evaluate
from dpprims.graph.graph import Recipe, TracedArray
from dpprims.graph.tracer import Tracer
from dpprims.runtime.stream import Stream
from dpprims.selector import DType, Shape
from dpprims.selector.sizes import is_symbolic, pin

HostArray: TypeAlias = np.ndarray[Any, Any]
AnyArray: TypeAlias = TracedArray | HostArray | SizeArray

MAX_HOST_ELEMENTS = 16  # the longest list that describes shapes: the padding of an array with eight axes


class _Destination(NamedTuple):
    constants: ConstantPool
    stream: Stream


_destination = ContextVar[_Destination]("destination")


@contextmanager
def uploading_to(constants: ConstantPool, stream: Stream) -> Iterator[None]:
    """Within this block, `on_device` makes constants in this pool and on this stream."""
    token = _destination.set(_Destination(constants, stream))
    try:
        yield
    finally:
        _destination.reset(token)


def on_device(x: AnyArray | np.generic) -> TracedArray:
    """`x` as a value of the graph. A host array becomes a constant."""
    if isinstance(x, TracedArray):
        return x
    if isinstance(x, SizeArray):
        return computed(x.shape, x.dtype, np.array, elements(x))  # type: ignore[return-value]
    constants, stream = _destination.get()
    return constants.of_host(np.asarray(x), stream)


def computed(shape: Shape, dtype: DTypeLike, function: Callable[..., Any], *arguments: Any) -> TracedArray | HostArray:
    """`function(*arguments)` as an array of this shape and type. With symbolic sizes, it runs for each new shape."""
    if not is_symbolic((shape, arguments)):
        return np.asarray(function(*arguments), dtype).reshape(shape)
    tracer: Tracer = current_mode.get().tracer
    return tracer.computed(shape, DType(np.dtype(dtype).name), Recipe(function, arguments))


def is_constant(x: AnyArray) -> bool:
    return x.constant if isinstance(x, TracedArray) else not isinstance(x, SizeArray)


def on_host(x: AnyArray) -> HostArray:
    """The contents of a constant. One that is in the graph is computed now."""
    if not isinstance(x, TracedArray):
        return np.asarray(x)
    if x.recipe:
        return np.asarray(x.recipe.function(*pin(x.recipe.arguments)), x.dtype).reshape(pin(x.shape))
    if not x.constant:
        raise TypeError("a shape depends on the contents of a traced value: pass that input as a NumPy array")
    with untraced():
        return np.asarray(evaluate(x).asnumpy())


def fit_on_host(*arrays: AnyArray) -> bool:
    """Whether these are all small host arrays, so that an operation on them is shape arithmetic."""
    return all(not isinstance(x, TracedArray) and x.size <= MAX_HOST_ELEMENTS for x in arrays)
