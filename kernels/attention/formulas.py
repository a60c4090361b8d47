"""The work of attention, and what happens to each row of scores between its matrix products.

The scores are q @ k.T, the logits are the scores after scaling and masking, and the weights are the logits' softmax.
"""

import math
from dataclasses import dataclass

from dpprims.selector import DType, Loop, Shape, Tensor, Work
from dpprims.selector.expression import SUM, Expr, affine, exp_of_negative, lift, reduce_fmax, reduce_sum, where

QUERY_AXIS, KEY_AXIS = 2, 3  # in the scores


@dataclass(frozen=True, eq=False)
class Attention(Work):
    """Scaled dot-product attention, or its gradient.

    Forward, the epilogue runs over the shape of `y`. It is `result`, or by default a store to `y`. Backward,
    `gradients` (dq, dk, dv) are the results, and `y` is the incoming gradient.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    scale: Expr
    causal: bool
    y: Tensor
    gradients: tuple[Tensor, ...] = ()
    fill: Expr | None = None  # the logit where a bool mask is False; no gradient reaches the score that it replaces
    # The weight, NaN or 0, given to a row whose plain softmax is NaN, such as a fully masked row. Setting it reproduces
    # separate gemm and softmax calls. With None, a fully masked row gets weights of 0.
    nan_weight: Expr | None = None
    result: Loop | None = None

    @property
    def main_sources(self) -> list[Tensor]:
        return [self.q, self.k, self.v, *filter(None, [self.mask]), *[self.y] * bool(self.gradients)]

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
        if self.causal:
            logits = where(affine(self.shape, {QUERY_AXIS: 1, KEY_AXIS: -1}) >= 0, logits, -math.inf)
        return logits

    def _exponentials(self, scores: Tensor) -> tuple[Expr, Expr]:
        """Return the softmax as two factors: exp(logit - the row's maximum), and the row's normalising factor."""
        logits = self._logits(scores)
        row_max = reduce_fmax(logits)
        if self.nan_weight is None:
            exps = exp_of_negative(logits - where(row_max == -math.inf, 0.0, row_max))
            return exps, where(reduce_sum(exps) == 0, 0.0, 1.0 / reduce_sum(exps))
        exps = exp_of_negative(logits - row_max)
        # With NaN cleared from the exponentials, the factor alone decides whether such a row is NaN or 0.
        return where(exps > 0.0, exps, 0.0), where(reduce_sum(exps) > 0.0, 1.0 / reduce_sum(exps), self.nan_weight)

    def _softmax_gradient(self, exps: Expr, factor: Expr, weight_gradients: Tensor) -> Expr:
        # Zeroing a softmax that is NaN does not make its gradient finite.
        normaliser = factor if self.nan_weight is None else where(factor == 0, math.nan, factor)
        gradient: Expr = exps * normaliser * (weight_gradients - reduce_sum(exps * weight_gradients) * factor)
        return gradient if self.fill is None else where(self.mask, gradient, 0.0)

    def weights(self, scores: Tensor, factors: Tensor) -> Loop:
        """Return the loop that turns q @ k.T into the unnormalised softmax in place, and stores each row's factor."""
        exps, factor = self._exponentials(scores)
        return Loop(self.shape, ((scores, exps), (factors, factor)), reduced=(KEY_AXIS,))

    def logit_gradient(self, scores: Tensor, dscores: Tensor) -> Expr:
        """Return the gradient of the logits, from q @ k.T and dy @ v.T."""
        return self._softmax_gradient(*self._exponentials(scores), dscores)

    def score_gradients(self, weights: Tensor, factors: Tensor, dscores: Tensor) -> Loop:
        """Return the loop that normalises `weights`, and turns dy @ v.T in `dscores` into the gradient of q @ k.T."""
        gradient = self._softmax_gradient(lift(weights), lift(factors), dscores) * self.scale
        return Loop(self.shape, ((weights, lift(weights) * factors), (dscores, gradient)), reduced=(KEY_AXIS,))
