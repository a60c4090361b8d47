"""A convolution as its definition: one sum for each result, read in place. Any reduction variant can run that."""

from dataclasses import replace

from dpprims.kernels.reduction import gpu_group, ref
from dpprims.selector import Loop, Params, Planner, Shape, Tensor, Variant
from dpprims.selector.expression import SUM, Expr, lift, take, total, where, within
from dpprims.selector.loop import restride
from dpprims.selector.window import Convolution, WeightsGradient

BATCH, GROUP, OUTPUT, Y, X, INPUT, TAP_Y, TAP_X = range(8)
OF_OUTPUT, OF_WEIGHTS = (BATCH, GROUP, OUTPUT, Y, X), (GROUP, OUTPUT, INPUT, TAP_Y, TAP_X)


def _under_taps(work: Convolution | WeightsGradient, shape: Shape) -> tuple[Expr, Expr]:
    """The input under each tap of each output, and whether it is there or padding."""
    x, inside, indices = work.x.along([BATCH, GROUP, INPUT, Y, X], 8), lift(True), {}
    for slide, axis, tap in zip(work.slides, (Y, X), (TAP_Y, TAP_X), strict=True):
        if isinstance(work, Convolution) and work.transposed:
            indices[axis], present = slide.output_index(shape, axis, tap, x.shape[axis])
        else:
            indices[axis] = slide.input_index(shape, axis, tap)
            present = within(indices[axis], x.shape[axis])
        inside &= present
    return take(x, indices), inside


def as_loop(work: Convolution | WeightsGradient) -> Loop:
    if isinstance(work, Convolution):
        factor, kept = work.weights.along(OF_WEIGHTS, 8), OF_OUTPUT
        shape = (*work.result.shape, *work.weights.shape[2:])
    else:
        factor, kept = work.dy.along(OF_OUTPUT, 8), OF_WEIGHTS
        shape = (*work.dy.shape, *work.result.shape[2:])

    def placed(tensor: Tensor) -> Tensor:
        return tensor.along(kept, 8)

    value, inside = _under_taps(work, shape)
    loop = Loop(shape, restride(work.result.stores, placed), tuple(axis for axis in range(8) if axis not in kept))
    return loop.replaced({SUM: total(where(inside, value * factor, 0.0))})


def _through(variant: Variant) -> Variant:
    def plan(params: Params[Convolution | WeightsGradient], planner: Planner) -> None:
        variant.plan(Params(params.primitive, as_loop(params.work)), planner)

    return replace(variant, plan=plan, validate=None)


REF, GPU = _through(ref.VARIANT), _through(gpu_group.VARIANT)
