"""The back end for GPUs: plain SYCL launches, which run asynchronously and in order with dpnp's work."""

import functools
import threading
import time
from collections import deque
from collections.abc import Sequence
from itertools import starmap
from typing import NamedTuple

import dpctl
import dpnp
import numpy as np

from dpprims.kernels.language.arguments import Arguments
from dpprims.runtime.internals import Memory, element_offset, memory_slice
from dpprims.runtime.memory import Pool
from dpprims.runtime.stream import Action, Bindings, CommandList, Host, Stream, run_atomically
from dpprims.runtime.sycl_kernel import DeviceTables, Submission, SyclKernel
from dpprims.runtime.tables import Words
from dpprims.selector import Launch

MAX_PENDING = 16  # runs that may be queued before the host waits for the oldest


class _Pending(NamedTuple):
    """Keeps the arguments of queued launches alive, for far less than dpctl's host task costs."""

    events: list[dpctl.SyclEvent]
    submissions: Sequence[Submission]


class SyclStream(Stream):
    def __init__(self, queue: dpctl.SyclQueue) -> None:
        super().__init__(queue, Pool(queue), threading.RLock())
        self._pending = deque[_Pending]()

    def _commands(self, launches: Sequence[Launch], arguments: Sequence[Arguments]) -> CommandList:
        return _SyclCommands(launches, arguments, self)

    def wait(self) -> None:
        with self.lock:
            dpctl.SyclEvent.wait_for(self.order.unfinished())
            self._pending.clear()

    def upload(self, host: Host, memory: Memory) -> None:
        self.wait()
        if host.size:
            memory.copy_from_host(np.require(host, requirements=["C", "W"]).reshape(-1).view("uint8"))

    def download(self, array: dpnp.ndarray) -> Host:
        dense, host = dpnp.asarray(array, order="C").get_array(), np.empty(array.shape, array.dtype)
        self.wait()
        if host.size:
            memory = memory_slice(dense.usm_data, element_offset(dense) * dense.itemsize, host.nbytes)
            memory.copy_to_host(host.reshape(-1).view("uint8"))
        return host

    @functools.cached_property
    def _in_order_queue(self) -> dpctl.SyclQueue:
        return dpctl.SyclQueue(self.queue.sycl_context, self.queue.sycl_device, property="in_order")

    def submit_actions(self, submissions: Sequence[Submission]) -> list[Action]:
        """Return the actions that submit the launches. Several go to an in-order queue, so they need no events."""
        if not submissions:
            return []
        self._release_finished()
        (first, *rest), earlier, done = submissions, self.order.unfinished(), list[dpctl.SyclEvent]()
        # `map` and `starmap` are lazy, so they submit only when their action runs, and without running Python code.
        if rest:
            queue, last = self._in_order_queue, list[dpctl.SyclEvent]()
            launching = [
                (queue.submit_async, *first, earlier),
                *((queue.submit_async, *each) for each in rest),
                (last.extend, starmap(queue.submit_barrier, [()])),
                (done.extend, map(self.queue.submit_barrier, [last])),
            ]
        else:
            launching = [(done.extend, starmap(self.queue.submit_async, [(*first, earlier)]))]
        return [(self._pending.append, _Pending(done, submissions)), *launching, (self.order.add, done, done)]

    def _release_finished(self) -> None:
        pending = self._pending
        if len(pending) > MAX_PENDING:
            dpctl.SyclEvent.wait_for(pending[0].events)
        while pending and all(each.execution_status is dpctl.event_status_type.complete for each in pending[0].events):
            pending.popleft()


class _SyclCommands(CommandList):
    def __init__(self, launches: Sequence[Launch], arguments: Sequence[Arguments], stream: SyclStream) -> None:
        super().__init__(launches, arguments)
        self._stream = stream
        self._device_tables = tables = DeviceTables(self.tables, stream)
        self._kernels = [SyclKernel(n, tables, launch, arguments[n], stream) for n, launch in enumerate(launches)]

    def resize(self, values: Words) -> None:
        self.tables.resize(values)
        self._device_tables.update()
        for kernel in self._kernels:
            kernel.resize()

    def bind(self, constant: Bindings) -> None:
        for kernel in self._kernels:
            kernel.bind(constant)

    def actions(self, bindings: Bindings) -> list[Action]:
        return self._stream.submit_actions([kernel.submission(bindings) for kernel in self._kernels])

    def run_timed(self, bindings: Bindings) -> list[float]:
        seconds = []
        for kernel in self._kernels:
            self._stream.wait()
            start = time.perf_counter()
            run_atomically(self._stream.submit_actions([kernel.submission(bindings)]))
            self._stream.wait()
            seconds.append(time.perf_counter() - start)
        return seconds
