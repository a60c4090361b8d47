"""A forked process has none of its parent's threads, so using a device that the parent has used would hang."""

import time
from pathlib import Path

import dpctl

from dpprims.runtime.internals import submit_empty_host_task

PF_FORKNOEXEC = 0x40  # in the flags of /proc/self/stat
PROBE_SECONDS = 2.0
device_is_lost = False


def is_forked() -> bool:
    """Whether this process was forked and has not called exec. dpprims need not have been imported before the fork."""
    _state, _ppid, _pgrp, _session, _tty, _tpgid, flags, *_ = (
        Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    )
    return bool(int(flags) & PF_FORKNOEXEC)


def check() -> None:
    if device_is_lost:
        raise RuntimeError(
            "dpprims cannot run in a process that was forked after its parent used the device, through dpprims or "
            "dpnp, because the device's threads are gone: use multiprocessing's 'spawn' start method"
        )


def check_inherited(queue: dpctl.SyclQueue) -> None:
    """Raise if this process was forked from one that used the device through dpnp alone.

    SYCL's threads are then gone, which shows as a host task that never finishes.
    """
    global device_is_lost
    if is_forked():
        task, deadline = submit_empty_host_task(queue), time.monotonic() + PROBE_SECONDS
        while task.execution_status != dpctl.event_status_type.complete:
            device_is_lost = time.monotonic() > deadline
            check()
            time.sleep(0.001)
