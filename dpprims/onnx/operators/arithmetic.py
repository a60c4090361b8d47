"""Elementwise operators."""

import math
from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np
import onnx

from dpprims.core.activations import ActivationLike
from dpprims.core.operands import Array
from dpprims.frontend.arithmetic import cast, combine, compute_on_host, is_float, power, select
from dpprims.frontend.values import AnyArray, HostArray, fit_on_host, on_device
from dpprims.graph.graph import TracedArray
from dpprims.onnx.model import Operation
from dpprims.onnx.operators.registry import operator
from dpprims.onnx.reading import DTYPES, type_name
from dpprims.primitives.activation import activation
from dpprims.primitives.eltwise import eltwise, where
from dpprims.selector import DType
from dpprims.selector.expression import Expr

ACTIVATIONS: dict[str, ActivationLike] = {
    "Sigmoid": "sigmoid", "Tanh": "tanh", "Softplus": "softplus", "Mish": "mish", "HardSwish": "hardswish",
    "Softsign": lambda x: x / (1 + abs(x)), "Sqrt": "sqrt", "Exp": "exp", "Expm1": math.expm1,
    "Log": "log", "Log1p": math.log1p, "Floor": math.floor, "Ceil": math.ceil, "Round": round,
    "Sin": "sin", "Cos": "cos", "Tan": math.tan, "Asin": "asin", "Acos": "acos", "Atan": math.atan,
    "Sinh": "sinh", "Cosh": "cosh", "Asinh": math.asinh, "Acosh": math.acosh, "Atanh": math.atanh,
}  # fmt: skip
# The functions of one input that exporters apply to shapes.
SHAPE_FUNCTIONS: dict[str, np.ufunc] = {
    "Sqrt": np.sqrt, "Floor": np.floor, "Ceil": np.ceil, "Neg": np.negative, "Abs": np.abs,
    "Reciprocal": np.reciprocal, "Not": np.logical_not,
}  # fmt: skip
ELTWISE_MODES = {
    "Add": "add", "Sum": "add", "Sub": "sub", "Mul": "mul", "Max": "max", "Min": "min", "And": "and", "Or": "or",
    "Xor": "ne", "Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "gt", "GreaterOrEqual": "ge",
}  # fmt: skip


def _register_unary(name: str, function: Callable[[TracedArray], Array]) -> None:
    @operator(name)
    def apply(x: AnyArray) -> Array:
        if name in SHAPE_FUNCTIONS and fit_on_host(x):
            return compute_on_host(SHAPE_FUNCTIONS[name], x)
        return function(on_device(x))


def _register_activation(name: str, function: ActivationLike) -> None:
    _register_unary(name, lambda x: activation(x, function))


def _register_eltwise(name: str, mode: str) -> None:
    @operator(name)
    def apply(*inputs: AnyArray) -> Array:
        return combine(mode, *inputs)


for _name, _function in ACTIVATIONS.items():
    _register_activation(_name, _function)
for _name, _mode in ELTWISE_MODES.items():
    _register_eltwise(_name, _mode)
_register_unary("Neg", lambda x: -x)
_register_unary("Abs", abs)
_register_unary("Reciprocal", lambda x: 1 / x)
_register_unary("Not", lambda x: ~x)
_register_unary("IsNaN", lambda x: x != x)
_register_unary("Sign", lambda x: where(x > 0, 1, where(x < 0, -1, x)))
_register_unary("Relu", lambda x: activation(x, "relu") if is_float(x) else eltwise("max", x, 0))
# Opset 9 also defines Erf for integers.
_register_unary(
    "Erf",
    lambda x: activation(x if is_float(x) else x.astype("float32", copy=False), "erf").astype(x.dtype, copy=False),
)
operator("Pow")(power)
operator("Where")(select)


@operator("Mean")
def _mean(*inputs: TracedArray) -> Array:
    return combine("add", *inputs) / len(inputs)


@operator("Div")
def _divide(a: AnyArray, b: AnyArray) -> Array:
    return combine("div" if is_float(a) else "trunc_div", a, b)


@operator("Mod")
def _modulo(a: AnyArray, b: AnyArray, *, fmod: int = 0) -> Array:
    return combine("mod" if fmod else "remainder", a, b)


@operator("IsInf")
def _is_infinite(x: TracedArray, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return (x == (math.inf if detect_positive else math.nan)) | (x == (-math.inf if detect_negative else math.nan))


@operator("Clip")
def _clip(x: TracedArray, min: AnyArray | None = None, max: AnyArray | None = None) -> Array:
    for mode, bound in (("max", min), ("min", max)):
        if bound is not None:
            x = combine(mode, x, bound.reshape(()))
    return x


@operator("LeakyRelu")
def _leaky_relu(x: TracedArray, *, alpha: float = 0.01) -> Array:
    return activation(x, "leaky_relu", alpha)


@operator("PRelu")
def _prelu(x: TracedArray, slope: TracedArray) -> Array:
    return where(x > 0, x, x * slope)


@operator("Elu")
def _elu(x: TracedArray, *, alpha: float = 1.0) -> Array:
    return activation(x, "elu", alpha)


@operator("Celu")
def _celu(x: TracedArray, *, alpha: float = 1.0) -> Array:
    return where(x > 0, x, activation(x / alpha, math.expm1) * alpha)


@operator("Selu")
def _selu(x: TracedArray, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Array:
    return activation(x, "elu", alpha) * gamma


@operator("HardSigmoid")
def _hard_sigmoid(x: TracedArray, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return activation(activation(x, "linear", alpha, beta), "clamp", 0, 1)


@operator("Gelu")
def _gelu(x: TracedArray, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    return activation(x, "gelu_tanh" if approximate == "tanh" else "gelu")


def _unsupported_target(cast_node: Operation) -> Iterator[str]:
    if "to" in cast_node.attributes and cast_node.attributes["to"] not in DTYPES:
        yield f"to {type_name(cast_node.attributes['to'])}"


def _rounded_to_bfloat16(x: Expr) -> Expr:
    return x.to(DType.BFLOAT16)


@operator("Cast", refuses=_unsupported_target)
def _cast(x: AnyArray, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    """`saturate` and `round_mode` apply only to 8-bit floats."""
    if to == onnx.TensorProto.BFLOAT16:  # it is rounded to that, and kept as float32
        x = activation(on_device(x if is_float(x) else cast(x, DTYPES[to])), _rounded_to_bfloat16)
    return cast(x, DTYPES[to])


def _unseeded_training(dropout: Operation) -> Iterator[str]:
    ratio, training_mode = dropout.input(1), dropout.input(2)
    may_drop = training_mode and training_mode.number != 0 and not (ratio and ratio.number == 0)
    if may_drop and "seed" not in dropout.attributes:
        yield "that is, or can be put, in training mode"


@operator("Dropout", refuses=_unseeded_training, max_outputs=2)
def _dropout(
    x: TracedArray, ratio: HostArray | None = None, training_mode: HostArray | None = None, *, seed: int | None = None
) -> tuple[Array, Array]:
    """A network is a function of its inputs, so training mode needs a seed. That fixes the mask for each shape."""
    rate = 0.5 if ratio is None else ratio.item()
    if training_mode is None or not training_mode.item() or not rate:
        return x, on_device(np.True_).broadcast_to(x.shape)
    if seed is None or not 0 < rate < 1:
        raise ValueError(f"training mode needs a seed and a ratio from 0 to below 1, got {seed} and {rate}")
    # The generator is that of ONNX's reference implementation.
    mask = on_device(np.asarray(np.random.RandomState(seed % 2**32).uniform(size=x.shape) >= rate))
    return where(mask, x / (1 - rate), 0), mask
