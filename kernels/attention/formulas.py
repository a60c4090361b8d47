"""The work of attention, and what happens to each row of scores between its matrix products.

The scores are q @ k.T, the logits are the scores after scaling and masking, and the weights are the logits' softmax.
"""

import math
from dataclasses import dataclass
from typing import Literal

from dpprims.selector import DType, Loop, Number, Shape, Tensor, Work
from dpprims.selector.expression import (
    SUM,
    Expr,
    affine,
    exp_of_negative,
    lift,
    reduce_fmax,
    reduce_sum,
    runtime_scalar,
    where,
)

QUERY_AXIS, KEY_AXIS = 2, 3  # in the scores
Causal = bool | Literal["end"]  # True aligns the first query with the first key, and "end" the last with the last


def _shifted_exp(logits: Expr) -> Expr:
    """Return exp(logit - the row's maximum), or 0 in a row that is all masked."""
    row_max = reduce_fmax(logits)
    return exp_of_negative(logits - where(row_max == -math.inf, 0.0, row_max))  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False)
class Attention(Work):
    """Scaled dot-product attention, or its gradient.

    Each head of `k` and `v` serves a group of adjacent heads of `q`.

    Forward, the epilogue runs over the shape of `y`. It is `result`, or by default a store to `y`. Backward,
    `gradients` (dq, dk, dv) are the results, and `y` is the incoming gradient.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    scale: Expr
    causal: Causal
    y: Tensor
    gradients: tuple[Tensor, ...] = ()
    fill: Expr | None = None  # the logit where a bool mask is False; no gradient reaches the score that it replaces
    # The weight, NaN or 0, given to a row whose plain softmax is NaN, such as a fully masked row. Setting it reproduces
    # separate gemm and softmax calls. With None, a fully masked row gets weights of 0.
    nan_weight: Expr | None = None
    key_length: Tensor | Number | None = None  # the number of valid keys; a tensor has one for each batch item
    result: Loop | None = None

    @property
    def main_sources(self) -> list[Tensor]:
        optional = [each for each in (self.mask, self.key_length) if isinstance(each, Tensor)]
        return [self.q, self.k, self.v, *optional, *[self.y] * bool(self.gradients)]

    @property
    def epilogue(self) -> Loop | None:
        return None if self.gradients else self.result or Loop(self.y.shape, ((self.y, SUM),))

    @property
    def targets(self) -> list[Tensor]:
        return self.epilogue.targets if self.epilogue else list(self.gradients)

    @property
    def shape(self) -> Shape:
        """The shape of the scores: (batch, heads, query, key)."""
        return *self.q.shape[:3], self.k.shape[2]

    @property
    def group(self) -> int:
        """The number of query heads for each head of the keys."""
        return self.q.shape[1] // self.k.shape[1] if self.k.shape[1] else 1

    @property
    def _length(self) -> Expr:
        if isinstance(self.key_length, Tensor):
            return lift(self.key_length.along([0], len(self.shape)))
        return lift(self.key_length) if self.key_length else runtime_scalar(self.shape[KEY_AXIS])

    def if_valid(self, value: Expr | Tensor, shape: Shape, key_axis: int, otherwise: float = 0.0) -> Expr:
        """Return `value`, or `otherwise` at the keys from `key_length` on."""
        return where(affine(shape, {key_axis: 1}) < self._length, value, otherwise) if self.key_length else lift(value)

    def _as_stored(self, value: Expr) -> Expr:
        """Round `value` to float16 if this work reproduces separate float16 calls, which round each result.

        The rounding shows: it overflows above 65504, and a large additive mask absorbs the score that it is added to.
        """
        return value.to(DType.FLOAT16) if self.nan_weight is not None and self.q.dtype == DType.FLOAT16 else value

    def _logits(self, scores: Tensor) -> Expr:
        logits = self._as_stored(self.scale * self._as_stored(lift(scores)))
        if self.mask:
            fill = -math.inf if self.fill is None else self.fill
            masked = where(self.mask, logits, fill) if self.mask.dtype == DType.BOOL else logits + self.mask
            logits = self._as_stored(masked)
        distance = affine(self.shape, {QUERY_AXIS: 1, KEY_AXIS: -1})
        if self.causal == "end":
            return where(distance >= runtime_scalar(self.shape[QUERY_AXIS]) - self._length, logits, -math.inf)  # type: ignore[no-any-return]
        if self.causal:
            logits = where(distance >= 0, logits, -math.inf)
        return self.if_valid(logits, self.shape, KEY_AXIS, -math.inf)

    def _cleared(self, exps: Expr) -> Expr:
        """With NaN cleared from the exponentials, the factor alone decides whether such a row is NaN or 0."""
        return exps if self.nan_weight is None else where(exps > 0.0, exps, 0.0)

    def _factor(self, total: Expr) -> Expr:
        """Return what normalises a row whose exponentials add up to `total`."""
        if self.nan_weight is None:
            return where(total == 0, 0.0, 1.0 / total)  # type: ignore[no-any-return]
        return where(total > 0.0, 1.0 / total, self.nan_weight)  # type: ignore[no-any-return]

    def _exponentials(self, scores: Tensor) -> tuple[Expr, Expr]:
        """Return the softmax as two factors: exp(logit - the row's maximum), and the row's normalising factor."""
        exps = _shifted_exp(self._logits(scores))
        return self._cleared(exps), self._factor(reduce_sum(exps))

    def _softmax_gradient(self, exps: Expr, factor: Expr, weight_gradients: Expr) -> Expr:
        # Zeroing a softmax that is NaN does not make its gradient finite.
        normaliser = factor if self.nan_weight is None else where(factor == 0, math.nan, factor)
        gradient: Expr = exps * normaliser * (weight_gradients - reduce_sum(exps * weight_gradients) * factor)
        return gradient if self.fill is None else where(self.mask, gradient, 0.0)

    def weights(self, scores: Tensor, factors: Tensor) -> Loop:
        """Return the loop that turns q @ k.T into the unnormalised softmax in place, and stores each row's factor."""
        exps, factor = self._exponentials(scores)
        return Loop(self.shape, ((scores, exps), (factors, factor)), reduced=(KEY_AXIS,))

    def partial_weights(self, scores: Tensor, maxima: Tensor, totals: Tensor) -> Loop:
        """Return `weights` for a part of the keys. In place of a factor, it stores the part's maximum and total."""
        logits = self._logits(scores)
        exps = _shifted_exp(logits)
        stores = (scores, self._cleared(exps)), (maxima, reduce_fmax(logits)), (totals, reduce_sum(exps))
        return Loop(self.shape, stores, reduced=(KEY_AXIS,))

    def part_weights(self, shape: Shape, maxima: Tensor, totals: Tensor) -> Loop:
        """Return the loop that replaces each part's maximum with the factor that normalises its exponentials."""
        exps = _shifted_exp(lift(maxima))
        weight = self._cleared(exps) * self._factor(reduce_sum(exps * totals))
        return Loop(shape, ((maxima, weight),), reduced=(KEY_AXIS,))

    def logit_gradient(self, scores: Tensor, dscores: Tensor) -> Expr:
        """Return the gradient of the logits, from q @ k.T and dy @ v.T."""
        return self._softmax_gradient(*self._exponentials(scores), self.if_valid(dscores, self.shape, KEY_AXIS))

    def score_gradients(self, weights: Tensor, factors: Tensor, dscores: Tensor) -> Loop:
        """Return the loop that normalises `weights`, and turns dy @ v.T in `dscores` into the gradient of q @ k.T."""
        gradient = self._softmax_gradient(lift(weights), lift(factors), lift(dscores)) * self.scale
        return Loop(self.shape, ((weights, lift(weights) * factors), (dscores, gradient)), reduced=(KEY_AXIS,))
