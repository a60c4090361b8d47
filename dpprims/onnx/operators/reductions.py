"""Operators over whole axes."""

from collections.abc import Callable, Sequence

from dpprims.core import checks
from dpprims.core.operands import Array
from dpprims.frontend.indexing import one_hot
from dpprims.frontend.reductions import extreme, in_compute_type, log_sum_exp, mean, p_norm
from dpprims.frontend.shapes import pad
from dpprims.frontend.values import HostArray
from dpprims.graph.graph import TracedArray
from dpprims.onnx.operators.registry import Ints, operator
from dpprims.onnx.operators.shapes import flatten
from dpprims.primitives.activation import activation
from dpprims.primitives.cumsum import cumsum
from dpprims.primitives.eltwise import where
from dpprims.primitives.reduce import argmax
from dpprims.primitives.softmax import log_softmax, softmax
from dpprims.selector import Shape

# Each keeps the reduced axes.
REDUCTIONS: dict[str, Callable[[TracedArray, Shape], Array]] = {
    "ReduceSum": lambda x, axes: x.sum(axes, keepdims=True),
    "ReduceMean": mean,
    "ReduceProd": lambda x, axes: x.prod(axes, keepdims=True),
    "ReduceMax": lambda x, axes: extreme(x, "max", axes),
    "ReduceMin": lambda x, axes: extreme(x, "min", axes),
    "ReduceL1": lambda x, axes: abs(x).sum(axes, keepdims=True),
    "ReduceL2": lambda x, axes: p_norm(x, axes, 2),
    "ReduceSumSquare": lambda x, axes: (x * x).sum(axes, keepdims=True),
    "ReduceLogSum": lambda x, axes: activation(in_compute_type(x).sum(axes, keepdims=True), "log"),
    "ReduceLogSumExp": log_sum_exp,
}


def _register_reduction(name: str, formula: Callable[[TracedArray, Shape], Array]) -> None:
    @operator(name)
    def apply(x: TracedArray, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
        listed = axes or (() if noop_with_empty_axes else range(x.ndim))
        reduced = tuple(sorted({checks.axis_of(axis, x.ndim) for axis in listed}))
        y = formula(x, reduced).astype(x.dtype, copy=False)
        return y if keepdims else y.squeeze(reduced)


def _register_arg_extreme(name: str, smallest: bool) -> None:
    @operator(name)
    def apply(x: TracedArray, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        return argmax(x, axis, keepdims=bool(keepdims), smallest=smallest, last=bool(select_last_index))


def _hardmax(x: TracedArray, axis: int) -> Array:
    return one_hot(argmax(x, axis), x.shape[axis], axis).astype(x.dtype, copy=False) if x.size else x


def _register_softmax(name: str, function: Callable[[TracedArray, int], Array]) -> None:
    @operator(name)
    def apply(x: TracedArray, *, axis: int | None = None, opset: int) -> Array:
        """Before opset 13 these run over all the axes from `axis` on."""
        if opset >= 13 or axis in (-1, x.ndim - 1):
            return function(x, -1 if axis is None else axis)
        return function(flatten(x, axis=1 if axis is None else axis), 1).reshape(x.shape)


for _name, _formula in REDUCTIONS.items():
    _register_reduction(_name, _formula)
_register_arg_extreme("ArgMax", smallest=False)
_register_arg_extreme("ArgMin", smallest=True)
_register_softmax("Softmax", softmax)
_register_softmax("LogSoftmax", log_softmax)
_register_softmax("Hardmax", _hardmax)


@operator("CumSum")
def _cumsum(x: TracedArray, axis: HostArray, *, exclusive: int = 0, reverse: int = 0) -> Array:
    summed = checks.axis_of(axis.item(), x.ndim)
    if exclusive and x.size:  # shift by one element, and bring in a zero
        shift = (-1, 1) if reverse else (1, -1)
        x = pad(x, [shift if each == summed else (0, 0) for each in range(x.ndim)], "constant")
    return cumsum(x, summed, reverse=bool(reverse))


@operator("MeanVarianceNormalization")
def _mean_variance_normalization(x: TracedArray, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Array:
    reduced, wide = tuple(axes or range(x.ndim)), in_compute_type(x)
    centred = wide - mean(wide, reduced)
    return (centred / (activation(mean(centred * centred, reduced), "sqrt") + epsilon)).astype(x.dtype, copy=False)


@operator("LpNormalization")
def _lp_normalization(x: TracedArray, *, axis: int = -1, p: int = 2) -> Array:
    length = p_norm(x, (axis,), p)
    return where(length == 0, 0, x / length).astype(x.dtype, copy=False)
