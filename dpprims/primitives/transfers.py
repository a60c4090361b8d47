"""Arrays to and from the host, several times as fast as `dpnp.asarray` and `asnumpy`."""

from typing import Any

import dpnp
import numpy as np

from dpprims.primitives.operands import Array, array_on
from dpprims.runtime.arena import part_of
from dpprims.runtime.stream import Stream, stream_of
from dpprims.selector.tensor import Slots


def uploaded(host: np.ndarray[Any, Any], stream: Stream, memory: Any = None) -> Array:
    """`memory`, if given, must not be in use."""
    memory = stream.pool.allocate(host.nbytes) if memory is None else memory
    if host.size:
        memory.copy_from_host(np.require(host, requirements=["C", "W"]).reshape(-1).view("uint8"))
    return array_on(memory, Slots(0).new(host.shape, host.dtype.name))


def downloaded(array: Array) -> np.ndarray[Any, Any]:
    """Row-major."""
    view, host = dpnp.asarray(array, order="C").get_array(), np.empty(array.shape, array.dtype)
    stream_of(view.sycl_queue).wait()
    if host.size:
        part_of(view.usm_data, view._element_offset * view.itemsize, host.nbytes).copy_to_host(
            host.reshape(-1).view("uint8")
        )
    return host
