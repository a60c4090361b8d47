"""Variants that run any `Loop` with reductions: statistics, norms, softmax, losses and weight gradients."""

from dpprims.kernels.elementwise import cpu_interleaved
from dpprims.kernels.reduction import (
    cpu_columns,
    cpu_planes,
    cpu_split,
    gpu_columns,
    gpu_group,
    gpu_split,
    ref,
    unrolled,
)

GPU_VARIANTS = [gpu_group.VARIANT, gpu_columns.VARIANT, gpu_split.VARIANT]
VARIANTS = [cpu_planes.VARIANT, cpu_columns.VARIANT, cpu_split.VARIANT, *GPU_VARIANTS, ref.VARIANT]
# cpu_split takes no loop that reads what it writes, or reads at computed indices.
FUSED_VARIANTS = [variant for variant in VARIANTS if variant is not cpu_split.VARIANT]
_WINDOWS = [unrolled.CPU, unrolled.GPU, *FUSED_VARIANTS]
WINDOW_VARIANTS = [cpu_interleaved.around(_WINDOWS), *_WINDOWS]
