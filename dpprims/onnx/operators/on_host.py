"""Arithmetic on shapes, which is done while planning. None declines, and the primitives then do it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dpprims.onnx.reading import DTYPES

SMALL = 16  # elements: the pads of an array of eight axes


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _filled(shape: Any, value: Any = None) -> Any:
    fill = np.zeros(1, "float32") if value is None else value
    return np.full(shape, fill.item(), fill.dtype) if np.abs(shape, dtype="float64").clip(1).prod() <= SMALL else None


ON_HOST: dict[str, Callable[..., Any]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": _divide,
    "Mod": lambda a, b, fmod=0: np.fmod(a, b) if fmod else a % b,
    "Neg": lambda a: -a,
    "Sqrt": lambda a: np.sqrt(a),
    "Floor": lambda a: np.floor(a),
    "Ceil": lambda a: np.ceil(a),
    "Reciprocal": lambda a: 1 / a,
    "Pow": lambda a, b: (a.astype("float64") ** b).astype(a.dtype) if a.dtype.kind == "f" else None,
    "Max": lambda *inputs: np.max(np.broadcast_arrays(*inputs), axis=0),
    "Min": lambda *inputs: np.min(np.broadcast_arrays(*inputs), axis=0),
    "Equal": lambda a, b: a == b,
    "Less": lambda a, b: a < b,
    "Greater": lambda a, b: a > b,
    "Not": lambda a: ~a,
    "Where": lambda condition, a, b: np.where(condition, a, b),
    "Cast": lambda x, to, **_: x.astype(DTYPES[to]),
    "Concat": lambda *inputs, axis: np.concatenate(inputs, axis),
    "Gather": lambda data, indices, axis=0: np.take(data, indices, axis),
    "ConstantOfShape": _filled,
}
