"""Runs a program along one row with a CPU's vectors. The elementwise and the reduction kernels share this."""

from typing import Any

from dpprims.kernels.language import KernelOperands, device_function, inline, misalignment, run, run_several
from dpprims.selector import Constants, Loop
from dpprims.selector.sizes import hint

PREFETCH_DISTANCE = 512  # elements; far enough to hide the latency of memory
STREAM_BYTES = 40 << 20  # work that moves more than this would push its own output out of a last-level cache
STREAM_WIDTH = 512  # shorter rows, unless they are whole vectors, would be mostly unaligned ends
WIDEST_VECTOR = 16  # elements, with AVX-512


def worth_streaming(loop: Loop) -> bool:
    """Whether to write a collapsed loop's first target with non-temporal stores, which do not read it first."""
    target, width = loop.targets[0], hint(loop.shape[-1])
    fits = (
        target.strides[-1] == 1 and (width >= STREAM_WIDTH or width % WIDEST_VECTOR == 0) and target not in loop.sources
    )
    return fits and hint(loop.nbytes) > STREAM_BYTES


@inline
def _unaligned_head(c: Constants, row: KernelOperands, begin: int) -> Any:
    """Count the elements before the first aligned vector, where non-temporal stores can begin."""
    return -misalignment(row[c.streamed], (begin,), c.lanes) & (c.lanes - 1) if c.streamed is not None else 0


@device_function
def map_row(c: Any, row: KernelOperands, given: tuple[Any, ...], begin: int, end: int, distance: int | None) -> None:
    """Run `c.program` on the elements of a row from `begin` to `end`.

    `c` is a `Constants` or a reduction's `Stage`. Its `lanes`, `unroll` and `streamed` are passed to `run_several`.
    """
    count = min(_unaligned_head(c, row, begin), end - begin)
    # The masked call serves the unaligned head and then the tail, so that its code is emitted only once.
    while True:
        if count > 0:
            run(c.program, row, (begin,), given, c.lanes, count, distance)
            begin += count
        while begin + c.unroll * c.lanes <= end:
            run_several(c.program, row, begin, given, c.lanes, c.unroll, distance, c.streamed)
            begin += c.unroll * c.lanes
        while c.unroll > 1 and begin + c.lanes <= end:
            run_several(c.program, row, begin, given, c.lanes, 1, distance, c.streamed)
            begin += c.lanes
        count = end - begin
        if count == 0:
            break
