"""`compile` as users meet it."""

from concurrent.futures import ThreadPoolExecutor

import dpnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dpprims as dp
from dpprims.selector.tensor import Slots
from tests.support import assert_close, device, random

HOST = random(6, 32)
X = device(HOST)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (2 - x) / 3 * x - (-x) ** 2,
        lambda x, w: w @ x.T,
        lambda x, w: w[0] * x + w[1],
        lambda x, w: x.reshape(2, 3, -1).transpose(2, 0, 1).reshape(8, 24)[::-2, None, 3:],
        lambda x, w: x[..., -1] - x.mean(1),
        lambda x, w: x,
        lambda x, w: w[2:4],
    ],
)
def test_operators_and_views_follow_numpy(function):
    w = device(random(5, 32))
    assert_close(dp.compile(lambda x: function(x, w))(X), function(HOST.astype("f8"), w.asnumpy().astype("f8")))


@given(st.data())
@settings(max_examples=200)
def test_reshape_is_a_view_exactly_where_numpy_has_one(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 4]), min_size=1, max_size=4))
    order, sizes = data.draw(st.permutations(range(len(shape)))), data.draw(st.permutations(shape))
    cut = data.draw(st.integers(0, len(sizes)))
    new = (int(np.prod(sizes[:cut])), *sizes[cut:])
    base = np.arange(np.prod(shape)).reshape(shape)
    expected, got = base.transpose(order).reshape(new), Slots(0).new(tuple(shape)).transpose(order).reshaped(new)
    assert (got is not None) == np.shares_memory(base, expected)
    assert got is None or np.array_equal(np.tensordot(got.strides, np.indices(new), 1), expected)


def test_nested_arguments_and_results_and_the_key():
    traces = []

    @dp.compile
    def function(batch, *, shift):
        traces.append(shift)
        return {"sum": [batch["x"] + shift, None], "shift": shift}

    for shift in (1.0, 2.0, 1.0, 1):
        result = function({"x": X}, shift=shift)
        assert_close(result["sum"][0], HOST + shift)
        assert (result["sum"][1], result["shift"]) == (None, shift)
    assert_close(function({"x": X[2:]}, shift=1.0)["sum"][0], HOST[2:] + 1)
    assert len(traces) == 4


@pytest.mark.parametrize("freeze", [False, True])
def test_captured_arrays_are_live_unless_frozen(freeze):
    w = dpnp.ones((32, 32), dtype="float32")
    function = dp.compile(lambda x: dp.fully_connected(x, w), freeze=freeze)
    first = function(X).asnumpy()
    w *= 2
    assert_close(function(X), first * (1 if freeze else 2))
    assert_close(function(X[:5]), first[:5] * (1 if freeze else 2))


def test_results_belong_to_the_caller():
    function = dp.compile(lambda x: (x + 1, x, dp.eltwise("mul", X, 2)), freeze=True)
    first = function(X)
    for each in function(X + 1):
        each[...] = 0
    for results in (first, function(X)):
        for got, expected in zip(results, (HOST + 1, HOST, HOST * 2), strict=True):
            assert_close(got, expected)


def test_threads_share_one_function():
    function = dp.compile(lambda x: dp.softmax(dp.softmax(x) * 3) + x)
    inputs = [device(random(3 + n % 4, 32, seed=n)) for n in range(8)]
    expected = [(dp.softmax(dp.softmax(x) * 3) + x).asnumpy() for x in inputs]

    def work(n):
        for _ in range(30):
            assert_close(function(inputs[n]), expected[n])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.parametrize("freeze", [False, True])
def test_state_is_written_once_a_call_and_not_by_tracing(freeze):
    mean, total = dpnp.zeros(32, dtype="float32"), dpnp.zeros((6, 32), dtype="float32")

    def function(x):
        before = dp.eltwise("mul", mean, 1.0)
        y = dp.batch_norm_train(x, running_mean=mean, momentum=0.5).y
        dp.eltwise("add", total, dp.softmax(x), out=total)
        return before, dp.eltwise("mul", mean, 1.0), y

    compiled = dp.compile(function, freeze=freeze)
    compiled.explain(X)
    assert not mean.any()
    compiled(X)
    before, after, _ = compiled(X)
    assert_close(before, HOST.mean(0) * 0.5)
    assert_close(after, HOST.mean(0) * 0.75)
    assert_close(total, 2 * dp.softmax(X).asnumpy())


def test_out_may_be_a_view_of_a_traced_value():
    def function(x):
        y = dp.eltwise("mul", x, 2.0)
        early = dp.eltwise("add", y, 1.0)
        dp.activation(y[::-1, :8], "abs", out=y[:, :8])
        return dp.eltwise("sub", y, early)

    assert_close(dp.compile(function)(X), function(X).asnumpy())


def test_an_optimizer_inside_counts_its_steps_and_sees_its_rate():
    results = []
    for wrap in (lambda function: function, dp.compile):
        w, optimizer = device(HOST), dp.Adam(0.1)
        step = wrap(lambda w, g, optimizer=optimizer: [optimizer.step(w, g) for _ in range(2)])
        for optimizer.lr in (0.1, 0.3):
            step(w, X)
        results.append(w)
        assert optimizer.state(w)["step"] == 4
    assert_close(results[1], results[0].asnumpy())


def test_a_bad_index_raises_and_changes_nothing():
    mean = dpnp.zeros(32, dtype="float32")

    @dp.compile
    def function(x, shift):
        y = dp.batch_norm_train(x, running_mean=mean).y
        return dp.embed(dp.argmax(y, 0) + shift, x)

    with pytest.raises(ValueError, match="embed: indices must be from 0 to 5, got"):
        function(X, dpnp.asarray(5))
    assert not mean.any()
    assert function(X, dpnp.asarray(0)).shape == (32, 32)
    assert mean.any()


def test_forcing_and_tuning_reach_inside():
    w = device(random(24, 32))
    function = dp.compile(lambda x: dp.fully_connected(x, w, activation="relu"), freeze=True)
    expected = function(X).asnumpy()
    with dp.force_kernel("fully_connected", "ref"):
        assert function.explain(X).layers[0].kernel == "ref"
    with dp.autotune():
        assert_close(function(X), expected)
    tuned = dp.explain("fully_connected", X, dp.pack(w))
    assert tuned.reasons[tuned.chosen] == "chosen: the fastest when tuned"
    assert function.explain(X).layers[0].kernel == tuned.chosen


def leak(x):
    leaked.append(x)
    return x


leaked = []


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda x: x if x.sum() > 0 else -x, TypeError, "no contents"),
        (lambda x: float(x.sum()), TypeError, "no contents"),
        (lambda x: x + X * 2, TypeError, "stale"),
        (lambda x: x + dpnp.exp(X), TypeError, "stale"),
        (lambda x: x + HOST, TypeError, "dpnp.asarray"),
        (lambda x: x.reshape(5, -1), ValueError, r"\(6, 32\) cannot take shape \(5, -1\)"),
        (lambda x: x[[0, 1]], TypeError, "dp.gather"),
        (lambda x: x[6], IndexError, "out of range"),
        (lambda x: dp.fully_connected(x, x.T), ValueError, "fully_connected: weights must have 32 inputs"),
        (lambda x: dp.reorder(x * 2, out=X), ValueError, "overlaps"),
        (lambda x: dp.pack(X), TypeError, "freeze=True"),
    ],
)
def test_mistakes_raise_and_change_nothing(function, error, words):
    with pytest.raises(error, match=words):
        dp.compile(function)(X)
    assert np.array_equal(X.asnumpy(), HOST)


def test_bad_arguments_and_leaked_values():
    with pytest.raises(TypeError, match=r"dpnp\.asarray"):
        dp.compile(leak)(HOST)
    with pytest.raises(TypeError, match="hashable"):
        dp.compile(leak)({1})
    dp.compile(leak)(X)
    with pytest.raises(TypeError, match="outside its trace"):
        dp.softmax(leaked[0])
    with pytest.raises(TypeError, match="another trace"):
        dp.compile(lambda x: x + leaked[0])(X)
