"""Constant arithmetic on each feature, folded into the weights and bias of the layer before it."""

from typing import Any

from dpprims.core.apply import apply
from dpprims.core.primitive import PRIMITIVES
from dpprims.graph.graph import Node
from dpprims.graph.passes.rewrite import Uses, binary, either_way, is_number, made_by
from dpprims.graph.traced_array import TracedArray
from dpprims.primitives.batch_norm import batch_norm
from dpprims.primitives.eltwise import eltwise
from dpprims.selector import DType

# For each layer, the axis of its weights that runs along its outputs.
LAYERS = {"convolution": 0, "fully_connected": 0, "deconvolution": 1}


def _along_features(parameter: Any, like: TracedArray, axis: int = 1) -> Any:
    is_flat = isinstance(parameter, TracedArray) and parameter.ndim == 1
    return parameter.reshape(-1, *(1,) * (like.ndim - 1 - axis % like.ndim)) if is_flat else parameter


def _is_constant(operand: Any) -> bool:
    return operand is None or is_number(operand) or (isinstance(operand, TracedArray) and operand.constant)


def _wide(value: Any) -> Any:
    return value.astype(DType.FLOAT32) if value.dtype == DType.FLOAT16 else value


def _flat(parameter: Any) -> Any:
    return None if parameter is None else _wide(parameter).reshape(-1)


def split_batch_norm(value: TracedArray, uses: Uses) -> Any:
    """A constant batch norm or scale as plain arithmetic, for the next rule. The square root is taken once."""
    if (node := made_by(value, "batch_norm")) and all(map(_is_constant, node.operands[1:])):
        x, mean, var, gamma, beta, eps, *_ = node.operands
        mean, var, gamma, beta = map(_flat, (mean, var, gamma, beta))
        zeros = (mean < mean).astype(mean.dtype)
        factor = batch_norm(zeros[None] + 1, zeros, var, gamma, eps=eps)[0]
        x, bias, axis = x - _along_features(mean, x), beta, 1
    elif (node := made_by(value, "scale")) and all(map(_is_constant, node.operands[1:])):
        (x, factor, bias, *_), axis = node.operands, node.options[0]
    else:
        return None
    y = x * _along_features(factor, x, axis)
    return y if bias is None else y + _along_features(bias, x, axis)


def _foldable_layer(value: Any, uses: Uses) -> Node | None:
    node = next((found for name in LAYERS if (found := made_by(value, name))), None)
    if node is None or uses[value] != 1 or not all(map(_is_constant, node.operands[1:3])):
        return None
    _, _, bias, *rest = node.operands
    grouped = node.op.name == "deconvolution" and node.options[0][-1] != 1
    return None if grouped or any(each is not None for each in rest) or (bias is not None and bias.ndim > 1) else node


def _one_a_feature(operand: Any, y: TracedArray) -> Any:
    """As a number or a flat array, if it is a constant that varies along nothing but the features of `y`."""
    if is_number(operand) or not _is_constant(operand):
        return operand if is_number(operand) else None
    shape = (1,) * (y.ndim - operand.ndim) + operand.shape
    fits = len(shape) == y.ndim and operand.size == shape[1] in (1, y.shape[1])
    return _flat(operand) if fits else None


def fold_into_weights(value: TracedArray, uses: Uses) -> Any:
    mode = value.node.options[0] if value.node and value.node.op.name == "eltwise" else ""
    pairs = (
        either_way(value, mode) if mode in ("add", "mul") else [binary(value, mode)] if mode in ("sub", "div") else []
    )
    for y, other in filter(None, pairs):
        if (layer := _foldable_layer(y, uses)) and (factor := _one_a_feature(other, y)) is not None:
            x, weights, bias, *rest = layer.operands
            if mode in ("mul", "div"):
                weights = eltwise(mode, _wide(weights), _along_features(factor, weights, LAYERS[layer.op.name]))
            if bias is not None:
                bias = eltwise(mode, _wide(bias), factor)
            elif mode in ("add", "sub") and not is_number(factor):
                bias = (factor if mode == "add" else -factor).broadcast_to(y.shape[1:2])
            elif mode in ("add", "sub"):
                return None
            return apply(PRIMITIVES[layer.op.name], (x, weights, bias, *rest), layer.options)
    return None
