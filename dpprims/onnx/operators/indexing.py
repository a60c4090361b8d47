"""Operators that read or write at indices."""

from collections.abc import Iterator
from typing import Literal, TypeAlias

import numpy as np

from dpprims.core.operands import Array
from dpprims.frontend import indexing
from dpprims.frontend.values import AnyArray, HostArray, on_device
from dpprims.graph.graph import TracedArray
from dpprims.onnx.model import Operation
from dpprims.onnx.operators.registry import Template, operator
from dpprims.onnx.reading import DTYPES, type_name
from dpprims.primitives.eltwise import where

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min"]


def _scatter_mode(reduction: Reduction) -> str:
    return "set" if reduction == "none" else reduction


@operator("Gather")
def _gather(x: AnyArray, indices: AnyArray, *, axis: int = 0) -> Array:
    return indexing.take(x, indices, axis)


@operator("GatherElements")
def _gather_elements(x: TracedArray, indices: TracedArray, *, axis: int = 0) -> Array:
    return indexing.gather_elements(x, indices, axis)


@operator("GatherND")
def _gather_nd(x: TracedArray, indices: TracedArray, *, batch_dims: int = 0) -> Array:
    return indexing.gather_nd(x, indices, batch_dims)


@operator("ScatterND")
def _scatter_nd(x: TracedArray, indices: TracedArray, updates: TracedArray, *, reduction: Reduction = "none") -> Array:
    return indexing.scatter_nd(x, indices, updates, _scatter_mode(reduction))


@operator("ScatterElements", "Scatter")
def _scatter_elements(
    x: TracedArray, indices: TracedArray, updates: TracedArray, *, axis: int = 0, reduction: Reduction = "none"
) -> Array:
    return indexing.scatter_elements(x, indices, updates, axis, _scatter_mode(reduction))


@operator("Trilu")
def _triangle(x: TracedArray, k: TracedArray | None = None, *, upper: int = 1) -> Array:
    return indexing.triangle(x, on_device(np.int64(0)) if k is None else k, bool(upper))


def _unsupported_type(eye: Operation) -> Iterator[str]:
    if "dtype" in eye.attributes and eye.attributes["dtype"] not in DTYPES:
        yield f"of type {type_name(eye.attributes['dtype'])}"


@operator("EyeLike", refuses=_unsupported_type)
def _eye(x: Template, *, dtype: int = 0, k: int = 0) -> Array:
    return (indexing.diagonal_offsets(*x.shape) == k).astype(DTYPES.get(dtype, x.dtype))


@operator("OneHot")
def _one_hot(indices: TracedArray, depth: HostArray, values: TracedArray, *, axis: int = -1) -> Array:
    off, on = values[0], values[1]
    return where(indexing.one_hot(indices, int(depth.item()), axis), on, off)
