"""Variants that run a `Product`. Reduction variants are its reference, and run matrix-vector products on a GPU."""

from dpprims.kernels.matmul import cpu_dot, cpu_tile, gpu_tile
from dpprims.kernels.reduction import gpu_columns, gpu_group, ref

VARIANTS = [
    cpu_dot.VARIANT,
    cpu_tile.VARIANT,
    gpu_tile.VARIANT,
    gpu_group.VARIANT,
    gpu_columns.VARIANT,
    ref.VARIANT,
]
