"""Variants that run any `Loop` with reductions: statistics, norms, softmax, losses and weight gradients."""

from dpprims.kernels.reduction import cpu_columns, cpu_planes, cpu_split, cpu_unrolled, gpu_group, ref

VARIANTS = [
    cpu_planes.VARIANT,
    cpu_columns.VARIANT,
    cpu_split.VARIANT,
    gpu_group.VARIANT,
    ref.VARIANT,
]
# For loops that read what they write, or read at computed indices: each group is finished where it is begun.
FUSED_VARIANTS = [variant for variant in VARIANTS if variant is not cpu_split.VARIANT]
WINDOW_VARIANTS = [cpu_unrolled.VARIANT, *FUSED_VARIANTS]
