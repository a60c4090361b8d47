"""Stochastic gradient descent."""

from dataclasses import dataclass
from typing import Any

from dpprims.core import checks
from dpprims.core.operands import Array
from dpprims.optimizers.optimizer import Optimizer, State
from dpprims.selector import Tensor
from dpprims.selector.expression import Expr, fma, lift
from dpprims.selector.program import Store


@dataclass(frozen=True)
class _Rule:
    has_momentum: bool
    decays: bool
    nesterov: bool
    width = 4  # three numbers and the momentum buffer

    def stores(self, parameter: Tensor, gradient: Expr, *operands: Any) -> tuple[Store, ...]:
        lr, decay, momentum, buffer = operands
        if self.decays:
            gradient = fma(decay, parameter, gradient)
        if not self.has_momentum:
            return ((parameter, fma(-lift(lr), gradient, parameter)),)
        velocity = fma(momentum, buffer, gradient)
        step = fma(momentum, velocity, gradient) if self.nesterov else velocity
        return (parameter, fma(-lift(lr), step, parameter)), (buffer, velocity)


class SGD(Optimizer):
    """g = grad + weight_decay * param;  v = momentum * v + g;  param -= lr * v, or lr * (g + momentum * v) if nesterov.

    The hyperparameters are attributes, and may change between steps.
    """

    def __init__(self, lr: float, momentum: float = 0, weight_decay: float = 0, nesterov: bool = False) -> None:
        super().__init__()
        self.lr, self.momentum, self.weight_decay, self.nesterov = lr, momentum, weight_decay, nesterov
        self.rule()

    def rule(self) -> _Rule:
        for name in ("lr", "momentum", "weight_decay"):
            checks.number("SGD", name, getattr(self, name))
        if self.nesterov and not self.momentum:
            raise ValueError("SGD: nesterov needs a momentum")
        return _Rule(bool(self.momentum), bool(self.weight_decay), bool(self.nesterov))

    def numbers(self, steps: int) -> tuple[float, ...]:
        return float(self.lr), float(self.weight_decay), float(self.momentum)

    def buffers(self, state: State) -> tuple[Array | None, ...]:
        return (self._buffer(state, "momentum") if self.momentum else None,)
