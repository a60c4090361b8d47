"""The usual forms of indexing, lowered to `gather`, `scatter` and comparisons of index ranges."""

import math

import numpy as np

from dpprims.core import checks
from dpprims.core.operands import Array
from dpprims.frontend.shapes import index_along, iota
from dpprims.frontend.values import AnyArray, fit_on_host, on_device, on_host
from dpprims.graph.graph import TracedArray
from dpprims.primitives.eltwise import where
from dpprims.primitives.gather import gather, scatter
from dpprims.primitives.reorder import layout_of, reorder


def _insert_axes(x: TracedArray, position: int, count: int) -> TracedArray:
    return x.reshape(*x.shape[:position], *(1,) * count, *x.shape[position:])


def take(x: AnyArray, indices: AnyArray, axis: int) -> Array:
    """As NumPy's take: the axes of `indices` replace `axis`."""
    axis = checks.axis_of(axis, x.ndim)
    if fit_on_host(x, indices):
        return x[(*(slice(None),) * axis, on_host(indices), ...)]
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if not isinstance(indices, TracedArray) and indices.size == 1:
        return on_device(x)[index_along(axis, x.ndim, indices.item())].reshape(shape)
    flat_indices = on_device(indices).reshape([indices.size if each == axis else 1 for each in range(x.ndim)])
    taken = gather(on_device(x), flat_indices, axis)
    if axis == 0 and x.ndim == 2 and layout_of(taken) == "fb":
        taken = reorder(taken, "bf")  # the table is a transposed output layer, whose layout later layers would inherit
    return taken.reshape(shape)


def gather_elements(x: TracedArray, indices: TracedArray, axis: int) -> Array:
    """As torch.gather: `indices` may be shorter than `x` along the other axes."""
    axis = checks.axis_of(axis, x.ndim)
    covered = x[tuple(slice(None if each == axis else size) for each, size in enumerate(indices.shape))]
    return gather(covered, indices, axis)


def scatter_elements(x: TracedArray, indices: TracedArray, updates: TracedArray, axis: int, mode: str) -> Array:
    """As torch.scatter, with a `mode` of the `scatter` primitive."""
    coordinates = [on_device(iota(size, each, x.ndim)) for each, size in enumerate(indices.shape)]
    coordinates[checks.axis_of(axis, x.ndim)] = indices
    return scatter(x, coordinates, updates, list(range(x.ndim)), mode=mode)


def _coordinates(indices: TracedArray, rank: int, batch_axes: int) -> list[TracedArray]:
    """One array of `rank` axes for each coordinate in the last axis of `indices`."""
    *outer, count = indices.shape
    shape = (*outer[:batch_axes], math.prod(outer[batch_axes:]), *(1,) * (rank - batch_axes - 1))
    return [indices[..., each].reshape(shape) for each in range(count)]


def gather_nd(x: TracedArray, indices: TracedArray, batch_axes: int) -> Array:
    """The last axis of `indices` holds coordinates along the axes of `x` that follow the batch axes."""
    count = indices.shape[-1]
    shape = (*indices.shape[:-1], *x.shape[batch_axes + count :])
    if not count:
        return _insert_axes(x, batch_axes, len(shape) - x.ndim).broadcast_to(shape)
    axes = list(range(batch_axes, batch_axes + count))
    return gather(x, _coordinates(indices, x.ndim, batch_axes), axes).reshape(shape)


def scatter_nd(x: TracedArray, indices: TracedArray, updates: TracedArray, mode: str) -> Array:
    """Writes the slices that `gather_nd` would read."""
    count, slices = indices.shape[-1], math.prod(indices.shape[:-1])
    if not count:  # every slice is the whole of `x`, which is index 0 of a new leading axis
        return scatter_nd(x[None], on_device(np.zeros((slices, 1), "int64")), updates, mode)[0]
    updates = updates.reshape(slices, *(1,) * (count - 1), *x.shape[count:])
    return scatter(x, _coordinates(indices, x.ndim, 0), updates, list(range(count)), mode=mode)


def diagonal(x: TracedArray, kept: int, removed: int) -> Array:
    """The elements whose indices along two axes are equal. The result lacks the axis `removed`."""
    if x.shape[kept] != x.shape[removed]:
        raise ValueError(f"axes {kept} and {removed} of shape {x.shape} differ in size, so they have no diagonal")
    indices = on_device(iota(x.shape[kept], kept, x.ndim))
    return gather(x, [indices, indices], [kept, removed]).squeeze(removed)


def diagonal_offsets(rows: int, columns: int) -> Array:
    """For each element of a matrix, how far it lies above the main diagonal."""
    return on_device(iota(columns, 1, 2)) - on_device(iota(rows, 0, 2))


def triangle(x: TracedArray, offset: TracedArray, upper: bool) -> Array:
    """As NumPy's triu and tril."""
    offsets = diagonal_offsets(*x.shape[-2:])
    return where(offsets >= offset if upper else offsets <= offset, x, False)


def one_hot(indices: TracedArray, depth: int, axis: int) -> Array:
    """A bool array with a new `axis` of size `depth`. A negative index counts from the end."""
    axis = checks.axis_of(axis, indices.ndim + 1)
    chosen, classes = (
        _insert_axes(indices.astype("int64", copy=False), axis, 1),
        on_device(iota(depth, axis, indices.ndim + 1)),
    )
    return (chosen == classes) | (chosen + depth == classes)
