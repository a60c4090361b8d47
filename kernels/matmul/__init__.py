"""Variants that run a `Product`. Reduction variants are its reference, and run matrix-vector products on a GPU.

The factors are the operands A and B. Height, width and depth are a GEMM's M, N and K. A panel is a strip of B that is
as wide as one register tile.
"""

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
