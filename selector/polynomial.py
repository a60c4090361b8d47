"""Polynomials with integer coefficients, as the normal form in which symbolic sizes are compared and divided."""

from collections import Counter
from collections.abc import Iterable

Monomial = tuple[int, ...]  # the numbers of its variables, in descending order and repeated for powers
Polynomial = dict[Monomial, int]  # the coefficients, none of which is 0


def _collected(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    sums: Polynomial = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    return {monomial: coefficient for monomial, coefficient in sums.items() if coefficient}


def constant(value: int) -> Polynomial:
    return {(): int(value)} if value else {}


def add(a: Polynomial, b: Polynomial) -> Polynomial:
    return _collected([*a.items(), *b.items()])


def subtract(a: Polynomial, b: Polynomial) -> Polynomial:
    return add(a, {monomial: -coefficient for monomial, coefficient in b.items()})


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    return _collected((tuple(sorted(m + n, reverse=True)), c * d) for m, c in a.items() for n, d in b.items())


def split_multiples(a: Polynomial, divisor: int) -> tuple[Polynomial, Polynomial]:
    """Return (q, r) such that a = q * divisor + r, where q takes the terms that `divisor` divides."""
    quotient = _collected((m, c // divisor) for m, c in a.items() if not m or c % divisor == 0)
    return quotient, subtract(a, multiply(quotient, constant(divisor)))


def divide_exactly(a: Polynomial, b: Polynomial) -> Polynomial | None:
    """Return a / b by long division, or None if there is a remainder."""
    quotient: Polynomial = {}
    divisor = max(b)
    while a:
        leading = max(a)
        if not Counter(divisor) <= Counter(leading) or a[leading] % b[divisor]:
            return None
        term = {tuple((Counter(leading) - Counter(divisor)).elements()): a[leading] // b[divisor]}
        quotient, a = add(quotient, term), subtract(a, multiply(term, b))
    return quotient
