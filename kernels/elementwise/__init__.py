"""Variants that run any `Loop` without reductions."""

from dpprims.kernels.elementwise import cpu_transpose, cpu_vector, gpu_vector, ref

VARIANTS = [
    cpu_transpose.VARIANT,
    cpu_vector.VARIANT,
    gpu_vector.VARIANT,
    ref.VARIANT,
]
