"""A convolution or its gradient as one tiled product, whose first factor is the windows, read where they lie."""

from dataclasses import replace

from dpprims.kernels.convolution.channels_last import FEW_PLANES, in_phases, not_empty, ready
from dpprims.kernels.convolution.gathered import BATCH, GROUP, INPUT, OUTPUT, TAP_X, TAP_Y, X, Y, terms
from dpprims.kernels.elementwise import copy
from dpprims.kernels.elementwise.gpu_shapes import WITH_LOCAL_MEMORY, too_large
from dpprims.kernels.matmul import gpu_tile
from dpprims.kernels.matmul.matrices import Axes
from dpprims.selector import GOOD, Device, Params, Planner, Tensor, Variant
from dpprims.selector.expression import lift
from dpprims.selector.window import Convolution, WeightsGradient

PIXELS, TAPS = (BATCH, Y, X), (TAP_Y, TAP_X, INPUT)


def _readable(x: Tensor, planner: Planner) -> Tensor:
    """With adjacent features, which share their address arithmetic, unless they are too few for that."""
    return x if x.shape[2] <= FEW_PLANES else ready(x, planner)


def outputs_last(weights: Tensor, planner: Planner) -> Tensor:
    """As (group, output, input, y, x), lying so that a sub-group's reads of neighbouring outputs coalesce."""
    order = (3, 4, 2, 0, 1)
    source = weights.transpose(order)
    layout = f"outputs last from {source.start} of {source.shape} by {source.strides}"
    target = planner.reordered(
        source, layout, source.shape, weights.dtype, lambda once, target: copy(source, target, once)
    )
    return target.transpose([order.index(axis) for axis in range(5)])


def _multiply(work: Convolution | WeightsGradient, planner: Planner, tuning: dict[str, int]) -> None:
    result, value, inside, factor = terms(work)
    rows, depth = (PIXELS, TAPS) if isinstance(work, Convolution) else (TAPS, PIXELS)
    axes = Axes(((GROUP,),), (rows,), (OUTPUT,), (depth,))
    gpu_tile.launch(result, (value, inside), (lift(factor), lift(True)), axes, planner, **tuning)


def plan(params: Params[Convolution], planner: Planner, **tuning: int) -> None:
    def run(work: Convolution) -> None:
        as_stored = not work.weights.packed and work.weights.shape[3:] == (1, 1)
        weights = work.weights if as_stored else outputs_last(work.weights, planner)
        _multiply(replace(work, x=_readable(work.x, planner), weights=weights), planner, tuning)

    in_phases(params.work, planner, run)


def plan_weights(params: Params[WeightsGradient], planner: Planner, **tuning: int) -> None:
    _multiply(replace(params.work, x=_readable(params.work.x, planner)), planner, tuning)


def validate(params: Params[Convolution | WeightsGradient], device: Device) -> str | None:
    return not_empty(params, device) or too_large(params.work.sources + params.work.targets, params.work.result.values)


VARIANT = Variant("gpu_implicit", WITH_LOCAL_MEMORY, plan, GOOD, validate, gpu_tile.TUNABLES)
WEIGHTS_VARIANT = replace(VARIANT, plan=plan_weights)
