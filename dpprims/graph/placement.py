"""Places buffers with known lifetimes in one block of memory, so that no two that are alive together overlap.

The largest buffer goes first, and each takes the lowest offset that is free for its whole lifetime. A segment tree over
time finds the memory that is taken then without looking at every other buffer.
"""

import heapq
import itertools
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

# After this many occupied ranges, the search for a gap stops and places the buffer above all of them. That bounds the
# time for each buffer. Adjacent buffers count as one range, so real networks stay well below the limit.
MAX_PROBES = 128


@dataclass(eq=False)
class Buffer:
    nbytes: int
    first: int  # the first step that uses it
    last: int  # the last one
    offset: int = 0


class _Ranges:
    """A set of bytes, as sorted ranges that neither overlap nor touch."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self.ends: list[int] = []

    def add(self, start: int, end: int) -> None:
        low, high = bisect_left(self.ends, start), bisect_right(self.starts, end)
        if low < high:
            start, end = min(start, self.starts[low]), max(end, self.ends[high - 1])
        self.starts[low:high], self.ends[low:high] = [start], [end]


def _covering_nodes(low: int, high: int) -> Iterator[int]:
    """Yield the fewest nodes that cover the leaves from `low` to `high`. Node n has the children 2n and 2n + 1."""
    while low <= high:
        if low % 2:
            yield low
        if not high % 2:
            yield high
        low, high = (low + 1) // 2, (high - 1) // 2


def _lowest_gap(taken: Sequence[_Ranges], nbytes: int) -> int:
    """Return the lowest offset at which `nbytes` fit between the `taken` ranges, or else the end of the highest."""
    offset, ranges = 0, heapq.merge(*(zip(each.starts, each.ends, strict=True) for each in taken))
    for start, end in itertools.islice(ranges, MAX_PROBES):
        if offset + nbytes <= start:
            return offset
        offset = max(offset, end)
    return max((each.ends[-1] for each in taken), default=0)


def place(buffers: Sequence[Buffer]) -> int:
    """Set the offset of each buffer, and return the size of the block."""
    first_leaf = 1 << max((buffer.last for buffer in buffers), default=0).bit_length()
    # For each node, the memory that is taken during all of its span of time, and during any part of it.
    always, sometimes = defaultdict[int, _Ranges](_Ranges), defaultdict[int, _Ranges](_Ranges)
    for buffer in sorted(buffers, key=lambda buffer: -buffer.nbytes):
        leaves = first_leaf + buffer.first, first_leaf + buffer.last
        covering = set(_covering_nodes(*leaves))
        ancestors = {leaf >> level for leaf in leaves for level in range(1, first_leaf.bit_length())}
        # A buffer that is alive at the same time is recorded in a covering node, or spans the whole of an ancestor.
        taken = [sometimes[node] for node in covering if node in sometimes]
        taken += [always[node] for node in ancestors if node in always]
        buffer.offset = _lowest_gap(taken, buffer.nbytes)
        for ranges in [*(always[node] for node in covering), *(sometimes[node] for node in covering | ancestors)]:
            ranges.add(buffer.offset, buffer.offset + buffer.nbytes)
    return max((buffer.offset + buffer.nbytes for buffer in buffers), default=0)
