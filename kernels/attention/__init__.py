"""Variants that run an `Attention`, forward or backward."""

from dpprims.kernels.attention import cpu_fused, ref

VARIANTS = [
    cpu_fused.VARIANT,
    ref.VARIANT,
]
