"""Matrix products, normalisations and rotary embeddings."""

import math
from collections.abc import Iterator

from dpprims.core import checks
from dpprims.core.operands import Array
from dpprims.frontend.einsum import einsum
from dpprims.frontend.indexing import take
from dpprims.graph.graph import TracedArray
from dpprims.onnx.model import Operation
from dpprims.onnx.operators.registry import operator
from dpprims.onnx.reading import DTYPES
from dpprims.primitives.activation import activation
from dpprims.primitives.batch_norm import batch_norm
from dpprims.primitives.concatenate import concatenate
from dpprims.primitives.fully_connected import fully_connected
from dpprims.primitives.layer_norm import group_norm, layer_norm
from dpprims.primitives.lrn import lrn
from dpprims.selector import DType


def _integer_product(product: Operation) -> Iterator[str]:
    factor = product.input(1)
    if factor and factor.dtype is not None and not DType(factor.dtype.name).is_float:
        yield f"of {factor.dtype} tensors"


@operator("MatMul", refuses=_integer_product)
def _matmul(a: TracedArray, b: TracedArray) -> Array:
    return a @ b


@operator("Gemm", refuses=_integer_product)
def _gemm(
    a: TracedArray,
    b: TracedArray,
    c: TracedArray | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    a, weights = a.mT if transA else a, b if transB else b.mT
    rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
    y = fully_connected(rows, weights).reshape(*a.shape[:-1], len(weights)) * alpha
    return y if c is None or beta == 0 else y + c * beta


@operator("Einsum", refuses=_integer_product)
def _einsum(*inputs: TracedArray, equation: str) -> Array:
    return einsum(equation, inputs)


def _negative_coefficients(norm: Operation) -> Iterator[str]:
    for name in ("epsilon", "alpha", "beta", "bias"):
        if not 0 <= norm.attributes.get(name, 0) < math.inf:
            yield f"with {name}={norm.attributes[name]:g}"


def _unsupported_batch_norm(norm: Operation) -> Iterator[str]:
    yield from _negative_coefficients(norm)
    if norm.attributes.get("spatial", 1) != 1:
        yield "with spatial=0"
    if norm.attributes.get("training_mode") or len(norm.outputs) > 1:
        yield "in training mode"


@operator("BatchNormalization", refuses=_unsupported_batch_norm)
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
) -> Array:
    """A 1-D `x` has one feature. The parameters may differ from it in type, but float64 mixes with no other."""
    operands = [x[:, None] if x.ndim == 1 else x, mean, var, gamma, beta]
    if any(each.dtype == "float64" for each in operands):
        operands = [each.astype("float64", copy=False) for each in operands]
    return batch_norm(*operands, eps=epsilon).astype(x.dtype, copy=False).reshape(x.shape)


@operator("InstanceNormalization", refuses=_negative_coefficients)
def _instance_norm(x: TracedArray, gamma: TracedArray, beta: TracedArray, *, epsilon: float = 1e-5) -> Array:
    return group_norm(x, x.shape[1], gamma, beta, eps=epsilon) if x.size else x


@operator("GroupNormalization", refuses=_negative_coefficients)
def _group_norm(
    x: TracedArray,
    gamma: TracedArray,
    beta: TracedArray,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Array:
    """Before opset 21 the parameters hold one value for each group, not for each feature."""
    if not x.size:
        return x
    gamma, beta = (
        each[:, None].broadcast_to((each.size, x.shape[1] // each.size)).reshape(-1) for each in (gamma, beta)
    )
    return group_norm(x, num_groups, gamma, beta, eps=epsilon)


@operator("LayerNormalization", refuses=_negative_coefficients, max_outputs=3)
def _layer_norm(
    x: TracedArray,
    gamma: TracedArray,
    beta: TracedArray | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> Array:
    """The optional outputs are the mean and the inverse standard deviation, in the type that `stash_type` names."""
    axes = tuple(range(checks.axis_of(axis, x.ndim), x.ndim))
    if all(each is None or each.shape == x.shape[axes[0] :] for each in (gamma, beta)):
        y = layer_norm(x, gamma, beta, axis=axis, eps=epsilon)
    else:
        y = layer_norm(x, axis=axis, eps=epsilon) * gamma + (0 if beta is None else beta)
    if outputs == 1:
        return y
    stashed = x.astype(DTYPES.get(stash_type, "float32"), copy=False)
    mean = stashed.mean(axes, keepdims=True)
    return y, mean, 1 / activation(((stashed - mean) ** 2).mean(axes, keepdims=True) + epsilon, "sqrt")


@operator("LRN", refuses=_negative_coefficients)
def _lrn(x: TracedArray, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Array:
    """An even window has its extra neighbour after the feature in ONNX, and before it in the primitive."""
    features = slice(None, None, 1 if size % 2 else -1)
    return lrn(x[:, features], size, alpha=alpha, beta=beta, k=bias)[:, features]


@operator("RotaryEmbedding")
def _rotary_embedding(
    x: TracedArray,
    cos: TracedArray,
    sin: TracedArray,
    position_ids: TracedArray | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Array:
    """`x` is (batch, head, position, feature), or (batch, position, head * feature)."""
    heads = x.swapaxes(1, 2) if x.ndim == 4 else x.reshape(*x.shape[:2], num_heads, x.shape[2] // num_heads)
    count = rotary_embedding_dim or heads.shape[-1]
    if position_ids is not None:
        cos, sin = take(cos, position_ids, 0), take(sin, position_ids, 0)
    cos, sin = cos[:, :, None, : count // 2], sin[:, :, None, : count // 2]
    if interleaved:
        real, imaginary = heads[..., 0:count:2], heads[..., 1:count:2]
    else:
        real, imaginary = heads[..., : count // 2], heads[..., count // 2 : count]
    parts = [cos * real - sin * imaginary, sin * real + cos * imaginary]
    if interleaved:
        parts = [concatenate([each[..., None] for each in parts], -1).reshape(*heads.shape[:-1], count)]
    if count < heads.shape[-1]:
        parts.append(heads[..., count:])
    rotated = concatenate(parts, -1)
    return rotated.swapaxes(1, 2) if x.ndim == 4 else rotated.reshape(x.shape)
