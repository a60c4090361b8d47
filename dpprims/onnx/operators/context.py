"""Moves what an operator is given between the host, where shapes are worked out, and the graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dpprims.core.modes import untraced
from dpprims.graph.constants import ConstantPool
from dpprims.graph.evaluate import evaluate
from dpprims.graph.graph import ancestors
from dpprims.graph.traced_array import TracedArray
from dpprims.graph.tracer import Tracer
from dpprims.runtime.stream import Stream

Host: TypeAlias = np.ndarray[Any, Any]


class Context(NamedTuple):
    tracer: Tracer
    constants: ConstantPool
    stream: Stream
    half: str  # what a cast to float16 gives: float32 where the model's own float16 inputs are widened too


_context = ContextVar[Context]("context")
context = _context.get


@contextmanager
def tracing(new: Context) -> Iterator[None]:
    token = _context.set(new)
    try:
        yield
    finally:
        _context.reset(token)


class ContentsNeeded(Exception):
    """A shape depends on what these inputs hold."""

    def __init__(self, label: str, leaves: list[TracedArray]) -> None:
        super().__init__(f"at {label!r} a shape depends on the contents of a traced value")
        self.label, self.leaves = label, leaves


def on_device(x: Any) -> TracedArray:
    if x is None:
        raise ValueError("an input that it needs is left out")
    return x if isinstance(x, TracedArray) else context().constants.of_host(np.asarray(x), context().stream)


def widened(x: Any, stream: Stream) -> Any:
    """A CPU runs a float16 model in float32, as its kernels would convert each tensor anyway."""
    return x.astype("float32") if stream.device.is_cpu and x is not None and x.dtype == "float16" else x


def on_host(x: Any) -> Host:
    if not isinstance(x, TracedArray):
        return np.asarray(x)
    if not x.constant:
        reached = [x, *(each for node in ancestors([x]) for each in node.inputs)]
        raise ContentsNeeded(context().tracer.label, [each for each in reached if not each.node and not each.constant])
    with untraced():
        return evaluate(x).asnumpy()  # type: ignore[no-any-return]


def operands(*inputs: Any) -> list[Any]:
    """For a broadcasting operation. A single constant becomes a number, unless it has more axes than the arrays."""
    arrays = [x for x in inputs if isinstance(x, TracedArray) or x.size != 1] or [max(inputs, key=np.ndim)]
    rank = max(x.ndim for x in arrays)
    return [on_device(x) if x.ndim > rank or any(x is array for array in arrays) else x.item() for x in inputs]
