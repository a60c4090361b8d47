"""Copies arrays to and from the host, several times as fast as `dpnp.asarray` and `asnumpy`."""

import functools
from typing import Any

import numpy as np

from dpprims.core.operands import Array, array_on
from dpprims.runtime.internals import BorrowedBuffer
from dpprims.runtime.memory import block_size
from dpprims.runtime.stream import Host, Stream
from dpprims.runtime.streams import stream_of
from dpprims.selector import DType, Shape, Tensor
from dpprims.selector.tensor import Slots


@functools.lru_cache(maxsize=1024)
def row_major(shape: Shape, dtype: np.dtype[Any]) -> Tensor:
    return Slots(0).new(shape, DType(dtype.name))


def uploaded(host: Host, stream: Stream, temporary: bool = False) -> Array:
    """A row-major copy on the device. A `temporary` one takes its memory from the pool."""
    memory = stream.pool.take(block_size(host.nbytes)) if temporary else stream.pool.allocate(host.nbytes)
    stream.upload(host, memory)
    return array_on(memory, row_major(host.shape, host.dtype))


def input_binding(host: Host, stream: Stream, may_borrow: bool) -> Any:
    """Return the binding for a NumPy input: the array itself if kernels can read it in place, or else a copy.

    Integers are always copied, because they may be indices that another thread could change after their check.
    """
    if may_borrow and host.dtype.kind == "f" and host.flags.c_contiguous and host.flags.aligned:
        return BorrowedBuffer(host)
    memory = stream.pool.take(block_size(host.nbytes))
    stream.upload(host, memory)
    return memory


def downloaded(array: Array) -> Host:
    """A row-major copy on the host."""
    return stream_of(array.sycl_queue).download(array)
