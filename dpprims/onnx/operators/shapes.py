"""Constants, shapes and views. Those that take any array work alike on the host and in the graph."""

import itertools
import math
from typing import Any

import numpy as np

from dpprims.core import checks
from dpprims.graph.traced_array import TracedArray
from dpprims.onnx.operators.context import Host, on_device
from dpprims.onnx.operators.on_host import SMALL
from dpprims.onnx.operators.registry import Ints, operator
from dpprims.primitives.concatenate import concatenate, pad
from dpprims.primitives.gather import gather
from dpprims.selector import ceil_div

MAX_RANGE = 1 << 24


def along(axis: int, rank: int, index: Any) -> tuple[Any, ...]:
    """A key that indexes one axis."""
    return *(slice(None),) * checks.axis_of(axis, rank), index


def positions(size: int, axis: int, rank: int) -> Host:
    if size > MAX_RANGE:
        raise ValueError(f"a range may have at most 2**24 elements, got {size}")
    return np.arange(size).reshape([-1 if each == axis else 1 for each in range(rank)])


@operator("Constant")
def _constant(
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Any:
    typed = ((value_float, "float32"), (value_floats, "float32"), (value_int, "int64"), (value_ints, "int64"))
    found = next((np.array(*each) for each in typed if each[0] is not None), value)
    if found is None:
        raise ValueError("it has no value")
    return found


@operator("ConstantOfShape")
def _constant_of_shape(shape: Ints, *, value: Any = None) -> Any:
    fill = on_device(np.float32(0) if value is None else value).reshape(())
    return fill.broadcast_to(checks.broadcast_shapes(tuple(shape))).copy()


@operator("Range")
def _range(start: Host, limit: Host, delta: Host, *, stash_type: int = 1) -> Any:
    first, last, step = start.item(), limit.item(), delta.item()
    count = math.ceil((last - first) / step) if start.dtype.kind == "f" else ceil_div(last - first, step)
    return (first + positions(max(count, 0), 0, 1) * step).astype(start.dtype)


@operator("Identity")
def _identity(x: Any) -> Any:
    return x


@operator("If")
def _if(condition: Host, *, then_branch: Any, else_branch: Any) -> Any:
    return then_branch if condition.item() else else_branch


@operator("Shape")
def _shape(x: Any, *, start: int = 0, end: int | None = None) -> Any:
    return np.array(x.shape[start:end], "int64")


@operator("Size")
def _size(x: Any) -> Any:
    return np.array(x.size, "int64")


@operator("Reshape")
def _reshape(x: Any, shape: Ints, *, allowzero: int = 0) -> Any:
    return x.reshape([x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)])


@operator("Flatten")
def flatten(x: Any, *, axis: int = 1) -> Any:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def _squeeze(x: Any, axes: Ints | None = None) -> Any:
    return x.squeeze(tuple(axes) if axes else None)


@operator("Unsqueeze")
def _unsqueeze(x: Any, axes: Ints) -> Any:
    rank, sizes = x.ndim + len(axes), list(x.shape)
    for axis in sorted(checks.axis_of(each, rank) for each in axes):
        sizes.insert(axis, 1)
    return x.reshape(sizes)


@operator("Transpose")
def _transpose(x: Any, *, perm: Any = None) -> Any:
    return x.transpose(perm)


@operator("Expand")
def _expand(x: Any, shape: Ints) -> Any:
    full = checks.broadcast_shapes(x.shape, tuple(shape))
    stays = isinstance(x, np.ndarray) and math.prod(full) <= SMALL
    return np.broadcast_to(x, full) if stays else on_device(x).broadcast_to(full)


@operator("Tile")
def _tile(x: TracedArray, repeats: Ints) -> Any:
    for axis, count in zip(range(x.ndim), repeats, strict=True):
        before, (size, *after) = x.shape[:axis], x.shape[axis:]
        if count != 1:
            x = x.reshape(*before, 1, size, *after).broadcast_to((*before, count, size, *after))
            x = x.reshape(*before, count * size, *after)
    return x


@operator("Slice")
def _slice(x: Any, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Any:
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        x = x[along(axis, x.ndim, slice(max(start, -x.shape[axis]), end, step))]
    return x


@operator("Split")
def _split(x: Any, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int) -> Any:
    size = x.shape[axis]
    if split and (sum(split) != size or min(split) < 0):
        raise ValueError(f"the parts {split} must add up to {size}")
    edges = [0, *itertools.accumulate(split or [ceil_div(size, outputs)] * outputs)]
    return [x[along(axis, x.ndim, slice(*pair))] for pair in itertools.pairwise(edges)]


@operator("Concat")
def _concatenate(*inputs: TracedArray, axis: int) -> Any:
    return concatenate(inputs, axis) if len(inputs) != 1 else inputs[0]


@operator("DepthToSpace")
def _depth_to_space(x: TracedArray, *, blocksize: int, mode: str = "DCR") -> Any:
    (batch, features, height, width), side = x.shape, blocksize
    depth = features // side**2
    blocks, order = (
        ((side, side, depth), (0, 3, 4, 1, 5, 2)) if mode == "DCR" else ((depth, side, side), (0, 1, 4, 2, 5, 3))
    )
    return x.reshape(batch, *blocks, height, width).transpose(order).reshape(batch, depth, height * side, width * side)


@operator("SpaceToDepth")
def _space_to_depth(x: TracedArray, *, blocksize: int, mode: str = "DCR") -> Any:
    (batch, features, height, width), side = x.shape, blocksize
    blocks = x.reshape(batch, features, height // side, side, width // side, side)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(batch, features * side**2, height // side, width // side)


@operator("Pad")
def _pad(
    x: TracedArray, pads: Ints, value: Host | None = None, axes: Ints | None = None, *, mode: str = "constant"
) -> Any:
    widths, half = [(0, 0)] * x.ndim, len(pads) // 2
    for axis, before, after in zip(axes or range(x.ndim), pads[:half], pads[half:], strict=True):
        size = x.shape[axis]
        if size + before + after < 0:
            raise ValueError(f"an axis of size {size} cannot be padded by {before} and {after}")
        x = x[along(axis, x.ndim, slice(max(-before, 0), max(size + min(after, 0), 0)))]
        widths[axis] = max(before + min(size + after, 0), 0), max(after + min(size + before, 0), 0)
    if mode != "wrap":
        return pad(x, widths, mode, value.item() if value is not None and value.size else 0) if np.any(widths) else x
    for axis, (before, after) in enumerate(widths):
        places = (positions(before + x.shape[axis] + after, axis, x.ndim) - before) % max(x.shape[axis], 1)
        x = gather(x, on_device(places), axis) if before or after else x
    return x
