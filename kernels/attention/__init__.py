"""Variants that run an `Attention`, forward or backward."""

from dpprims.kernels.attention import cpu_decode, cpu_fused, stepwise

GRADIENT_VARIANTS = [cpu_fused.VARIANT, stepwise.GPU, stepwise.REF]
VARIANTS = [cpu_fused.VARIANT, cpu_decode.VARIANT, stepwise.GPU, stepwise.REF]
