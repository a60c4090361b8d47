"""Loops with an input whose fastest axis is not the output's, as the transposing variants see them."""

from typing import Any

from dpprims.kernels.language import View
from dpprims.selector import Device, DType, Loop, Params, Tensor

TURNED_TYPES = (DType.FLOAT16, DType.FLOAT32)


def _crossing_axis(loop: Loop) -> int | None:
    """The fastest axis of the largest input that is strided along the last."""
    crossing = [t for t in loop.sources if t.strides[-1] not in (0, 1) and 1 in t.strides and t.dtype in TURNED_TYPES]
    return max(crossing, key=lambda tensor: tensor.distinct).strides.index(1) if crossing else None


def validate(params: Params[Loop], device: Device) -> str | None:
    loop = params.work.collapsed
    if loop.gathers:
        return "does not read at computed indices"
    if any(target.strides[-1] != 1 for target in loop.targets):
        return "needs outputs with one unit stride in common"
    return "needs an input whose fastest axis is not the output's" if _crossing_axis(loop) is None else None


def in_planes(work: Loop) -> Loop:
    """With the input's fastest axis as the rows, and the output's as the columns."""
    loop = work.collapsed
    *outer, last = range(len(loop.shape))
    order = [*sorted(outer, key=lambda axis: axis == _crossing_axis(loop)), last]
    return loop.viewed(lambda tensor: tensor.transpose(order))


def runs_down(operand: Any) -> bool:
    """Of an operand of such a loop, while planning or inside the kernel."""
    if isinstance(operand, View):
        return operand.kind.strides[-2:] == (1, None) and operand.kind.dtype in TURNED_TYPES
    strides = operand.strides if isinstance(operand, Tensor) else (0, 0)
    return strides[-2] == 1 and strides[-1] not in (0, 1) and operand.dtype in TURNED_TYPES
