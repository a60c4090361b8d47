"""The activations and their gradients, each written once for scalars and vectors, CPUs and GPUs.

Where a derivative jumps, it takes PyTorch's value. Gradients select rather than multiply by a mask, so that an
infinite `dy` on a flat stretch gives 0 and not NaN.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from dpprims.selector.expression import (
    Expr,
    exp,
    exp_of_negative,
    expm1,
    fma,
    log,
    log1p,
    maximum,
    minimum,
    operation,
    sqrt,
    substitute,
    variable,
    where,
)

X, A, B, DY = map(variable, ("x", "a", "b", "dy"))
sin, cos, sinh, cosh, asin, acos, tanh = map(operation, ("sin", "cos", "sinh", "cosh", "asin", "acos", "tanh"))
erf, log2, normal_cdf = map(operation, ("erf", "log2", "normal_cdf"))


@dataclass(frozen=True, eq=False)
class Formula:
    """An activation: a function of X and perhaps of the parameters A and B. Its gradients also take DY."""

    name: str
    value: Expr
    gradient: Expr | None
    defaults: tuple[float, ...] = ()  # one for each parameter
    parameter_gradients: tuple[Expr, ...] = ()

    def __str__(self) -> str:
        return self.name


def evaluate(formula: Expr, x: Expr, a: Expr | None, b: Expr | None, dy: Expr | None = None) -> Expr:
    given = {X: x, A: a, B: b, DY: dy}
    return substitute(formula, {name: value for name, value in given.items() if value is not None})


def sigmoid(x: Expr) -> Expr:
    return 1.0 / (1.0 + exp(-x))  # type: ignore[no-any-return]


def sigmoid_slope(x: Expr) -> Expr:
    small = exp_of_negative(-abs(x))
    return small / (1.0 + small) ** 2  # type: ignore[no-any-return]


def _gated(gate: Callable[[Expr], Expr], slope: Expr) -> tuple[Expr, Expr]:
    """Return x * gate(x) and its gradient, given the gate's derivative `slope`."""
    return X * gate(X), DY * fma(X, slope, gate(X))


def _silu() -> tuple[Expr, Expr]:
    return _gated(sigmoid, sigmoid(X) * (1.0 - sigmoid(X)))


def _gelu() -> tuple[Expr, Expr]:
    return _gated(normal_cdf, exp_of_negative(-0.5 * X * X) * (2 * math.pi) ** -0.5)


def _gelu_tanh() -> tuple[Expr, Expr]:
    # (1 + tanh(u)) / 2 is sigmoid(2u). The gate is flat beyond |x| = 100, so x**2 is clamped there to avoid overflow.
    linear, square = math.sqrt(8 / math.pi), minimum(X * X, 1e4)
    gate = sigmoid(X * fma(square, linear * 0.044715, linear))
    return _gated(lambda _: gate, gate * (1.0 - gate) * fma(square, 3 * linear * 0.044715, linear))


def _mish() -> tuple[Expr, Expr]:
    # tanh(softplus(x)) is n / (n + 2) with n = e**x * (e**x + 2), and is 1 to the last bit beyond 20.
    exp_x = exp(minimum(X, 20.0))
    n = exp_x * (exp_x + 2.0)
    inverse = 1.0 / (n + 2.0)
    slope = where(X > 20.0, 0.0, 4.0 * (exp_x * inverse) * ((exp_x + 1.0) * inverse))
    return _gated(lambda _: where(X > 20.0, 1.0, n * inverse), slope)


def _hard_gate(x: Expr) -> Expr:
    return minimum(maximum(x + 3.0, 0.0), 6.0) * (1 / 6)  # type: ignore[no-any-return]


_arc_slope = 1.0 / sqrt((1.0 - X) * (1.0 + X))
_negative_part = expm1(minimum(X, 0.0))

FORMULAS = {
    formula.name: formula
    for formula in (
        Formula("identity", X, DY),
        Formula("sigmoid", sigmoid(X), DY * sigmoid_slope(X)),
        Formula("tanh", tanh(X), DY * (4.0 * sigmoid_slope(2.0 * X))),
        Formula("relu", maximum(X, 0.0), where(X <= 0, 0.0, DY)),
        Formula("leaky_relu", where(X > 0, X, A * X), where(X > 0, DY, A * DY), (0.01,), (where(X > 0, 0.0, X * DY),)),
        Formula(
            "elu",
            where(X > 0, X, A * _negative_part),
            where(X > 0, DY, DY * A * exp(X)),
            (1.0,),
            (where(X > 0, 0.0, DY * _negative_part),),
        ),
        Formula(
            "clamp",
            minimum(maximum(X, A), B),
            where((X >= A) & (X <= B), DY, 0.0),
            (-math.inf, math.inf),
            (where((X < A) & (A < B), DY, 0.0), where((X > B) | (B < A), DY, 0.0)),
        ),
        Formula("linear", fma(A, X, B), A * DY, (1.0, 0.0), (X * DY, DY)),
        Formula("softplus", maximum(X, 0.0) + log1p(exp(-abs(X))), DY * sigmoid(X)),
        Formula("abs", abs(X), where(X > 0, DY, where(X < 0, -DY, 0.0))),
        Formula("square", X * X, 2.0 * X * DY),
        Formula("sqrt", sqrt(X), DY / (2.0 * sqrt(X))),
        Formula("exp", exp(X), DY * exp(X)),
        Formula("log", log(X), DY / X),
        Formula("log2", log2(X), DY / (X * math.log(2))),
        Formula("sin", sin(X), DY * cos(X)),
        Formula("asin", asin(X), DY * _arc_slope),
        Formula("sinh", sinh(X), DY * cosh(X)),
        Formula("cos", cos(X), -DY * sin(X)),
        Formula("acos", acos(X), -DY * _arc_slope),
        Formula("cosh", cosh(X), DY * sinh(X)),
        Formula("erf", erf(X), DY * exp_of_negative(-X * X) * (2 / math.sqrt(math.pi))),
        Formula("gelu", *_gelu()),
        Formula("gelu_tanh", *_gelu_tanh()),
        Formula("silu", *_silu()),
        Formula("mish", *_mish()),
        Formula("hardswish", X * _hard_gate(X), where(X <= -3, 0.0, where(X < 3, DY * fma(X, 1 / 3, 0.5), DY))),
        Formula("hardsigmoid", _hard_gate(X), where((X > -3) & (X < 3), DY * (1 / 6), 0.0)),
    )
}
