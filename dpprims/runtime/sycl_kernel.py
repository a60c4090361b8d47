"""One launch in the form that dpctl submits."""

import array
import ctypes
import functools
from typing import Any, NamedTuple

import dpctl
import numpy as np
from dpctl.memory import MemoryUSMDevice
from dpnp.tensor import usm_ndarray

from dpprims.kernels.language.arguments import Arguments, Source
from dpprims.runtime.internals import element_offset
from dpprims.runtime.memory import Lease
from dpprims.runtime.stream import Bindings, Stream
from dpprims.selector import DType, Launch


class Submission(NamedTuple):
    """The leading arguments of `SyclQueue.submit_async`."""

    kernel: dpctl.program.SyclKernel
    arguments: list[Any]
    global_size: list[int]
    local_size: list[int]


@functools.cache
def c_type(dtype: DType) -> Any:
    return np.ctypeslib.as_ctypes_type(dtype.value)


def _argument(source: Source, bound: Any) -> Any:
    """Convert a binding to the exact type that the kernel takes.

    dpctl checks no argument: one of the wrong type is reinterpreted, and a missing one keeps its last value.
    """
    if source.kind == "number":
        return c_type(source.dtype)(bound)
    if source.kind == "offset":
        return ctypes.c_int64(element_offset(bound) if isinstance(bound, usm_ndarray) else 0)
    memory = bound.usm_data if isinstance(bound, usm_ndarray) else bound
    # Holding the lease of a queued launch's memory would keep the pool from using it for the next result.
    return memory.block if type(memory) is Lease else memory


class SyclKernel:
    """A built kernel with its table of integers on the device."""

    def __init__(self, launch: Launch, arguments: Arguments, stream: Stream) -> None:
        self._kernel, self._sources, dispatch = stream.kernel(arguments.key), arguments.sources, launch.dispatch
        self._sizes = [dispatch.groups * dispatch.group_size], [dispatch.group_size]
        table = bytearray(array.array("q", arguments.table or [0]))
        self._table = MemoryUSMDevice(len(table), queue=stream.queue)
        self._table.copy_from_host(table)
        self.bind({})

    def bind(self, constant: Bindings) -> None:
        self._arguments, self._unbound = [self._table], list[tuple[int, Source]]()
        for place, source in enumerate(self._sources, 1):
            if source.kind == "local":
                self._arguments.append(dpctl.LocalAccessor(f"u{source.dtype.nbytes()}", (source.slot,)))
            elif source.slot in constant:
                self._arguments.append(_argument(source, constant[source.slot]))
            else:
                self._arguments.append(None)
                self._unbound.append((place, source))

    def submission(self, bindings: Bindings) -> Submission:
        arguments = self._arguments.copy()
        for place, source in self._unbound:
            arguments[place] = _argument(source, bindings[source.slot])
        return Submission(self._kernel, arguments, *self._sizes)
