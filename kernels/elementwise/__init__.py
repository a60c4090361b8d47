"""Variants that run any `Loop` without reductions."""

from dpprims.kernels.elementwise import cpu_interleaved, cpu_transpose, cpu_vector, gpu_transpose, gpu_vector, ref
from dpprims.selector import Loop, Planner, Tensor
from dpprims.selector.expression import lift

VARIANTS = [
    cpu_interleaved.around([cpu_vector.VARIANT]),
    cpu_transpose.VARIANT,
    cpu_vector.VARIANT,
    gpu_transpose.VARIANT,
    gpu_vector.VARIANT,
    ref.VARIANT,
]


def copy(source: Tensor, target: Tensor, planner: Planner) -> None:
    planner.include(Loop(target.shape, ((target, lift(source)),)), VARIANTS)


def clear(target: Tensor, planner: Planner) -> None:
    planner.include(Loop(target.shape, ((target, lift(0.0)),)), VARIANTS)
