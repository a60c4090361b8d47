"""Finds the devices, and describes them to the selector."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Container, Iterator
from pathlib import Path

import dpctl
import dpnp

from dpprims.runtime.internals import wrap_default_queue
from dpprims.runtime.threads import usable_cores
from dpprims.runtime.wheels import library_in
from dpprims.selector import Capability, Device

SYSTEM_DRIVERS = "/etc/OpenCL/vendors"
INSTRUCTION_SETS = [  # each with Linux's flag for it, and the float32 lanes of its vectors
    (Capability.AVX2, "avx2", 8),
    (Capability.AVX_VNNI, "avx_vnni", 8),
    (Capability.FAST_VPMADDWD, "vaes", 8),  # no flag says so, but VAES came with the same cores
    (Capability.AVX512, "avx512bw", 16),
    (Capability.AVX512_VNNI, "avx512_vnni", 16),
    (Capability.AVX512_BF16, "avx512_bf16", 16),
]


class ThreadSafeQueue(dpctl.SyclQueue):  # type: ignore[misc]
    """The CPU driver crashes if one thread waits for a whole queue, as `asnumpy` does, while another submits to it.

    Waiting for a barrier means the same, and is safe.
    """

    def wait(self) -> None:
        self.submit_barrier().wait()


def start() -> None:
    """Make the packaged CPU driver visible beside the system's. OpenCL reads its list of drivers only once."""
    driver = library_in("intel-opencl-rt", "libintelocl.so")
    listed = os.environ.get("OCL_ICD_FILENAMES", "").split(":")
    os.environ["OCL_ICD_FILENAMES"] = ":".join(dict.fromkeys(filter(None, [*listed, driver])))
    with _listed_for_system_loader(driver):
        cpus = dpctl.get_devices(device_type="cpu")
    for cpu in cpus:
        wrap_default_queue(cpu, ThreadSafeQueue)
    with contextlib.suppress(dpctl.SyclDeviceCreationError):
        _warm_up_dpnp()


@contextlib.contextmanager
def _listed_for_system_loader(driver: str) -> Iterator[None]:
    """The distributions' loader, ocl-icd, ignores OCL_ICD_FILENAMES. It reads a folder with a file for each driver."""
    before = os.environ.get("OCL_ICD_VENDORS")
    vendors = Path(before or os.environ.get("OPENCL_VENDOR_PATH") or SYSTEM_DRIVERS)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # the packaged loader does not need the folder
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            for file in vendors.glob("*.icd"):
                shutil.copy(file, folder)
            Path(folder, "dpprims.icd").write_text(driver)
            if not before or vendors.is_dir():  # otherwise the user has named a single driver
                os.environ["OCL_ICD_VENDORS"] = folder
                stack.callback(_restore_variable, "OCL_ICD_VENDORS", before)
        yield


def _restore_variable(name: str, value: str | None) -> None:
    if value is None:
        del os.environ[name]
    else:
        os.environ[name] = value


def _warm_up_dpnp() -> None:
    """dpnp deadlocks if two threads make the first call into one of its extensions together.

    These calls initialise the common extensions: copying, elementwise and reduction. The arrays are empty, so nothing
    is launched and a later fork stays safe.
    """
    empty = dpnp.asarray([], dtype="float32").reshape(0, 2)
    (empty.copy() + empty).sum(axis=1)


def cpu_flags() -> list[str]:
    """Return the features that both the processor and the operating system support."""
    with Path("/proc/cpuinfo").open() as lines:
        return next(line for line in lines if line.startswith("flags")).split()[2:]


def instruction_sets(flags: Container[str], lanes: int) -> Capability:
    """Return the sets that a CPU with `flags` can use in vectors of up to `lanes`, which the driver decides."""
    found = Capability.NONE
    for capability, flag, needed_lanes in INSTRUCTION_SETS:
        if flag in flags and lanes >= needed_lanes:
            found |= capability
    # The Xeons that have AMX run vdpbf16ps slower than float32's FMA.
    return found & ~Capability.AVX512_BF16 if "amx_bf16" in flags else found


def describe(device: dpctl.SyclDevice) -> Device:
    capabilities = instruction_sets(cpu_flags(), device.native_vector_width_float) if device.is_cpu else Capability.NONE
    for capability, present in (
        (Capability.CPU, device.is_cpu),
        (Capability.SUB_GROUPS, device.sub_group_sizes),
        (Capability.LOCAL_MEMORY, device.local_mem_size),
        (Capability.FLOAT64, device.has_aspect_fp64),
    ):
        if present:
            capabilities |= capability
    units = min(device.max_compute_units, usable_cores()) if device.is_cpu else device.max_compute_units
    return Device(
        name=device.name.strip(),
        capabilities=capabilities,
        compute_units=units,
        withheld_units=device.max_compute_units - units,
        max_work_group_size=device.max_work_group_size,
        sub_group_sizes=tuple(device.sub_group_sizes),
        local_memory_bytes=device.local_mem_size,
        lanes=device.native_vector_width_float,
        cache_bytes=device.global_mem_cache_size,
    )
