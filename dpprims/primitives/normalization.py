"""The formulas that all the normalisations share."""

from dataclasses import dataclass

from dpprims.selector.expression import Expr, estimate, fixed, fma, maximum, total


def moments(x: Expr, count: int) -> tuple[Expr, Expr]:
    """The mean and the biased variance over the reduced axes, which hold `count` elements."""
    shift, weight = estimate(x), fixed(1 / max(count, 1))
    rest = total(x - shift) * weight
    return shift + rest, maximum(total((x - shift) ** 2) * weight - rest * rest, 0.0)


@dataclass(frozen=True, eq=False)
class Affine:
    gamma: Expr | None
    beta: Expr | None

    def gain(self, inv_std: Expr) -> Expr:
        return inv_std if self.gamma is None else inv_std * self.gamma

    def __call__(self, centred: Expr, inv_std: Expr) -> Expr:
        """A gradient recomputes this, to the same bits, to see which side of an activation's kink each element took."""
        return centred * self.gain(inv_std) if self.beta is None else fma(centred, self.gain(inv_std), self.beta)
