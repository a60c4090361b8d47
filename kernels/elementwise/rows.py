"""Runs a program along one row with a CPU's vectors. Shared by the elementwise and the reduction kernels."""

from typing import Any

from dpprims.kernels.language import device_function, inline, misalignment, run, run_several
from dpprims.selector import Constants, Loop

AHEAD = 512  # elements; far enough to hide the latency of memory
STREAM_BYTES = 40 << 20  # work that moves more than this would push its own output out of a last-level cache
STREAM_WIDTH = 512  # shorter rows, unless they are whole vectors, would be mostly unaligned ends


def worth_streaming(loop: Loop) -> bool:
    """Whether to write the first target of a collapsed loop past the caches, which saves reading its old contents."""
    target, width = loop.targets[0], loop.shape[-1]
    fits = target.strides[-1] == 1 and (width >= STREAM_WIDTH or width % 16 == 0) and target not in loop.sources
    return fits and loop.nbytes > STREAM_BYTES


@inline
def _lead_in(c: Constants, row: Any, begin: int) -> Any:
    """The elements before the first that a streaming store can take."""
    return -misalignment(row[c.streamed], (begin,), c.lanes) & (c.lanes - 1) if c.streamed >= 0 else 0


@device_function
def map_row(c: Any, row: Any, given: Any, begin: int, end: int, ahead: int | None) -> None:
    """Run `c.program` from `begin` to `end`, with the `c.lanes`, `c.times` and `c.streamed` of `run_several`."""
    count = min(_lead_in(c, row, begin), end - begin)
    while True:
        if count > 0:
            run(c.program, row, (begin,), given, c.lanes, count, ahead)
            begin += count
        while begin + c.times * c.lanes <= end:
            run_several(c.program, row, begin, given, c.lanes, c.times, ahead, c.streamed)
            begin += c.times * c.lanes
        while c.times > 1 and begin + c.lanes <= end:
            run_several(c.program, row, begin, given, c.lanes, 1, ahead, c.streamed)
            begin += c.lanes
        count = end - begin
        if count == 0:
            break
