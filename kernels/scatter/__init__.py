"""Variants that run a `Scatter`."""

from dpprims.kernels.scatter.columns import CPU, GPU, REF, Scatter

VARIANTS = [CPU, GPU, REF]
__all__ = ["VARIANTS", "Scatter"]
