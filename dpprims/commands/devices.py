"""`dpprims devices`."""

import argparse
import sys

import dpctl

GPU_HELP = "For an Intel GPU, install its compute runtime (intel-opencl-icd, or libze-intel-gpu1 for Level Zero)."
NO_DEVICE = f"""No SYCL device was found.
For the CPU, install the driver into this environment: pip install "intel-opencl-rt==2026.2.*"
{GPU_HELP}
If ONEAPI_DEVICE_SELECTOR is set, it may be hiding the devices."""


def show(_: argparse.Namespace) -> int:
    devices = dpctl.get_devices()
    if not devices:
        print(NO_DEVICE, file=sys.stderr)
        return 1
    default = dpctl.select_default_device()
    for device in devices:
        facts = f"{device.max_compute_units} compute units, {device.global_mem_size / 2**30:.1f} GiB"
        extras = ", float64" * device.has_aspect_fp64 + " (default)" * (device == default)
        print(f"{device.filter_string}  {device.name.strip()}: {facts}{extras}")
    if not any(device.is_gpu for device in devices):
        print(f"No GPU was found. {GPU_HELP}")
    return 0
