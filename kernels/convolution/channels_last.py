"""The fast kernels vectorise along the features. Tensors in other layouts are reordered on the way in and out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from dpprims.kernels import elementwise
from dpprims.kernels.convolution.padding import InputForm, Padding, pad
from dpprims.kernels.elementwise import copy
from dpprims.kernels.language.micro_kernel import FLOAT32_FMA
from dpprims.kernels.matmul.matrices import is_streamed
from dpprims.kernels.matmul.narrow import scratch_with_slack
from dpprims.selector import Device, DType, Loop, Params, Planner, Shape, Tensor
from dpprims.selector.expression import SUM, lift
from dpprims.selector.sizes import is_size, sym_min
from dpprims.selector.window import Convolution, WeightsGradient, WindowAxis, sliding

CHANNELS_LAST = (0, 3, 4, 1, 2)  # the order in memory of (batch, group, feature, y, x)
FEW_PLANES = 4  # an input with so few features, such as a photograph, is read in the layout that it has


class ImageShape(NamedTuple):
    batch: int
    height: int
    width: int
    features: int


def has_adjacent_features(tensor: Tensor) -> bool:
    """Return whether the features of all groups are contiguous in memory, as in channels-last (byxf, or NHWC)."""
    features = tensor.merged([[1, 2]])
    return features is not None and (features.strides == (1,) or features.size == 1)


def with_features_adjacent(x: Tensor, planner: Planner, keeps_type: bool = False) -> Tensor:
    """Return `x`, or a channels-last copy of it.

    On a CPU the result is also float32, unless `keeps_type`. A GPU always keeps it, as it converts into local memory.
    """
    dtype = FLOAT32_FMA.a_type if planner.device.is_cpu and not keeps_type else x.dtype
    if has_adjacent_features(x) and x.dtype == dtype:
        return x
    planner.note(f"reorders a {x.dtype} input to byxf")
    reordered = planner.scratch(x.shape, dtype, CHANNELS_LAST)
    copy(x, reordered, planner)
    return reordered


def padded_copy(
    x: Tensor, window_axes: Sequence[WindowAxis], size: Sequence[int], form: InputForm, planar: bool, planner: Planner
) -> Tensor:
    """Return a padded copy of `x`, of height and width `size`, that starts at the first window.

    Negative padding crops `x`. The copy is channels-first if `planar`, and otherwise channels-last.
    """
    planner.note("copies the input with its padding")
    padded, starts = (
        scratch_with_slack((*x.shape[:3], *size), form.dtype, None if planar else CHANNELS_LAST, planner),
        [],
    )
    for axis, window in enumerate(window_axes, 3):
        starts.append(min(max(window.before, 0), padded.shape[axis]))
        count = max(sym_min(x.shape[axis] + window.before, padded.shape[axis]) - starts[-1], 0)
        x = x.narrow(axis, starts[-1] - window.before, count)
    # `pad` takes (..., row, column). In channels-last, the columns are x, group and feature merged into one axis.
    as_rows = ([0], [1], [2], [3], [4]) if planar else ([0], [3], [4, 1, 2])
    source, target = x.merged(as_rows), padded.merged(as_rows)
    if source is None or source.strides[-1] > 1:
        dense = planner.scratch(x.shape, x.dtype if x.dtype.is_integer else DType.FLOAT32, CHANNELS_LAST)
        copy(x, dense, planner)
        source = dense.merged(as_rows)
    assert source and target
    top, left = starts
    pad(source, target, Padding(top, left * (1 if planar else x.shape[1] * x.shape[2])), form, planner)
    return padded


def _needs_padding(window: WindowAxis, needed: int, present: int) -> bool:
    """The phases of a strided gradient overhang the image only at odd or only at even sizes. One plan serves both."""
    overhang = needed - window.before - present
    return window.before > 0 or (is_size(overhang) and window.stride == 1 < window.size) or overhang > 0


def windows(x: Tensor, window_axes: Sequence[WindowAxis], outputs: Shape, form: InputForm, planner: Planner) -> Tensor:
    """Return the windows as (batch, group, feature, y, x, tap y, tap x): a view of `x`, or of a padded copy.

    A channels-first input with few features keeps its layout. The register tile reads it one element at a time anyway,
    so the only cost is shorter inner loops. A 1x1 window may keep the type of `x`, which the tile's kernel converts.
    """
    size = [window.reach(count) for window, count in zip(window_axes, outputs, strict=True)]
    planar = x.shape[2] <= FEW_PLANES and x.strides[4] == 1 and x.dtype == form.dtype == DType.FLOAT32
    members, has_taps = 32 // form.dtype.bits, any(window.size > 1 for window in window_axes)
    lacks_words = members > 1 and has_taps and (x.dtype != form.dtype or x.shape[2] % members > 0)
    if lacks_words or any(map(_needs_padding, window_axes, size, x.shape[3:])):
        return sliding(padded_copy(x, window_axes, size, form, planar, planner), window_axes, outputs)
    image, (top, left) = x if planar else with_features_adjacent(x, planner, members > 1), Padding.of(window_axes)
    return sliding(image.narrow(3, -top, size[0]).narrow(4, -left, size[1]), window_axes, outputs)


def in_phases(work: Convolution, planner: Planner, run: Callable[[Convolution], None]) -> None:
    """Call `run` on each phase of `work`: the forward convolutions that a transposed one splits into, or itself.

    `run` always gets a channels-last result and at least one tap. A phase with no taps only runs its epilogue on 0.
    """
    result = work.result
    if work.transposed:
        work = replace(work, x=with_features_adjacent(work.x, planner, work.is_integer))
    is_fused = all(has_adjacent_features(t) for t in result.tensors if t in result.targets or is_streamed(t, result))
    if not is_fused:
        planner.note("reorders the result from byxf")
        sums = planner.scratch(result.shape, work.accumulator_type, CHANNELS_LAST)
        work = replace(work, result=Loop(result.shape, ((sums, SUM),)))
    for phase in work.phases():
        if phase.weights.size:
            run(phase)
        else:
            planner.include(phase.result.replaced({SUM: lift(0.0)}), elementwise.VARIANTS)
    if not is_fused:
        planner.include(result.replaced({SUM: lift(sums)}), elementwise.VARIANTS)


def not_empty(params: Params[Convolution | WeightsGradient], device: Device) -> str | None:
    """Return the reason to reject work that has an empty tensor, or None."""
    is_empty = any(tensor.size == 0 for tensor in params.work.sources + params.work.targets)
    return "does not take empty tensors" if is_empty else None
