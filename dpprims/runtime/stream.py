"""One queue, and what we keep for it: its place in dpnp's order, its pool and its built kernels."""

import functools
import itertools
import operator
import os
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

import dpctl
import dpctl.program
import dpctl.utils
import dpnp

from dpprims.kernels.language.arguments import KERNEL_NAME, KernelKey
from dpprims.runtime.devices import describe
from dpprims.runtime.functions import Functions
from dpprims.runtime.kernel_cache import spirv_for
from dpprims.runtime.memory import Pool

MAX_PENDING = 16
Call = tuple[Any, list[Any], list[int], list[int]]  # a kernel, its arguments, and the global and local sizes
Action = tuple[Any, ...]  # a function that is written in C, and its arguments
_COMPLETE = dpctl.event_status_type.complete


def uninterrupted(actions: Sequence[Action]) -> None:
    """A loop in C, which Ctrl-C cannot break: a training step is never left half done, or uncounted."""
    deque(itertools.starmap(operator.call, actions), 0)


class Stream:
    forked = False

    def __init__(self, queue: dpctl.SyclQueue) -> None:
        self.queue = queue
        self.device = describe(queue.sycl_device)
        self.pool = Pool(queue)
        # dpnp is asynchronous, and all threads share a queue's record of what to wait for.
        self.order = dpctl.utils.SequentialOrderManager[queue]
        self.lock = threading.RLock()
        self._pending: deque[tuple[dpctl.SyclEvent, Any]] = deque()
        self._kernels: dict[KernelKey, Any] = {}
        self.is_cpu, self._last_was_wide = self.device.is_cpu, False
        self._building = threading.Lock()

    def has_built(self, signature: KernelKey) -> bool:
        return signature in self._kernels

    def kernel(self, signature: KernelKey) -> Any:
        """What dpctl launches, or the address of a function."""
        with self._building:
            if signature not in self._kernels:
                self._kernels[signature] = self._build(spirv_for(signature), signature.is_function)
            return self._kernels[signature]

    def _build(self, spirv: bytes, is_function: bool) -> Any:
        if is_function:
            return self._functions.address(spirv)
        return dpctl.program.create_program_from_spirv(self.queue, spirv).get_sycl_kernel(KERNEL_NAME)

    @functools.cached_property
    def _functions(self) -> Functions:
        return Functions(self.queue.sycl_device.driver_version)

    def submit(self, call: Call, keep: Any) -> None:
        """After all earlier work on the queue, ours or dpnp's, and before all later. The caller holds `lock`."""
        # The CPU driver keeps one core for the calling thread, which works only while it waits for a launch that is
        # ready to run. So launches that want every core are never queued behind, or ahead of, another.
        wide = self.is_cpu and call[2] != call[3]
        if wide or self._last_was_wide:
            self.wait_for_earlier()
            earlier = []
        else:
            earlier = self.order.submitted_events
        self._last_was_wide = wide
        self._remember(self.queue.submit_async(*call, earlier), (call, keep))

    def wait_for_earlier(self) -> None:
        for event in self.order.submitted_events:
            event.wait()

    @functools.cached_property
    def _in_order(self) -> dpctl.SyclQueue:
        return dpctl.SyclQueue(self.queue.sycl_context, self.queue.sycl_device, property="in_order")

    def submit_all(self, calls: Sequence[Call], keep: Any, then: Sequence[Action]) -> None:
        """`submit` for many, on a queue that needs no events between them. `keep` lives until they are done."""
        if not calls:
            return uninterrupted(then)
        submit, earlier = self._in_order.submit_async, self.order.submitted_events
        try:
            uninterrupted([(submit, *calls[0], earlier), *((submit, *call) for call in calls[1:]), *then])
        finally:
            if self.is_cpu:
                self._in_order.wait()
            else:
                done = self.queue.submit_barrier([self._in_order.submit_barrier()])
                self._remember(done, keep)

    def _remember(self, done: dpctl.SyclEvent, keep: Any) -> None:
        pending = self._pending
        pending.append((done, keep))  # keeps the memory alive, for far less than dpctl's host task costs
        self.order.add_event_pair(done, done)
        if len(pending) > MAX_PENDING:
            pending[0][0].wait()
        while len(pending) > 1 and pending[0][0].execution_status is _COMPLETE:
            pending.popleft()

    def wait(self) -> None:
        with self.lock:
            self.queue.wait()
            self._pending.clear()


_streams: dict[dpctl.SyclQueue, Stream] = {}


def stream_of(queue: dpctl.SyclQueue) -> Stream:
    refuse_if_forked()
    return _streams.get(queue) or _streams.setdefault(queue, Stream(queue))


def stream_on(device: Any) -> Stream:
    """Of the queue that dpnp takes for `device=`."""
    try:
        return stream_of(dpnp.get_normalized_queue_device(device=device))
    except (dpctl.SyclDeviceCreationError, dpctl.SyclQueueCreationError, ValueError):
        raise ValueError(
            f"there is no device {device or 'at all'!r}: `dpprims devices` lists those that were found"
        ) from None


def refuse_if_forked() -> None:
    if Stream.forked:
        raise RuntimeError(
            "dpprims cannot run in a process forked after its first call, as the device's threads are gone: "
            "use multiprocessing's 'spawn' start method"
        )


def synchronize() -> None:
    """Wait until all the work on the queues that dpprims has used is done."""
    refuse_if_forked()
    for stream in list(_streams.values()):
        stream.wait()


def release_memory() -> None:
    """Hand the memory that is kept for future results back to the devices."""
    synchronize()
    for stream in list(_streams.values()):
        stream.pool.clear()


os.register_at_fork(after_in_child=lambda: setattr(Stream, "forked", bool(_streams)))
