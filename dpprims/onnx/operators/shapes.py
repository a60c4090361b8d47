"""Constants, shapes and views. Those that take `AnyArray` work both on the host and in the graph."""

import itertools
import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from dpprims.core import checks
from dpprims.core.operands import Array
from dpprims.frontend import shapes
from dpprims.frontend.shapes import MAX_RANGE, arange, index_along
from dpprims.frontend.size_arrays import host_array, items_of
from dpprims.frontend.values import MAX_HOST_ELEMENTS, AnyArray, HostArray, fit_on_host, on_device
from dpprims.graph.graph import TracedArray
from dpprims.onnx.model import Body, Operation
from dpprims.onnx.operators.registry import Ints, Scalar, Template, operator
from dpprims.primitives.concatenate import concatenate
from dpprims.selector import ceil_div
from dpprims.selector.sizes import is_symbolic


@operator("Constant")
def _constant(
    *,
    value: AnyArray | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> AnyArray:
    typed = ((value_float, "float32"), (value_floats, "float32"), (value_int, "int64"), (value_ints, "int64"))
    found = next((np.array(numbers, dtype) for numbers, dtype in typed if numbers is not None), value)
    if found is None:
        raise ValueError("it has no value")
    return found


@operator("Expand")
def _expand(x: AnyArray, shape: Ints) -> Array:
    full = checks.broadcast_shapes(x.shape, tuple(shape))
    if not isinstance(x, TracedArray) and not is_symbolic(full) and math.prod(full) <= MAX_HOST_ELEMENTS:
        return host_array(np.broadcast_to(items_of(x), full), x.dtype)
    return on_device(x).broadcast_to(full)


@operator("ConstantOfShape")
def _constant_of_shape(shape: Ints, *, value: AnyArray | None = None) -> Array:
    return _expand(np.zeros((), "float32") if value is None else value.reshape(()), shape).copy()


def _range_length(start: float, limit: float, delta: float) -> int:
    if not delta or not abs((limit - start) / delta) < math.inf:
        raise ValueError(f"there is no range from {start} to {limit} in steps of {delta}")
    if isinstance(start, int) and isinstance(limit, int) and isinstance(delta, int):
        return max(ceil_div(limit - start, delta), 0)
    return max(math.ceil((limit - start) / delta), 0)


def _long_range(range_node: Operation) -> Iterator[str]:
    numbers = [edge.number for edge in range_node.inputs if edge and edge.number is not None]
    if len(numbers) == 3 and _range_length(*numbers) > MAX_RANGE:
        yield "of over 2**24 elements"


@operator("Range", refuses=_long_range)
def _range(start: Scalar, limit: Scalar, delta: Scalar, *, stash_type: int = 1) -> Array:
    first, last, step = (each.item() for each in (start, limit, delta))
    return arange(first, _range_length(first, last, step), step, start.dtype)


@operator("Identity")
def _identity(x: AnyArray) -> AnyArray:
    return x


@operator("If", max_outputs=None)
def _if(condition: HostArray, *, then_branch: Body, else_branch: Body) -> Body:
    return then_branch if condition.item() else else_branch


@operator("Shape")
def _shape(x: Template, *, start: int = 0, end: int | None = None) -> Array:
    return host_array(x.shape[start:end], "int64")


@operator("Size")
def _size(x: Template) -> Array:
    return host_array(x.size, "int64")


@operator("Reshape")
def _reshape(x: AnyArray, shape: Ints, *, allowzero: int = 0) -> AnyArray:
    """A 0 copies the input's size. Such axes are left out when a -1 is resolved, so that an empty batch works."""
    copied = {axis for axis, size in enumerate(shape) if size == 0 and not allowzero}
    sizes = [x.shape[axis] if axis in copied else size for axis, size in enumerate(shape)]
    if sizes.count(-1) == 1 and any(sizes[axis] == 0 for axis in copied):
        remaining = math.prod(size for axis, size in enumerate(x.shape) if axis not in copied)
        sizes[sizes.index(-1)] = remaining // -math.prod(size for axis, size in enumerate(sizes) if axis not in copied)
    return (on_device(x) if is_symbolic(tuple(sizes)) else x).reshape(sizes)


@operator("Flatten")
def flatten(x: AnyArray, *, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def _squeeze(x: AnyArray, axes: Ints | None = None) -> AnyArray:
    return x.squeeze(tuple({checks.axis_of(axis, x.ndim) for axis in axes}) if axes else None)


@operator("Unsqueeze")
def _unsqueeze(x: AnyArray, axes: Ints) -> AnyArray:
    rank, sizes = x.ndim + len(axes), list(x.shape)
    for axis in sorted(checks.axis_of(each, rank) for each in axes):
        sizes.insert(axis, 1)
    return x.reshape(sizes)


@operator("Transpose")
def _transpose(x: AnyArray, *, perm: Ints | None = None) -> AnyArray:
    return x.transpose(perm)


@operator("Tile")
def _tile(x: TracedArray, repeats: Ints) -> TracedArray:
    return shapes.tile(x, repeats)


@operator("Slice")
def _slice(x: AnyArray, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> AnyArray:
    axes, steps = axes or list(range(len(starts))), steps or [1] * len(starts)
    x = on_device(x) if is_symbolic((*starts, *ends)) else x
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        x = x[index_along(axis, x.ndim, slice(start if start >= 0 else max(start, -x.shape[axis]), end, step))]
    return x


@operator("Split", max_outputs=None)
def _split(x: AnyArray, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int) -> list[Array]:
    size, count = x.shape[axis], num_outputs or outputs
    if split and (sum(split) != size or any(part < 0 for part in split) or len(split) < outputs):
        raise ValueError(f"there must be {outputs} parts that add up to {size}, got {split}")
    bounds = [0, *itertools.accumulate(split or [ceil_div(size, count)] * max(count, outputs))]
    return [x[index_along(axis, x.ndim, slice(start, end))] for start, end in itertools.pairwise(bounds)]


@operator("Concat")
def _concatenate(*inputs: AnyArray, axis: int) -> Array:
    if fit_on_host(*inputs):
        items = [items_of(each) for each in inputs if not isinstance(each, TracedArray)]
        return host_array(np.concatenate(items, axis), inputs[0].dtype)
    return concatenate(list(map(on_device, inputs)), axis) if len(inputs) != 1 else inputs[0]


@operator("DepthToSpace")
def _depth_to_space(x: TracedArray, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> TracedArray:
    (batch, features, height, width), side = x.shape, blocksize
    depth = features // side**2
    if mode == "DCR":
        blocks = x.reshape(batch, side, side, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, side, side, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * side, width * side)


@operator("SpaceToDepth")
def _space_to_depth(x: TracedArray, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> TracedArray:
    (batch, features, height, width), side = x.shape, blocksize
    blocks = x.reshape(batch, features, height // side, side, width // side, side)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(batch, features * side**2, height // side, width // side)


@operator("Pad")
def _pad(
    x: TracedArray,
    pads: Ints,
    value: AnyArray | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Array:
    widths, half = [(0, 0)] * x.ndim, len(pads) // 2
    for axis, before, after in zip(axes or range(x.ndim), pads[:half], pads[half:], strict=True):
        widths[checks.axis_of(axis, x.ndim)] = before, after
    return shapes.pad(x, widths, mode, value)
