"""The formulas that all the normalisations share."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dpprims.core.primitive import Description
from dpprims.selector import Tensor
from dpprims.selector.expression import Expr, fma, lift, maximum, reduce_sum, runtime_scalar, sample_mean, where


def moments(x: Expr, count: int) -> tuple[Expr, Expr]:
    """The mean and the biased variance over the reduced axes, which hold `count` elements."""
    shift, weight = sample_mean(x), runtime_scalar(1 / max(count, 1))
    rest = reduce_sum(x - shift) * weight
    mean_square = reduce_sum((x - shift) ** 2) * weight
    # Squares that overflow give an infinite variance, as in the two-pass formula, and not inf - inf.
    return shift + rest, where(mean_square == math.inf, math.inf, maximum(mean_square - rest * rest, 0.0))


def input_gradient(g: Expr, x: Expr, mean: Expr, inv_std: Expr, gain: Expr, count: int, near: Expr) -> Any:
    """Of `(x - mean) * gain` with respect to x, whose own statistics those are. `gain` is `inv_std` times a constant.

    The sums are taken about `near`, a value near the mean, so they need not wait for a pass that finds the mean.
    """
    share, moment = gain * runtime_scalar(-1 / max(count, 1)), reduce_sum(g * (x - near))
    moment = moment if near is mean else fma(near - mean, reduce_sum(g), moment)
    return fma(g, gain, fma(x - mean, share * inv_std * inv_std * moment, share * reduce_sum(g)))


@dataclass(frozen=True, eq=False)
class Affine:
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
        """A gradient recomputes this, to the same bits, to see which side of an activation's kink each element took."""
        return centred * self.gain(inv_std) if self.beta is None else fma(centred, self.gain(inv_std), self.beta)
