"""Operators that read or write at indices."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dpprims.core import checks
from dpprims.graph.traced_array import TracedArray
from dpprims.onnx.operators.context import Host, on_device
from dpprims.onnx.operators.registry import operator
from dpprims.onnx.operators.shapes import along, positions
from dpprims.onnx.reading import DTYPES
from dpprims.primitives.eltwise import where
from dpprims.primitives.gather import gather, scatter

MODES = {"none": "set", "add": "add", "mul": "mul", "max": "max", "min": "min"}


def _spread(x: TracedArray, first: int, count: int) -> TracedArray:
    """With `count` axes of size 1 put in at `first`."""
    return x.reshape(*x.shape[:first], *(1,) * count, *x.shape[first:])


@operator("Gather")
def _gather(x: TracedArray, indices: Any, *, axis: int = 0) -> Any:
    axis = checks.axis_of(axis, x.ndim)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if isinstance(indices, np.ndarray) and indices.size == 1:
        return x[along(axis, x.ndim, indices.item())].reshape(shape)
    places = on_device(indices).reshape([indices.size if each == axis else 1 for each in range(x.ndim)])
    return gather(x, places, axis).reshape(shape)


def _covered(x: TracedArray, indices: TracedArray, axis: int) -> TracedArray:
    return x[tuple(slice(None if each == axis % x.ndim else size) for each, size in enumerate(indices.shape))]


@operator("GatherElements")
def _gather_elements(x: TracedArray, indices: TracedArray, *, axis: int = 0) -> Any:
    return gather(_covered(x, indices, axis), indices, axis)


def _by_tuples(
    x: TracedArray, indices: TracedArray, batch: int
) -> tuple[TracedArray, list[TracedArray], Sequence[int]]:
    """The arguments of `gather` for indices whose last axis holds one index for each of several axes."""
    *outer, count = indices.shape
    shape = (*outer[:batch], int(np.prod(outer[batch:])), *(1,) * (x.ndim - batch - 1))
    return x, [indices[..., each].reshape(shape) for each in range(count)], list(range(batch, batch + count))


@operator("GatherND")
def _gather_by_tuples(x: TracedArray, indices: TracedArray, *, batch_dims: int = 0) -> Any:
    shape = (*indices.shape[:-1], *x.shape[batch_dims + indices.shape[-1] :])
    return (
        gather(*_by_tuples(x, indices, batch_dims)).reshape(shape)
        if indices.shape[-1]
        else _whole(x, shape, batch_dims)
    )


def _whole(x: TracedArray, shape: tuple[int, ...], batch: int) -> TracedArray:
    return _spread(x, batch, len(shape) - x.ndim).broadcast_to(shape)


def _other_reduction(attributes: Mapping[str, Any], outputs: int) -> str | None:
    return None if attributes.get("reduction", "none") in MODES else f"with reduction={attributes['reduction']!r}"


@operator("ScatterND", refuses=_other_reduction)
def _scatter_by_tuples(x: TracedArray, indices: TracedArray, updates: TracedArray, *, reduction: str = "none") -> Any:
    _, places, axes = _by_tuples(x, indices, 0)
    return scatter(
        x, places, updates.reshape(*places[0].shape[: len(axes)], *x.shape[len(axes) :]), axes, mode=MODES[reduction]
    )


@operator("ScatterElements", "Scatter", refuses=_other_reduction)
def _scatter_elements(
    x: TracedArray, indices: TracedArray, updates: TracedArray, *, axis: int = 0, reduction: str = "none"
) -> Any:
    places = [on_device(positions(size, each, x.ndim)) for each, size in enumerate(indices.shape)]
    places[axis] = indices
    return scatter(x, places, updates, list(range(x.ndim)), mode=MODES[reduction])


def _diagonals(x: Any) -> Any:
    """For each place in the last two axes, how far it lies above the main diagonal."""
    return on_device(positions(x.shape[-1], 1, 2)) - on_device(positions(x.shape[-2], 0, 2))


@operator("Trilu")
def _triangle(x: TracedArray, k: Any = 0, *, upper: int = 1) -> Any:
    above = _diagonals(x) - on_device(k)
    return where(above >= 0 if upper else above <= 0, x, False)


@operator("EyeLike", refuses=lambda attributes, _: None if attributes.get("dtype", 1) in DTYPES else "of that type")
def _eye(x: Any, *, dtype: int = 0, k: int = 0) -> Any:
    return (_diagonals(x) == k).astype(DTYPES.get(dtype, x.dtype))


@operator("OneHot")
def _one_hot(indices: TracedArray, depth: Host, values: TracedArray, *, axis: int = -1) -> Any:
    axis, count = checks.axis_of(axis, indices.ndim + 1), int(depth.item())
    chosen, classes = _spread(indices.astype("int64"), axis, 1), on_device(positions(count, axis, indices.ndim + 1))
    return where((chosen == classes) | (chosen + count == classes), values[1], values[0])
