"""Variants that run a `Scan`."""

from dpprims.kernels.scan import cpu_running, doubling
from dpprims.kernels.scan.doubling import Scan

VARIANTS = [cpu_running.VARIANT, doubling.GPU, doubling.REF]
__all__ = ["VARIANTS", "Scan"]
