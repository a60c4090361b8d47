"""Where a parameter's gradient goes: into a result, or straight through an optimizer's rule into the parameter."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from dpprims.core.primitive import Call, Description
from dpprims.selector import Tensor
from dpprims.selector.expression import Expr, substitute, variable
from dpprims.selector.loop import restride
from dpprims.selector.program import Store

GRADIENT = variable("gradient")


class Rule(Protocol):
    """The structure of an optimizer's step. Its numbers and buffers are operands, `width` a parameter."""

    @property
    def width(self) -> int: ...

    @property
    def has_momentum(self) -> bool: ...

    def stores(self, parameter: Tensor, gradient: Expr, *operands: Any) -> tuple[Store, ...]: ...


class Gradients:
    """Takes the parameters of one call in the order in which the optimizer listed their operands."""

    def __init__(self, call: Call, rule: Rule | None, operands: Sequence[Description]) -> None:
        self._call, self._rule, self._operands = call, rule, list(operands)

    def stores(self, parameter: Tensor, gradient: Expr, align: Callable[[Tensor], Tensor]) -> tuple[Store, ...]:
        """`align` shows a tensor of the parameter's shape in the loop that `gradient` belongs to."""
        if self._rule is None:
            return ((align(self._call.result_like(parameter)), gradient),)
        mine, self._operands = self._operands[: self._rule.width], self._operands[self._rule.width :]
        stores = restride(self._rule.stores(parameter, GRADIENT, *mine), align)
        return tuple((target, substitute(value, {GRADIENT: gradient})) for target, value in stores)

    def skip(self) -> None:
        """For a parameter that the call does not have."""
        if self._rule is None:
            self._call.results.append(None)
