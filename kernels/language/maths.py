"""Maths functions on values. The hot float32 ones are polynomials of our own, several times faster than the built-ins.

Coefficients are minimax fits, lowest power first; each comment gives the range and the fit's largest relative error.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from dpprims.kernels.language.values import Value, builtin, implements, unify
from dpprims.selector import DType
from dpprims.selector.expression import exp_of_negative, fma, maximum, minimum, where

BUILTINS = (
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "ceil", "copysign", "cos", "cosh", "erfc",
    "exp2", "floor", "fma", "hypot", "lgamma", "log10", "rint", "sin", "sinh", "sqrt", "tan", "tgamma", "trunc",
)  # fmt: skip
implements(*BUILTINS)(builtin)

# (e**r - 1 - r) / r**2 for |r| <= ln(2) / 2: 1.3e-8 in e**r - 1
_EXP = (0.499999982, 0.166665437, 0.0416671996, 0.00836651395, 0.00138825226)
# (ln(1 + m) - m) / m**2 for |m| <= 1/3: 2.6e-8 in ln(1 + m)
_LOG = (-0.499999361, 0.333331981, -0.250078189, 0.200111686, -0.164159606, 0.139958085, -0.153885408, 0.140263512)
# -ln(erfc(x)) / x for 0 <= x <= 4.2: 1.7e-7 in erf(x). It keeps rising beyond, so erfc goes to 0.
_ERFC = (
    1.12837936, 0.636606396, 0.102916755, -0.0196865405, 0.00078972918, 0.000797641717, -0.000215047632, 1.81257109e-05
)  # fmt: skip
_LN2_HIGH = 0.693145751953125  # few enough bits that its product with an exponent is exact
# Adding this to a float32 rounds it to an integer, and leaves that plus the exponent bias of 127 in the low bits.
_ROUNDER = 1.5 * 2**23 + 127


def _polynomial(x: Value, coefficients: Sequence[float]) -> Any:
    result: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = fma(result, x, coefficient)
    return result


def _for_float32(
    op: str, otherwise: Callable[[Value], Value] | None = None
) -> Callable[[Callable[[Value], Any]], None]:
    """Register the decorated function as `op` for float32. float64 uses `otherwise`, or else the built-in."""

    def register(narrow: Callable[[Value], Any]) -> None:
        @implements(op)
        def either(op: str, argument: Value) -> Any:
            (x,) = unify(argument, at_least=DType.FLOAT32)
            return narrow(x) if x.dtype == DType.FLOAT32 else otherwise(x) if otherwise else builtin(op, x)

    return register


def _split_exp(x: Value) -> tuple[Value, Value]:
    """Split e**x into 2**n * (1 + p). Return an int32 whose low bits hold n + 127, and p."""
    rounded = fma(x, 1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = fma(n, _LN2_HIGH - math.log(2), fma(n, -_LN2_HIGH, x))
    return rounded.bits_as(DType.INT32), fma(r * r, _polynomial(r, _EXP), r)


def _power_of_two(biased: Value) -> Value:
    """Return 2**n, given n + 127, by shifting that into the exponent field of a float32."""
    return (biased << 23).bits_as(DType.FLOAT32)


@_for_float32("exp")
def _exp(x: Value) -> Any:
    # In float32, e**x is 0 below -104 and infinite above 89.
    n, p = _split_exp(minimum(maximum(x, -104.0), 89.0))
    doubly_biased = n + 127
    half = _power_of_two(doubly_biased >> 1)  # 2**n is applied in two factors, to reach denormals and infinity.
    return fma(p, half, half) * _power_of_two(doubly_biased - (doubly_biased >> 1))


@_for_float32("exp_of_negative", otherwise=lambda x: builtin("exp", x))
def _exp_of_negative(x: Value) -> Any:
    n, p = _split_exp(maximum(x, -88.0))
    scale = _power_of_two(n)
    return fma(p, scale, scale)


@_for_float32("expm1")
def _expm1(x: Value) -> Any:
    # In float32, e**x - 1 rounds to -1 below -20.
    n, p = _split_exp(minimum(maximum(x, -20.0), 89.0))
    half = _power_of_two(n - 1)
    return where(half == 0.5, p, fma(p, half, half - 0.5) * 2.0)


def _expm1_of_negative(x: Value) -> Any:
    n, p = _split_exp(maximum(x, -20.0))
    scale = _power_of_two(n)
    return fma(p, scale, scale - 1.0)


@_for_float32("tanh")
def _tanh(x: Value) -> Any:
    t = _expm1_of_negative(abs(x) * -2.0)
    return builtin("copysign", t / (t + 2.0), x)


def _log_erfc(magnitude: Value) -> Any:
    return -magnitude * _polynomial(magnitude, _ERFC)


@_for_float32("erf")
def _erf(x: Value) -> Any:
    return builtin("copysign", _expm1_of_negative(_log_erfc(abs(x))), x)


@_for_float32("normal_cdf", otherwise=lambda x: 0.5 * builtin("erfc", x * -math.sqrt(0.5)))
def _normal_cdf(x: Value) -> Any:
    scaled = [-coefficient * math.sqrt(0.5) ** power for power, coefficient in enumerate(_ERFC, 1)]
    tail = exp_of_negative(_polynomial(abs(x), [math.log(0.5), *scaled]))
    return where(x < 0, tail, 1.0 - tail)


def _log_of_normal(x: Value, correction: Value | None = None, bias: Value | float = 0.0) -> Any:
    """Return ln(x) + correction + bias * ln(2) for an x that is not denormal, with the special cases of ln(x)."""
    bits = x.bits_as(DType.INT32)
    exponent = (bits - 0x3F2AAAAB) >> 23  # The constant is 2/3, so the mantissa lies between 2/3 and 4/3.
    m = (bits - (exponent << 23)).bits_as(DType.FLOAT32) - 1.0
    rest = (
        fma(m * m, _polynomial(m, _LOG), m) if correction is None else fma(m * m, _polynomial(m, _LOG), correction) + m
    )
    result = fma(exponent.to(DType.FLOAT32) + bias, math.log(2), rest)
    return where(x > 0, where(x < math.inf, result, x), where(x == 0, -math.inf, math.nan))


def _natural_log(x: Value) -> Any:
    denormal = x < 2.0**-126
    return _log_of_normal(where(denormal, x * 2.0**24, x), bias=where(denormal, -24.0, 0.0))


_for_float32("log")(_natural_log)
_for_float32("log2")(lambda x: _natural_log(x) * (1 / math.log(2)))


@_for_float32("log1p")
def _log1p(x: Value) -> Any:
    rounded = x + 1.0
    return _log_of_normal(rounded, correction=(x - (rounded - 1.0)) / rounded)


@implements("pow")
def _power(op: str, *args: Value | float) -> Any:
    base, power = unify(*args, at_least=DType.INT32)
    if base.is_float:
        return builtin("pow", base, power)
    result, square = where((power < 0) & (abs(base) != 1), 0, 1), base  # a negative power truncates, as in PyTorch
    # Exponentiate by squaring, unrolled over the bits of the power.
    for bit in range(31 if base.dtype == DType.INT32 else 63):
        result, square = where((power >> bit) & 1, result * square, result), square * square
    return result


@implements("remainder")
def _remainder(op: str, *args: Value | float) -> Any:
    """Python's `%`, which takes the divisor's sign."""
    x, y = unify(*args, at_least=DType.INT32)
    rest = Value.apply("fmod", x, y)
    result = where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)
    return builtin("copysign", result, y) if y.is_float else result


@implements("floordiv")
def _floor_divide(op: str, *args: Value | float) -> Value:
    x, y = unify(*args, at_least=DType.FLOAT32)
    return builtin("rint", (x - x % y) / y)


@implements(*(f"saturate_{dtype}" for dtype in DType if dtype.is_narrow_integer))
def _saturate(op: str, x: Value) -> Any:
    """These comparisons drop a NaN, so each bound takes one instruction."""
    lowest, highest = map(float, DType(op.removeprefix("saturate_")).limits)
    x = where(x > lowest, x, lowest)
    return where(x < highest, x, highest)
