"""Random views, aliasing and special values. Every output lies among guard values, which show any stray write."""

import dpnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import dpprims as dp
from tests.support import assert_close, device, random

GUARD = 77.0
SPECIAL = (np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-42, 3e38)
shapes = st.tuples(st.integers(2, 3), st.sampled_from([3, 16, 21]), st.integers(2, 9), st.sampled_from([2, 7, 33]))
forms = st.sampled_from(["bfyx", "byxf", "reversed"])
FILTERS = random(5, 21, 3, 3)
CALLS = {
    "activation": (lambda x, out: dp.activation(x, "relu", out=out), F.relu),
    "softmax": (lambda x, out: dp.softmax(x, 1, out=out), lambda x: x.softmax(1)),
    "reduce": (lambda x, out: dp.reduce(x, "max", 3, keepdims=True, out=out), lambda x: x.amax(3, True)),
    "pooling": (lambda x, out: dp.pooling(x, "max", 2, out=out), lambda x: F.max_pool2d(x, 2)),
    "gemm": (lambda x, out: dp.gemm(x, dpnp.swapaxes(x, 2, 3), out=out), lambda x: x @ x.mT),
    "convolution": (
        lambda x, out: dp.convolution(x, device(FILTERS[:, : x.shape[1]]), stride=2, padding=1, out=out),
        lambda x: F.conv2d(x, torch.tensor(FILTERS[:, : x.shape[1]]).double(), stride=2, padding=1),
    ),
}


def guarded(shape, form):
    """A view of that shape, and a check that all around it is untouched."""
    whole = device(np.full([size + 2 for size in shape], GUARD, "float32"), "bfyx" if form == "reversed" else form)
    inside = (slice(1, -1),) * 4

    def is_untouched():
        host = whole.asnumpy()
        host[inside] = GUARD
        return (host == GUARD).all()

    return whole[inside], is_untouched


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=12)
@given(shape=shapes, form=forms, specials=st.lists(st.sampled_from(SPECIAL), max_size=2), in_place=st.booleans())
def test_results_are_right_and_stay_inside_their_view(name, shape, form, specials, in_place):
    ours, theirs = CALLS[name]
    host = random(*shape)
    host.flat[: 5 * len(specials) : 5] = [
        0 if each == 3e38 and name in ("gemm", "convolution") else each for each in specials
    ]
    expected = theirs(torch.tensor(host).double())
    (out, is_untouched), x = guarded(expected.shape, form), device(host, form)
    if in_place and expected.shape == shape:
        out[...] = x
        x = out
    assert ours(x, out) is out
    assert_close(out, expected)
    assert is_untouched()


STEPS = (
    lambda a, b: dp.eltwise("add", a, b),
    lambda a, b: dp.eltwise("mul", a, b[:1]),
    lambda a, b: dp.activation(a, "tanh"),
    lambda a, b: dp.softmax(a),
    lambda a, b: dp.gemm(a, b),
    lambda a, b: a.T,
    lambda a, b: a[::-1],
    lambda a, b: dp.concatenate([a[:, 5:], b[:, :5]], 1),
    lambda a, b: dp.concatenate([a, b])[8:24],
    lambda a, b: dp.eltwise("sub", a, dp.reduce(b, "mean", 1, keepdims=True)),
    lambda a, b: dp.activation(a, "tanh", out=b),
)


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.sampled_from(range(len(STEPS))), st.integers(1, 3), st.integers(1, 3)), min_size=3, max_size=8
    )
)
def test_a_compiled_function_does_what_plain_calls_do(program):
    def function(x, y):
        values = [x, y, dp.activation(x, "abs")]
        for step, first, second in program:
            values.append(STEPS[step](values[-first], values[-second]))
        return values[-1], values[-3]

    plain, traced = ([device(random(16, 16, seed=seed) / 4) for seed in range(2)] for _ in range(2))
    for got, expected in zip([*dp.compile(function)(*traced), *traced], [*function(*plain), *plain], strict=True):
        np.testing.assert_allclose(got.asnumpy(), expected.asnumpy(), rtol=1e-5, atol=1e-6)
