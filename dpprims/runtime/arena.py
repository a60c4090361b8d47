"""One block of device memory for the temporaries of all the graphs of a function. It grows to fit the largest."""

from typing import Any
from weakref import WeakKeyDictionary

from dpprims.runtime.internals import Memory, memory_slice
from dpprims.runtime.stream import Stream


class Arena:
    """The contents are valid for one run only. The caller holds the stream's lock, so runs cannot overlap."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._block: Memory = None
        self.users: WeakKeyDictionary[Any, None] = WeakKeyDictionary()  # each has `unbind()`, to drop its slices

    @property
    def nbytes(self) -> int:
        return 0 if self._block is None else int(self._block.nbytes)

    def reserve(self, nbytes: int) -> None:
        if self._block is None or nbytes > self.nbytes:
            self._stream.wait()
            for user in list(self.users):
                user.unbind()
            self._block = None  # freed first, so that the old and the new block never exist together
            self._block = self._stream.pool.allocate(nbytes)

    def slice(self, offset: int, nbytes: int) -> Memory:
        return memory_slice(self._block, offset, nbytes)
