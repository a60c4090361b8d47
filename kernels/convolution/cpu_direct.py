"""Any convolution as a matrix product whose first matrix is a view of the windows, so nothing like im2col is written.

Where the taps of a row are adjacent they are one run of the depth, which keeps the tile busy on a 3-feature image.
"""

from collections.abc import Sequence

from dpprims.kernels.convolution.channels_last import in_phases, not_empty, ready, windows
from dpprims.kernels.convolution.gathered import (
    BATCH,
    GROUP,
    INPUT,
    OF_OUTPUT,
    OF_WEIGHTS,
    OF_WINDOWS,
    OUTPUT,
    TAP_X,
    TAP_Y,
    X,
    Y,
)
from dpprims.kernels.matmul import cpu_tile
from dpprims.kernels.matmul.matrices import Axes
from dpprims.selector import FAIR, ON_CPU, Loop, Params, Planner, Product, Shape, Tensor, Variant
from dpprims.selector.loop import restride
from dpprims.selector.window import Convolution, WeightsGradient

PIXELS = (BATCH, Y, X)


def _runs(axes: Shape, tensors: Sequence[Tensor]) -> tuple[Shape, ...]:
    """The last axes that all `tensors` step through with one stride, after the others one by one."""
    first = next(n for n in range(len(axes)) if all(tensor.merged([axes[n:]]) for tensor in tensors))
    return *((axis,) for axis in axes[:first]), axes[first:]


def _multiply(taps: Tensor, b: Tensor, result: Loop, kept: Shape, planner: Planner) -> None:
    """`result` lies along the axes `kept`, and has the outputs as its columns."""
    a = taps.along(OF_WINDOWS, 8)
    window = (TAP_Y, TAP_X, INPUT) if a.strides[INPUT] <= 1 else (INPUT, TAP_Y, TAP_X)
    rows, depth = (PIXELS, window) if BATCH in kept else (window, PIXELS)
    shape = (*a.shape[:OUTPUT], b.shape[OUTPUT], *a.shape[OUTPUT + 1 :])
    stores = restride(result.stores, lambda tensor: tensor.along(kept, 8))
    product = Product.of(shape, stores, depth, a, b, rows, (OUTPUT,))
    walked = [product.a, *(tensor for tensor in product.tensors if BATCH in kept and tensor != product.b)]
    axes = Axes(((GROUP,),), _runs(rows, walked), (OUTPUT,), _runs(depth, [product.a]))
    matrix = product.a.merged(axes.of_a)
    assert matrix is not None
    cpu_tile.launch(product, axes, matrix, planner)


def plan(params: Params[Convolution], planner: Planner) -> None:
    def run(work: Convolution) -> None:
        taps = windows(work.x, work.window_axes, work.result.shape[3:], planner)
        _multiply(taps, work.weights.along(OF_WEIGHTS, 8), work.result, OF_OUTPUT, planner)

    in_phases(params.work, planner, run)


def plan_weights(params: Params[WeightsGradient], planner: Planner) -> None:
    work = params.work
    taps = windows(work.x, work.window_axes, work.dy.shape[3:], planner)
    _multiply(taps, ready(work.dy, planner).along(OF_OUTPUT, 8), work.result, OF_WEIGHTS, planner)


VARIANT = Variant("cpu_direct", ON_CPU, plan, FAIR, not_empty)
WEIGHTS_VARIANT = Variant("cpu_direct", ON_CPU, plan_weights, FAIR, not_empty)
