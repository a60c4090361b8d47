"""Finds the devices, and describes them to the selector."""

import contextlib
import importlib.metadata
import os

import dpctl
import dpnp

from dpprims.selector import Capability, Device

CPU_DRIVER = "libintelocl.so"


def start() -> None:
    """Make the packaged CPU driver visible, beside the system's. After the first device query it would be too late."""
    listed = [path for path in os.environ.get("OCL_ICD_FILENAMES", "").split(":") if path]
    files = [file for each in importlib.metadata.distributions(name="intel-opencl-rt") for file in each.files or ()]
    packaged = [os.path.realpath(file.locate()) for file in files if file.name == CPU_DRIVER]
    os.environ["OCL_ICD_FILENAMES"] = ":".join(dict.fromkeys(listed + packaged))
    with contextlib.suppress(dpctl.SyclDeviceCreationError):
        _warm_up_dpnp()


def _warm_up_dpnp() -> None:
    """dpnp deadlocks if two threads make the first call into one of its extensions together.

    These reach the common ones: copying, elementwise and reducing. They launch nothing, so a fork stays safe.
    """
    empty = dpnp.asarray([], dtype="float32").reshape(0, 2)
    (empty.copy() + empty).sum(axis=1)


def describe(device: dpctl.SyclDevice) -> Device:
    capabilities = Capability.NONE
    for capability, present in (
        (Capability.CPU, device.is_cpu),
        (Capability.SUB_GROUPS, device.sub_group_sizes),
        (Capability.LOCAL_MEMORY, device.local_mem_size),
        (Capability.FLOAT64, device.has_aspect_fp64),
        (Capability.AVX2, device.is_cpu and device.native_vector_width_float >= 8),
        (Capability.AVX512, device.is_cpu and device.native_vector_width_float >= 16),
    ):
        if present:
            capabilities |= capability
    return Device(
        name=device.name.strip(),
        capabilities=capabilities,
        compute_units=device.max_compute_units,
        max_work_group_size=device.max_work_group_size,
        sub_group_sizes=tuple(device.sub_group_sizes),
        local_memory_bytes=device.local_mem_size,
        lanes=device.native_vector_width_float,
        cache_bytes=device.global_mem_cache_size,
    )
