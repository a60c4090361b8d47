"""A depthwise convolution has no reuse for a tiled product to exploit, so on a GPU it is a sum over each window."""

from dataclasses import replace

from dpprims.kernels import reduction
from dpprims.kernels.convolution import gpu_implicit
from dpprims.kernels.convolution.channels_last import has_adjacent_features
from dpprims.kernels.convolution.gathered import as_loop, not_depthwise
from dpprims.kernels.reduction import gpu_group
from dpprims.selector import BEST, Device, Params, Planner, Variant
from dpprims.selector.window import Convolution, WeightsGradient


def validate(params: Params[Convolution | WeightsGradient], device: Device) -> str | None:
    return not_depthwise(params.work) or gpu_implicit.validate(params, device)


def plan(params: Params[Convolution | WeightsGradient], planner: Planner) -> None:
    work = params.work
    if isinstance(work, Convolution) and has_adjacent_features(work.targets[0]):
        work = replace(work, weights=gpu_implicit.outputs_last(work.weights, planner))
    planner.include(as_loop(work), reduction.GPU_VARIANTS, windowed=True)


VARIANT = Variant("gpu_depthwise", gpu_group.KEY, plan, BEST, validate)
