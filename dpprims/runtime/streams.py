"""Finds the stream of a queue, on the back end that suits its device."""

import os
from typing import Any

import dpctl
import dpnp

from dpprims.runtime import fork
from dpprims.runtime.cpu_backend import CpuStream
from dpprims.runtime.stream import Stream
from dpprims.runtime.sycl_backend import SyclStream

_streams: dict[dpctl.SyclQueue, Stream] = {}


def stream_of(queue: dpctl.SyclQueue) -> Stream:
    fork.check()
    if (stream := _streams.get(queue)) is None:
        fork.check_inherited(queue)
        stream = _streams.setdefault(queue, CpuStream(queue) if queue.sycl_device.is_cpu else SyclStream(queue))
    return stream


def stream_on(device: Any) -> Stream:
    """The stream of the queue that dpnp uses for `device=`."""
    try:
        return stream_of(dpnp.get_normalized_queue_device(device=device))
    except (dpctl.SyclDeviceCreationError, dpctl.SyclQueueCreationError, ValueError):
        raise ValueError(
            f"there is no device {device or 'at all'!r}: `dpprims devices` lists those that were found"
        ) from None


def synchronize() -> None:
    """Wait until all the work on the queues that dpprims has used is done."""
    fork.check()
    for stream in list(_streams.values()):
        stream.wait()


def release_memory() -> None:
    """Hand the memory that is kept for future results back to the devices."""
    synchronize()
    for stream in list(_streams.values()):
        stream.pool.clear()


os.register_at_fork(after_in_child=lambda: setattr(fork, "device_is_lost", fork.device_is_lost or bool(_streams)))
