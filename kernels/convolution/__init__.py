"""Variants that run a `Convolution`, forward or transposed, and a `WeightsGradient`."""

from dpprims.kernels.convolution import (
    cpu_depthwise,
    cpu_direct,
    cpu_pointwise,
    cpu_winograd,
    cpu_winograd_weights,
    gathered,
    gpu_depthwise,
    gpu_implicit,
)

VARIANTS = [
    cpu_pointwise.VARIANT,
    cpu_depthwise.VARIANT,
    cpu_winograd.LARGE_TILES,
    cpu_winograd.SMALL_TILES,
    cpu_winograd.OTHER_WINDOWS,
    cpu_direct.VARIANT,
    gpu_depthwise.VARIANT,
    gpu_implicit.VARIANT,
    gathered.GPU,
    gathered.REF,
]
WEIGHTS_VARIANTS = [
    cpu_depthwise.WEIGHTS_VARIANT,
    cpu_winograd_weights.VARIANT,
    cpu_direct.WEIGHTS_VARIANT,
    gpu_depthwise.VARIANT,
    gpu_implicit.WEIGHTS_VARIANT,
    gathered.GPU,
    gathered.REF,
]
