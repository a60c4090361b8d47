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
    """The formula of an optimizer's step. It takes `width` operands per parameter: numbers, and then buffers."""

    @property
    def width(self) -> int: ...

    @property
    def has_momentum(self) -> bool: ...

    def stores(self, parameter: Tensor, gradient: Expr, *operands: Any) -> tuple[Store, ...]: ...


class Gradients:
    """Makes the stores for the parameters of one call. Pass them in the order that the optimizer listed them."""

    def __init__(self, call: Call, rule: Rule | None, operands: Sequence[Description]) -> None:
        self._call, self._rule, self._operands = call, rule, list(operands)

    def stores(self, parameter: Tensor, gradient: Expr, align: Callable[[Tensor], Tensor]) -> tuple[Store, ...]:
        """Return the stores that write `gradient` to a new result or, given a rule, that update `parameter`.

        `align` views a tensor of the parameter's shape in the index space of the loop that computes `gradient`.
        """
        if self._rule is None:
            return ((align(self._call.result_like(parameter)), gradient),)
        rule_operands, self._operands = self._operands[: self._rule.width], self._operands[self._rule.width :]
        stores = restride(self._rule.stores(parameter, GRADIENT, *rule_operands), align)
        return tuple((target, substitute(value, {GRADIENT: gradient})) for target, value in stores)

    def skip(self) -> None:
        """Declare None as the gradient of an absent parameter, such as an omitted bias."""
        if self._rule is None:
            self._call.results.append(None)
