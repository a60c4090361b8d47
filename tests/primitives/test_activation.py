import functools
import math

import dpnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dpprims as dp
from dpprims.kernels.activations import FORMULAS
from tests.support import FORMS, assert_close, device, exact, forced, random

PARAMETERS = {"leaky_relu": (0.2,), "elu": (0.7,), "clamp": (-0.5, 1.25), "linear": (1.5, -2.0)}
REFERENCES = {
    "identity": lambda x: x + 0,
    "leaky_relu": lambda x, a: torch.where(x > 0, x, a * x),
    "elu": lambda x, a: torch.where(x > 0, x, a * torch.expm1(x.clamp(max=0))),
    "linear": lambda x, a, b: a * x + b,
    "softplus": functools.partial(F.softplus, threshold=100),
    "hardsigmoid": lambda x: F.relu6(x + 3) / 6,  # PyTorch's own has a float32 constant in its gradient
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def reference(name):
    return REFERENCES.get(name) or getattr(F, name, None) or getattr(torch, name)


def domain(name, x):
    return (
        abs(x) + x.dtype.type(0.01)
        if name in ("sqrt", "log", "log2")
        else np.tanh(x / 3) * x.dtype.type(0.99)
        if name in ("asin", "acos")
        else x
    )


def check(name, x, form=None, dy_form=None):
    dy, parameters = random(*x.shape, dtype=x.dtype, seed=1), PARAMETERS.get(name, ())
    expected = reference(name)(leaf := exact(x), *parameters)
    expected.backward(exact(dy))
    assert_close(dp.activation(device(x, form), name, *parameters), expected)
    assert_close(dp.activation_grad(device(dy, dy_form or form), device(x, form), name, *parameters), leaf.grad)


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize(
    ("variant", "dtype"), [("cpu_vector", "float32"), ("ref", "float64"), ("gpu_vector", "float16")]
)
def test_every_function_and_its_gradient(name, variant, dtype):
    with forced(variant, "activation", "activation_grad"):
        check(name, domain(name, 3 * random(4, 5, 7, 9, dtype=dtype)))


@pytest.mark.parametrize("variant", ["ref", "cpu_vector", "gpu_vector"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form(variant, form):
    with forced(variant, "activation", "activation_grad"):
        for shape in [(3, 5, 7, 19), (2, 3, 65, 130)]:
            check("leaky_relu", random(*shape), form)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_operands_in_different_layouts(dtype):
    with forced("cpu_transpose", "activation_grad"):
        check("silu", random(3, 70, 5, 17, dtype=dtype), "bfyx", "byxf")


@pytest.mark.parametrize("name", ["exp", "log", "log2", "tanh", "sigmoid", "erf", "softplus", "silu", "mish", "elu"])
def test_small_relative_error_over_the_whole_range(name):
    sizes = np.geomspace(1e-37, 1e38 if name.startswith("log") else 80, 20001)
    x = np.concatenate([sizes, [1e-44, 1e-40]] if name.startswith("log") else [sizes, -sizes]).astype("float32")
    expected = reference(name)(exact(x), *PARAMETERS.get(name, ())).detach().numpy()
    np.testing.assert_allclose(dp.activation(device(x), name, *PARAMETERS.get(name, ())).asnumpy(), expected, rtol=6e-7)


@pytest.mark.parametrize("name", FORMULAS)
def test_special_values_follow_pytorch(name):
    x = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 100, -100, 1e30, -1e30, 10.5, -75, 3, -3], "float32")
    expected = reference(name)(exact(x), *PARAMETERS.get(name, ())).detach().float().numpy()
    got = dp.activation(device(x), name, *PARAMETERS.get(name, ())).asnumpy()
    if name == "gelu":
        expected[1] = np.inf  # PyTorch's vector path gives NaN
    np.testing.assert_allclose(got, expected, rtol=2e-6, atol=1e-37 if "gelu" not in name else 1e-6)


def test_formulas_do_not_overflow_inside():
    x, ones = device(np.array([100, -100, 1e30], "float32")), dpnp.ones(3, dtype="float32")
    for name in ("softplus", "mish", "gelu_tanh", "gelu", "silu"):
        np.testing.assert_allclose(dp.activation_grad(ones, x, name).asnumpy(), [1, 0, 1], atol=1e-30)
    assert float(dp.activation(x * 0.75, "softplus")[1]) == pytest.approx(2.678637e-33, rel=1e-6, abs=0)


def test_an_infinite_gradient_stops_at_a_flat_stretch():
    dx = dp.activation_grad(dpnp.full(2, np.inf, dtype="float32"), device(np.array([-1, 0], "float32")), "relu")
    assert dx.asnumpy().tolist() == [0, 0]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", PARAMETERS)
@pytest.mark.parametrize(
    ("variant", "form"),
    [("ref", "stepped"), ("cpu_planes", "bfyx"), ("cpu_columns", "byxf"), ("cpu_split", "yxfb"), ("gpu_group", "fyxb")],
)
def test_parameters_for_each_feature(name, variant, form):
    x, dy = random(5, 19, 3, 7), random(5, 19, 3, 7, seed=1)
    parameters = [value + random(19, seed=2 + n) / 4 for n, value in enumerate(PARAMETERS[name])]
    leaf, *leaves = exact(x, *parameters)
    expected = reference(name)(leaf, *(each[:, None, None] for each in leaves))
    expected.backward(exact(dy))
    arguments = device(x, form), name, *map(device, parameters)
    assert_close(dp.activation(*arguments), expected)
    assert_close(dp.activation_grad(device(dy, form), *arguments), leaf.grad)
    with forced(variant, "activation_grad_params"):
        da, db = dp.activation_grad_params(device(dy, form), *arguments)
    assert_close(da, leaves[0].grad)
    assert db is None if len(leaves) == 1 else assert_close(db, leaves[1].grad) is None


def test_one_learned_slope_for_all_features():
    x, dy, slope = random(6, 4), random(6, 4, seed=1), device(np.array([0.25], "float32"))
    assert dp.activation_grad_params(device(dy), device(x), "leaky_relu", slope, optimizer=dp.SGD(0.5)) is None
    assert_close(slope, [0.25 - 0.5 * (np.minimum(x, 0) * dy).sum(dtype="float64")])


GAIN = 2.0


def helper(x):
    return math.tanh(x) * GAIN


def piecewise(x):
    if x < -1 or x > 2:
        return 0
    if x < 0.5:
        return helper(x) + 1
    total = 0.0
    for power in range(3):
        total += x**power / 3
    return max(total, math.sqrt(x), 1.2) % 1.5


@pytest.mark.parametrize("variant", ["ref", "cpu_vector", "gpu_vector"])
def test_the_users_own_function(variant):
    x = 2 * random(8, 33)
    with forced(variant, "activation"):
        assert_close(dp.activation(device(x), piecewise), np.vectorize(piecewise, otypes="d")(x.astype("d")))


def test_a_users_function_is_compiled_again_when_what_it_reads_changes(monkeypatch):
    x, shift = random(40), 1.0

    def shifted(x):
        return helper(x) + shift

    for gain, shift in [(2.0, 1.0), (3.0, 1.0), (3.0, -4.0)]:
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert_close(dp.activation(device(x), shifted), np.tanh(x.astype("d")) * gain + shift)
    monkeypatch.setitem(globals(), "helper", math.cos)
    assert_close(dp.activation(device(x), shifted), np.cos(x.astype("d")) + shift)


def test_a_users_function_with_parameters_and_a_derivative():
    snake = dp.Activation(lambda x, a: x + math.sin(a * x) ** 2 / a, 1.5, grad=lambda x, a: 1 + math.sin(2 * a * x))
    x, dy = random(7, 9), random(7, 9, seed=1)
    leaf = exact(x)
    expected = leaf + torch.sin(1.5 * leaf) ** 2 / 1.5
    expected.backward(exact(dy))
    assert_close(dp.activation(device(x), snake), expected)
    assert_close(dp.activation_grad(device(dy), device(x), snake), leaf.grad)


def halving(x):
    while x > 1:
        x /= 2
    return x


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: dp.activation(x, "rellu"), ValueError, "activation: there is no activation 'rellu'"),
        (lambda x: dp.activation(x, "relu", 0.1), ValueError, "relu takes no parameters"),
        (lambda x: dp.activation(x, "clamp"), ValueError, "clamp needs a lower bound"),
        (lambda x: dp.activation(x, "elu", x[0, :2]), ValueError, r"a must have shape \(3,\)"),
        (lambda x: dp.activation(x.asnumpy(), "relu"), TypeError, "x must be a dpnp array.*dpnp.asarray"),
        (lambda x: dp.activation(x.astype("int32"), "relu"), TypeError, "x must be float16, float32 or float64"),
        (lambda x: dp.activation(x, lambda x: "a"), TypeError, "must return a number"),
        (lambda x: dp.activation(x, halving), TypeError, "halving.*loop whose length depends on x"),
        (lambda x: dp.activation_grad(x, x, helper), ValueError, "helper has no derivative"),
        (lambda x: dp.activation_grad(x[:1], x, "relu"), ValueError, r"dy must have shape \(2, 3\), got \(1, 3\)"),
        (lambda x: dp.activation_grad_params(x, x, "elu", 1.0), TypeError, "must be a dpnp array"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(device(random(2, 3)))
