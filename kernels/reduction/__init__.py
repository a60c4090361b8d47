"""Variants that run any `Loop` with reductions: statistics, norms, softmax, losses and weight gradients."""

from dpprims.kernels.reduction import cpu_columns, cpu_planes, cpu_split, gpu_group, ref

VARIANTS = [
    cpu_planes.VARIANT,
    cpu_columns.VARIANT,
    cpu_split.VARIANT,
    gpu_group.VARIANT,
    ref.VARIANT,
]
