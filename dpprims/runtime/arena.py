"""One block of device memory that all the programs of a function share. It grows to the largest of them."""

from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from dpctl.memory import MemoryUSMDevice, MemoryUSMHost, as_usm_memory

from dpprims.runtime.stream import Stream


def part_of(block: Any, offset: int, nbytes: int) -> Any:
    interface = block.__sycl_usm_array_interface__ | {"offset": offset, "shape": (max(nbytes, 1),)}
    return as_usm_memory(SimpleNamespace(__sycl_usm_array_interface__=interface, block=block))


class Arena:
    """Nothing in it outlives a run, and runs are ordered by the stream's lock, which the caller holds.

    On a CPU it is host memory, which is as fast there, and which Python reads and writes without the driver.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._block: Any = None
        self.bound: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # whatever holds addresses in the block

    @property
    def nbytes(self) -> int:
        return 0 if self._block is None else int(self._block.nbytes)

    def reserve(self, nbytes: int) -> None:
        if self._block is None or nbytes > self.nbytes:
            self._stream.wait()
            self.bound.clear()
            self._block = None  # first, so that the two never exist together
            self._block = self._stream.pool.allocate(nbytes, MemoryUSMHost if self._stream.is_cpu else MemoryUSMDevice)

    def part(self, offset: int, nbytes: int) -> Any:
        return part_of(self._block, offset, nbytes)
