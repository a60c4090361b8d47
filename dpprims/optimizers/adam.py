"""Adam, whose weight decay is added to the gradient, and AdamW, whose weight decay is decoupled from it."""

import math
from dataclasses import dataclass
from typing import Any

from dpprims.core import checks
from dpprims.core.operands import Array
from dpprims.optimizers.optimizer import Optimizer, State
from dpprims.selector import Tensor
from dpprims.selector.expression import Expr, fma, lift, sqrt
from dpprims.selector.program import Store


@dataclass(frozen=True)
class _Rule:
    decays: bool
    decoupled: bool
    has_momentum = True
    width = 7  # five numbers and two buffers

    def stores(self, parameter: Tensor, gradient: Expr, *operands: Any) -> tuple[Store, ...]:
        # `first` and `second` are the moments, and their rates are 1 - beta1 and 1 - beta2.
        step_size, eps, decay, first_rate, second_rate, first, second = operands
        decayed = lift(parameter)
        if self.decays and self.decoupled:
            decayed = fma(-lift(decay), parameter, parameter)
        elif self.decays:
            gradient = fma(decay, parameter, gradient)
        mean, square = fma(first_rate, gradient - first, first), fma(second_rate, gradient * gradient - second, second)
        return (parameter, fma(-lift(step_size), mean / (sqrt(square) + eps), decayed)), (first, mean), (second, square)


class Adam(Optimizer):
    """param -= lr * m / (sqrt(v) + eps), where m and v are the bias-corrected running means of g and g**2.

    g is grad + weight_decay * param. The hyperparameters are attributes, and may change between steps.
    """

    _decoupled = False

    def __init__(
        self, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8, weight_decay: float = 0
    ) -> None:
        super().__init__()
        self.lr, self.betas, self.eps, self.weight_decay = lr, betas, eps, weight_decay
        self.rule()

    def rule(self) -> _Rule:
        caller = type(self).__name__
        for name in ("lr", "eps", "weight_decay"):
            checks.number(caller, name, getattr(self, name))
        if not isinstance(self.betas, list | tuple) or len(self.betas) != 2:
            raise TypeError(f"{caller}: betas must be two numbers, got {self.betas!r}")
        if any(checks.number(caller, "betas", beta) >= 1 for beta in self.betas):
            raise ValueError(f"{caller}: betas must be below 1, got {self.betas}")
        return _Rule(bool(self.weight_decay), self._decoupled)

    def numbers(self, steps: int) -> tuple[float, ...]:
        (beta1, beta2), step = map(float, self.betas), steps + 1
        root = math.sqrt(1 - beta2**step)  # both corrections fold into the step size and eps
        decay = float(self.weight_decay * self.lr if self._decoupled else self.weight_decay)
        return float(self.lr) * root / (1 - beta1**step), float(self.eps) * root, decay, 1 - beta1, 1 - beta2

    def buffers(self, state: State) -> tuple[Array | None, ...]:
        return self._buffer(state, "exp_avg"), self._buffer(state, "exp_avg_sq")


class AdamW(Adam):
    """Adam on the plain gradient, after param *= 1 - lr * weight_decay."""

    _decoupled = True
