"""Analysis for the transposing variants. An input is *crossing* if its fastest axis is not the output's."""

from dpprims.kernels.language import View
from dpprims.selector import Device, DType, Loop, Params, Tensor
from dpprims.selector.sizes import hint


def _fits_float32(dtype: DType) -> bool:
    """Whether `dtype` can be transposed, which the kernels do in float32."""
    return dtype.compute_type == DType.FLOAT32


def _crossing_axis(loop: Loop) -> int | None:
    """Return the fastest axis of the largest input that is strided along the last axis."""
    crossing = [t for t in loop.sources if t.strides[-1] not in (0, 1) and 1 in t.strides and _fits_float32(t.dtype)]
    return max(crossing, key=lambda tensor: hint(tensor.distinct)).strides.index(1) if crossing else None


def validate(params: Params[Loop], device: Device) -> str | None:
    loop = params.work.collapsed
    if loop.gathers:
        return "does not read at computed indices"
    if any(target.strides[-1] != 1 for target in loop.targets):
        return "needs outputs with one unit stride in common"
    return "needs an input whose fastest axis is not the output's" if _crossing_axis(loop) is None else None


def in_planes(work: Loop) -> Loop:
    """Reorder the axes so that the last two are the crossing input's fastest axis and the output's."""
    loop = work.collapsed
    *outer, last = range(len(loop.shape))
    order = [*sorted(outer, key=lambda axis: axis == _crossing_axis(loop)), last]
    return loop.viewed(lambda tensor: tensor.transpose(order))


def is_column_major(operand: object) -> bool:
    """Whether an operand of such a loop is column-major. It takes a planner's tensors and a kernel's views."""
    if isinstance(operand, View):
        return operand.kind.strides[-2:] == (1, None) and _fits_float32(operand.kind.dtype)
    if not isinstance(operand, Tensor):
        return False
    return operand.strides[-2] == 1 and operand.strides[-1] not in (0, 1) and _fits_float32(operand.dtype)
