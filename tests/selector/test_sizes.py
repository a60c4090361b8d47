"""Symbolic sizes: whatever is computed from them is right wherever its guards hold."""

import math
import operator
import pickle

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from dpprims.graph.views import Cut
from dpprims.selector.evaluator import compile_evaluator
from dpprims.selector.sizes import Scope, attempt, hint, is_size, per_shape, sym_min, unguarded

OPERATIONS = (
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.truediv, min, max, sym_min),
    lambda a, b: abs(a) - math.ceil(b),
    lambda a, b: a if a == b else -b,
    lambda a, b: a**2 + bool(b),
    lambda a, b: {3: a, 4: b}.get(a, 0),
)
values = st.tuples(st.integers(-3, 9), st.integers(-3, 9))
formulas = st.recursive(
    st.sampled_from(["x", "y"]) | st.integers(-4, 6),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=8,
)


def computed(formula, x, y):
    if isinstance(formula, tuple):
        function, *arguments = formula
        return function(*(computed(each, x, y) for each in arguments))
    return {"x": x, "y": y}.get(formula, formula)


def traced(function, *hints):
    """Returns the evaluator of `function`'s result."""
    scope = Scope()
    with scope.active():
        result = function(*map(scope.symbol, hints))
    return compile_evaluator(scope, [result], scope.guards.values())


@settings(max_examples=400, derandomize=True, deadline=None)
@given(formulas, values, st.lists(values, max_size=8))
def test_a_formula_is_right_wherever_its_guards_hold(formula, hints, others):
    try:
        evaluate = traced(lambda x, y: computed(formula, x, y), *hints)
    except ZeroDivisionError:
        return
    assert evaluate(hints) is not None
    for each in (hints, *others):
        if (found := evaluate(each)) is not None:
            expected = computed(formula, *each)
            assert (found[0], type(found[0])) == (expected, type(expected))


bounds = st.none() | st.integers(-9, 9)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.integers(0, 7), bounds, bounds, st.sampled_from([None, 1, 2, 3, -1, -2]))
def test_a_cut_keeps_the_indices_of_a_slice(size, start, stop, step):
    cut = Cut.of(size, slice(start, stop, step))
    assert [cut.start + n * cut.step for n in range(cut.length)] == list(range(size))[start:stop:step]


def test_exact_quotients_are_plain_numbers():
    scope = Scope()
    with scope.active():
        height, width = scope.symbol(9), scope.symbol(7)
        assert not is_size(64 * (height - 2) * (width - 2) // ((width - 2) * (height - 2)))
        assert 6 * height // 3 is 2 * height


def test_choices_of_speed_leave_no_guard():
    def choose(n):
        larger = per_shape(lambda size: size if size > 4 else 0)(n)
        return hint(n) > 4, unguarded(operator.gt, n, 4), attempt(operator.gt, n, 8), larger

    assert traced(choose, 6)([20]) == ((True, True, False, 20),)
    assert traced(choose, 6)([3]) == ((True, True, False, 0),)
    assert traced(choose, 10)([3]) is None  # the attempt succeeded


def test_a_conversion_pins_the_size():
    for convert in (int, float, str, hash, range, np.arange, np.array, np.sqrt, pickle.dumps, lambda n: n.bit_length()):
        evaluate = traced(lambda n: convert(n) is None, 5)  # noqa: B023
        assert (evaluate([5]), evaluate([6])) == ((False,), None), convert
