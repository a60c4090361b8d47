"""A compiled function gives what plain calls would give at that moment, or raises."""

import collections
import functools
import gc
import itertools
import random as python_random
import types

import dpnp
import numpy as np
import pytest

import dpprims as dp
from dpprims.graph import cache
from tests.support import assert_close, device, random

HOST = random(4, 6)
WRAPPERS = [dp.compile, functools.partial(dp.compile, freeze=True), functools.partial(dp.compile, optimize=False)]


def accumulate(acc, g):
    acc += g
    return acc * 2


def descend(p, g):
    p = {"w": p}
    p["w"] -= 0.5 * g
    return p["w"] + 0


def write_through_a_view(x, g):
    y = x * 2
    early, z = y + 1, y[:2]
    z += 1
    return y - early


def write_with_a_live_view(x, g):
    y = x + g
    turned = y.T
    y *= 3
    turned += 1
    return turned.T + y


def assign_items(x, g):
    x[0] = 1.5
    x[1:, ::2] = g[:1, :3]
    x[1:] = x[:-1]
    x[:, -1] *= 2
    x[g > 0] = 0
    return x + 0


def write_to_copies(x, g):
    for each in (x.astype("float32"), x.flatten(), x.copy()):
        each += 1
    return x + 0


def fill_a_new_array(x, g):
    t, u = dpnp.zeros((4, 6), dtype="float32"), dpnp.ones(6, dtype="float32")
    dp.eltwise("add", t, x, out=t)
    t[:2] += g[2:]
    u *= g[0]
    return dp.eltwise("add", t, u)


def fill_a_new_array_in_a_cycle(x, g):
    holder = [dpnp.zeros_like(CAPTURED)]
    holder.append(holder)
    holder[0] += x
    return holder[0]


CAPTURED = device(HOST)
WRITERS = [accumulate, descend, write_through_a_view, write_with_a_live_view, assign_items, write_to_copies]


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("function", [*WRITERS, fill_a_new_array, fill_a_new_array_in_a_cycle])
def test_assignments_write(function, wrap):
    compiled, (ours, theirs), g = wrap(function), (device(HOST), device(HOST)), device(random(4, 6, seed=1))
    for _ in range(3):
        assert_close(compiled(ours, g), function(theirs, g).asnumpy())
        assert_close(ours, theirs.asnumpy())


def test_assignments_to_captured_arrays_write():
    model = types.SimpleNamespace(w=device(HOST), total=dpnp.zeros(6, dtype="float32"))

    @dp.compile
    def function(g):
        model.w[1:] -= g
        model.w[0] = 0
        model.total = dp.eltwise("add", model.total, g, out=model.total)
        return dp.reduce(model.w, "sum", 0)

    for calls in (1, 2, 3):
        assert_close(function(dpnp.ones(6, dtype="float32")), (HOST[1:] - calls).sum(0))
        assert_close(model.total, [calls] * 6)


@pytest.mark.parametrize(
    ("statement", "error", "words"),
    [
        ("n += 0.5", TypeError, "cannot be stored as int64"),
        ("x[0] += x", ValueError, "does not fit"),
        ("x[0] = x", ValueError, "must broadcast"),
        ("x[n] = 1", TypeError, "dp.gather"),
        ("x[x > 0] = x", TypeError, "dp.where"),
        ("x[0] = 'a'", TypeError, "must be a dpnp array"),
    ],
)
def test_bad_assignments_change_nothing(statement, error, words):
    x = device(HOST)
    with pytest.raises(error, match=words):
        dp.compile(lambda x, n: exec(f"x *= 2; {statement}", {"x": x, "n": n}))(x, dpnp.arange(2))
    assert_close(x, HOST)


def test_a_residual_added_in_place_fuses_and_has_a_gradient():
    def loss(w, x, in_place):
        y = dp.fully_connected(x, w)
        if in_place:
            y += x
        else:
            y = y + x
        return dp.activation(y, "tanh").sum()

    w, x = device(random(6, 6)), device(HOST)
    function = dp.compile(dp.value_and_grad(loss))
    assert function.explain(w, x, True).launches == function.explain(w, x, False).launches
    for differentiate in (function, dp.value_and_grad(loss)):
        assert_close(differentiate(w, x, True)[1], function(w, x, False)[1].asnumpy())


def test_two_hand_written_steps_in_one_function():
    def two_steps(params, x):
        for _ in range(2):
            _, grads = dp.value_and_grad(lambda p: ((p["a"] + p["b"]) * x).sum() + (p["a"] * p["a"]).sum())(params)
            grads["b"] *= 2
            for name in params:
                params[name] -= 0.25 * grads[name]

    ours, theirs = ({name: device(HOST) for name in "ab"} for _ in range(2))
    dp.compile(two_steps)(ours, CAPTURED)
    two_steps(theirs, CAPTURED)
    for name in "ab":
        assert_close(ours[name], theirs[name].asnumpy())


def test_the_key_has_the_order_of_a_dict_and_which_arguments_are_one_array():
    a, b = device(HOST), device(-HOST)
    joined = dp.compile(lambda d: (dp.concatenate(list(d.values())), dict(d)))
    assert_close(joined({"a": a, "b": b})[0], np.concatenate([HOST, -HOST]))
    result, echo = joined({"b": b, "a": a})
    assert_close(result, np.concatenate([-HOST, HOST]))
    assert list(echo) == ["b", "a"]
    by_keyword = dp.compile(lambda **named: next(iter(named.values())) * 1)
    assert_close(by_keyword(a=a, b=b) + by_keyword(b=b, a=a), 0 * HOST)
    same = dp.compile(lambda q, k: q * 2 if q is k else k)
    assert_close(same(a, b) + same(a, a), HOST)


GAIN, SETTINGS = 2.0, {"gain": 2.0, "epoch": 0}


class Base:
    gain = 2.0

    def __call__(self, x):
        return self.forward(x)

    def forward(self, x):
        return x * self.gain


class Derived(Base):
    def forward(self, x):
        return super().forward(x)


class Slotted:
    __slots__ = ("_gain",)

    @property
    def gain(self):
        return self._gain


class Dynamic:
    def __init__(self):
        self.values = {"gain": 2.0}

    def __getattr__(self, name):
        if name == "gain":
            return self.values[name]
        raise AttributeError(name)


def helper(x):
    return x * GAIN


def rebinding_cases():
    """Each gives a function that multiplies by 2, and one that makes it multiply by its argument."""
    yield lambda x: helper(x), lambda gain: globals().update(GAIN=gain)
    yield lambda x: x * SETTINGS["gain"], lambda gain: SETTINGS.update(gain=gain)
    yield functools.partial(dp.activation, function=dp.Activation(helper)), lambda gain: globals().update(GAIN=gain)
    yield lambda x: dp.compile(helper)(x), lambda gain: globals().update(GAIN=gain)

    closed = 2.0

    def rebind(gain):
        nonlocal closed
        closed = gain

    yield lambda x: next(x * closed for _ in [0]), rebind
    layers = collections.OrderedDict(only=[Derived()])
    yield lambda x: next(iter(layers.values()))[0](x), lambda gain: setattr(layers["only"][0], "gain", gain)
    shared = Derived()
    yield shared, lambda gain: setattr(Base, "gain", gain)
    replaced = Base()
    yield replaced, lambda gain: setattr(replaced, "forward", lambda x: x * gain)
    slotted = Slotted()
    yield lambda x: x * slotted.gain, lambda gain: setattr(slotted, "_gain", gain)
    dynamic = Dynamic()
    yield lambda x: x * dynamic.gain, lambda gain: dynamic.values.update(gain=gain)
    optional = types.SimpleNamespace()

    def set_or_delete(gain):
        vars(optional).clear()
        vars(optional).update({} if gain == 2 else {"gain": gain})

    yield lambda x: x * getattr(optional, "gain", 2.0), set_or_delete
    items = [0, 0]
    yield lambda x: x * float(len(items)), lambda gain: items.__setitem__(slice(None), [0] * int(gain))
    host = np.ones(1, "float32")
    yield lambda x: x * dpnp.asarray(host), host.fill
    arrays = {}
    yield lambda x: x * arrays["w"], lambda gain: arrays.update(w=dpnp.full(1, gain, dtype="float32"))
    optimizer = dp.SGD(2.0)
    yield lambda x: x * optimizer.lr, lambda gain: setattr(optimizer, "lr", gain)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("case", range(len(list(rebinding_cases()))))
def test_a_value_that_is_rebound_leads_to_a_new_trace(case, freeze):
    function, rebind = list(rebinding_cases())[case]
    compiled = dp.compile(function, freeze=freeze)
    for gain in (2.0, 3.0, 2.0):
        rebind(gain)
        assert_close(compiled(CAPTURED), HOST * gain)


def test_a_flag_of_an_argument_keeps_a_graph_for_each_value_and_others_trace_nothing():
    class Model:
        training, calls, history, data = True, 0, (), np.zeros(3)

        @dp.compile
        def forward(self, x):
            self.calls += 1
            return x * (SETTINGS["gain"] if self.training else len(self.data))

    model = Model()
    for epoch in range(6):
        model.training, model.history, SETTINGS["epoch"], model.data[0] = epoch % 2 == 0, [epoch], epoch, epoch
        assert_close(model.forward(CAPTURED), HOST * (2 + epoch % 2))
    assert model.calls == 2


def test_a_training_step_sees_rebound_values():
    model, w = Base(), dpnp.zeros((4, 6), dtype="float32")
    step = dp.train_step(lambda w: model(w).sum(), w, dp.SGD(1.0))
    for model.gain in (1.0, 10.0):
        step()
    assert_close(w, np.full((4, 6), -11))


def changing_cases():
    state = types.SimpleNamespace(step=0)

    def counting(x):
        state.step += 1
        return x * float(state.step)

    yield counting, "state.step"
    counter = itertools.count()
    yield lambda x: x * float(next(counter)), "counter"
    generator = np.random.default_rng(0)
    yield lambda x: x * generator.random(), "generator"
    own = python_random.Random(0)
    yield lambda x: x * own.random(), "own"


@pytest.mark.parametrize("case", range(4))
def test_a_function_that_changes_what_it_reads_is_traced_at_each_call_with_a_warning(case):
    (function, name), (plain, _) = (list(changing_cases())[case] for _ in range(2))
    compiled = dp.compile(function)
    with pytest.warns(RuntimeWarning, match=f"because {name}"):
        for _ in range(cache.TRACES_BEFORE_WARNING):
            assert_close(compiled(CAPTURED), plain(CAPTURED).asnumpy())


def test_state_that_is_made_at_the_first_call_lasts():
    class Total:
        def __call__(self, x):
            if not hasattr(self, "total"):
                self.total = dpnp.zeros_like(CAPTURED)
            self.total += x
            return self.total

    compiled = dp.compile(Total())
    for calls in (1, 2, 3):
        assert_close(compiled(CAPTURED), HOST * calls)


def test_stores_that_the_caller_would_not_see_raise():
    model, params = types.SimpleNamespace(h=CAPTURED, total=0.0), {"w": device(HOST)}

    def recurrent(x):
        model.h = model.h + x

    def summing(x):
        model.total += x.sum()

    def rebinding(p):
        p["w"] = p["w"] * 2
        return p["w"].sum()

    for function, name in ((recurrent, "model.h"), (summing, "model.total")):
        with pytest.raises(TypeError, match=f"stores an array in {name}"):
            dp.compile(function)(CAPTURED)
    assert model.h is CAPTURED and model.total == 0
    step = dp.train_step(rebinding, params, dp.SGD(1.0))
    for call in (dp.compile(rebinding), dp.value_and_grad(rebinding), lambda _: step()):
        with pytest.raises(TypeError, match="changes a list or dict"):
            call(params)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x * float(CAPTURED[0, 0]), "contents"),
        (lambda x: x if CAPTURED[0, 0] else -x, "contents"),
        (lambda x: x * CAPTURED[0, 0].item(), "contents"),
        (lambda x: x * dpnp.asnumpy(CAPTURED).max().item(), "contents"),
        (lambda x: x + dpnp.random.randn(6), "dpnp.random"),
        (lambda x: x + dpnp.random.rand(6), "dpnp.random"),
        (lambda x: x + dpnp.random.randint(0, 9, 6), "dpnp.random"),
        (lambda x: x + dpnp.random.standard_cauchy(6), "dpnp.random"),
        (lambda x: dpnp.sqrt(x), "dp.activation"),
        (lambda x: np.sqrt(x), "dp.activation"),
    ],
)
def test_what_would_go_stale_raises_and_dpnp_is_left_as_it_was(function, words):
    before = dict(vars(dpnp.ndarray))
    with pytest.raises(TypeError, match=words):
        dp.compile(function)(CAPTURED)
    assert dict(vars(dpnp.ndarray)) == before


def test_value_and_grad_by_itself_may_read_contents_that_it_has_not_written():
    gain = dpnp.full((), 3, dtype="float32")
    assert_close(dp.value_and_grad(lambda x: x.sum() * float(gain))(CAPTURED)[1], np.full((4, 6), 3))
    with pytest.raises(TypeError, match="contents"):
        dp.value_and_grad(lambda x: gain.fill(1) or x.sum() * float(gain))(CAPTURED)


def test_snapshots_and_replaced_arrays_are_freed(monkeypatch):
    monkeypatch.setattr(cache, "MAX_GRAPHS", 4)
    weights = {}
    function = dp.compile(lambda x: x * dpnp.ones(x.shape, dtype="float32") + weights["w"], freeze=True)

    def arrays_after(sizes):
        for size in sizes:
            weights["w"] = dpnp.ones(1, dtype="float32")
            function(dpnp.ones(size, dtype="float32"))
        gc.collect()
        function(dpnp.ones(size + 100, dtype="float32"))
        gc.collect()
        return len(function._graphs.constants._snapshots)

    with pytest.warns(RuntimeWarning, match="weights\\['w'\\] changes"):
        assert arrays_after(range(20, 30)) == arrays_after(range(30, 70)) <= 2 * (cache.MAX_GRAPHS + 2)


def test_float16_is_not_rounded_before_a_calls_own_activation():
    def function(x):
        return dp.eltwise("mul", x, x, activation="sqrt").sum()

    x = dpnp.full(1, 300, dtype="float16")
    assert [float(wrap(function)(x)) for wrap in WRAPPERS] == [300] * 3
    assert float(dp.value_and_grad(function)(x)[0]) == float(function(x)) == 300
