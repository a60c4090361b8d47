"""A convolution or its gradient as an implicit GEMM: a tiled product whose first factor reads the windows in place."""

from dataclasses import replace

from dpprims.kernels.convolution.channels_last import FEW_PLANES, in_phases, not_empty, with_features_adjacent
from dpprims.kernels.convolution.gathered import GROUP, INPUT, OUTPUT, PIXELS, TAP_X, TAP_Y, Terms
from dpprims.kernels.elementwise import copy
from dpprims.kernels.elementwise.gpu_shapes import WITH_LOCAL_MEMORY, too_large
from dpprims.kernels.matmul import gpu_tile
from dpprims.kernels.matmul.matrices import Axes
from dpprims.kernels.matmul.packing import packed_as
from dpprims.selector import GOOD, Device, Params, Planner, Tensor, Variant
from dpprims.selector.expression import lift
from dpprims.selector.window import Convolution, WeightsGradient

TAPS = (TAP_Y, TAP_X, INPUT)


def _readable(x: Tensor, planner: Planner) -> Tensor:
    """Return `x` as channels-last, where a vector of features shares one address, unless it has too few features."""
    return x if x.shape[2] <= FEW_PLANES else with_features_adjacent(x, planner, keeps_type=True)


def outputs_last(weights: Tensor, planner: Planner) -> Tensor:
    """Return `weights` with the output features contiguous, so that a sub-group's reads of them coalesce."""
    order = (3, 4, 2, 0, 1)  # (tap y, tap x, input, group, output)
    source = weights.transpose(order)
    target = packed_as(
        "outputs last", source, source.shape, source.dtype, lambda packer, to: copy(source, to, packer), planner
    )
    return target.transpose([order.index(axis) for axis in range(5)])


def _multiply(work: Convolution | WeightsGradient, planner: Planner, tuning: dict[str, int]) -> None:
    terms = Terms.of(work)
    rows, depth = (PIXELS, TAPS) if isinstance(work, Convolution) else (TAPS, PIXELS)
    axes = Axes(batch=((GROUP,),), rows=(rows,), columns=(OUTPUT,), depth=(depth,))
    a, b = gpu_tile.Element(terms.input, terms.is_data), gpu_tile.Element(lift(terms.factor))
    gpu_tile.launch(terms.epilogue, a, b, axes, planner, work.is_integer, **tuning)


def plan(params: Params[Convolution], planner: Planner, **tuning: int) -> None:
    def run(work: Convolution) -> None:
        stays_in_place = not work.weights.packed and work.weights.shape[3:] == (1, 1)
        weights = work.weights if stays_in_place else outputs_last(work.weights, planner)
        _multiply(replace(work, x=_readable(work.x, planner), weights=weights), planner, tuning)

    in_phases(params.work, planner, run)


def plan_weights(params: Params[WeightsGradient], planner: Planner, **tuning: int) -> None:
    _multiply(replace(params.work, x=_readable(params.work.x, planner)), planner, tuning)


def validate(params: Params[Convolution | WeightsGradient], device: Device) -> str | None:
    return not_empty(params, device) or too_large(params.work.sources + params.work.targets, params.work.result.values)


VARIANT = Variant("gpu_implicit", WITH_LOCAL_MEMORY, plan, GOOD, validate, gpu_tile.TUNABLES)
WEIGHTS_VARIANT = replace(VARIANT, plan=plan_weights)
