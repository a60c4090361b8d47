"""Any convolution as an implicit GEMM: the first matrix is a strided view of the windows, so no im2col is written.

The adjacent taps of a row are one contiguous run of the depth, which keeps the tile busy on an image of three features.
"""

from dpprims.kernels.convolution.channels_last import in_phases, not_empty, windows, with_features_adjacent
from dpprims.kernels.convolution.gathered import (
    BATCH,
    GROUP,
    INPUT,
    OF_OUTPUT,
    OF_WEIGHTS,
    OF_WINDOWS,
    OUTPUT,
    PIXELS,
    RANK,
    TAP_X,
    TAP_Y,
)
from dpprims.kernels.matmul import cpu_tile
from dpprims.kernels.matmul.matrices import Axes, epilogue_of, mergeable_runs
from dpprims.kernels.matmul.prologue import Matrix
from dpprims.selector import FAIR, FLOATS_ON_CPU, Loop, Params, Planner, Product, Shape, Tensor, Variant
from dpprims.selector.loop import restride
from dpprims.selector.window import Convolution, WeightsGradient


def _multiply(x_windows: Tensor, b: Tensor, result: Loop, kept: Shape, planner: Planner) -> None:
    """Plan the product of `x_windows` and `b`, which is the weights or, for their gradient, dy.

    `result` lies along the axes `kept`, and the output features are its columns.
    """
    a = x_windows.along(OF_WINDOWS, RANK)
    window = (TAP_Y, TAP_X, INPUT) if a.strides[INPUT] <= 1 else (INPUT, TAP_Y, TAP_X)
    rows, depth = (PIXELS, window) if BATCH in kept else (window, PIXELS)
    shape = (*a.shape[:OUTPUT], b.shape[OUTPUT], *a.shape[OUTPUT + 1 :])
    stores = restride(result.stores, lambda tensor: tensor.along(kept, RANK))
    product = Product.of(shape, stores, depth, a, b, rows, (OUTPUT,))
    a = a.broadcast_to(shape)
    # Forward, the pixel axes merge only as far as the epilogue's tensors allow, so that it stays fused. A gradient of
    # the weights whose axes cannot merge is reordered afterwards.
    along_rows = [a, *(epilogue_of(product).tensors if BATCH in kept else ())]
    axes = Axes(
        batch=((GROUP,),), rows=mergeable_runs(rows, along_rows), columns=(OUTPUT,), depth=mergeable_runs(depth, [a])
    )
    matrix = Matrix.viewing(a, axes.of_a)
    assert matrix is not None
    cpu_tile.launch(product, axes, matrix, planner)


def plan(params: Params[Convolution], planner: Planner) -> None:
    def run(work: Convolution) -> None:
        x_windows = windows(work.x, work.window_axes, work.result.shape[3:], planner)
        _multiply(x_windows, work.weights.along(OF_WEIGHTS, RANK), work.result, OF_OUTPUT, planner)

    in_phases(params.work, planner, run)


def plan_weights(params: Params[WeightsGradient], planner: Planner) -> None:
    work = params.work
    x_windows = windows(work.x, work.window_axes, work.dy.shape[3:], planner)
    _multiply(
        x_windows, with_features_adjacent(work.dy, planner).along(OF_OUTPUT, RANK), work.result, OF_WEIGHTS, planner
    )


VARIANT = Variant("cpu_direct", FLOATS_ON_CPU, plan, FAIR, not_empty)
WEIGHTS_VARIANT = Variant("cpu_direct", FLOATS_ON_CPU, plan_weights, FAIR, not_empty)
