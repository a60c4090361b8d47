import dpnp
import numpy as np
import pytest
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import dpprims as dp
from tests.support import FORMS, assert_close, device, exact, forced, random

VARIANTS = dp.variants("batch_norm_train")


def check(shape, form=None, dtype="float32", activation="silu", affine=True):
    x, dy = random(*shape, dtype=dtype) * 2 + 3, random(*shape, dtype=dtype, seed=1)
    kind = "float64" if dtype == "float64" else "float32"
    gamma, beta, mean, var = (random(shape[1], seed=n, dtype=kind) for n in range(4))
    gamma, beta, var = gamma if affine else None, beta if affine else None, abs(var)
    leaves, running = exact(x, gamma, beta), [each.detach() for each in exact(mean, var)]
    expected = getattr(F, activation)(F.batch_norm(leaves[0], *running, *leaves[1:], training=True, momentum=0.3))
    expected.backward(exact(dy))
    x, dy, gamma, beta, mean, var = device(x, form), device(dy, form), *map(device, (gamma, beta, mean, var))
    result = dp.batch_norm_train(
        x, gamma, beta, running_mean=mean, running_var=var, momentum=0.3, activation=activation
    )
    assert (result.y.dtype, result.mean.dtype) == (dtype, kind)
    for got, wanted in zip((result.y, mean, var), (expected, *running), strict=True):
        assert_close(got, wanted)
    gradients = dp.batch_norm_grad(dy, x, result.mean, result.inv_std, gamma, beta, activation=activation)
    for got, leaf in zip(gradients, leaves, strict=True):
        if leaf is not None:
            assert_close(got, leaf.grad)


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("form", "dtype"), [*((form, "float32") for form in FORMS), ("byxf", "float16")])
def test_training_on_every_form(variant, form, dtype):
    with forced(variant, "batch_norm_train", "batch_norm_grad"):
        for shape in [(3, 5, 7, 19), (100, 18, 2, 3), (5, 3, 37, 29)]:
            check(shape, form, dtype)


@pytest.mark.parametrize(
    ("shape", "form"),
    [
        ((8, 3, 97, 101), "byxf"),
        ((7, 40, 21, 23), "yxfb"),
        ((33, 70, 7, 7), "bfyx"),
        ((9001, 70), None),
        ((40, 2500), None),
    ],
)
def test_the_default_choice_on_large_tensors(shape, form):
    check(shape, form)


@settings(max_examples=8)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(8, 40), st.sampled_from(FORMS[:4]))
def test_any_rank(sizes, batch, form):
    check((batch, *sizes), form, activation="relu", affine=False)


def test_float64():
    check((4, 3, 5, 5), dtype="float64")


@pytest.mark.parametrize("variant", ["ref", "cpu_vector", "gpu_vector"])
@pytest.mark.parametrize(("shape", "form"), [((3, 5, 7, 19), "padded"), ((8, 70, 13, 11), "byxf")])
def test_inference(variant, shape, form):
    hosts = (
        random(*shape),
        random(shape[1]),
        abs(random(shape[1], seed=1)),
        random(shape[1], seed=2),
        random(shape[1], seed=3),
    )
    with forced(variant, "batch_norm"):
        got = dp.batch_norm(device(hosts[0], form), *map(device, hosts[1:]), eps=0.01, activation="relu")
    assert_close(got, F.batch_norm(*(each.detach() for each in exact(*hosts)), eps=0.01).relu())


@pytest.mark.parametrize("variant", VARIANTS)
def test_statistics_that_defeat_simple_formulas(variant):
    outlier = random(8000, 2)
    outlier[0] = 1e4
    with forced(variant, "batch_norm_train"):
        far = dp.batch_norm_train(device(10000 + np.arange(4, dtype="float32").reshape(4, 1)))
        flat = dp.batch_norm_train(dpnp.full((1, 1, 3, 3), 100, dtype="float32"))
        half = dp.batch_norm_train(dpnp.ones((1, 1, 64, 64), dtype="float16"))
        skewed = dp.batch_norm_train(device(outlier))
    assert_close(far.y, [[-1.341635], [-0.447212], [0.447212], [1.341635]])
    assert not flat.y.asnumpy().any()
    assert half.mean.asnumpy() == 1
    assert_close(skewed.inv_std, 1 / outlier.astype("d").std(axis=0))


def test_nan_stays_in_its_feature():
    x = random(4, 3, 5)
    x[2, 1, 3] = np.nan
    y = dp.batch_norm_train(device(x), activation="relu").y.asnumpy()
    assert np.isnan(y).all(axis=(0, 2)).tolist() == np.isnan(y).any(axis=(0, 2)).tolist() == [False, True, False]


def test_an_empty_batch_changes_nothing():
    x, running = dpnp.empty((0, 5, 9), dtype="float32"), dpnp.ones(5, dtype="float32")
    y, mean, inv_std = dp.batch_norm_train(x, running_mean=running)
    dx, dgamma, dbeta = dp.batch_norm_grad(x, x, mean, inv_std)
    assert y.shape == dx.shape == (0, 5, 9)
    assert running.asnumpy().tolist() == [1] * 5
    assert dgamma.asnumpy().tolist() == dbeta.asnumpy().tolist() == [0] * 5


@pytest.mark.parametrize(
    ("shape", "options", "error", "message"),
    [
        ((1, 3, 1, 1), {}, ValueError, "batch_norm_train: x must have more than one value a feature"),
        ((3,), {}, ValueError, "x must have at least 2 axes"),
        ((2, 4), {}, ValueError, r"running_mean must have shape \(4,\)"),
        ((2, 3), {"eps": -1}, ValueError, "eps must be finite and at least 0"),
        ((2, 3), {"momentum": 2}, ValueError, "momentum must be from 0 to 1"),
        ((2, 3), {"momentum": None}, TypeError, "momentum must be a number"),
        ((2, 3), {"running_var": "same"}, ValueError, "running_var is updated, but overlaps running_mean"),
    ],
)
def test_bad_input_changes_nothing(shape, options, error, message):
    running = dpnp.ones(3, dtype="float32")
    options = {name: running if value == "same" else value for name, value in options.items()}
    with pytest.raises(error, match=message):
        dp.batch_norm_train(device(random(*shape)), running_mean=running, **options)
    assert running.asnumpy().tolist() == [1] * 3
