"""The formulas that all the normalisations share."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from dpprims.core.primitive import Description
from dpprims.selector import Tensor
from dpprims.selector.expression import Expr, fma, lift, maximum, reduce_sum, runtime_scalar, sample_mean, where


def moments(x: Expr, count: int) -> tuple[Expr, Expr]:
    """The mean and the biased variance over the reduced axes, which hold `count` elements."""
    # The sums are taken about an estimate of the mean, so that one pass suffices without catastrophic cancellation.
    shift, weight = sample_mean(x), runtime_scalar(1 / max(count, 1))
    offset = reduce_sum(x - shift) * weight
    mean_square = reduce_sum((x - shift) ** 2) * weight
    # Squares that overflow give an infinite variance, as in the two-pass formula, and not inf - inf.
    return shift + offset, where(mean_square == math.inf, math.inf, maximum(mean_square - offset * offset, 0.0))


def input_gradient(g: Expr, x: Expr, mean: Expr, inv_std: Expr, gain: Expr, count: int, pivot: Expr) -> Expr:
    """The gradient of `(x - mean) * gain` for the upstream gradient `g`, where the statistics are those of x.

    `gain` is `inv_std` times a constant. The sums are taken about `pivot`, a value near the mean, so that they do not
    have to wait for a pass that finds the mean.
    """
    weight, moment = gain * runtime_scalar(-1 / max(count, 1)), reduce_sum(g * (x - pivot))
    moment = moment if pivot is mean else fma(pivot - mean, reduce_sum(g), moment)
    gradient: Expr = fma(g, gain, fma(x - mean, weight * inv_std * inv_std * moment, weight * reduce_sum(g)))
    return gradient


@dataclass(frozen=True, eq=False)
class Affine:
    """The optional scale and shift that follow a normalisation."""

    gamma: Expr | None
    beta: Expr | None

    @classmethod
    def of(cls, gamma: Description, beta: Description, aligned: Callable[[str, Description], Tensor]) -> "Affine":
        return cls(
            *(None if each is None else lift(aligned(name, each)) for name, each in (("gamma", gamma), ("beta", beta)))
        )

    def gain(self, inv_std: Expr) -> Expr:
        return inv_std if self.gamma is None else inv_std * self.gamma

    def __call__(self, centred: Expr, inv_std: Expr) -> Expr:
        """The backward pass recomputes this bit for bit, so that a fused ReLU passes the same elements both ways."""
        return centred * self.gain(inv_std) if self.beta is None else fma(centred, self.gain(inv_std), self.beta)
