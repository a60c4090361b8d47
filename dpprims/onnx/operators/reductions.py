"""Operators over whole axes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dpprims.graph.traced_array import TracedArray
from dpprims.onnx.operators.context import Host, on_device
from dpprims.onnx.operators.registry import Ints, operator
from dpprims.onnx.operators.shapes import along, flatten, positions
from dpprims.primitives.activation import activation
from dpprims.primitives.concatenate import pad
from dpprims.primitives.cumsum import cumsum
from dpprims.primitives.eltwise import where
from dpprims.primitives.reduce import argmax, reduce
from dpprims.primitives.softmax import log_softmax, softmax


def _real(x: Any) -> Any:
    """Sums inside a formula must not overflow as float16, nor be cut short as integers."""
    return x.astype("float32" if x.dtype in ("float16", "float32") else "float64")


def _extreme(mode: str, x: Any, axes: Any) -> Any:
    """Of nothing, ONNX has the far end of the type."""
    if all(x.shape[axis] for axis in axes):
        return reduce(x, mode, axes, keepdims=True)
    ends = (
        (-math.inf, math.inf)
        if x.dtype.kind == "f"
        else (0, 1)
        if x.dtype == bool
        else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    )
    return on_device(np.array(ends[mode == "min"], x.dtype)).broadcast_to(x.sum(axes, keepdims=True).shape)


def _log_sum_exp(x: Any, axes: Any) -> Any:
    top = _extreme("max", x, axes)
    top = where(abs(top) < math.inf, top, 0)
    return activation(activation(x - top, "exp").sum(axes, keepdims=True), "log") + top


def norm(x: Any, axes: Any, p: float) -> Any:
    x = _real(x)
    total = (abs(x) ** p).sum(axes, keepdims=True)
    return activation(total, "sqrt") if p == 2 else total ** (1 / p)


REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Sum": lambda x, axes: x.sum(axes, keepdims=True),
    "Mean": lambda x, axes: (x if x.dtype.kind == "f" else _real(x)).mean(axes, keepdims=True),
    "Prod": lambda x, axes: x.prod(axes, keepdims=True),
    "Max": lambda x, axes: _extreme("max", x, axes),
    "Min": lambda x, axes: _extreme("min", x, axes),
    "L1": lambda x, axes: abs(x).sum(axes, keepdims=True),
    "L2": lambda x, axes: norm(x, axes, 2),
    "SumSquare": lambda x, axes: (x * x).sum(axes, keepdims=True),
    "LogSum": lambda x, axes: activation(_real(x).sum(axes, keepdims=True), "log"),
    "LogSumExp": lambda x, axes: _log_sum_exp(_real(x), axes),
}


def _reduction(formula: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def apply(x: TracedArray, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        listed = tuple(axes or (() if noop_with_empty_axes else range(x.ndim)))
        y = formula(x, listed).astype(x.dtype)
        return y if keepdims else y.squeeze(listed)

    return apply


def _place_of(smallest: bool) -> Callable[..., Any]:
    def find(x: TracedArray, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        return argmax(x, axis, keepdims=bool(keepdims), smallest=smallest, last=bool(select_last_index))

    return find


def _hardmax(x: Any, axis: int) -> Any:
    return (argmax(x, axis, keepdims=True) == on_device(positions(x.shape[axis], axis % x.ndim, x.ndim))).astype(
        x.dtype
    )


def _along_axis(function: Callable[[Any, int], Any]) -> Callable[..., Any]:
    def apply(x: TracedArray, *, axis: int | None = None, opset: int) -> Any:
        """Before opset 13 these run over all the axes from `axis` on."""
        if opset >= 13 or axis in (-1, x.ndim - 1):
            return function(x, -1 if axis is None else axis)
        return function(flatten(x, axis=1 if axis is None else axis), 1).reshape(x.shape)

    return apply


for _name, _formula in REDUCTIONS.items():
    operator(f"Reduce{_name}")(_reduction(_formula))
for _name, _function in (("Softmax", softmax), ("LogSoftmax", log_softmax), ("Hardmax", _hardmax)):
    operator(_name)(_along_axis(_function))
operator("ArgMax")(_place_of(smallest=False))
operator("ArgMin")(_place_of(smallest=True))


@operator("CumSum")
def _cumsum(x: TracedArray, axis: Host, *, exclusive: int = 0, reverse: int = 0) -> Any:
    along_axis = axis.item()
    if exclusive and x.size:
        widths = [(0, 0)] * x.ndim
        widths[along_axis], kept = ((0, 1), slice(1, None)) if reverse else ((1, 0), slice(-1))
        x = pad(x[along(along_axis, x.ndim, kept)], widths)
    return cumsum(x, along_axis, reverse=bool(reverse))


@operator("LpNormalization")
def _unit_length(x: TracedArray, *, axis: int = -1, p: int = 2) -> Any:
    length = norm(x, axis, p)
    return where(length == 0, 0, x / length).astype(x.dtype)
