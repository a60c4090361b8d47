"""Folds constant per-feature arithmetic, such as batch norm, into the weights and bias of the layer before it."""

from typing import NamedTuple

import numpy as np

from dpprims.core.apply import apply
from dpprims.core.primitive import PRIMITIVES
from dpprims.graph.graph import Node, TracedArray, ancestors
from dpprims.graph.passes.factors import MAX_FACTOR, is_movable, is_stored_narrower
from dpprims.graph.passes.rewrite import Operand, Uses, binary, commuted, contents, is_constant, is_number, made_by
from dpprims.primitives.batch_norm import batch_norm
from dpprims.primitives.eltwise import eltwise

# For each layer, the axis of its weights that runs along its output features.
OUTPUT_AXIS = {"convolution": 0, "fully_connected": 0, "deconvolution": 1}
# Weights and biases up to this size stay finite after any factor that is folded.
MAX_WEIGHT = float(np.finfo(np.float32).max) / MAX_FACTOR / 4
# Each fold evaluates the nodes behind the parameters again, so a long chain of folds is cut off. A batch norm adds 15.
MAX_PARAMETER_NODES = 100


class _Update(NamedTuple):
    """y = eltwise(mode, y, operand), where the operand is a number or a constant with one value a feature."""

    mode: str
    operand: Operand


def _along_features(operand: Operand, like: TracedArray, axis: int = 1) -> Operand:
    """A flat array reshaped to broadcast along `axis` of `like`. Numbers stay as they are."""
    is_flat = isinstance(operand, TracedArray) and operand.ndim == 1
    return operand.reshape(operand.size, *(1,) * (like.ndim - 1 - axis % like.ndim)) if is_flat else operand


def _widened(operand: Operand, like: TracedArray) -> Operand:
    """In the type that `like` is computed in, so that folding adds no float16 rounding."""
    return operand.astype(like.tensor.dtype.compute_type, copy=False) if isinstance(operand, TracedArray) else operand


def _flattened(operand: Operand, like: TracedArray) -> Operand:
    return _widened(operand, like).reshape(-1) if isinstance(operand, TracedArray) else operand


def _constant_batch_norm(value: TracedArray) -> Node | None:
    node = made_by(value, "batch_norm")
    return node if node and all(each is node.arguments.x or is_constant(each) for each in node.operands) else None


def _batch_norm_updates(node: Node) -> list[_Update]:
    given = node.arguments
    mean, var, gamma, beta = (_flattened(each, given.x) for each in (given.mean, given.var, given.gamma, given.beta))
    zeros = (mean < mean).astype(mean.dtype)
    # A batch norm of ones with a mean of zero gives gamma / sqrt(var + eps).
    factor = batch_norm(zeros[None] + 1, zeros, var, gamma, eps=given.eps)[0]
    return [_Update("sub", mean), _Update("mul", factor), *([] if beta is None else [_Update("add", beta)])]


def expand_batch_norm(value: TracedArray, uses: Uses) -> TracedArray | None:
    """A constant batch norm that was not folded, as arithmetic whose square root is taken at compile time."""
    if not (node := _constant_batch_norm(value)):
        return None
    y: TracedArray = node.arguments.x
    for mode, operand in _batch_norm_updates(node):
        y = eltwise(mode, y, _along_features(operand, y))
    return y.astype(value.dtype, copy=False)


def _foldable_layer(value: Operand, uses: Uses) -> Node | None:
    """The layer that computes `value`, if its parameters are constant and nothing else reads its result."""
    node = next((found for name in OUTPUT_AXIS if (found := made_by(value, name))), None)
    if node is None or uses[value] != 1 or not value.size or is_stored_narrower(value):
        return None
    given = node.arguments
    if not is_constant(given.weights) or not is_constant(given.bias):
        return None
    if len(ancestors(each for each in (given.weights, given.bias) if each is not None)) > MAX_PARAMETER_NODES:
        return None
    has_residual = node.op.name == "convolution" and given.residual is not None
    is_grouped = node.op.name == "deconvolution" and given.geometry.groups != 1  # no one axis holds its outputs
    return None if has_residual or is_grouped or (given.bias is not None and given.bias.ndim > 1) else node


def _is_per_feature(operand: Operand, y: TracedArray) -> bool:
    """Whether it is a number, or a constant that varies along no axis of `y` but the features."""
    if not isinstance(operand, TracedArray):
        return is_number(operand)
    shape = (1,) * (y.ndim - operand.ndim) + operand.shape
    return operand.constant and len(shape) == y.ndim and operand.size == shape[1] in (1, y.shape[1])


def _layer_and_updates(value: TracedArray, uses: Uses) -> tuple[Node, list[_Update]] | None:
    """If `value` is a layer's result after per-feature arithmetic, return the layer and that arithmetic."""
    if (node := _constant_batch_norm(value)) and (layer := _foldable_layer(node.arguments.x, uses)):
        return layer, _batch_norm_updates(node)
    candidates: list[tuple[Operand, list[_Update]]] = []
    if (node := made_by(value, "scale")) and _foldable_layer(node.arguments.x, uses):
        given = node.arguments
        terms = [("mul", given.scale), ("add", given.bias)]
        aligned = [_Update(mode, _along_features(each, value, given.axis)) for mode, each in terms if each is not None]
        candidates.append((given.x, aligned))
    for mode in ("add", "mul", "sub", "div"):
        pairs = commuted(value, mode) if mode in ("add", "mul") else filter(None, [binary(value, mode)])
        candidates += [(y, [_Update(mode, operand)]) for y, operand in pairs]
    for y, updates in candidates:
        layer = _foldable_layer(y, uses)
        if layer and y.dtype == value.dtype and all(_is_per_feature(each.operand, y) for each in updates):
            return layer, [_Update(mode, _flattened(operand, y)) for mode, operand in updates]
    return None


def _is_bounded(operand: Operand) -> bool:
    if operand is None:
        return True
    values = contents(operand)
    return float(values.min(initial=0)) >= -MAX_WEIGHT and float(values.max(initial=0)) <= MAX_WEIGHT


def _keeps_results(layer: Node, updates: list[_Update]) -> bool:
    """Whether folding changes only the rounding.

    It does not if a factor is extreme: (3 - 1) / 0 is infinite, but 3 / 0 - 1 / 0 is NaN.
    """
    must_be_bounded = [layer.arguments.bias]
    for mode, operand in updates:
        if mode in ("add", "sub"):
            must_be_bounded.append(operand)
            continue
        with np.errstate(all="ignore"):
            factors = np.abs(contents(operand)).astype(np.float64) ** (1 if mode == "mul" else -1)
        if not is_movable(factors.min()) or not is_movable(factors.max()):
            return False
        if factors.max() > 1:
            must_be_bounded.append(layer.arguments.weights)
    return all(map(_is_bounded, must_be_bounded))


def fold_into_weights(value: TracedArray, uses: Uses) -> TracedArray | None:
    if not (found := _layer_and_updates(value, uses)) or not _keeps_results(*found):
        return None
    layer, updates = found
    x, weights, bias, *other_operands = layer.operands
    for mode, operand in updates:
        if mode in ("mul", "div"):
            factor = _along_features(operand, weights, OUTPUT_AXIS[layer.op.name])
            weights = eltwise(mode, _widened(weights, value), factor)
        if bias is not None:
            bias = eltwise(mode, _widened(bias, value), operand)
        elif mode in ("add", "sub") and is_number(operand):
            return None  # a bias must be an array, and the epilogue adds a number at no cost
        elif mode in ("add", "sub"):
            bias = (operand if mode == "add" else -operand).broadcast_to(value.shape[1:2])
    return apply(PRIMITIVES[layer.op.name], (x, weights, bias, *other_operands), layer.options)  # type: ignore[no-any-return]
