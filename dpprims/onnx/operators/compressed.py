"""ONNX Runtime's product with weights that are quantised by groups."""

import math
from collections.abc import Iterator
from typing import Literal

from dpprims.core.apply import apply
from dpprims.core.operands import Array
from dpprims.core.primitive import PRIMITIVES
from dpprims.graph.graph import TracedArray
from dpprims.onnx.model import Operation
from dpprims.onnx.operators.registry import operator, type_of
from dpprims.primitives.compress import laid_out
from dpprims.primitives.concatenate import concatenate
from dpprims.primitives.eltwise import eltwise
from dpprims.selector import DType, ceil_div
from dpprims.selector.compression import GROUP_ALIGNMENT, Compression, Encoding

G_IDX = 4  # the position of that input


def _unsupported(product: Operation) -> Iterator[str]:
    if product.input(G_IDX):
        yield "with g_idx"
    for name, multiple in (("K", 1), ("N", 1), ("block_size", GROUP_ALIGNMENT)):
        if (size := product.attributes.get(name, multiple)) < 1 or size % multiple:
            yield f"with {name}={size}"


def _as_shape(name: str, x: TracedArray, *shape: int) -> TracedArray:
    """Older versions of the quantiser write flat tensors."""
    if x.size != math.prod(shape):
        raise ValueError(f"{name} must have shape {shape}, got {x.shape}")
    return x.reshape(shape)


def _zero_points(given: TracedArray, rows: int, groups: int, bits: int) -> Array:
    """As (row, group, 1). Integers are packed into bytes as the weights are, with each row starting a new byte."""
    if given.tensor.dtype.is_float or bits == 8:
        return _as_shape("zero_points", given, rows, groups, 1)
    pairs = _as_shape("zero_points", given, rows, ceil_div(groups, 2), 1).astype("int32")
    nibbles = [eltwise(mode, pairs, 16) for mode in ("mod", "trunc_div")]
    return concatenate(nibbles, 2).reshape(rows, -1, 1)[:, :groups]


@operator("com.microsoft.MatMulNBits", refuses=_unsupported, output_type=type_of(0))
def _matmul_n_bits(
    a: TracedArray,
    b: TracedArray,
    scales: TracedArray,
    zero_points: TracedArray | None = None,
    g_idx: TracedArray | None = None,
    bias: TracedArray | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[4, 8] = 4,
    accuracy_level: int = 0,
    weight_prepacked: Literal[0] = 0,
) -> Array:
    """`accuracy_level` permits rounding `a` to as few as 8 bits. The kernels always keep 16 or more."""
    if a.shape[-1:] != (K,):
        raise ValueError(f"A must have K={K} columns, got shape {a.shape}")
    if b.dtype != "uint8":
        raise TypeError(f"B must be uint8, got {b.dtype}")
    groups, zero_point_type = ceil_div(K, block_size), None
    if zero_points is not None:
        # bfloat16 holds every byte exactly.
        zero_point_type = DType.FLOAT32 if zero_points.tensor.dtype.is_float else DType.BFLOAT16
        zero_points = _zero_points(zero_points, N, groups, bits)
    compression = Compression(Encoding(bits, scales.tensor.dtype, zero_point_type), (N, K), K, block_size)
    codes = _as_shape("B", b, N, groups, block_size * bits // 8)
    words = laid_out(compression, codes, _as_shape("scales", scales, N, groups, 1), zero_points)
    rows = a.reshape(math.prod(a.shape[:-1]), K)
    y = apply(PRIMITIVES["fully_connected"], (rows, words, bias, None, None), (compression, None))
    return y.reshape(*a.shape[:-1], N)
