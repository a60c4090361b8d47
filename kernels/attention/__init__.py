"""Variants that run an `Attention`, forward or backward."""

from dpprims.kernels.attention import cpu_fused, stepwise

VARIANTS = [
    cpu_fused.VARIANT,
    stepwise.GPU,
    stepwise.REF,
]
