"""A pool of device memory, so that a new result does not pay for page faults.

A block is reused as soon as Python has dropped its last array, although queued work may still be reading it. That is
safe because a pool serves one queue, whose next launch waits for everything before it.

The pool finds idle blocks by their reference counts. A finaliser would be slower, and would swallow a Ctrl-C.
"""

import ctypes
import mmap
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import dpctl
import dpnp.memory
from dpctl.memory import MemoryUSMDevice, USMAllocationError

from dpprims.runtime.internals import Memory, address_of

HUGE_PAGE = 2 << 20
LARGE = 256 << 10  # bytes from which a block counts towards the pool's limit
BLOCKS_PER_SIZE = 64
MEMORY_SHARE = 16  # the pool's large blocks take at most one part in this many of the device's memory

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def block_size(nbytes: int) -> int:
    """Round up to a size class. There are four per power of two, so that similar sizes share blocks."""
    step = max(1 << max(nbytes.bit_length() - 3, 0), 256)
    return max(-(-nbytes // step), 1) * step


class Lease(dpnp.memory.MemoryUSMDevice):  # type: ignore[misc]
    """A pool's block as arrays see it. The block is in use while anything but the pool refers to its lease.

    For `array.data`, dpnp wraps a lease in another one, which must keep the first alive.
    """

    def __init__(self, block: Memory) -> None:
        self.block = block


def _references_when_idle() -> int:
    """Measure the reference count that `Pool._idle` sees for a lease that only the pool's list holds."""
    for lease in [object()]:
        count = sys.getrefcount(lease)
    return count


_IDLE = _references_when_idle()


class Pool:
    """The pool needs no lock: a thread refers to a lease while it reads the count, so no other thread sees it idle."""

    def __init__(self, queue: dpctl.SyclQueue) -> None:
        self._queue, self._device = queue, queue.sycl_device
        self._leases: defaultdict[int, list[Lease]] = defaultdict(list)  # by size, whether idle or in use
        self._limit = self._device.global_mem_size // MEMORY_SHARE

    def take(self, size: int) -> Lease:
        """A block of at least `size` bytes, which comes from `block_size`."""
        return self._idle(size) or self._take_another(size)

    def _idle(self, size: int) -> Lease | None:
        for lease in self._leases[size]:
            if sys.getrefcount(lease) == _IDLE:
                return lease
        return None

    def _take_another(self, size: int) -> Lease:
        if size >= LARGE:
            # Reuse an idle block of up to twice the size. Failing that, drop idle ones that are a little too small, so
            # that blocks do not pile up when shapes keep changing.
            sizes = sorted(self._leases)
            for other in sizes:
                if size < other <= 2 * size and (larger := self._idle(other)):
                    return larger
            for other in sizes:
                if size <= 2 * other < 2 * size and (smaller := self._idle(other)):
                    self._leases[other] = [each for each in self._leases[other] if each is not smaller]
            smaller = None  # this reference would keep a dropped block allocated
            self._make_room(size)
        lease = Lease(self.allocate(size))
        if size <= self._limit:
            self._leases[size] = [*self._leases[size][1 - BLOCKS_PER_SIZE :], lease]
        return lease

    def _make_room(self, size: int) -> None:
        """Empty the pool if `size` more bytes would exceed its limit. Blocks in use are freed with their last array."""
        held = sum(each * len(leases) for each, leases in self._leases.copy().items() if each >= LARGE)
        if size <= self._limit < held + size:
            self.clear()

    @contextmanager
    def without_growth(self) -> Iterator[None]:
        """For work that is done only once: the pool does not keep the blocks that it allocates."""
        before = {id(lease) for leases in self._leases.copy().values() for lease in leases}
        yield
        for size, leases in self._leases.copy().items():
            self._leases[size] = [lease for lease in leases if id(lease) in before]

    def holds(self, memory: Memory) -> bool:
        return any(lease is memory for lease in self._leases.get(memory.nbytes, ()))

    def clear(self) -> None:
        self._leases.clear()

    def allocate(self, size: int) -> Memory:
        """A block that does not belong to the pool."""
        device = self._device
        if size > device.max_mem_alloc_size:
            raise MemoryError(
                f"{size} bytes are asked for, but {device.name} allocates {device.max_mem_alloc_size} at most"
            )
        try:
            return MemoryUSMDevice(max(size, 1), queue=self._queue)
        except USMAllocationError as error:
            if not any(self._leases.copy().values()):
                raise MemoryError(f"{device.name} has no room for {size} more bytes") from error
            self.clear()
            return self.allocate(size)


class HugePagePool(Pool):
    """For host memory, where huge pages save page faults and TLB misses."""

    def allocate(self, size: int) -> Memory:
        block = super().allocate(size)
        if size >= HUGE_PAGE:
            start = address_of(block)
            _madvise(start - start % mmap.PAGESIZE, size, mmap.MADV_HUGEPAGE)
        return block
