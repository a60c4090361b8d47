import numpy as np
import pytest
import torch

import dpprims as dp
from tests.support import FORMS, assert_close, device, exact, forced, random


def check(shape, form=None, dtype="float32", scale_shape=None, bias_shape=None, axis=1):
    x, dy = random(*shape, dtype=dtype), random(*shape, dtype=dtype, seed=1)
    scale, bias = (random(*(each or (shape[axis],)), seed=n) for n, each in enumerate((scale_shape, bias_shape), 2))
    leaves = exact(x, scale, bias)
    line = [-1 if each == axis % len(shape) else 1 for each in range(len(shape))]
    factor, shift = (each.reshape(line) if each.ndim == 1 else each for each in leaves[1:])
    expected = leaves[0] * factor + shift
    expected.backward(exact(dy))
    x, dy, scale, bias = device(x, form), device(dy, form), device(scale), device(bias)
    assert_close(dp.scale(x, scale, bias, axis=axis, activation="relu"), expected.relu())
    assert_close(dp.scale_grad_input(dy, scale, axis=axis), leaves[0].grad)
    for got, leaf in zip(dp.scale_grad_weights(dy, x, scale, bias, axis=axis), leaves[1:], strict=True):
        assert_close(got, leaf.grad)


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", dp.variants("scale_grad_weights"))
@pytest.mark.parametrize("form", FORMS)
def test_every_reduction_on_every_form(variant, form):
    with forced(variant, "scale_grad_weights"):
        for shape in [(3, 5, 7, 19), (100, 18, 2, 3), (5, 3, 37, 29)]:
            check(shape, form)


@pytest.mark.parametrize("variant", ["ref", "cpu_vector", "gpu_vector"])
def test_every_elementwise_variant(variant):
    with forced(variant, "scale", "scale_grad_input"):
        check((3, 21, 4, 5), "byxf", "float16")


@pytest.mark.parametrize(
    ("shape", "form"),
    [
        ((8, 3, 97, 101), "byxf"),
        ((7, 40, 21, 23), "yxfb"),
        ((33, 70, 7, 7), "bfyx"),
        ((100003, 2), None),
        ((2, 1, 400, 331), None),
    ],
)
def test_large_tensors_with_short_rows_or_few_features(shape, form):
    check(shape, form)


@pytest.mark.parametrize(
    ("scale_shape", "bias_shape", "axis"),
    [((1,), (1,), 1), (None, None, -1), ((4, 1, 6), (3, 4, 5, 6), 1), ((3, 1, 5, 1), (4,), 1)],
)
def test_broadcast_parameters(scale_shape, bias_shape, axis):
    check((3, 4, 5, 6), scale_shape=scale_shape, bias_shape=bias_shape, axis=axis)


def test_scale_bias_and_activation_are_one_launch():
    x, scale = device(random(4, 8, 9, 9)), device(random(8))
    with dp.profile() as profile:
        dp.scale(x, scale, scale, activation="relu")
    assert len(profile.records) == 1


def test_an_output_too_large_for_the_caches_at_an_odd_address():
    x, scale = random(2, 3, 1100, 1001), random(3)
    out = device(np.zeros_like(x), "padded")
    assert_close(dp.scale(device(x), device(scale), out=out), x * scale[:, None, None].astype("d"))


@pytest.mark.parametrize("variant", dp.variants("scale_grad_weights"))
@pytest.mark.parametrize("with_bias", [True, False])
def test_fused_update_follows_pytorch(variant, with_bias):
    hosts = [random(5), random(5, seed=1)][: 1 + with_bias]
    leaves, parameters = [exact(each) for each in hosts], [device(each) for each in hosts]
    theirs, ours = torch.optim.SGD(leaves, 0.01, 0.9, weight_decay=0.1), dp.SGD(0.01, 0.9, 0.1)
    for step in range(3):
        x, dy = random(3, 5, 7, 19, seed=step), random(3, 5, 7, 19, seed=step + 9)
        theirs.param_groups[0]["lr"] = ours.lr = 0.01 * (step + 1)
        theirs.zero_grad()
        (exact(x) * leaves[0][:, None, None] + sum(leaf[:, None, None] for leaf in leaves[1:])).backward(exact(dy))
        theirs.step()
        with forced(variant, "scale_grad_weights"):
            assert dp.scale_grad_weights(device(dy), device(x), *parameters, optimizer=ours) is None
    for parameter, leaf in zip(parameters, leaves, strict=True):
        assert_close(parameter, leaf)


@pytest.mark.parametrize("variant", ["ref", "cpu_planes", "cpu_split", "gpu_group"])
def test_a_long_sum_does_not_drift(variant):
    x = device(np.full((1 << 22, 1), 0.1, "float32"))
    with forced(variant, "scale_grad_weights"):
        dscale, dbias = dp.scale_grad_weights(x, x, device(random(1)))
    assert dbias is None
    assert_close(dscale, [float(np.float32(0.1)) ** 2 * (1 << 22)])


def test_bad_input():
    x = device(random(2, 3, 4))
    with pytest.raises(
        ValueError, match=r"scale: scale must have shape \(3,\) to match x of shape \(2, 3, 4\), got \(4,\)"
    ):
        dp.scale(x, device(random(4)))
    with pytest.raises(ValueError, match="bias must broadcast"):
        dp.scale(x, 2, device(random(2, 2)))
    with pytest.raises(ValueError, match="axis 3 is out of range"):
        dp.scale(x, device(random(4)), axis=3)
    with pytest.raises(TypeError, match="scale is float64 beside float32 data"):
        dp.scale(x, device(np.ones(3)))
