"""The fast kernels run along features. Tensors that lie otherwise are reordered on the way in and out."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from dpprims.kernels import elementwise
from dpprims.kernels.convolution.padding import pad
from dpprims.kernels.elementwise import copy
from dpprims.selector import Device, DType, Loop, Params, Planner, Shape, Tensor
from dpprims.selector.expression import SUM, lift
from dpprims.selector.window import Convolution, WeightsGradient, WindowAxis, sliding

ORDER = (0, 3, 4, 1, 2)  # of (batch, group, feature, y, x) in memory
FEW_PLANES = 4


def runs_along_features(tensor: Tensor) -> bool:
    features = tensor.merged([[1, 2]])
    return features is not None and (features.strides == (1,) or features.size == 1)


def ready(x: Tensor, planner: Planner) -> Tensor:
    """With adjacent features. A CPU's tile also wants float32, where a GPU converts as it fills local memory."""
    dtype = DType.FLOAT32 if planner.device.is_cpu else x.dtype
    if runs_along_features(x) and x.dtype == dtype:
        return x
    planner.note(f"reorders a {x.dtype} input to byxf")
    reordered = planner.scratch(x.shape, dtype, ORDER)
    copy(x, reordered, planner)
    return reordered


def _padded(x: Tensor, window_axes: Sequence[WindowAxis], reach: list[int], planar: bool, planner: Planner) -> Tensor:
    planner.note("copies the input with its padding")
    padded, firsts = planner.scratch((*x.shape[:3], *reach), order=None if planar else ORDER), []
    for axis, window_axis in enumerate(window_axes, 3):
        firsts.append(min(max(window_axis.before, 0), padded.shape[axis]))
        count = max(min(x.shape[axis] + window_axis.before, padded.shape[axis]) - firsts[-1], 0)
        x = x.narrow(axis, firsts[-1] - window_axis.before, count)
    rows = ([0], [1], [2], [3], [4]) if planar else ([0], [3], [4, 1, 2])
    source, target = x.merged(rows), padded.merged(rows)
    if source is None or source.strides[-1] > 1:
        dense = planner.scratch(x.shape, order=ORDER)
        copy(x, dense, planner)
        source = dense.merged(rows)
    assert source and target
    pad(source, target, firsts[0], firsts[1] * (1 if planar else x.shape[1] * x.shape[2]), planner)
    return padded


def windows(x: Tensor, window_axes: Sequence[WindowAxis], outputs: Shape, planner: Planner) -> Tensor:
    """(batch, group, feature, y, x, tap y, tap x), as a view of `x` or of a copy with its padding written out.

    A few planes, such as a photograph's, stay planes: the tile reads single elements, so only their runs get shorter.
    """
    reach = [window_axis.reach(count) for window_axis, count in zip(window_axes, outputs, strict=True)]
    planar = x.shape[2] <= FEW_PLANES and x.strides[4] == 1 and x.dtype == DType.FLOAT32
    if all(
        window_axis.before <= 0 and r - window_axis.before <= n
        for window_axis, r, n in zip(window_axes, reach, x.shape[3:], strict=True)
    ):
        padded = x if planar else ready(x, planner)
        padded = padded.narrow(3, -window_axes[0].before, reach[0]).narrow(4, -window_axes[1].before, reach[1])
    else:
        padded = _padded(x, window_axes, reach, planar, planner)
    return sliding(padded, window_axes, outputs)


def in_phases(work: Convolution, planner: Planner, run: Callable[[Convolution], None]) -> None:
    """`run` each forward part of `work`, which is not empty and has a result with adjacent features."""
    result = work.result
    if work.transposed:
        work = replace(work, x=ready(work.x, planner))
    fits = all(runs_along_features(t) for t in result.tensors if t in result.targets or t.distinct == result.size)
    if not fits:
        planner.note("reorders the result from byxf")
        sums = planner.scratch(result.shape, order=ORDER)
        work = replace(work, result=Loop(result.shape, ((sums, SUM),)))
    for phase in work.phases():
        if phase.weights.size:
            run(phase)
        else:
            planner.include(phase.result.replaced({SUM: lift(0.0)}), elementwise.VARIANTS)
    if not fits:
        planner.include(result.replaced({SUM: lift(sums)}), elementwise.VARIANTS)


def not_empty(params: Params[Convolution | WeightsGradient], device: Device) -> str | None:
    return (
        "does not take empty tensors"
        if any(tensor.size == 0 for tensor in params.work.sources + params.work.targets)
        else None
    )
