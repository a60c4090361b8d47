"""Activations as arguments: a name, an `Activation` or the user's own function, and their place in an epilogue."""

import functools
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dpprims.core import checks
from dpprims.core.primitive import Description
from dpprims.kernels.activations import DY, FORMULAS, A, B, Formula, X, evaluate
from dpprims.kernels.tracing import trace
from dpprims.selector import DType, Number, Tensor
from dpprims.selector.expression import Expr, lift, walk
from dpprims.selector.sizes import pin


@dataclass(frozen=True, eq=False)
class Activation:
    """An activation with its parameters, each a number or an array of one value a feature.

    `function` is a name, or a scalar Python function of `x` and of whichever of `a` and `b` are given. `grad` is then
    its derivative, with the same arguments.
    """

    function: str | Callable[..., Any]
    a: Any = None
    b: Any = None
    grad: Callable[..., Any] | None = None


ActivationLike = str | Activation | Callable[..., Any]
_NO_ACTIVATION = None, None, None
_WITHOUT_PARAMETERS = {name: (formula, None, None) for name, formula in FORMULAS.items() if not formula.defaults}


def optional(caller: str, activation: ActivationLike | None) -> tuple[Formula | None, Any, Any]:
    """`resolve`, for an activation that may be None."""
    return _NO_ACTIVATION if activation is None else resolve(caller, activation)


def resolve(caller: str, function: ActivationLike, a: Any = None, b: Any = None) -> tuple[Formula, Any, Any]:
    """Return the formula, which is an option of the call, and its parameters a and b, which are operands."""
    if type(function) is str and a is None and b is None and function in _WITHOUT_PARAMETERS:
        return _WITHOUT_PARAMETERS[function]
    grad = None
    if isinstance(function, Activation):
        a, b = function.a if a is None else a, function.b if b is None else b
        grad = function.grad
        function = function.function
    given = [float(each) if isinstance(each, numbers.Real) else each for each in (a, b)]
    if callable(function):
        if a is None and b is not None:
            raise ValueError(f"{caller}: the activation has a b but no a")
        return _traced(caller, function, grad, sum(each is not None for each in given)), *given  # type: ignore[return-value]
    if not isinstance(function, str):
        raise TypeError(
            f"{caller}: an activation is a name, an Activation or a function, got {type(function).__name__}"
        )
    if function not in FORMULAS:
        raise ValueError(f"{caller}: there is no activation {function!r}: choose from {', '.join(FORMULAS)}")
    formula = FORMULAS[function]
    if grad is not None:
        raise ValueError(f"{caller}: {function} has a gradient of its own, and takes no grad=")
    if any(each is not None for each in given[len(formula.defaults) :]):
        raise ValueError(
            f"{caller}: {function} takes {'only the parameter a' if formula.defaults else 'no parameters'}"
        )
    if function == "clamp" and a is None and b is None:
        raise ValueError(f"{caller}: clamp needs a lower bound a, an upper bound b, or both")
    for number, default in enumerate(formula.defaults):
        given[number] = default if given[number] is None else given[number]
    return formula, given[0], given[1]


# Equal expressions must give the same Formula object, or the cache of prepared calls would miss.
_formula = functools.lru_cache(maxsize=256)(Formula)


def _traced(caller: str, function: Callable[..., Any], grad: Callable[..., Any] | None, parameters: int) -> Formula:
    """Make a formula from the user's function of x and of `parameters` (0 to 2) more arguments."""
    name, arguments = getattr(function, "__name__", type(function).__name__), (X, A, B)[: 1 + parameters]
    try:
        value, gradient = trace(function, *arguments), None if grad is None else DY * trace(grad, *arguments)
    except Exception as error:
        raise TypeError(
            f"{caller}: cannot make a kernel of {name}, which may use arithmetic, `if` and `math`: {error}"
        ) from error
    # A formula is an option of its call, where the graph cannot see a symbolic size that the function has captured.
    nodes = walk([value] if gradient is None else [value, gradient])
    pin(tuple(node.leaf.value for node in nodes if isinstance(node.leaf, Number)))
    return _formula(name, value, gradient)


class Fused:
    """An activation on a result described by `y`, whose features lie along axis 1."""

    def __init__(self, y: Tensor, formula: Formula | None, a: Description, b: Description) -> None:
        self.formula = formula or FORMULAS["identity"]
        self.parameters: list[Expr | None] = []
        for name, each in (("a", a), ("b", b)):
            if isinstance(each, Tensor):
                each = checks.along(name, each, y, shared=True)
            parameter = None if each is None else lift(each)
            if parameter is not None and self.formula is FORMULAS["clamp"] and y.dtype == DType.FLOAT16:
                parameter = parameter.to(y.dtype)  # so that an element can equal its bound
            self.parameters.append(parameter)

    def __call__(self, x: Expr) -> Expr:
        return self.evaluate(self.formula.value, x)

    def gradient(self, dy: Expr, x: Expr) -> Expr:
        if self.formula.gradient is None:
            raise ValueError(f"{self.formula.name} has no derivative: give one with Activation(function, grad=...)")
        return self.evaluate(self.formula.gradient, x, dy)

    def evaluate(self, formula: Expr, x: Expr, dy: Expr | None = None) -> Expr:
        return evaluate(formula, x, self.parameters[0], self.parameters[1], dy)
