"""Runs a program along one row with a CPU's vectors. Shared by the elementwise and the reduction kernels."""

from typing import Any

from dpprims.kernels.language import device_function, inline, misalignment, run
from dpprims.selector import Constants, Loop

STREAM_BYTES = 24 << 20  # work that moves more than this would push its own output out of a last-level cache
STREAM_WIDTH = 512  # shorter rows would spend too much of their time on unaligned ends


def worth_streaming(loop: Loop) -> bool:
    """Whether to write the first target of a collapsed loop past the caches, which saves reading its old contents."""
    target = loop.targets[0]
    fits = target.strides[-1] == 1 and loop.shape[-1] >= STREAM_WIDTH and target not in loop.sources
    return fits and loop.nbytes > STREAM_BYTES


@inline
def _lead_in(c: Constants, row: Any, begin: int) -> Any:
    """The elements before the first that a streaming store can take."""
    return -misalignment(row[c.streamed], (begin,), c.lanes) & (c.lanes - 1) if c.streamed >= 0 else 0


@device_function
def map_row(c: Constants, row: Any, given: Any, begin: int, end: int) -> None:
    """Run `c.program` from `begin` to `end`, with the `c.lanes` and `c.streamed` of `run`."""
    count = min(_lead_in(c, row, begin), end - begin)
    while True:
        if count > 0:
            run(c.program, row, (begin,), given, c.lanes, count)
            begin += count
        while begin + c.lanes <= end:
            run(c.program, row, (begin,), given, c.lanes, None, c.streamed)
            begin += c.lanes
        count = end - begin
        if count == 0:
            break
