"""Reading and writing an array at indices that other arrays hold."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from dpprims.core import checks, windows
from dpprims.core.apply import apply, gradient_from
from dpprims.core.operands import Array
from dpprims.core.primitive import Call, Description, Forward, primitive
from dpprims.kernels import elementwise
from dpprims.kernels import scatter as kernels
from dpprims.kernels.scatter import Scatter
from dpprims.selector import Loop, Shape, Tensor
from dpprims.selector.expression import Expr, affine, lift, runtime_scalar, take, where
from dpprims.selector.tensor import dense_strides

Indices: TypeAlias = Array | Sequence[Array]  # one array for each axis that is indexed

SCATTER_MODES = ("set", "add", "mul", "max", "min")


def _checked(call: Call, x: Tensor, indices: Sequence[Description], axes: Shape) -> tuple[Shape, dict[int, Expr]]:
    """Check the indices. Return the result's shape, and for each of `axes` its index with negative values wrapped."""
    axes = tuple(checks.axis_of(axis, x.rank) for axis in axes)
    if not 0 < len(set(axes)) == len(axes) == len(indices):
        raise ValueError(f"each array of indices needs an axis of its own, got {len(indices)} for axis={axes}")
    index_along, shapes = {}, [tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))]
    for axis, operand in zip(axes, indices, strict=True):
        each = call.indices("indices", operand, x.shape[axis], low=-x.shape[axis])
        if each.rank != x.rank:
            raise ValueError(f"indices must have as many axes as x of shape {x.shape}, got {each.shape}")
        index_along[axis] = where(lift(each) < 0, lift(each) + runtime_scalar(x.shape[axis]), each)
        shapes.append(each.shape)
    return checks.broadcast_shapes(*shapes), index_along


def _operands_and_options(
    caller: str, indices: Indices, axis: int | Sequence[int]
) -> tuple[tuple[Array, ...], tuple[Shape]]:
    """The arrays of indices as operands, and their axes as the one option."""
    arrays = tuple(indices) if isinstance(indices, list | tuple) else (indices,)
    return arrays, windows.hashable(caller, axis=axis if isinstance(axis, list | tuple) else (axis,))


@primitive(elementwise.VARIANTS, windowed=True)
def _gather(call: Call, x: Description, *indices: Description, axes: Shape) -> Loop:
    x = checks.array("x", x)
    shape, index_along = _checked(call, x, indices, axes)
    return Loop(
        shape, ((call.result(shape, x.dtype, x.order if 1 not in x.shape[1:] else None), take(x, index_along)),)
    )


def gather(x: Array, indices: Indices, axis: int | Sequence[int] = -1, *, out: Array | None = None) -> Array:
    """As NumPy's take_along_axis: `indices` have as many axes as `x`, and broadcast with it along the others.

    With a list of index arrays, `axis` lists the axis of each. A negative index counts from the end. The call blocks
    until the indices have been bounds-checked.
    """
    arrays, options = _operands_and_options("gather", indices, axis)
    return apply(_gather, (x, *arrays), options, out)


def _scatter_work(call: Call, x: Tensor, updates: Tensor, indices: Sequence[Description], axes: Shape) -> Scatter:
    """Make a scatter of single elements into a result of the shape of `x`, addressed by row-major offset."""
    shape, index_along = _checked(call, x, indices, axes)
    if updates.shape != shape:
        raise ValueError(f"there must be one element for each index, shape {shape}, got {updates.shape}")
    strides = dense_strides(x.shape)
    offset = affine(
        shape, {axis: strides[axis] for axis in range(x.rank) if axis not in index_along and x.shape[axis] > 1}
    )
    for axis, index in index_along.items():
        offset += index * runtime_scalar(strides[axis])
    rows = updates.along(range(updates.rank), updates.rank + 1)
    return Scatter(
        rows, offset, call.result(x.shape, x.dtype), by_element=True, apart=0 not in index_along and x.shape[0] > 1
    )


@primitive(kernels.VARIANTS)
def _gather_grad(call: Call, dy: Description, x: Description, *indices: Description, axes: Shape) -> Scatter:
    x = checks.floats("x", x)
    return _scatter_work(call, x, checks.floats("dy", dy, x), indices, axes)


def gather_grad(
    dy: Array, x: Array, indices: Indices, axis: int | Sequence[int] = -1, *, out: Array | None = None
) -> Array:
    """The gradient of `gather`: each element of `dy` added to the place that it came from, always in the same order."""
    arrays, options = _operands_and_options("gather_grad", indices, axis)
    return apply(_gather_grad, (dy, x, *arrays), options, out)


_gather.differentiate_by(gradient_from(_gather_grad))


@primitive(kernels.VARIANTS)
def _scatter(
    call: Call, x: Description, updates: Description, *indices: Description, axes: Shape, mode: str
) -> Scatter:
    x, updates = checks.array("x", x), checks.array("updates", updates)
    if mode not in SCATTER_MODES:
        raise ValueError(f"there is no mode {mode!r}: choose from {', '.join(SCATTER_MODES)}")
    if updates.dtype != x.dtype:
        raise TypeError(f"updates must be {x.dtype}, got {updates.dtype}")
    return replace(_scatter_work(call, x, updates, indices, axes), start=x, op=mode)


def scatter(
    x: Array,
    indices: Indices,
    updates: Array,
    axis: int | Sequence[int] = -1,
    *,
    mode: str = "set",
    out: Array | None = None,
) -> Array:
    """A copy of `x` with `updates` at the places that `gather` would read, applied in row-major order.

    `mode` is "set", or how an update is combined with the present value: "add", "mul", "max" or "min".
    """
    arrays, options = _operands_and_options("scatter", indices, axis)
    return apply(_scatter, (x, updates, *arrays), (*options, mode), out)


@_scatter.differentiate_by
def _gradient(dy: Array, forward: Forward) -> tuple[Array, ...]:
    (_, _, *indices), (axes, mode) = forward.operands, forward.options
    dupdates = gather(dy, indices, axes)
    if mode == "set":
        zeros = (dupdates < dupdates).astype(dy.dtype)  # an element that was overwritten gets no gradient
        return scatter(dy, indices, zeros, axes), dupdates
    return (dy, dupdates) if mode == "add" else ()
