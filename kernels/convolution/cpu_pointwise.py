"""A 1x1 convolution is a plain matrix product in both byxf (NHWC) and bfyx (NCHW), so nothing is reordered."""

from dpprims.kernels.convolution.channels_last import has_adjacent_features, not_empty
from dpprims.kernels.convolution.gathered import BATCH, GROUP, INPUT, OF_OUTPUT, OUTPUT, PIXELS, X, Y
from dpprims.kernels.matmul import cpu_tile
from dpprims.selector import BEST, FAIR, ON_CPU, Device, Params, Planner, Product, Shape, Variant
from dpprims.selector.loop import restride
from dpprims.selector.window import Convolution

MIN_PLANE = 128  # pixels; in bfyx the vectors run along a plane, and a smaller one wastes too many lanes
RANK = INPUT + 1  # the taps need no axes


def validate(params: Params[Convolution], device: Device) -> str | None:
    work = params.work
    is_pointwise = all((window.size, window.stride, window.before) == (1, 1, 0) for window in work.window_axes)
    if not is_pointwise or work.x.shape[3:] != work.result.shape[3:]:
        return "needs a 1x1 window with no stride or padding"
    return not_empty(params, device)


def priority(params: Params[Convolution], device: Device) -> int:
    """Rank first where the product fills its vectors, and otherwise just below cpu_direct (`FAIR`)."""
    x = params.work.x
    return BEST if x.shape[2] > 1 and (has_adjacent_features(x) or x.shape[3] * x.shape[4] >= MIN_PLANE) else FAIR + 1


def plan(params: Params[Convolution], planner: Planner) -> None:
    work = params.work
    x = work.x.along([BATCH, GROUP, INPUT, Y, X], RANK)
    weights = work.weights.view(work.weights.shape[:3], work.weights.strides[:3]).along([GROUP, OUTPUT, INPUT], RANK)
    rows: Shape
    columns: Shape
    if has_adjacent_features(work.targets[0]):
        a, b, rows, columns = x, weights, PIXELS, (OUTPUT,)
    else:
        a, b, rows, columns = weights, x, (OUTPUT,), (Y, X)
    stores = restride(work.result.stores, lambda tensor: tensor.along(OF_OUTPUT, RANK))
    product = Product.of((*work.result.shape, x.shape[INPUT]), stores, (INPUT,), a, b, rows, columns)
    cpu_tile.plan(Params(params.primitive, product, precision=params.precision), planner)


VARIANT = Variant("cpu_pointwise", ON_CPU, plan, priority, validate)
