import dpnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dpprims as dp
from tests.support import FORMS, assert_close, device, exact, forced, random

ALL = ("fully_connected", "fully_connected_grad_input", "fully_connected_grad_weights")


def check(x_shape, weights_shape, x_form=None, weights_form=None, dtype="float32", per_output=False, packed=False):
    y_shape = x_shape[0], weights_shape[0]
    x, weights = random(*x_shape, dtype=dtype), random(*weights_shape, dtype=dtype, seed=1)
    bias, dy = random(*y_shape[not per_output :], seed=2), random(*y_shape, dtype=dtype, seed=3)
    leaves = exact(x, weights, bias)
    expected = leaves[0].flatten(1) @ leaves[1].flatten(1).T + leaves[2]
    expected.backward(exact(dy))
    x, weights, bias, dy = device(x, x_form), device(weights, weights_form), device(bias), device(dy, x_form)
    frozen = dp.pack(weights) if packed else weights
    assert_close(dp.fully_connected(x, frozen, bias, activation="relu"), expected.relu(), np.prod(x_shape[1:]))
    assert_close(dp.fully_connected_grad_input(dy, frozen, x_shape), leaves[0].grad, y_shape[1])
    for got, leaf in zip(dp.fully_connected_grad_weights(dy, x, weights, bias), leaves[1:], strict=True):
        assert_close(got, leaf.grad, y_shape[0])


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", ["ref", "cpu_tile", "gpu_group", "gpu_tile"])
@pytest.mark.parametrize(
    ("x_form", "weights_form"), [*zip(FORMS, FORMS, strict=True), ("byxf", "bfyx"), ("bfyx", "byxf")]
)
def test_every_form(variant, x_form, weights_form):
    with forced(variant, *ALL):
        check((7, 3, 5, 9), (19, 3, 5, 9), x_form, weights_form)


@pytest.mark.parametrize("variant", dp.variants("fully_connected"))
@pytest.mark.parametrize(
    "options", [{}, {"dtype": "float16"}, {"packed": True}, {"packed": True, "dtype": "float16"}, {"per_output": True}]
)
def test_every_forward_variant(variant, options):
    with forced(variant, "fully_connected"):
        check((7, 3, 5, 9), (67, 135), "byxf", **options)
        check((1, 33), (5, 33), **options)


def test_dot_products_in_the_gradients():
    with forced("cpu_dot", *ALL[1:]):
        check((19, 35), (21, 35), "fb", "fb")


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("batch", "outputs", "inputs"), [(70, 333, 2500), (3, 1100, 700), (3200, 70, 40), (130, 10, 9000)]
)
def test_blocks_with_ragged_edges(batch, outputs, inputs, packed):
    check((batch, inputs), (outputs, inputs), packed=packed)


@given(st.integers(0, 70), st.integers(0, 140), st.integers(0, 90), st.booleans())
def test_small_integers_give_exact_results(batch, outputs, inputs, packed):
    x, weights = np.rint(3 * random(batch, inputs)), np.rint(3 * random(outputs, inputs, seed=1))
    got = dp.fully_connected(device(x), dp.pack(device(weights)) if packed else device(weights))
    np.testing.assert_array_equal(got.asnumpy(), x @ weights.T, strict=True)


def test_float64():
    x, weights = random(3, 10, dtype="float64"), random(4, 2, 5, dtype="float64")
    assert_close(dp.fully_connected(device(x), device(weights)), x @ weights.reshape(4, 10).T)


@pytest.mark.parametrize("form", ["fb", "stepped", "padded"])
@pytest.mark.parametrize("batch", [2, 50])
def test_out_in_any_form(form, batch):
    x, weights, out = random(batch, 70), random(21, 70, seed=1), device(np.zeros((batch, 21), "float32"), form)
    assert dp.fully_connected(device(x), device(weights), out=out) is out
    assert_close(out, x.astype("d") @ weights.T)


def test_out_may_be_an_operand():
    x = random(40, 40)
    shared = device(x)
    assert_close(dp.fully_connected(shared, shared, out=shared), x.astype("d") @ x.T)


def test_packed_weights_are_a_snapshot_that_is_reordered_once():
    host = random(70, 40)
    weights, x = device(host), device(random(9, 40))
    packed = dp.pack(weights)
    weights[...] = 0
    dp.fully_connected(x[:5], packed)
    with dp.profile() as profile:
        got = dp.fully_connected(x, packed)
    assert len(profile.records) == 1
    assert_close(got, x.asnumpy().astype("d") @ host.T)
    with pytest.raises(TypeError, match="packed weights"):
        dp.fully_connected_grad_weights(got, x, packed, optimizer=dp.SGD(0.1))


def test_the_image_layout_is_cldnns():
    host = random(3, 2, 1, 5)
    packed = dp.pack(device(host, "byxf"))
    with forced("image_c4", "fully_connected"):
        dp.fully_connected(device(random(1, 10)), packed)
    dp.synchronize()
    (block,) = packed.reordered.values()
    image = block.copy_to_host().view("float32")[:36].reshape(3, 3, 4)
    np.testing.assert_array_equal(image, np.pad(host.reshape(3, 10), [(0, 0), (0, 2)]).reshape(3, 3, 4))


@pytest.mark.parametrize(
    ("variant", "form"), [("ref", None), ("cpu_tile", None), ("cpu_tile", "stepped"), ("gpu_group", None)]
)
def test_fused_update_follows_pytorch(variant, form):
    hosts = random(13, 70), random(13)
    leaves, parameters = exact(*hosts), [device(each, form) for each in hosts]
    theirs, ours = torch.optim.SGD(leaves, 0.1, 0.9, weight_decay=0.01, nesterov=True), dp.SGD(0.1, 0.9, 0.01, True)
    for step in range(3):
        x, dy = random(5, 70, seed=step), random(5, 13, seed=step)
        theirs.zero_grad()
        torch.nn.functional.linear(exact(x), *leaves).backward(exact(dy))
        theirs.step()
        with forced(variant, "fully_connected_grad_weights"):
            assert dp.fully_connected_grad_weights(device(dy), device(x), *parameters, optimizer=ours) is None
    for parameter, leaf in zip(parameters, leaves, strict=True):
        assert_close(parameter, leaf)


def test_bad_input():
    x, weights = dpnp.ones((64, 1, 28, 28), dtype="float32"), dpnp.ones((10, 784), dtype="float32")
    with pytest.raises(ValueError) as error:
        dp.fully_connected(x, weights[:, :512])
    assert (
        str(error.value)
        == "fully_connected: weights must have 784 inputs to match x of shape (64, 1, 28, 28), got (10, 512)"
    )
    with pytest.raises(ValueError, match="weights must be flat or match"):
        dp.fully_connected(x, weights.reshape(10, 4, 14, 14))
    with pytest.raises(ValueError, match=r"bias must have shape \(10,\) or \(64, 10\)"):
        dp.fully_connected(x, weights, weights[0])
    with pytest.raises(ValueError, match=r"dy must have shape \(64, 10\)"):
        dp.fully_connected_grad_input(x[:, 0, 0], weights)
