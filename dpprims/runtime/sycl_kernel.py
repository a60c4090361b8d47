"""One launch in the form that dpctl submits."""

import ctypes
import functools
from typing import Any, NamedTuple

import dpctl
import numpy as np
from dpctl.memory import MemoryUSMDevice
from dpnp.tensor import usm_ndarray

from dpprims.kernels.chain import ITEMS
from dpprims.kernels.language.arguments import Arguments, Source
from dpprims.runtime.internals import Memory, element_offset, memory_slice
from dpprims.runtime.memory import Lease
from dpprims.runtime.stream import Bindings, Stream
from dpprims.runtime.tables import WORD, Tables
from dpprims.selector import DType, Launch
from dpprims.selector.sizes import pin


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


class DeviceTables:
    """A copy of `Tables` in device memory."""

    def __init__(self, tables: Tables, stream: Stream) -> None:
        self.host, self._stream = tables, stream
        self._memory = MemoryUSMDevice(max(tables.words.nbytes, 1), queue=stream.queue)
        if tables.words.size:
            self._memory.copy_from_host(tables.words.view("uint8"))

    def table(self, number: int) -> Memory:
        start = WORD * self.host.starts[number]
        return memory_slice(self._memory, start, self._memory.nbytes - start)

    def update(self) -> None:
        """Copy the tables again, once the launches that read them have finished."""
        self._stream.upload(self.host.words, self._memory)


class SyclKernel:
    """Launch `number` of `tables`, with its kernel built."""

    def __init__(self, number: int, tables: DeviceTables, launch: Launch, arguments: Arguments, stream: Stream) -> None:
        self._kernel, self._sources, self._table = stream.kernel(arguments.key), arguments.sources, tables.table(number)
        self._row, self._group_size = tables.host.rows[number], pin(launch.dispatch.group_size)
        self.resize()
        self.bind({})

    def resize(self) -> None:
        self._sizes = [int(self._row[ITEMS]) * self._group_size], [self._group_size]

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
