"""Scaled dot-product attention."""

import math
from dataclasses import replace

from dpprims.core import checks
from dpprims.core.apply import apply
from dpprims.core.operands import Array
from dpprims.core.primitive import Call, Description, Forward, Primitive, primitive
from dpprims.kernels import attention as kernels
from dpprims.kernels import reduction
from dpprims.kernels.attention.formulas import KEY_AXIS, Attention, Causal
from dpprims.primitives.gemm import gemm
from dpprims.primitives.reduce import summed_to
from dpprims.primitives.update_cache import checked_position, positions
from dpprims.selector import Loop, Number, Tensor
from dpprims.selector.expression import Expr, lift, runtime_scalar

MAX_SCALE = 1e38  # about the largest float32; a scale may be negative, down to -MAX_SCALE


def _checked(
    call: Call,
    q: Description,
    k: Description,
    v: Description,
    mask: Description,
    scale: Number | None,
    fill: Number | None,
    nan_weight: Number | None,
    key_length: Description,
    causal: Causal,
) -> Attention:
    """Check the operands, and return their work. Its `y` is `q`, for the caller to replace."""
    q = checks.floats("q", q)
    k, v = checks.floats("k", k, q), checks.floats("v", v, q)
    if {q.rank, k.rank, v.rank} != {4} or q.shape[::3] != k.shape[::3] or k.shape[:3] != v.shape[:3]:
        raise ValueError(
            "q, k and v must be (batch, heads, seq_len, head_dim), with k as wide as q and as long as v, "
            f"got {q.shape}, {k.shape} and {v.shape}"
        )
    if q.shape[1] % k.shape[1] if k.shape[1] else q.shape[1]:
        raise ValueError(f"the {k.shape[1]} heads of k and v must divide the {q.shape[1]} heads of q")
    if mask is not None:
        mask = checks.array("mask", mask)
        if mask.dtype.is_integer:
            raise TypeError(
                f"mask must be bool (True where a query may attend) or floating (added to the scores), got "
                f"{mask.dtype}: convert a mask of zeros and ones with mask.astype(bool)"
            )
        if mask.dtype.is_float:
            checks.floats("mask", mask, q)
        mask = checks.broadcasting("mask", mask, (*q.shape[:3], k.shape[2]))
    factor = runtime_scalar(max(q.shape[3], 1) ** -0.5) if scale is None else lift(scale)
    length = None if key_length is None else positions(call, "key_length", key_length, q.shape[0], k.shape[2])
    return Attention(q, k, v, mask, factor, causal, q, (), _optional(fill), _optional(nan_weight), length)


def _optional(number: Number | None) -> Expr | None:
    return None if number is None else lift(number)


def _scale(caller: str, scale: float | None) -> float | None:
    return None if scale is None else checks.number(caller, "scale", scale, low=-MAX_SCALE)


def _causal(caller: str, causal: Causal) -> Causal:
    if not isinstance(causal, str):
        return bool(causal)
    if causal != "end":
        raise ValueError(f'{caller}: causal must be True, False or "end", got {causal!r}')
    return causal


def _key_length(caller: str, key_length: int | Array | None, k: Array) -> int | Array | None:
    if key_length is None or getattr(k, "ndim", None) != 4:  # the record refuses such a k
        return None
    return checked_position(caller, "key_length", key_length, k.shape[2])


@primitive(kernels.VARIANTS)
def _attention(
    call: Call,
    q: Description,
    k: Description,
    v: Description,
    mask: Description,
    scale: Number | None,
    fill: Number | None,
    nan_weight: Number | None,
    key_length: Description,
    *,
    causal: Causal,
) -> Attention:
    """Only `fused_softmax_attention` gives `fill` and `nan_weight`.

    `fill` is the logit where a bool mask is False. `nan_weight`, 0 or NaN, is the weight of every key in a row whose
    softmax is NaN.
    """
    work = _checked(call, q, k, v, mask, scale, fill, nan_weight, key_length, causal)
    return replace(work, y=call.result((*work.shape[:3], work.v.shape[3]), work.q.dtype, work.q.order))


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Array | None = None,
    causal: Causal = False,
    key_length: int | Array | None = None,
    scale: float | None = None,
    out: Array | None = None,
) -> Array:
    """softmax(q @ k.T * scale + mask) @ v on (batch, heads, seq_len, head_dim).

    `k` and `v` may have fewer heads, each of which serves a group of adjacent heads of `q`. Only their first
    `key_length` rows count: an integer, or an integer array with one for each batch item.

    `scale` defaults to head_dim ** -0.5. A bool `mask` is True where a query may attend. With `causal=True`, query i
    attends to keys 0 to i. With `causal="end"`, the last query attends to all the valid keys, and each earlier one to
    one fewer. A query whose keys are all masked gives 0.
    """
    fill = nan_weight = None
    operands = q, k, v, mask, _scale("attention", scale), fill, nan_weight, _key_length("attention", key_length, k)
    return apply(_attention, operands, (_causal("attention", causal),), out)


def fused_softmax_attention(
    q: Array, k: Array, v: Array, mask: Array | None, scale: float, fill: float | None, zeroes_nan: bool
) -> Array:
    """Replace a traced chain of gemm, masking, softmax and gemm by the attention kernel, with the chain's semantics.

    `fill` replaces the logits where a bool `mask` is False. A row whose softmax is NaN, such as a fully masked one,
    stays NaN unless `zeroes_nan`.
    """
    nan_weight, key_length, causal = 0.0 if zeroes_nan else math.nan, None, False
    return apply(_attention, (q, k, v, mask, scale, fill, nan_weight, key_length), (causal,))


@primitive(kernels.GRADIENT_VARIANTS)
def _attention_grad(
    call: Call,
    dy: Description,
    q: Description,
    k: Description,
    v: Description,
    mask: Description,
    scale: Number | None,
    fill: Number | None,
    nan_weight: Number | None,
    key_length: Description,
    *,
    causal: Causal,
) -> Attention:
    work = _checked(call, q, k, v, mask, scale, fill, nan_weight, key_length, causal)
    dy = checks.shaped("dy", dy, (*work.shape[:3], work.v.shape[3]), work.q)
    return replace(work, y=dy, gradients=tuple(map(call.result_like, (work.q, work.k, work.v))))


def attention_grad(
    dy: Array,
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Array | None = None,
    causal: Causal = False,
    key_length: int | Array | None = None,
    scale: float | None = None,
) -> tuple[Array, Array, Array]:
    """(dq, dk, dv) of `attention`. dk and dv are 0 from `key_length` on."""
    fill = nan_weight = None
    operands = dy, q, k, v, mask, _scale("attention_grad", scale), fill, nan_weight
    key_length = _key_length("attention_grad", key_length, k)
    dq, dk, dv = apply(_attention_grad, (*operands, key_length), (_causal("attention_grad", causal),))
    return dq, dk, dv


def _by_group(queries: Array, keys: Array) -> Array:
    """queries @ keys.T, where each head of `keys` serves a group of heads."""
    (batch, heads, rows, width), key_heads = queries.shape, keys.shape[1]
    grouped = queries.reshape(batch, key_heads, heads // max(key_heads, 1), rows, width)
    return gemm(grouped, keys.mT[:, :, None]).reshape(batch, heads, rows, keys.shape[2])


@_attention.differentiate_by
def _gradient(dy: Array, forward: Forward) -> tuple[Array, ...]:
    dq, dk, dv = apply(_attention_grad, (dy, *forward.operands), forward.options)
    if not forward.needs_grad.mask:
        return dq, dk, dv
    given = forward.arguments
    products = _by_group(given.q, given.k), _by_group(dy, given.v)
    dlogits = apply(_LOGITS_GRAD, (*products, *forward.operands), forward.options)
    return dq, dk, dv, summed_to(dlogits, given.mask)


def _logits_grad(
    call: Call,
    scores: Tensor,
    dweights: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    scale: Number | None,
    fill: Number | None,
    nan_weight: Number | None,
    key_length: Description,
    *,
    causal: Causal,
) -> Loop:
    """The gradient of the logits (the scaled and masked scores), for a mask that is learned.

    `scores` is the unscaled q @ k.T, and `dweights` is dy @ v.T.
    """
    dlogits = call.result_like(scores)
    work = _checked(call, q, k, v, mask, scale, fill, nan_weight, key_length, causal)
    return Loop(work.shape, ((dlogits, work.logit_gradient(scores, dweights)),), reduced=(KEY_AXIS,))


_LOGITS_GRAD = Primitive("attention_mask_grad", _logits_grad, reduction.VARIANTS)
