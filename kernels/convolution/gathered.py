"""A convolution as its definition: one sum for each result, read in place. Any reduction variant can run that."""

from dpprims.kernels.reduction import gpu_group, ref
from dpprims.selector import FAIR, FALLBACK, Device, Loop, Params, Shape, Tensor, Variant
from dpprims.selector.expression import SUM, Expr, lift, reduce_sum, take, where, within
from dpprims.selector.loop import restride
from dpprims.selector.window import Convolution, WeightsGradient, sliding

BATCH, GROUP, OUTPUT, Y, X, INPUT, TAP_Y, TAP_X = range(8)
OF_OUTPUT, OF_WEIGHTS = (BATCH, GROUP, OUTPUT, Y, X), (GROUP, OUTPUT, INPUT, TAP_Y, TAP_X)
OF_WINDOWS = (BATCH, GROUP, INPUT, Y, X, TAP_Y, TAP_X)


def _under_taps(work: Convolution | WeightsGradient, shape: Shape) -> tuple[Expr, Expr]:
    """The input under each tap of each output, and whether it is there or padding."""
    x, inside, indices = work.x.along([BATCH, GROUP, INPUT, Y, X], 8), lift(True), {}
    reaches = (window_axis.reach(count) for window_axis, count in zip(work.window_axes, shape[Y : X + 1], strict=True))
    fits = all(
        not s.before and r <= size for s, r, size in zip(work.window_axes, reaches, work.x.shape[3:], strict=True)
    )
    if fits and not getattr(work, "transposed", False):
        return lift(sliding(work.x, work.window_axes, shape[Y : X + 1]).along(OF_WINDOWS, 8)), inside
    for window_axis, axis, tap in zip(work.window_axes, (Y, X), (TAP_Y, TAP_X), strict=True):
        if isinstance(work, Convolution) and work.transposed:
            indices[axis], present = window_axis.output_index(shape, axis, tap, x.shape[axis])
        else:
            indices[axis] = window_axis.input_index(shape, axis, tap)
            present = within(indices[axis], x.shape[axis])
        inside &= present
    return take(x, indices), inside


def terms(work: Convolution | WeightsGradient) -> tuple[Loop, Expr, Expr, Tensor]:
    """Over all eight axes: the epilogue, the input and whether it is there, and what that is multiplied by."""
    if isinstance(work, Convolution):
        factor, kept = work.weights.along(OF_WEIGHTS, 8), OF_OUTPUT
        shape = (*work.result.shape, *work.weights.shape[2:])
    else:
        factor, kept = work.dy.along(OF_OUTPUT, 8), OF_WEIGHTS
        shape = (*work.dy.shape, *work.result.shape[2:])

    def placed(tensor: Tensor) -> Tensor:
        return tensor.along(kept, 8)

    reduced = tuple(axis for axis in range(8) if axis not in kept)
    return Loop(shape, restride(work.result.stores, placed), reduced), *_under_taps(work, shape), factor


def as_loop(work: Convolution | WeightsGradient) -> Loop:
    result, value, inside, factor = terms(work)
    return result.replaced({SUM: reduce_sum(where(inside, value * factor, 0.0))})


def not_depthwise(work: Convolution | WeightsGradient) -> str | None:
    shape = work.weights.shape if isinstance(work, Convolution) else work.result.shape
    return "needs several groups, each of one input and one output" if shape[1:3] != (1, 1) or shape[0] == 1 else None


def _through(variant: Variant, priority: int) -> Variant:
    def gathered(params: Params[Convolution | WeightsGradient]) -> Params[Loop]:
        return Params(params.primitive, as_loop(params.work))

    def validate(params: Params[Convolution | WeightsGradient], device: Device) -> str | None:
        return variant.validate(gathered(params), device) if variant.validate and not device.is_cpu else None

    return Variant(
        variant.name, variant.key, lambda params, planner: variant.plan(gathered(params), planner), priority, validate
    )


REF, GPU = _through(ref.VARIANT, FALLBACK), _through(gpu_group.VARIANT, FAIR)
