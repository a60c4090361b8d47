"""Variants that run a `Scatter`."""

from dpprims.kernels.scatter.columns import CPU, REF, Scatter

VARIANTS = [CPU, REF]
__all__ = ["VARIANTS", "Scatter"]
