"""The CPU back end's threads: how many there may be, and the OpenMP runtime that provides them."""

import contextlib
import ctypes
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

from dpprims.runtime.fork import is_forked
from dpprims.runtime.wheels import library_in

OPENMP_RUNTIMES = ("libgomp.so.1", "libomp.so", "libomp.so.5", "libiomp5.so")
SPIN_TIME = "500us"  # before an idle thread of Intel's runtime sleeps; its default of 200 ms starves dpnp's threads


@functools.cache
def openmp() -> ctypes.CDLL:
    """A runtime that is already loaded, such as PyTorch's, or else Intel's. All have GNU's interface.

    Two runtimes in one process would spin on each other's cores.
    """
    # GNU's runtime hangs in a forked process if the parent had started its threads.
    usable = [name for name in OPENMP_RUNTIMES if not (name.startswith("libgomp") and is_forked())]
    if (runtime := next(_loaded(usable), None)) is None:
        runtime = ctypes.CDLL(library_in("intel-openmp", "libiomp5.so"))
        runtime.kmp_set_defaults(f"KMP_BLOCKTIME={os.environ.get('KMP_BLOCKTIME', SPIN_TIME)}".encode())
    runtime.GOMP_parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    runtime.GOMP_parallel.restype = None
    return runtime


def _loaded(names: list[str]) -> Iterator[ctypes.CDLL]:
    for name in names:
        with contextlib.suppress(OSError):
            yield ctypes.CDLL(name, os.RTLD_NOLOAD)


def usable_cores(root: Path = Path("/")) -> int:
    """The cores of the affinity mask, or the CPU quota of the process's cgroups, rounded up, if that is less."""
    return min([len(os.sched_getaffinity(0)), *map(math.ceil, _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """Yield the CPU quota, in cores, of each enclosing cgroup that has one. A container sees its own as the root."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # cgroup v2
            top, files = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            top, files = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(path.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError):
                quota, period = " ".join((top / folder / name).read_text() for name in files).split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)
