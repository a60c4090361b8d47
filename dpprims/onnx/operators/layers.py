"""Matrix products and normalisations."""

import math
from collections.abc import Mapping
from typing import Any

from dpprims.core import checks
from dpprims.graph.traced_array import TracedArray
from dpprims.onnx.errors import UnsupportedModelError
from dpprims.onnx.operators.registry import operator
from dpprims.primitives.activation import activation
from dpprims.primitives.batch_norm import batch_norm
from dpprims.primitives.fully_connected import fully_connected
from dpprims.primitives.layer_norm import group_norm, layer_norm
from dpprims.primitives.lrn import lrn


@operator("MatMul")
def _matmul(a: TracedArray, b: TracedArray) -> Any:
    return a @ b


@operator("Gemm")
def _gemm(
    a: TracedArray,
    b: TracedArray,
    c: TracedArray | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    a, weights = a.mT if transA else a, b if transB else b.mT
    rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
    y = fully_connected(rows, weights).reshape(*a.shape[:-1], len(weights)) * alpha
    return y if c is None or beta == 0 else y + c * beta


def _labelled(x: TracedArray, labels: list[str], kept: set[str]) -> tuple[TracedArray, list[str]]:
    """Summed over the labels that nothing else needs."""
    if len(set(labels)) != len(labels):
        raise UnsupportedModelError("an operand has a label twice")
    gone = tuple(axis for axis, label in enumerate(labels) if label not in kept)
    return x.sum(gone) if gone else x, [label for label in labels if label in kept]


def _grouped(x: TracedArray, labels: list[str], batch: list[str], *groups: list[str]) -> TracedArray:
    """With the batch axes, and then one axis for each group."""
    size = dict(zip(labels, x.shape, strict=True))
    turned = x.transpose([labels.index(label) for group in (batch, *groups) for label in group])
    return turned.reshape(*map(size.get, batch), *(math.prod(size[label] for label in group) for group in groups))


@operator("Einsum")
def _einsum(*inputs: TracedArray, equation: str) -> Any:
    left, arrow, right = equation.replace(" ", "").replace("...", ".").partition("->")

    def spelled(term: str, dots: int) -> list[str]:
        return [label for each in term for label in ([str(n) for n in range(-dots, 0)] if each == "." else each)]

    pairs = list(zip(inputs, left.split(","), strict=True))
    terms = [spelled(term, x.ndim - len(term) + 1) for x, term in pairs]
    implied = "." + "".join(sorted(each for each in left if each.isalpha() and left.count(each) == 1))
    wanted = spelled(
        right if arrow else implied, max(x.ndim - len(term) + 1 if "." in term else 0 for x, term in pairs)
    )
    y, labels = _labelled(inputs[0], terms[0], {*wanted}.union(*terms[1:]))
    for number in range(1, len(inputs)):
        later = {*wanted}.union(*terms[number + 1 :])
        x, others = _labelled(inputs[number], terms[number], later | {*labels})
        batch, depth = (
            [each for each in labels if each in others and (each in later) == kept] for kept in (True, False)
        )
        rows, columns = [each for each in labels if each not in others], [each for each in others if each not in labels]
        sizes = [*(y.shape[labels.index(each)] for each in rows), *(x.shape[others.index(each)] for each in columns)]
        y = _grouped(y, labels, batch, rows, depth) @ _grouped(x, others, batch, depth, columns)
        y, labels = y.reshape((*y.shape[:-2], *sizes)), batch + rows + columns
    return y.transpose([labels.index(label) for label in wanted])


def _in_training(attributes: Mapping[str, Any], outputs: int) -> str | None:
    if attributes.get("spatial", 1) != 1:
        return "with spatial=0"
    return "in training mode" if attributes.get("training_mode") or outputs > 1 else None


@operator("BatchNormalization", refuses=_in_training)
def _batch_norm(
    x: TracedArray,
    gamma: TracedArray,
    beta: TracedArray,
    mean: TracedArray,
    var: TracedArray,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Any:
    return batch_norm(x, mean, var, gamma, beta, eps=epsilon)


@operator("InstanceNormalization")
def _instance_norm(x: TracedArray, gamma: TracedArray, beta: TracedArray, *, epsilon: float = 1e-5) -> Any:
    return group_norm(x, x.shape[1], gamma, beta, eps=epsilon)


@operator("GroupNormalization")
def _group_norm(
    x: TracedArray,
    gamma: TracedArray,
    beta: TracedArray,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    """Before opset 21 the parameters hold one value a group."""
    spread = (each[:, None].broadcast_to((each.size, x.shape[1] // each.size)).flatten() for each in (gamma, beta))
    return group_norm(x, num_groups, *spread, eps=epsilon)


@operator("LayerNormalization")
def _layer_norm(
    x: TracedArray,
    gamma: TracedArray,
    beta: TracedArray | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> Any:
    axes = tuple(range(checks.axis_of(axis, x.ndim), x.ndim))
    if all(each is None or each.shape == x.shape[axes[0] :] for each in (gamma, beta)):
        y = layer_norm(x, gamma, beta, axis=axis, eps=epsilon)
    else:
        y = layer_norm(x, axis=axis, eps=epsilon) * gamma + (0 if beta is None else beta)
    if outputs == 1:
        return y
    mean = x.astype("float32").mean(axes, keepdims=True)
    return y, mean, 1 / activation(((x.astype("float32") - mean) ** 2).mean(axes, keepdims=True) + epsilon, "sqrt")


@operator("LRN")
def _lrn(x: TracedArray, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Any:
    """Of an even number of neighbours, ONNX has one more after where PyTorch has one more before."""
    features = slice(None, None, 1 if size % 2 else -1)
    return lrn(x[:, features], size, alpha=alpha, beta=beta, k=bias)[:, features]
