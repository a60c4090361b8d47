"""A pool of device memory, so that a fresh result does not pay for page faults.

A block goes back to the pool as soon as Python drops its last array, although queued work may still be reading it.
That is safe because a pool serves one queue, whose next launch waits for everything before it.
"""

import ctypes
import mmap
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import dpctl
import dpnp.memory
from dpctl.memory import MemoryUSMDevice, USMAllocationError

HUGE_PAGE = 2 << 20
LARGE = 256 << 10
SMALL_BLOCKS_KEPT = 64  # of each size
IDLE_SHARE = 16  # large idle blocks may hold one part in this many of the device's memory

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def block_size(nbytes: int) -> int:
    """Four sizes to each doubling, so that near sizes share blocks."""
    step = max(1 << max(nbytes.bit_length() - 3, 0), 256)
    return max(-(-nbytes // step), 1) * step


class Lease(dpnp.memory.MemoryUSMDevice):  # type: ignore[misc]
    """A pool's block as arrays see it. For `array.data`, dpnp makes a lease of the lease, which has no pool."""

    pool: "Pool | None" = None

    def __init__(self, block: Any) -> None:
        self.block = block

    def __del__(self) -> None:
        if self.pool is not None:
            self.pool.give_back(self.block)


class Pool:
    """Needs no lock: blocks change hands by single list operations, also when the collector interrupts."""

    def __init__(self, queue: dpctl.SyclQueue) -> None:
        self._queue = queue
        self._idle: defaultdict[int, list[Any]] = defaultdict(list)
        self._idle_limit = queue.sycl_device.global_mem_size // IDLE_SHARE

    def take(self, size: int) -> Any:
        """The most recently used block of `size`, which comes from `block_size`."""
        try:
            return self._idle[size].pop()
        except IndexError:
            return self._take_near(size) if size >= LARGE else self.allocate(size)

    def _take_near(self, size: int) -> Any:
        """One of up to twice the size will do, and a new one replaces a smaller. So changing batches leave few idle."""
        sizes = sorted(self._idle.copy())
        for larger in (each for each in sizes if size < each <= 2 * size):
            with suppress(IndexError):
                return self._idle[larger].pop()
        for smaller in (each for each in sizes if size <= 2 * each < 2 * size):
            del self._idle[smaller][:1]
        return self.allocate(size)

    def lease(self, block: Any) -> Lease:
        lease = Lease(block)
        lease.pool = self
        return lease

    def give_back(self, block: Any) -> None:
        size = block.nbytes
        idle = self._idle[size]
        if size < LARGE:
            if len(idle) < SMALL_BLOCKS_KEPT:
                idle.append(block)
        elif size <= self._idle_limit:
            if size + sum(each * len(blocks) for each, blocks in self._idle.copy().items()) > self._idle_limit:
                self.clear()
            idle.append(block)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """For work that is done once: the idle blocks that it adds are let go afterwards."""
        before = {size: len(blocks) for size, blocks in self._idle.copy().items()}
        yield
        for size, blocks in self._idle.copy().items():
            del blocks[before.get(size, 0) :]

    def clear(self) -> None:
        for blocks in self._idle.copy().values():
            blocks.clear()

    def allocate(self, size: int, kind: Any = MemoryUSMDevice) -> Any:
        """A block that will not come back."""
        device = self._queue.sycl_device
        if size > device.max_mem_alloc_size:
            raise MemoryError(
                f"{size} bytes are asked for, but {device.name} allocates {device.max_mem_alloc_size} at most"
            )
        try:
            block = kind(max(size, 1), queue=self._queue)
        except USMAllocationError as error:
            if not any(self._idle.values()):
                raise MemoryError(f"{device.name} has no room for {size} more bytes") from error
            self.clear()
            return self.allocate(size, kind)
        if device.is_cpu and size >= HUGE_PAGE:
            start = block._pointer - block._pointer % mmap.PAGESIZE
            _madvise(start, size, mmap.MADV_HUGEPAGE)
        return block
