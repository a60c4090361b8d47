"""The cores and memory that this process may use, and the OpenMP runtime that gives the CPU back end its threads."""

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
    quotas = _cgroup_limits(root, "cpu", {2: ["cpu.max"], 1: ["cpu.cfs_quota_us", "cpu.cfs_period_us"]})
    return min([len(os.sched_getaffinity(0)), *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory(root: Path = Path("/")) -> int:
    """The bytes that the machine has available, or the least that any of the process's cgroups may still take."""
    fields = (root / "proc/meminfo").read_text().split()
    files = {2: ["memory.max", "memory.current"], 1: ["memory.limit_in_bytes", "memory.usage_in_bytes"]}
    room = (limit - used for limit, used in _cgroup_limits(root, "memory", files))
    return min([int(fields[fields.index("MemAvailable:") + 1]) << 10, *room])


def _cgroup_limits(root: Path, controller: str, files: dict[int, list[str]]) -> Iterator[tuple[int, int]]:
    """Yield the two numbers in the `files` of each enclosing cgroup that has a limit. They are listed by its version.

    A container sees its own cgroup as the root.
    """
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            top, names = root / "sys/fs/cgroup", files[2]
        elif controller in controllers.split(","):
            top, names = root / "sys/fs/cgroup" / controller, files[1]
        else:
            continue
        own = Path(path.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError):
                limit, other = " ".join((top / folder / name).read_text() for name in names).split()
                if limit not in ("max", "-1"):
                    yield int(limit), int(other)
