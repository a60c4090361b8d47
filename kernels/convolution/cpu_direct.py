"""Any convolution as an implicit GEMM: the first matrix is a strided view of the windows, so no im2col is written.

The adjacent taps of a row are one contiguous run of the depth, which keeps the tile busy on an image of three features.
"""

import math
from dataclasses import replace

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
from dpprims.kernels.convolution.padding import InputForm
from dpprims.kernels.language.micro_kernel import FLOAT32_FMA, MicroKernel
from dpprims.kernels.matmul import cpu_tile, narrow
from dpprims.kernels.matmul.matrices import Axes, Sizes, as_matrix, epilogue_of, has_unit_stride, mergeable_runs
from dpprims.kernels.matmul.prologue import Matrix
from dpprims.selector import FAIR, ON_CPU, Device, DType, Loop, Params, Planner, Product, Shape, Tensor, Variant
from dpprims.selector.loop import restride
from dpprims.selector.window import Convolution, WeightsGradient

# Scaling each window to int16, or pairing its pixels for the weights' gradient, does write the windows out. That pays
# only for this many output features, and going forward only if each input lies in at most so many windows.
MIN_OUTPUTS_TO_COPY, MAX_OVERLAP = 128, 4


def _multiply(
    x_windows: Tensor, x_type: DType, b: Tensor, result: Loop, kept: Shape, micro_kernel: MicroKernel, planner: Planner
) -> None:
    """Plan the product of `x_windows` and `b`, which is the weights or, for their gradient, dy.

    `result` lies along the axes `kept`, and the output features are its columns. `x_type` is the input's type before
    any conversion for the micro-kernel.
    """
    a = x_windows.along(OF_WINDOWS, RANK)
    window = (TAP_Y, TAP_X, INPUT) if a.strides[INPUT] <= 1 else (INPUT, TAP_Y, TAP_X)
    rows, depth = (PIXELS, window) if BATCH in kept else (window, PIXELS)
    shape = (*a.shape[:OUTPUT], b.shape[OUTPUT], *a.shape[OUTPUT + 1 :])
    stores = restride(result.stores, lambda tensor: tensor.along(kept, RANK))
    product = Product.of(shape, stores, depth, replace(a, dtype=x_type), b, rows, (OUTPUT,))
    a = a.broadcast_to(shape)
    # Forward, the pixel axes merge only as far as the epilogue's tensors allow, so that it stays fused. A gradient of
    # the weights whose axes cannot merge is reordered afterwards.
    along_rows = [a, *(epilogue_of(product).tensors if BATCH in kept else ())]
    axes = Axes(
        batch=((GROUP,),), rows=mergeable_runs(rows, along_rows), columns=(OUTPUT,), depth=mergeable_runs(depth, [a])
    )
    if micro_kernel.has_words and BATCH not in kept:  # a word's members are pixels, so the windows are transposed
        axes = replace(axes, depth=(depth,))
        matrix = Matrix.stored(as_matrix(a, axes.of_a, planner, lambda view: has_unit_stride(view, -1)))
    else:
        matrix = _viewed(a, axes)
        if micro_kernel.has_words and not has_unit_stride(matrix.lead, -1):
            axes = replace(axes, depth=tuple((axis,) for axis in depth))  # a lone feature is then a word by itself
            matrix = _viewed(a, axes)
    cpu_tile.launch(product, axes, matrix, micro_kernel, planner)


def _viewed(a: Tensor, axes: Axes) -> Matrix:
    matrix = Matrix.viewing(a, axes.of_a)
    assert matrix is not None
    return matrix


def micro_kernel_for(work: Convolution, precision: DType, device: Device) -> MicroKernel:
    """An odd number of float features stays in float32: a word's spare member could be a NaN outside the window."""
    (batch, _, outputs, height, width), (inputs, *window) = work.result.shape, work.weights.shape[2:]
    sizes = Sizes(batch * height * width, outputs, inputs * math.prod(window))
    permitted = DType.FLOAT32 if inputs % 2 else precision
    micro_kernel = narrow.micro_kernel_for(work.x, work.weights, sizes, permitted, device)
    overlap = math.prod(window) / math.prod(axis.stride for axis in work.window_axes)
    writes_too_much = overlap > MAX_OVERLAP or (overlap > 1 and outputs < MIN_OUTPUTS_TO_COPY)
    return FLOAT32_FMA if narrow.is_scaled(work, micro_kernel) and writes_too_much else micro_kernel


def plan(params: Params[Convolution], planner: Planner) -> None:
    def run(work: Convolution) -> None:
        micro_kernel = micro_kernel_for(work, params.precision, planner.device)
        dtype = DType.FLOAT32 if narrow.is_scaled(work, micro_kernel) else micro_kernel.a_type
        form = InputForm(dtype, work.padding, narrow.offset_of_a(work.x, micro_kernel))
        x_windows = windows(work.x, work.window_axes, work.result.shape[3:], form, planner)
        weights = work.weights.along(OF_WEIGHTS, RANK)
        _multiply(x_windows, work.x.dtype, weights, work.result, OF_OUTPUT, micro_kernel, planner)

    in_phases(params.work, planner, run)


def plan_weights(params: Params[WeightsGradient], planner: Planner) -> None:
    work = params.work
    x_windows = windows(work.x, work.window_axes, work.dy.shape[3:], InputForm(), planner)
    dy = with_features_adjacent(work.dy, planner).along(OF_OUTPUT, RANK)
    (batch, _, outputs, height, width), micro_kernel = work.dy.shape, FLOAT32_FMA
    if outputs >= MIN_OUTPUTS_TO_COPY:
        sizes = Sizes(math.prod(work.result.shape[2:]), outputs, batch * height * width)
        micro_kernel = narrow.micro_kernel_for(x_windows, dy, sizes, params.precision, planner.device)
    _multiply(x_windows, x_windows.dtype, dy, work.result, OF_WEIGHTS, micro_kernel, planner)


VARIANT = Variant("cpu_direct", ON_CPU, plan, FAIR, not_empty)
WEIGHTS_VARIANT = Variant("cpu_direct", ON_CPU, plan_weights, FAIR, not_empty)
