"""Matrix products, normalisations, and the activations that ONNX Runtime's optimiser fuses."""

import math
from collections.abc import Iterator

from dpprims.core import checks
from dpprims.core.operands import Array
from dpprims.frontend.einsum import einsum
from dpprims.graph.graph import TracedArray
from dpprims.onnx.model import Operation
from dpprims.onnx.operators.registry import operator, type_of
from dpprims.onnx.reading import DTYPES
from dpprims.primitives.activation import activation
from dpprims.primitives.batch_norm import batch_norm
from dpprims.primitives.fully_connected import fully_connected
from dpprims.primitives.layer_norm import group_norm, layer_norm, rms_norm
from dpprims.primitives.lrn import lrn
from dpprims.selector import DType, Shape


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
    y = fully_connected(rows, weights).reshape(*a.shape[:-1], weights.shape[0]) * alpha
    return y if c is None or beta == 0 else y + (c if beta == 1 else c * beta)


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
    return y, *_statistics(x, axes, epsilon, stash_type)


def _statistics(
    x: Array, axes: Shape, epsilon: float, stash_type: int = 1, centres: bool = True
) -> tuple[Array, Array]:
    """The mean, or 0 unless the norm `centres`, and the inverse of the root mean square about it."""
    stashed = x.astype(DTYPES.get(stash_type, "float32"), copy=False)
    mean = stashed.mean(axes, keepdims=True)
    mean = mean if centres else (mean < mean).astype(mean.dtype)
    return mean, 1 / activation(((stashed - mean) ** 2).mean(axes, keepdims=True) + epsilon, "sqrt")


@operator("RMSNormalization", refuses=_negative_coefficients)
@operator("SimplifiedLayerNormalization", refuses=_negative_coefficients, max_outputs=2, output_type=type_of(0))
def _rms_norm(
    x: TracedArray, gamma: TracedArray, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, outputs: int
) -> Array:
    """The result has the type of `gamma`. The optional output is the inverse of the root mean square."""
    axes = tuple(range(checks.axis_of(axis, x.ndim), x.ndim))
    if (gamma.shape, gamma.dtype) == (x.shape[axes[0] :], x.dtype):
        y = rms_norm(x, gamma, axis=axis, eps=epsilon)
    else:
        y = rms_norm(x, axis=axis, eps=epsilon).astype(gamma.dtype, copy=False) * gamma
    return y if outputs == 1 else (y, _statistics(x, axes, epsilon, stash_type, centres=False)[1])


@operator("com.microsoft.SkipLayerNormalization", refuses=_negative_coefficients, max_outputs=4, output_type=type_of(0))
def _skip_layer_norm(
    x: TracedArray,
    skip: TracedArray,
    gamma: TracedArray,
    beta: TracedArray | None = None,
    bias: TracedArray | None = None,
    *,
    epsilon: float = 1e-12,
) -> Array:
    """The optional outputs are the statistics, and the sum that is normalised."""
    total = x + skip if bias is None else x + skip + bias
    return layer_norm(total, gamma, beta, eps=epsilon), *_statistics(total, (-1,), epsilon), total


@operator(
    "com.microsoft.SkipSimplifiedLayerNormalization",
    refuses=_negative_coefficients,
    max_outputs=4,
    output_type=type_of(0),
)
def _skip_rms_norm(
    x: TracedArray, skip: TracedArray, gamma: TracedArray, bias: TracedArray | None = None, *, epsilon: float = 1e-12
) -> Array:
    total = x + skip if bias is None else x + skip + bias
    return rms_norm(total, gamma, eps=epsilon), *_statistics(total, (-1,), epsilon, centres=False), total


@operator("com.microsoft.Gelu", "com.microsoft.BiasGelu", output_type=type_of(0))
def _bias_gelu(x: TracedArray, bias: TracedArray | None = None) -> Array:
    return activation(x if bias is None else x + bias, "gelu")


@operator("com.microsoft.FastGelu", output_type=type_of(0))
def _fast_gelu(x: TracedArray, bias: TracedArray | None = None) -> Array:
    return activation(x if bias is None else x + bias, "gelu_tanh")


@operator("com.microsoft.QuickGelu", output_type=type_of(0))
def _quick_gelu(x: TracedArray, *, alpha: float = 1.702) -> Array:
    return x * activation(x * alpha, "sigmoid")


@operator("LRN", refuses=_negative_coefficients)
def _lrn(x: TracedArray, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Array:
    """An even window has its extra neighbour after the feature in ONNX, and before it in the primitive."""
    features = slice(None, None, 1 if size % 2 else -1)
    return lrn(x[:, features], size, alpha=alpha, beta=beta, k=bias)[:, features]
