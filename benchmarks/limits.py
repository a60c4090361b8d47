"""The hardware's limits, measured by kernels that do nothing else."""

import functools
import time
import timeit
from collections.abc import Callable
from typing import Any

import dpnp

import dpprims as dp
from dpprims.kernels.language import View, at, constant, inline, item_id, kernel, load, store
from dpprims.runtime.executable import Executable
from dpprims.runtime.streams import stream_of
from dpprims.selector import Constants, Dispatch, Launch, Plan, Tensor
from dpprims.selector.expression import fma

CHAINS = 12  # independent sums, enough to hide an FMA's latency on two pipes
STREAMS = 4  # a core reads memory fastest from several places at once
READS = 8
STEPS = 1 << 20

_start = inline(lambda lanes: tuple(constant(number, "float32", lanes) for number in range(CHAINS)))
_zeros = inline(lambda lanes: (constant(0, "float32", lanes),) * STREAMS)
_step = inline(lambda sums, x: tuple(fma(x, x, each) for each in sums))
_total = inline(lambda sums: sum(sums[1:], sums[0]))


@kernel
def _multiply_add(c: Constants, x: View, steps: int) -> None:
    sums, value = _start(c.lanes), load(x, (item_id(), 0), c.lanes)
    for _ in range(steps):
        sums = _step(sums, value)
    store(x, (item_id(), 0), _total(sums), c.lanes)


_add_streams = inline(
    lambda sums, x, first, lanes: tuple(each + load(x, (stream, first), lanes) for stream, each in enumerate(sums))
)


@kernel
def _read(c: Constants, x: View) -> None:
    own, sums = at(x, (item_id(),)), _zeros(c.lanes)
    for first in range(0, own.shape[1], c.lanes):
        sums = _add_streams(sums, own, first, c.lanes)
    store(own, (0, 0), _total(sums), c.lanes)


def reader(nbytes: int) -> Callable[[], float]:
    """Return a function that reads about `nbytes` and does nothing else, and gives the bytes that it read a second."""
    stream = stream_of(dpnp.empty(0).sycl_queue)
    cores, lanes = stream.device.compute_units, stream.device.lanes
    x = dp.reorder(dpnp.ones((cores, STREAMS, nbytes // 4 // cores // STREAMS // lanes * lanes), dtype="float32"))
    arguments = Constants(lanes=lanes), Tensor(0, x.shape, x.get_array().strides, "float32")
    executable = Executable(Plan((Launch("read", _read, arguments, Dispatch(cores)),)), stream)
    return lambda: READS * x.nbytes / timeit.timeit(lambda: executable.run({0: x.get_array().usm_data}), number=READS)


def _least_seconds(work: Callable[[], Any], repeats: int) -> float:
    """Of calls made back to back, so that the cost of a launch is not counted as part of the limit."""
    times = []
    for _ in range(8):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        dp.synchronize()
        times.append((time.perf_counter() - start) / repeats)
    return min(times)


class Limits:
    @functools.cached_property
    def flops(self) -> float:
        """float32 operations a second."""
        stream = stream_of(dpnp.empty(0).sycl_queue)
        cores, lanes = stream.device.compute_units, stream.device.lanes
        x = dpnp.zeros((cores, lanes), dtype="float32")
        arguments = Constants(lanes=lanes), Tensor(0, x.shape, (lanes, 1), "float32"), STEPS
        executable = Executable(Plan((Launch("peak", _multiply_add, arguments, Dispatch(cores)),)), stream)
        seconds = _least_seconds(lambda: executable.run({0: x.get_array().usm_data}), 4)
        return 2 * CHAINS * STEPS * lanes * cores / seconds

    @staticmethod
    def bandwidth(nbytes: int) -> float:
        """Bytes a second, read and written, of a copy that moves `nbytes`: so from whichever cache holds that many."""
        source = dp.reorder(dpnp.ones(nbytes // 8, dtype="float32"))
        target = dp.reorder(source)
        return nbytes / _least_seconds(lambda: dp.reorder(source, out=target), max(2, min(50, (1 << 28) // nbytes)))

    def seconds(self, nbytes: int, flops: int) -> float:
        return max(nbytes / self.bandwidth(nbytes) if nbytes else 0, flops / self.flops)
