"""Operators that work element by element."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from dpprims.graph.traced_array import TracedArray
from dpprims.onnx.errors import UnsupportedModelError
from dpprims.onnx.operators.context import Host, context, on_device, on_host, operands
from dpprims.onnx.operators.registry import operator
from dpprims.onnx.reading import DTYPES, type_name
from dpprims.primitives.activation import activation
from dpprims.primitives.eltwise import eltwise, where

ACTIVATIONS: dict[str, Any] = {
    **{
        name: name.lower()
        for name in [
            "Sigmoid",
            "Tanh",
            "Softplus",
            "Sqrt",
            "Exp",
            "Log",
            "Sin",
            "Asin",
            "Sinh",
            "Cos",
            "Acos",
            "Cosh",
            "Erf",
        ]
    },
    **{
        name: getattr(math, name.lower())
        for name in ["Tan", "Atan", "Asinh", "Acosh", "Atanh", "Floor", "Ceil", "Log1p", "Expm1"]
    },
    "Mish": "mish",
    "HardSwish": "hardswish",
    "Round": round,
    "Softsign": lambda x: x / (1 + abs(x)),
}
MODES = {
    "Add": "add", "Sum": "add", "Sub": "sub", "Mul": "mul", "Max": "max", "Min": "min", "And": "and", "Or": "or",
    "Xor": "ne", "Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "gt", "GreaterOrEqual": "ge",
}  # fmt: skip


def _unary(function: Any) -> Callable[[TracedArray], Any]:
    def apply(x: TracedArray) -> Any:
        return activation(x, function)

    return apply


def _folded(mode: str, first: Any, *rest: Any) -> Any:
    for each in rest:
        first = eltwise(mode, *operands(first, each))
    return first


for _name, _function in ACTIVATIONS.items():
    operator(_name)(_unary(_function))
for _name, _mode in MODES.items():
    operator(_name)(lambda *inputs, _mode=_mode: _folded(_mode, *inputs))


@operator("Mean")
def _mean(*inputs: TracedArray) -> Any:
    return _folded("add", *inputs) / len(inputs)


@operator("Div")
def _divide(a: Any, b: Any) -> Any:
    return _folded("div" if a.dtype.kind == "f" else "trunc_div", a, b)


@operator("Mod")
def _modulo(a: Any, b: Any, *, fmod: int = 0) -> Any:
    return _folded("mod" if fmod else "remainder", a, b)


@operator("Pow")
def _power(base: TracedArray, exponent: Any) -> Any:
    return _folded("pow", base, exponent).astype(base.dtype)


@operator("Neg")
def _negative(x: TracedArray) -> Any:
    return -x


@operator("Abs")
def _absolute(x: TracedArray) -> Any:
    return abs(x)


@operator("Sign")
def _sign(x: TracedArray) -> Any:
    return where(x > 0, 1, where(x < 0, -1, x))


@operator("Reciprocal")
def _reciprocal(x: TracedArray) -> Any:
    return 1 / x


@operator("Not")
def _not(x: TracedArray) -> Any:
    return ~x


@operator("IsNaN")
def _is_nan(x: TracedArray) -> Any:
    return x != x


@operator("IsInf")
def _is_infinite(x: TracedArray, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return (x == (math.inf if detect_positive else math.nan)) | (x == (-math.inf if detect_negative else math.nan))


@operator("Where")
def _where(condition: TracedArray, x: Any, y: Any) -> Any:
    exact = x.dtype != "float64"  # two numbers alone would be chosen between as float32
    return where(*operands(condition, x if exact else on_device(x), y)).astype(x.dtype)


@operator("Clip")
def _clip(x: TracedArray, min: Any = None, max: Any = None) -> Any:
    for mode, bound in (("max", min), ("min", max)):
        if bound is not None:
            x = eltwise(mode, x, bound) if isinstance(bound, float) else _folded(mode, x, bound)
    return x


@operator("Relu")
def _relu(x: TracedArray) -> Any:
    return activation(x, "relu") if x.dtype.kind == "f" else eltwise("max", x, 0)


@operator("LeakyRelu")
def _leaky_relu(x: TracedArray, *, alpha: float = 0.01) -> Any:
    return activation(x, "leaky_relu", alpha)


@operator("PRelu")
def _prelu(x: TracedArray, slope: TracedArray) -> Any:
    return where(x > 0, x, x * slope)


@operator("Elu")
def _elu(x: TracedArray, *, alpha: float = 1.0) -> Any:
    return activation(x, "elu", alpha)


@operator("Selu")
def _selu(x: TracedArray, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Any:
    return activation(x, "elu", alpha) * gamma


@operator("HardSigmoid")
def _hard_sigmoid(x: TracedArray, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return activation(activation(x, "linear", alpha, beta), "clamp", 0, 1)


@operator("Gelu")
def _gelu(x: TracedArray, *, approximate: str = "none") -> Any:
    return activation(x, "gelu_tanh" if approximate == "tanh" else "gelu")


def _unknown_type(attributes: Mapping[str, Any], outputs: int) -> str | None:
    return f"to {type_name(attributes['to'])}" if attributes.get("to", 1) not in DTYPES else None


@operator("Cast", refuses=_unknown_type)
def _cast(x: TracedArray, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    """The other two attributes are for 8-bit floats."""
    return x.astype(context().half if DTYPES[to] == "float16" else DTYPES[to])


@operator("CastLike")
def _cast_like(x: Any, like: Any, *, saturate: int = 1, round_mode: str = "up") -> Any:
    return x.astype(like.dtype)


@operator("Dropout")
def _dropout(x: TracedArray, ratio: Any = 0.5, training_mode: Host | None = None, *, seed: int = 0) -> Any:
    if training_mode is not None and training_mode and on_host(ratio):
        raise UnsupportedModelError("it is in training mode")
    return x, on_device(True).broadcast_to(x.shape)
