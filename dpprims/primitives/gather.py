"""Reading and writing an array at indices that other arrays hold."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dpprims.core import checks, windows
from dpprims.core.apply import apply, through
from dpprims.core.operands import Array
from dpprims.core.primitive import Call, Description, Forward, primitive
from dpprims.kernels import elementwise
from dpprims.kernels import scatter as kernels
from dpprims.kernels.scatter import Scatter
from dpprims.selector import Loop, Shape, Tensor
from dpprims.selector.expression import Expr, affine, lift, runtime_scalar, take, where
from dpprims.selector.tensor import dense_strides

SCATTER_MODES = ("set", "add", "mul", "max", "min")


def _checked(call: Call, x: Tensor, indices: Sequence[Description], axes: Shape) -> tuple[Shape, dict[int, Expr]]:
    """The result's shape, and the index along each of the axes."""
    axes = tuple(checks.axis_of(axis, x.rank) for axis in axes)
    if not 0 < len(set(axes)) == len(axes) == len(indices):
        raise ValueError(f"each array of indices needs an axis of its own, got {len(indices)} for axis={axes}")
    places, shapes = {}, [tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))]
    for axis, operand in zip(axes, indices, strict=True):
        each = call.indices("indices", operand, x.shape[axis], low=-x.shape[axis])
        if each.rank != x.rank:
            raise ValueError(f"indices must have as many axes as x of shape {x.shape}, got {each.shape}")
        places[axis] = where(lift(each) < 0, lift(each) + runtime_scalar(x.shape[axis]), each)
        shapes.append(each.shape)
    return checks.broadcast_shapes(*shapes), places


def _listed(caller: str, indices: Any, axis: Any) -> tuple[tuple[Any, ...], tuple[Shape]]:
    arrays = tuple(indices) if isinstance(indices, list | tuple) else (indices,)
    return arrays, windows.hashable(caller, axis=axis if isinstance(axis, list | tuple) else (axis,))


@primitive(elementwise.VARIANTS, windowed=True)
def _gather(call: Call, x: Description, *indices: Description, axes: Shape) -> Loop:
    x = checks.array("x", x)
    shape, places = _checked(call, x, indices, axes)
    return Loop(shape, ((call.result(shape, x.dtype, x.order if 1 not in x.shape[1:] else None), take(x, places)),))


def gather(x: Array, indices: Any, axis: Any = -1, *, out: Array | None = None) -> Array:
    """As NumPy's take_along_axis: `indices` have as many axes as `x`, and broadcast with it along the others.

    Several arrays of indices go with as many axes. A negative index counts from the end. Waits for them to be checked.
    """
    arrays, options = _listed("gather", indices, axis)
    return apply(_gather, (x, *arrays), options, out)


def _scattering(call: Call, x: Tensor, updates: Tensor, indices: Sequence[Description], axes: Shape) -> Scatter:
    shape, places = _checked(call, x, indices, axes)
    if updates.shape != shape:
        raise ValueError(f"there must be one element for each index, shape {shape}, got {updates.shape}")
    steps = dense_strides(x.shape)
    offset = affine(shape, {axis: steps[axis] for axis in range(x.rank) if axis not in places and x.shape[axis] > 1})
    for axis, index in places.items():
        offset += index * runtime_scalar(steps[axis])
    rows = updates.along(range(updates.rank), updates.rank + 1)
    return Scatter(
        rows, offset, call.result(x.shape, x.dtype), by_element=True, apart=0 not in places and x.shape[0] > 1
    )


@primitive(kernels.VARIANTS)
def _gather_grad(call: Call, dy: Description, x: Description, *indices: Description, axes: Shape) -> Scatter:
    x = checks.floats("x", x)
    return _scattering(call, x, checks.floats("dy", dy, x), indices, axes)


def gather_grad(dy: Array, x: Array, indices: Any, axis: Any = -1, *, out: Array | None = None) -> Array:
    """The gradient of `gather`: each element of `dy` added to the place that it came from, always in the same order."""
    arrays, options = _listed("gather_grad", indices, axis)
    return apply(_gather_grad, (dy, x, *arrays), options, out)


_gather.differentiate_by(through(_gather_grad))


@primitive(kernels.VARIANTS)
def _scatter(
    call: Call, x: Description, updates: Description, *indices: Description, axes: Shape, mode: str
) -> Scatter:
    x, updates = checks.array("x", x), checks.array("updates", updates)
    if mode not in SCATTER_MODES:
        raise ValueError(f"there is no mode {mode!r}: choose from {', '.join(SCATTER_MODES)}")
    if updates.dtype != x.dtype:
        raise TypeError(f"updates must be {x.dtype}, got {updates.dtype}")
    return replace(_scattering(call, x, updates, indices, axes), start=x, op=mode)


def scatter(
    x: Array, indices: Any, updates: Array, axis: Any = -1, *, mode: str = "set", out: Array | None = None
) -> Array:
    """A copy of `x` with `updates` at the places that `gather` would read, taken in row-major order.

    `mode` is "set", or how an update joins what is there: "add", "mul", "max" or "min".
    """
    arrays, options = _listed("scatter", indices, axis)
    return apply(_scatter, (x, updates, *arrays), (*options, mode), out)


@_scatter.differentiate_by
def _gradient(dy: Array, forward: Forward) -> tuple[Any, ...]:
    (_, _, *indices), (axes, mode) = forward.operands, forward.options
    taken = gather(dy, indices, axes)
    if mode == "set":
        return scatter(dy, indices, (taken < taken).astype(dy.dtype), axes), taken
    return (dy, taken) if mode == "add" else ()
