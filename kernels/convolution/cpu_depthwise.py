"""Plans a depthwise convolution on a CPU, or one whose groups are so narrow that a vector holds several.

Integers are multiplied in float32 too. That is exact, since a sum of `MAX_TERMS` products of bytes is below 2**24.
"""

import math
from collections.abc import Hashable
from dataclasses import replace

from dpprims.kernels import reduction
from dpprims.kernels.convolution.channels_last import (
    ImageShape,
    in_phases,
    not_empty,
    padded_copy,
    with_features_adjacent,
)
from dpprims.kernels.convolution.depthwise_kernels import convolve_depthwise, sum_depthwise
from dpprims.kernels.convolution.gathered import not_depthwise
from dpprims.kernels.convolution.padding import InputForm, Padding
from dpprims.kernels.elementwise import copy
from dpprims.kernels.matmul.balance import balanced_blocks
from dpprims.kernels.matmul.packing import packed_as
from dpprims.selector import (
    BEST,
    FAIR,
    ON_CPU,
    Constants,
    Device,
    Dispatch,
    DType,
    Loop,
    Params,
    Planner,
    Tensor,
    Variant,
    ceil_div,
    core_each,
    round_up,
)
from dpprims.selector.expression import SUM, reduce_sum
from dpprims.selector.loop import restride
from dpprims.selector.sizes import hint
from dpprims.selector.window import Convolution, WeightsGradient

MAX_TERMS = 72  # each output's sum is unrolled, so its length is limited
NARROW_IMAGE = 16  # pixels; up to here nearly every step touches the padding, so there should be few steps
# The most inputs to prefetch for each output. A convolution with a larger stride skips most of its inputs.
MAX_PREFETCH_FACTOR = 4


def _has_narrow_groups(work: Convolution | WeightsGradient, device: Device) -> bool:
    """Return whether each group has as many outputs as inputs, and a vector holds a whole number of groups."""
    if not isinstance(work, Convolution):
        return False
    groups, outputs, inputs = work.weights.shape[:3]
    fills_vectors = groups > 1 and outputs == inputs and inputs > 0 and device.lanes % inputs == 0
    return fills_vectors and all(tensor.merged([[1, 2]]) for tensor in work.result.tensors)


def validate(params: Params[Convolution | WeightsGradient], device: Device) -> str | None:
    work = params.work
    if not _has_narrow_groups(work, device) and (reason := not_depthwise(work)):
        return reason
    terms = work.x.shape[2] * math.prod(window.size for window in work.window_axes)
    return f"sums up to {MAX_TERMS} terms an output" if terms > MAX_TERMS else not_empty(params, device)


def priority(params: Params[Convolution], device: Device) -> int:
    """Rank first, unless a group fills a whole vector.

    Then cpu_direct (`FAIR`) wastes no lanes and needs no shuffles, so this variant ranks just below it.
    """
    return BEST if params.work.x.shape[2] < device.lanes else FAIR + 1


def _as_image(tensor: Tensor) -> Tensor:
    """View (batch, group, feature, y, x) as (batch, y, x, feature of all the groups)."""
    merged = tensor.merged([[0], [3], [4], [1, 2]])
    assert merged is not None
    return merged


def _constants(work: Convolution | WeightsGradient, device: Device, pixels: int, **more: Hashable) -> Constants:
    vertical, horizontal = (replace(window, before=0) for window in work.window_axes)  # padding is a run-time argument
    return Constants(
        lanes=device.lanes,
        vertical=vertical,
        horizontal=horizontal,
        pixels=pixels,
        input_columns=horizontal.reach(pixels),
        shared_rows=max(vertical.span - vertical.stride, 0),  # input rows that neighbouring bands both read
        prefetch_chunk=pixels * device.lanes * min(vertical.stride * horizontal.stride, MAX_PREFETCH_FACTOR),
        **more,
    )


def _pixels_per_step(width: int, device: Device) -> int:
    """Return how many neighbouring outputs of a row to accumulate at once.

    It is four, except that with 32 registers a narrow row is covered in one or two steps of seven or eight.
    """
    return 4 if width > NARROW_IMAGE or device.registers < 32 else 7 if width % 7 == 0 else 8


def _with_padding_written(work: Convolution, pixels: int, planner: Planner) -> Convolution:
    """Return `work` on a copy of its input that holds the padding, and is wide enough for whole steps of `pixels`.

    The kernel then masks no load but for a partial vector of features. A mask reads zeros, and is slow for bytes.
    """
    (vertical, horizontal), (height, width) = work.window_axes, work.result.shape[3:]
    size = vertical.reach(height), horizontal.reach(round_up(width, pixels))
    x = padded_copy(work.x, work.window_axes, size, InputForm(work.x.dtype, work.padding), False, planner)
    return replace(work, x=x, window_axes=tuple(replace(window, before=0) for window in work.window_axes))


def _launch(work: Convolution, planner: Planner) -> None:
    pixels = _pixels_per_step(hint(work.result.shape[-1]), planner.device)
    if work.is_integer:
        work = _with_padding_written(work, pixels, planner)
    # The kernel takes the weights as (tap y, tap x, input, group, output), with the last two axes merged.
    device, taps, group_size = planner.device, work.weights.transpose((3, 4, 2, 0, 1)), work.weights.shape[2]
    dense = packed_as("depthwise", taps, taps.shape, DType.FLOAT32, lambda packer, to: copy(taps, to, packer), planner)
    weights = dense.merged([[0], [1], [2], [3, 4]])
    assert weights is not None
    x, result = _as_image(with_features_adjacent(work.x, planner, work.is_integer)), work.result.viewed(_as_image)
    shape, (epilogue, operands) = ImageShape(*result.shape), result.as_program(given=[SUM])
    rows, vectors = shape.batch * shape.height, ceil_div(shape.features, device.lanes)
    cost = group_size * x.nbytes + result.nbytes
    feature_blocks = balanced_blocks(rows, vectors, core_each(device, rows * vectors, cost).groups)
    planner.launch(
        convolve_depthwise,
        core_each(device, rows * feature_blocks, cost),
        _constants(work, device, pixels, epilogue=epilogue, group_size=group_size, is_padded=work.is_integer),
        x.with_constant_strides(2),
        weights.with_constant_strides(4),
        tuple(each.with_constant_strides(2) if isinstance(each, Tensor) else each for each in operands),
        shape,
        Padding.of(work.window_axes),
        feature_blocks,
    )


def plan(params: Params[Convolution], planner: Planner) -> None:
    in_phases(params.work, planner, lambda phase: _launch(phase, planner))


def plan_weights(params: Params[WeightsGradient], planner: Planner) -> None:
    work, window = params.work, params.work.result.shape[3:]
    x, dy = (_as_image(with_features_adjacent(each, planner)) for each in (work.x, work.dy))
    shape, taps = ImageShape(*dy.shape), math.prod(window)
    rows = shape.batch * shape.height
    cores = hint(core_each(planner.device, rows, x.nbytes + dy.nbytes).groups)  # it is an axis of the partial sums
    dispatch = Dispatch(min(cores, rows), on_cores=True)
    partial_sums = planner.scratch((dispatch.groups, taps, shape.features))
    arguments = (
        x.with_constant_strides(2),
        dy.with_constant_strides(2),
        partial_sums.with_constant_strides(2),
        shape,
        Padding.of(work.window_axes),
    )
    planner.launch(sum_depthwise, dispatch, _constants(work, planner.device, pixels=1, taps=taps), *arguments)

    # Add up the cores' sums, in a loop over the cores and the axes of the weights.
    rank = 6
    core, group, _output, _input, tap_y, tap_x = range(rank)
    sums = reduce_sum(partial_sums.split(1, window).along([core, tap_y, tap_x, group], rank))
    stores = restride(work.result.stores, lambda tensor: tensor.along(range(group, rank), rank))
    over_cores = Loop((dispatch.groups, *work.result.shape), stores, reduced=(core,))
    planner.include(over_cores.replaced({SUM: sums}), reduction.VARIANTS)


VARIANT = Variant("cpu_depthwise", ON_CPU, plan, priority, validate)
WEIGHTS_VARIANT = Variant("cpu_depthwise", ON_CPU, plan_weights, BEST, validate)
