"""A convolution as its definition: one sum for each result, over inputs read in place. Reduction variants run it."""

from __future__ import annotations

from typing import NamedTuple

from dpprims.kernels.reduction import gpu_group, ref
from dpprims.selector import FAIR, FALLBACK, Device, DType, Loop, Params, Planner, Shape, Tensor, Variant
from dpprims.selector.expression import SUM, Expr, lift, reduce_int32_sum, reduce_sum, take, where, within
from dpprims.selector.loop import restride
from dpprims.selector.window import Convolution, WeightsGradient, sliding

# The index space of a convolution, and the axes of each tensor in it.
RANK = 8
BATCH, GROUP, OUTPUT, Y, X, INPUT, TAP_Y, TAP_X = range(RANK)
OF_OUTPUT, OF_WEIGHTS = (BATCH, GROUP, OUTPUT, Y, X), (GROUP, OUTPUT, INPUT, TAP_Y, TAP_X)
OF_WINDOWS = (BATCH, GROUP, INPUT, Y, X, TAP_Y, TAP_X)
PIXELS = (BATCH, Y, X)


def _input_under_taps(work: Convolution | WeightsGradient, shape: Shape) -> tuple[Expr, Expr]:
    """Return the input under each tap of each output, and a mask that is false in the padding."""
    x, is_data, indices = work.x.along([BATCH, GROUP, INPUT, Y, X], RANK), lift(True), {}
    outputs, transposed = shape[Y : X + 1], isinstance(work, Convolution) and work.transposed
    sides = zip(work.window_axes, outputs, work.x.shape[3:], strict=True)
    if not transposed and all(not window.before and window.reach(count) <= size for window, count, size in sides):
        return lift(sliding(work.x, work.window_axes, outputs).along(OF_WINDOWS, RANK)), is_data
    for window, axis, tap in zip(work.window_axes, (Y, X), (TAP_Y, TAP_X), strict=True):
        if transposed:
            indices[axis], is_inside = window.output_index(shape, axis, tap, x.shape[axis])
        else:
            indices[axis] = window.input_index(shape, axis, tap)
            is_inside = within(indices[axis], x.shape[axis])
        is_data &= is_inside
    return take(x, indices), is_data


class Terms(NamedTuple):
    """A convolution over the whole index space: `epilogue` receives the sum of `input * factor` where `is_data`."""

    epilogue: Loop
    input: Expr
    is_data: Expr
    factor: Tensor  # the weights, or the output's gradient

    @classmethod
    def of(cls, work: Convolution | WeightsGradient) -> Terms:
        if isinstance(work, Convolution):
            factor, kept = work.weights.along(OF_WEIGHTS, RANK), OF_OUTPUT
            shape = (*work.result.shape, *work.weights.shape[2:])
        else:
            factor, kept = work.dy.along(OF_OUTPUT, RANK), OF_WEIGHTS
            shape = (*work.dy.shape, *work.result.shape[2:])
        stores = restride(work.result.stores, lambda tensor: tensor.along(kept, RANK))
        reduced = tuple(axis for axis in range(RANK) if axis not in kept)
        value, is_data = _input_under_taps(work, shape)
        if isinstance(work, Convolution) and work.padding_value and is_data is not lift(True):
            value, is_data = where(is_data, value, lift(work.padding).to(DType.INT32)), lift(True)
        return cls(Loop(shape, stores, reduced), value, is_data, factor)


def as_loop(work: Convolution | WeightsGradient) -> Loop:
    terms = Terms.of(work)
    add_up, zero = (reduce_int32_sum, 0) if work.is_integer else (reduce_sum, 0.0)
    return terms.epilogue.replaced({SUM: add_up(where(terms.is_data, terms.input * terms.factor, zero))})


def not_depthwise(work: Convolution | WeightsGradient) -> str | None:
    """Return the reason why `work` is not a depthwise convolution, or None if it is one."""
    groups, outputs, inputs = (work.weights if isinstance(work, Convolution) else work.result).shape[:3]
    is_depthwise = groups != 1 and outputs == inputs == 1
    return None if is_depthwise else "needs several groups, each of one input and one output"


def _as_reduction(variant: Variant, priority: int) -> Variant:
    """A convolution variant that runs the reduction variant `variant`, under the same name."""

    def as_params(params: Params[Convolution | WeightsGradient]) -> Params[Loop]:
        return Params(params.primitive, as_loop(params.work))

    def plan(params: Params[Convolution | WeightsGradient], planner: Planner) -> None:
        variant.plan(as_params(params), planner)

    def validate(params: Params[Convolution | WeightsGradient], device: Device) -> str | None:
        # Building the loop is slow, and a CPU runs a GPU variant only when it is forced.
        return variant.validate(as_params(params), device) if variant.validate and not device.is_cpu else None

    return Variant(variant.name, variant.key, plan, priority, validate)


REF, GPU = _as_reduction(ref.VARIANT, FALLBACK), _as_reduction(gpu_group.VARIANT, FAIR)
