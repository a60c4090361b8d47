"""The work of attention, and what happens to each row of scores between its matrix products."""

import math
from dataclasses import dataclass

from dpprims.selector import DType, Loop, Shape, Tensor
from dpprims.selector.expression import Expr, affine, exp_of_negative, lift, reduce_fmax, reduce_sum, where


@dataclass(frozen=True, eq=False)
class Attention:
    """Given `gradients` (dq, dk, dv), those are the results and `y` is the incoming gradient."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    scale: Expr
    causal: bool
    y: Tensor
    gradients: tuple[Tensor, ...] = ()

    @property
    def sources(self) -> list[Tensor]:
        return [self.q, self.k, self.v, *filter(None, [self.mask]), *[self.y] * bool(self.gradients)]

    @property
    def targets(self) -> list[Tensor]:
        return list(self.gradients) or [self.y]

    @property
    def shape(self) -> Shape:
        """Of the scores: (batch, heads, query, key)."""
        return *self.q.shape[:3], self.k.shape[2]

    def _exponentials(self, scores: Tensor) -> tuple[Expr, Expr]:
        """Of each logit less its row's largest, and one over their sum. Both are 0 in a row that is all masked."""
        logits = self.scale * scores
        if self.mask:
            logits = where(self.mask, logits, -math.inf) if self.mask.dtype == DType.BOOL else logits + self.mask
        if self.causal:
            logits = where(affine(self.shape, {2: 1, 3: -1}) >= 0, logits, -math.inf)
        grown = exp_of_negative(logits - where(reduce_fmax(logits) == -math.inf, 0.0, reduce_fmax(logits)))
        return grown, where(reduce_sum(grown) == 0, 0.0, 1.0 / reduce_sum(grown))

    def weights(self, scores: Tensor, factors: Tensor) -> Loop:
        """Turns q @ k.T into the softmax in place, but for one factor a row."""
        grown, factor = self._exponentials(scores)
        return Loop(self.shape, ((scores, grown), (factors, factor)), (3,))

    def logit_gradient(self, scores: Tensor, slopes: Tensor) -> Expr:
        """From q @ k.T and dy @ v.T."""
        return _softmax_gradient(*self._exponentials(scores), slopes)

    def score_gradients(self, weights: Tensor, factors: Tensor, slopes: Tensor) -> Loop:
        """After `weights`: finishes the softmax, and turns dy @ v.T in `slopes` into the gradient of q @ k.T."""
        gradient = _softmax_gradient(lift(weights), lift(factors), slopes) * self.scale
        return Loop(self.shape, ((weights, lift(weights) * factors), (slopes, gradient)), (3,))


def _softmax_gradient(grown: Expr, factor: Expr, slopes: Tensor) -> Expr:
    return grown * factor * (slopes - reduce_sum(grown * slopes) * factor)  # type: ignore[no-any-return]
