"""Scaled dot-product attention."""

import math

from dpprims.core import checks
from dpprims.core.apply import apply
from dpprims.core.operands import Array
from dpprims.core.primitive import Call, Description, Forward, Primitive, primitive
from dpprims.kernels import attention as kernels
from dpprims.kernels import reduction
from dpprims.kernels.attention.formulas import Attention
from dpprims.primitives.gemm import gemm
from dpprims.primitives.reduce import summed_to
from dpprims.selector import Loop, Number, Tensor
from dpprims.selector.expression import Expr, lift, runtime_scalar

MAX_SCALE = 1e38  # about the largest float32; a scale may be negative, down to -MAX_SCALE
KEY_AXIS = 3  # of the scores, which are (batch, heads, query, key)


def _checked(
    q: Description, k: Description, v: Description, mask: Description, scale: Number | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Expr]:
    """Check the operands. Return q, k, v, the mask viewed with four axes, and the scale or its default."""
    q = checks.floats("q", q)
    k, v = checks.floats("k", k, q), checks.floats("v", v, q)
    if (
        {q.rank, k.rank, v.rank} != {4}
        or q.shape[:2] != k.shape[:2]
        or q.shape[3] != k.shape[3]
        or k.shape[:3] != v.shape[:3]
    ):
        raise ValueError(
            "q, k and v must be (batch, heads, seq_len, head_dim), with k as wide as q and as long as v, "
            f"got {q.shape}, {k.shape} and {v.shape}"
        )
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
    return q, k, v, mask, runtime_scalar(max(q.shape[3], 1) ** -0.5) if scale is None else lift(scale)


def _optional(number: Number | None) -> Expr | None:
    return None if number is None else lift(number)


def _scale(caller: str, scale: float | None) -> float | None:
    return None if scale is None else checks.number(caller, "scale", scale, low=-MAX_SCALE)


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
    *,
    causal: bool,
) -> Attention:
    """Only `fused_softmax_attention` gives `fill` and `nan_weight`.

    `fill` is the logit where a bool mask is False. `nan_weight`, 0 or NaN, is the weight of every key in a row whose
    softmax is NaN.
    """
    q, k, v, mask, factor = _checked(q, k, v, mask, scale)
    y = call.result((*q.shape[:3], v.shape[3]), q.dtype, q.order)
    return Attention(q, k, v, mask, factor, causal, y, fill=_optional(fill), nan_weight=_optional(nan_weight))


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Array | None = None,
    causal: bool = False,
    scale: float | None = None,
    out: Array | None = None,
) -> Array:
    """softmax(q @ k.T * scale + mask) @ v on (batch, heads, seq_len, head_dim).

    `scale` defaults to head_dim ** -0.5. A bool `mask` is True where a query may attend. With `causal`, query i attends
    to keys 0 to i. A query whose keys are all masked gives 0.
    """
    fill = nan_weight = None
    return apply(_attention, (q, k, v, mask, _scale("attention", scale), fill, nan_weight), (bool(causal),), out)


def fused_softmax_attention(
    q: Array, k: Array, v: Array, mask: Array | None, scale: float, fill: float | None, zeroes_nan: bool
) -> Array:
    """Replace a traced chain of gemm, masking, softmax and gemm by the attention kernel, with the chain's semantics.

    `fill` replaces the logits where a bool `mask` is False. A row whose softmax is NaN, such as a fully masked one,
    stays NaN unless `zeroes_nan`.
    """
    nan_weight, causal = 0.0 if zeroes_nan else math.nan, False
    return apply(_attention, (q, k, v, mask, scale, fill, nan_weight), (causal,))


@primitive(kernels.VARIANTS)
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
    *,
    causal: bool,
) -> Attention:
    q, k, v, mask, factor = _checked(q, k, v, mask, scale)
    dy = checks.shaped("dy", dy, (*q.shape[:3], v.shape[3]), q)
    gradients = tuple(map(call.result_like, (q, k, v)))
    return Attention(q, k, v, mask, factor, causal, dy, gradients, _optional(fill), _optional(nan_weight))


def attention_grad(
    dy: Array,
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Array | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> tuple[Array, Array, Array]:
    """(dq, dk, dv) of `attention`."""
    fill = nan_weight = None
    operands = dy, q, k, v, mask, _scale("attention_grad", scale), fill, nan_weight
    dq, dk, dv = apply(_attention_grad, operands, (bool(causal),))
    return dq, dk, dv


@_attention.differentiate_by
def _gradient(dy: Array, forward: Forward) -> tuple[Array, ...]:
    dq, dk, dv = apply(_attention_grad, (dy, *forward.operands), forward.options)
    if not forward.needs_grad.mask:
        return dq, dk, dv
    given = forward.arguments
    products = gemm(given.q, given.k.mT), gemm(dy, given.v.mT)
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
    *,
    causal: bool,
) -> Loop:
    """The gradient of the logits (the scaled and masked scores), for a mask that is learned.

    `scores` is the unscaled q @ k.T, and `dweights` is dy @ v.T.
    """
    dlogits = call.result_like(scores)
    work = Attention(*_checked(q, k, v, mask, scale), causal, dlogits, (), _optional(fill), _optional(nan_weight))
    return Loop(work.shape, ((dlogits, work.logit_gradient(scores, dweights)),), reduced=(KEY_AXIS,))


_LOGITS_GRAD = Primitive("attention_mask_grad", _logits_grad, reduction.VARIANTS)
