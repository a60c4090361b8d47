"""Variants that run a `Product`. It is also a reduction, which gives it a reference and a GPU variant."""

from dpprims.kernels.matmul import cpu_dot, cpu_tile
from dpprims.kernels.reduction import gpu_group, ref

VARIANTS = [
    cpu_dot.VARIANT,
    cpu_tile.VARIANT,
    gpu_group.VARIANT,
    ref.VARIANT,
]
