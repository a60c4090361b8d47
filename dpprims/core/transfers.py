"""Arrays to and from the host, several times as fast as `dpnp.asarray` and `asnumpy`."""

import functools
from typing import Any, NamedTuple

import dpnp
import numpy as np

from dpprims.core.operands import Array, array_on
from dpprims.runtime.arena import Arena, part_of
from dpprims.runtime.stream import Stream, stream_of
from dpprims.selector import DType, Shape, Tensor
from dpprims.selector.tensor import Slots


def _send(host: np.ndarray[Any, Any], memory: Any) -> None:
    if host.size:
        memory.copy_from_host(np.require(host, requirements=["C", "W"]).reshape(-1).view("uint8"))


@functools.lru_cache(maxsize=1024)
def row_major(shape: Shape, dtype: np.dtype[Any]) -> Tensor:
    return Slots(0).new(shape, DType(dtype.name))


def uploaded(host: np.ndarray[Any, Any], stream: Stream, memory: Any = None) -> Array:
    """`memory`, if given, must not be in use."""
    memory = stream.pool.allocate(host.nbytes) if memory is None else memory
    _send(host, memory)
    return array_on(memory, row_major(host.shape, host.dtype))


class BorrowedBuffer(NamedTuple):
    """NumPy's memory, for a CPU's chain to read where it lies."""

    array: np.ndarray[Any, Any]

    @property
    def _pointer(self) -> int:  # as dpctl names it
        return self.array.ctypes.data


def can_borrow(x: Any) -> bool:
    """Integers are always copied: they may be indices, which no other thread may change once they are checked."""
    return isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.flags.c_contiguous and x.ctypes.data % 16 == 0


class Staging:
    """`uploaded`, always into the same memory. The caller holds the stream's lock until it has submitted its work."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._arena = stream, Arena(stream)
        self._array: Any = None

    def __call__(self, host: np.ndarray[Any, Any]) -> Array:
        self._stream.wait()
        if self._array is None or (self._array.shape, self._array.dtype) != (host.shape, host.dtype):
            self._array = None
            self._arena.reserve(host.nbytes)
            self._array = array_on(self._arena.part(0, host.nbytes), row_major(host.shape, host.dtype))
        memory = self._array.get_array().usm_data
        if self._stream.is_cpu:
            np.ndarray(host.shape, host.dtype, memory)[...] = host
        else:
            _send(host, memory)
        return self._array


def downloaded(array: Array) -> np.ndarray[Any, Any]:
    """Row-major."""
    view, host = dpnp.asarray(array, order="C").get_array(), np.empty(array.shape, array.dtype)
    stream_of(view.sycl_queue).wait()
    if host.size:
        part_of(view.usm_data, view._element_offset * view.itemsize, host.nbytes).copy_to_host(
            host.reshape(-1).view("uint8")
        )
    return host
