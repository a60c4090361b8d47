"""Attention, its caches and rotary embeddings: ONNX's own operators, and those of ONNX Runtime's domain."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
from onnx import TensorProto

from dpprims.core import checks
from dpprims.core.apply import apply
from dpprims.core.operands import Array
from dpprims.core.primitive import Call, Primitive
from dpprims.frontend.indexing import take
from dpprims.frontend.shapes import iota
from dpprims.frontend.values import AnyArray, on_device
from dpprims.graph.graph import TracedArray
from dpprims.kernels import elementwise
from dpprims.kernels.attention.formulas import Causal
from dpprims.onnx.model import Operation
from dpprims.onnx.operators.registry import operator, type_of
from dpprims.primitives.attention import attention
from dpprims.primitives.concatenate import concatenate, pad
from dpprims.primitives.eltwise import eltwise, where
from dpprims.primitives.gather import scatter
from dpprims.primitives.rotary import rotary
from dpprims.primitives.update_cache import extended_cache, updated_cache
from dpprims.selector import DType, Loop, Tensor
from dpprims.selector.expression import lift

SEQUENCE = 2  # the axis of the positions in (batch, head, position, feature)
PAST_KEY, TOTAL_LENGTH = 3, 6  # among the inputs of GroupQueryAttention


def _split_heads(x: Array, heads: int) -> Array:
    """View (batch, position, head * feature) as (batch, head, position, feature)."""
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise ValueError(f"an input of shape {x.shape} cannot be split into {heads} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def _merge_heads(x: Array) -> Array:
    batch, heads, length, width = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, heads * width)


def _after(past: Array | None, x: Array) -> Array:
    return x if past is None else concatenate([past, x], SEQUENCE)


def _indices(size: int, axis: int = 0, rank: int = 1) -> TracedArray:
    return on_device(iota(size, axis, rank))


def _only_where(allowed: Array, mask: Array | None) -> Array:
    """Combine a bool mask with one of either kind."""
    return allowed if mask is None else mask & allowed if mask.dtype == bool else where(allowed, mask, -math.inf)


def _causal_after(past: int, q: Array, k: Array, mask: Array | None) -> dict[str, Array]:
    """The options of `attention` under which query i attends to the keys up to past + i."""
    queries, keys = q.shape[SEQUENCE], k.shape[SEQUENCE]
    if past + queries == keys or not past:
        return {"mask": mask, "causal": "end" if past + queries == keys else True}
    return {"mask": _only_where(_indices(keys) <= _indices(queries, 0, 2) + past, mask)}


def _rotated(x: Array, cos: Array, sin: Array, interleaved: int, count: int) -> Array:
    """Turn the first `count` features of each head. The tables are (batch, position, at least count / 2)."""
    if count > x.shape[3] or 2 * cos.shape[-1] < count:
        raise ValueError(f"{count} features cannot be turned in heads of {x.shape[3]}, by tables of shape {cos.shape}")
    cos, sin = (each[:, None, :, : count // 2] for each in (cos, sin))
    turned = rotary(x[..., :count], cos, sin, interleaved=bool(interleaved))
    return turned if count == x.shape[3] else concatenate([turned, x[..., count:]], -1)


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
    heads = x if x.ndim == 4 else _split_heads(x, num_heads)
    if position_ids is not None:
        cos, sin = take(cos, position_ids, 0), take(sin, position_ids, 0)
    y = _rotated(heads, cos, sin, interleaved, rotary_embedding_dim or heads.shape[3])
    return y if x.ndim == 4 else _merge_heads(y)


@operator("com.microsoft.RotaryEmbedding", output_type=type_of(0))
def _runtime_rotary_embedding(
    x: TracedArray,
    position_ids: TracedArray,
    cos: TracedArray,
    sin: TracedArray,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: Literal[0] = 0,
    scale: Literal[1] = 1,
) -> Array:
    """A single position is that of the first token."""
    if position_ids.ndim < 2:
        position_ids = position_ids.reshape(1, 1) + _indices(x.shape[-2])
    options = {"interleaved": interleaved, "rotary_embedding_dim": rotary_embedding_dim}
    return _rotary_embedding(
        x, cos, sin, position_ids, num_heads=num_heads or x.shape[-1] // (2 * cos.shape[-1]), **options
    )


@operator("TensorScatter")
def _tensor_scatter(
    cache: TracedArray,
    x: TracedArray,
    starts: TracedArray | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Array:
    axis, starts = checks.axis_of(axis, cache.ndim), on_device(np.zeros(1, "int64")) if starts is None else starts
    if mode == "linear":
        return updated_cache(cache, x, starts, axis)
    places = starts.reshape(starts.size, *(1,) * (x.ndim - 1)) + _indices(x.shape[axis], axis, x.ndim)
    return scatter(cache, eltwise("remainder", places, cache.shape[axis]), x, axis)


def _beyond_the_primitive(node: Operation) -> Iterator[str]:
    """The parser writes these out by ONNX's definition."""
    q, mask = node.input(0), node.input(3)
    if mask and mask.dtype is not None and DType(mask.dtype.name).is_integer:
        yield "with an integer mask"
    if q and any(each.dtype != q.dtype for each in node.inputs[1:3] if each):
        yield "of mixed types"
    exact = TensorProto.DOUBLE if q and q.dtype == "float64" else TensorProto.FLOAT
    if node.attributes.get("softmax_precision", exact) != exact:
        yield "with a softmax in another type"


@operator("Attention", refuses=_beyond_the_primitive, max_outputs=3)
def _attention(
    q: TracedArray,
    k: TracedArray,
    v: TracedArray,
    mask: TracedArray | None = None,
    past_key: TracedArray | None = None,
    past_value: TracedArray | None = None,
    key_length: TracedArray | None = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
    softcap: Literal[0] = 0,
    left_window_size: Literal[-1] = -1,
    right_window_size: Literal[-1] = -1,
) -> Array:
    """A mask that is shorter than the keys hides the rest of them."""
    is_flat, past = q.ndim == 3, 0 if past_key is None else past_key.shape[SEQUENCE]
    if is_flat:
        q, k, v = _split_heads(q, q_num_heads), _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
    k, v = _after(past_key, k), _after(past_value, v)
    if mask is not None and (missing := k.shape[SEQUENCE] - mask.shape[-1]) > 0:
        mask = pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, missing)], value=0 if mask.dtype == bool else -math.inf)
    options: dict[str, Array] = {"mask": mask}
    if is_causal:
        options = _causal_after(past, q, k, mask) if key_length is None else {"mask": mask, "causal": "end"}
    y = attention(q, k, v, key_length=key_length, scale=scale, **options)
    return _merge_heads(y) if is_flat else y, k, v


def _given(node: Operation, first: int, names: Sequence[str]) -> Iterator[str]:
    """Refuse each of the inputs from `first` on, which have these names."""
    for place in range(first, len(node.inputs)):
        if node.inputs[place]:
            yield f"with the input {names[place - first] if place - first < len(names) else place}"


def _unsupported_multi_head(node: Operation) -> Iterator[str]:
    yield from _given(node, 8, ("past_sequence_length", "cache_indirection"))
    if len(node.outputs) > 3:
        yield "with the output qk"


def _padding_bias(mask: TracedArray, q: Array, k: Array, hidden: float) -> Array:
    """Turn each item's number of keys, or a flag for each key, into a mask to add to the scores."""
    if mask.ndim == 1 and mask.shape[0] != q.shape[0]:
        raise ValueError(f"a key_padding_mask of one axis must hold {len(q)} lengths, got shape {mask.shape}")
    allowed = _indices(k.shape[SEQUENCE]) < mask[:, None] if mask.ndim == 1 else mask > 0
    bias = where(allowed, 0.0, hidden).astype(q.dtype, copy=False)
    return bias[:, None] if bias.ndim == 3 else bias[:, None, None]


@operator("com.microsoft.MultiHeadAttention", refuses=_unsupported_multi_head, max_outputs=3, output_type=type_of(0))
def _multi_head_attention(
    q: TracedArray,
    k: TracedArray | None = None,
    v: TracedArray | None = None,
    bias: TracedArray | None = None,
    key_padding_mask: TracedArray | None = None,
    mask: TracedArray | None = None,
    past_key: TracedArray | None = None,
    past_value: TracedArray | None = None,
    *,
    num_heads: int,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
) -> Array:
    """Inputs of five axes hold q, k and v, or k and v. Keys and values of four axes have had their bias added."""
    if k is None or v is None:
        packed = q if k is None else k
        if packed.ndim != 5 or packed.shape[3] != 2 + (k is None):
            raise ValueError(f"key and value are required, unless they are packed: got shape {packed.shape}")
        q, k, v = [q, *(_merge_heads(packed[:, :, :, n].swapaxes(1, 2)) for n in range(packed.shape[3]))][-3:]
    assert k is not None
    assert v is not None
    if bias is not None:
        width = q.shape[2]
        parts = bias[:width], bias[width : 2 * width], bias[2 * width :]
        q, k, v = (x + part if x.ndim == 3 else x for x, part in zip((q, k, v), parts, strict=True))
    queries, keys, values = (x if x.ndim == 4 else _split_heads(x, num_heads) for x in (q, k, v))
    past, keys, values = (
        0 if past_key is None else past_key.shape[SEQUENCE],
        _after(past_key, keys),
        _after(past_value, values),
    )
    if key_padding_mask is not None:
        padding = _padding_bias(key_padding_mask, queries, keys, mask_filter_value)
        mask = padding if mask is None else mask + padding
    options = (
        _causal_after(past, queries, keys, mask) if unidirectional and queries.shape[SEQUENCE] > 1 else {"mask": mask}
    )
    return _merge_heads(attention(queries, keys, values, scale=scale or None, **options)), keys, values


def _zeros(call: Call, x: Tensor, *, name: str) -> Loop:
    """Return `x`, with a bounds check that it is all 0. `name` says what it is."""
    return Loop(x.shape, ((call.result_like(x), lift(call.indices(name, x, 1))),))


_CHECKED_ZEROS = Primitive("check", _zeros, elementwise.VARIANTS)


def _unsupported_groups(node: Operation) -> Iterator[str]:
    yield from _given(node, 11, ("head_sink", "k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"))
    if len(node.outputs) > 3:
        yield "with the output output_qk"


@operator("com.microsoft.GroupQueryAttention", refuses=_unsupported_groups, max_outputs=3, output_type=type_of(0))
def _group_query_attention(
    q: TracedArray,
    k: TracedArray | None,
    v: TracedArray | None,
    past_key: TracedArray | None,
    past_value: TracedArray | None,
    seqlens_k: TracedArray,
    total_sequence_length: AnyArray,
    cos: TracedArray | None = None,
    sin: TracedArray | None = None,
    position_ids: TracedArray | None = None,
    mask: TracedArray | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    causal: Literal[0, 1] = 1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    qk_norm_epsilon: float = 0,
    softcap: Literal[0] = 0,
    smooth_softmax: Literal[-1, 0] = 0,
    qk_output: Literal[0] = 0,
    sliding_window_cache: Literal[0] = 0,
    kv_cache_bit_width: Literal[0] = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE",
    has_capacity: bool = False,
) -> Array:
    """`seqlens_k` is the index of each batch item's last key, and the tokens of a first prompt start at 0.

    The past grows to the total length, unless it has room for that already. A total that is computed from data is not
    known here, so the past is taken to grow, unless the parser found that it `has_capacity`: a fixed length.
    """
    if (k is None) != (v is None) or (past_key is None) != (past_value is None):
        raise ValueError("keys and values must be given together")
    if k is None:
        packed, edge = _split_heads(q, num_heads + 2 * kv_num_heads), num_heads + kv_num_heads
        queries, keys, values = packed[:, :num_heads], packed[:, num_heads:edge], packed[:, edge:]
    else:
        queries, keys, values = _split_heads(q, num_heads), _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
    (batch, count), past = q.shape[:2], 0 if past_key is None else past_key.shape[SEQUENCE]
    lengths = seqlens_k.reshape(batch) + 1
    if not isinstance(total_sequence_length, TracedArray):
        total = total_sequence_length.item()
        is_first, length = total == count, max(total, past)
    else:
        is_first, length = not past, past if has_capacity else past + count
        if not has_capacity:
            excess = total_sequence_length.reshape(1) - length
            lengths = lengths + apply(
                _CHECKED_ZEROS, (excess,), ("total_sequence_length less the past and new tokens",)
            )
    # One sequence is as long as the total, so its new rows come last, and a graph appends those without a copy.
    appends = length == past + count and (not past or batch == 1)
    if appends and past:
        lengths = lengths + apply(_CHECKED_ZEROS, (lengths - length,), ("seqlens_k + 1 - total_sequence_length",))
    starts = lengths * 0 if is_first else eltwise("max", lengths - count, 0)
    places = starts[:, None] + _indices(count)

    if do_rotary:
        if cos is None or sin is None:
            raise ValueError("do_rotary needs cos_cache and sin_cache")
        if position_ids is not None and is_first:
            position_ids = position_ids[:1, :1] + _indices(count)
        if position_ids is None and appends and length <= len(cos):
            tables = [each[None, past:length] for each in (cos, sin)]
        else:
            tables = [take(each, places if position_ids is None else position_ids, 0) for each in (cos, sin)]
        queries, keys = (
            _rotated(x, tables[0], tables[1], rotary_interleaved, 2 * cos.shape[1]) for x in (queries, keys)
        )
    pairs = (past_key, keys), (past_value, values)
    keys, values = (
        _after(old, x) if appends else extended_cache(x[:, :, :0] if old is None else old, x, starts, SEQUENCE, length)
        for old, x in pairs
    )

    if mask is not None and mask.shape[-1] < length:
        mask = pad(mask, [(0, 0)] * 3 + [(0, length - mask.shape[-1])])
    if local_window_size >= 0:
        mask = _only_where(_indices(length) > places[:, None, :, None] - local_window_size, mask)
    # A first prompt may be padded at its end, so its queries are aligned with the first key.
    alignment: Causal = bool(causal) and (is_first or "end")
    if (
        causal and count > 1 and has_capacity and isinstance(total_sequence_length, TracedArray)
    ):  # it may be a first prompt
        mask, alignment = _only_where(_indices(length) <= places[:, None, :, None], mask), False
    y = attention(queries, keys, values, mask=mask, causal=alignment, key_length=lengths, scale=scale or None)
    return _merge_heads(y), keys, values
