"""A 1x1 convolution is a plain matrix product, in byxf and in bfyx alike, so nothing is reordered."""

from dpprims.kernels.convolution.channels_last import not_empty, runs_along_features
from dpprims.kernels.convolution.gathered import BATCH, GROUP, INPUT, OF_OUTPUT, OUTPUT, X, Y
from dpprims.kernels.matmul import cpu_tile
from dpprims.selector import BEST, FAIR, ON_CPU, Device, Params, Planner, Product, Variant
from dpprims.selector.loop import restride
from dpprims.selector.window import Convolution


def validate(params: Params[Convolution], device: Device) -> str | None:
    work = params.work
    if (
        any((window_axis.size, window_axis.stride, window_axis.before) != (1, 1, 0) for window_axis in work.window_axes)
        or work.x.shape[3:] != work.result.shape[3:]
    ):
        return "needs a 1x1 window with no stride or padding"
    return not_empty(params, device)


def priority(params: Params[Convolution], device: Device) -> int:
    """In bfyx the vectors run along a plane, which a small one does not fill."""
    x = params.work.x
    return BEST if x.shape[2] > 1 and (runs_along_features(x) or x.shape[3] * x.shape[4] >= 128) else FAIR + 1


def plan(params: Params[Convolution], planner: Planner) -> None:
    work = params.work
    x = work.x.along([BATCH, GROUP, INPUT, Y, X], 6)
    weights = work.weights.view(work.weights.shape[:3], work.weights.strides[:3]).along([GROUP, OUTPUT, INPUT], 6)
    if runs_along_features(work.targets[0]):
        a, b, rows, columns = x, weights, (BATCH, Y, X), (OUTPUT,)
    else:
        a, b, rows, columns = weights, x, (OUTPUT,), (Y, X)  # type: ignore[assignment]
    stores = restride(work.result.stores, lambda tensor: tensor.along(OF_OUTPUT, 6))
    product = Product.of((*work.result.shape, x.shape[INPUT]), stores, (INPUT,), a, b, rows, columns)
    cpu_tile.plan(Params(params.primitive, product), planner)


VARIANT = Variant("cpu_pointwise", ON_CPU, plan, priority, validate)
