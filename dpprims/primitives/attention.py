"""Scaled dot-product attention."""

from typing import Any

from dpprims.core import checks
from dpprims.core.apply import apply
from dpprims.core.operands import Array
from dpprims.core.primitive import Call, Description, Forward, Primitive, primitive
from dpprims.kernels import attention as kernels
from dpprims.kernels import reduction
from dpprims.kernels.attention.formulas import Attention
from dpprims.primitives.gemm import gemm
from dpprims.primitives.reduce import summed_to
from dpprims.selector import DType, Feature, Loop, Number, Tensor
from dpprims.selector.expression import Expr, lift, runtime_scalar


def _checked(
    q: Description, k: Description, v: Description, mask: Description, scale: Number | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Expr]:
    q = checks.floats("q", q)
    k, v = checks.floats("k", k, q), checks.floats("v", v, q)
    if (
        {q.rank, k.rank, v.rank} != {4}
        or q.shape[:2] != k.shape[:2]
        or q.shape[3] != k.shape[3]
        or k.shape[:3] != v.shape[:3]
    ):
        raise ValueError(
            "q, k and v must be (batch, heads, length, width), with k as wide as q and as long as v, "
            f"got {q.shape}, {k.shape} and {v.shape}"
        )
    if mask is not None:
        mask = checks.array("mask", mask)
        mask = checks.broadcasting(
            "mask", mask if mask.dtype == DType.BOOL else checks.floats("mask", mask, q), (*q.shape[:3], k.shape[2])
        )
    return q, k, v, mask, runtime_scalar(max(q.shape[3], 1) ** -0.5) if scale is None else lift(scale)


def _scale(caller: str, scale: float | None) -> float | None:
    return None if scale is None else checks.number(caller, "scale", scale, low=-1e38)


@primitive(kernels.VARIANTS)
def _attention(
    call: Call, q: Description, k: Description, v: Description, mask: Description, scale: Number | None, *, causal: bool
) -> Attention:
    q, k, v, mask, factor = _checked(q, k, v, mask, scale)
    return Attention(q, k, v, mask, factor, causal, call.result((*q.shape[:3], v.shape[3]), q.dtype, q.order))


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
    """softmax(q @ k.T * scale + mask) @ v on (batch, heads, length, width). `scale` defaults to width ** -0.5.

    A bool `mask` is True where a query may look. With `causal`, query i sees keys 0 to i. One that sees none gives 0.
    """
    return apply(_attention, (q, k, v, mask, _scale("attention", scale)), (bool(causal),), out)


@primitive(kernels.VARIANTS)
def _attention_grad(
    call: Call,
    dy: Description,
    q: Description,
    k: Description,
    v: Description,
    mask: Description,
    scale: Number | None,
    *,
    causal: bool,
) -> Attention:
    q, k, v, mask, factor = _checked(q, k, v, mask, scale)
    dy = checks.shaped("dy", dy, (*q.shape[:3], v.shape[3]), q)
    call.features |= Feature.GRADIENT
    return Attention(q, k, v, mask, factor, causal, dy, tuple(map(call.result_like, (q, k, v))))


def attention_grad(
    dy: Array,
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Array | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Any:
    """(dq, dk, dv) of `attention`."""
    return apply(_attention_grad, (dy, q, k, v, mask, _scale("attention_grad", scale)), (bool(causal),))


@_attention.differentiate_by
def _gradient(dy: Array, forward: Forward) -> tuple[Any, ...]:
    gradients = apply(_attention_grad, (dy, *forward.operands), forward.options)
    if not forward.wanted[3]:
        return gradients  # type: ignore[no-any-return]
    q, k, v, mask, scale = forward.operands
    scores, slopes = (gemm(first, second.transpose(0, 1, 3, 2)) for first, second in ((q, k), (dy, v)))
    return *gradients, summed_to(apply(_LOGITS_GRAD, (q, k, v, mask, scale, scores, slopes), forward.options), mask)


def _logits_grad(
    call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: Number | None, *products: Tensor, causal: bool
) -> Loop:
    """For a mask that is learned. `products` are q @ k.T and dy @ v.T."""
    work = Attention(*_checked(q, k, v, mask, scale), causal, call.result_like(products[0]))
    return Loop(work.shape, ((work.y, work.logit_gradient(*products)),), (3,))


_LOGITS_GRAD = Primitive("attention_mask_grad", _logits_grad, reduction.VARIANTS)
