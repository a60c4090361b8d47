"""Variants that run any `Loop` with reductions: statistics, norms, softmax, losses and weight gradients.

A *segment* is the elements that reduce to one output, such as one row of a softmax.
"""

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

_DIRECT = [
    unrolled.CPU,
    unrolled.GPU,
    cpu_planes.VARIANT,
    cpu_columns.VARIANT,
    cpu_split.VARIANT,
    gpu_group.VARIANT,
    gpu_columns.VARIANT,
    gpu_split.VARIANT,
    ref.VARIANT,
]
VARIANTS = [cpu_interleaved.around(_DIRECT), *_DIRECT]
# Other GPU variants plan their reductions with these, so that they run GPU kernels even when forced on a CPU.
GPU_VARIANTS = [variant for variant in VARIANTS if variant.key.on_request_with]
