import contextlib

import dpnp
import pytest
import torch

import dpprims as dp
from tests.support import assert_close, device, exact, random


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"momentum": 0.8, "weight_decay": 0.1, "nesterov": True}),
        ("Adam", {}),
        ("Adam", {"betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0.1}),
        ("AdamW", {"weight_decay": 0.1}),
    ],
)
def test_steps_follow_pytorch(name, options):
    hosts = random(3, 5, 4, 7), random(19)
    leaves, params = exact(*hosts), {"layer": {"w": device(hosts[0], "byxf")}, "b": device(hosts[1], "stepped")}
    theirs, ours = getattr(torch.optim, name)(leaves, 0.1, **options), getattr(dp, name)(0.1, **options)
    for step in range(1, 5):
        grads = [random(*host.shape, seed=step) for host in hosts]
        theirs.param_groups[0]["lr"] = ours.lr = 0.1 / step
        leaves[0].grad, leaves[1].grad = exact(*grads)
        theirs.step()
        ours.step(params, {"b": device(grads[1]), "layer": {"w": device(grads[0])}})
    assert_close(params["layer"]["w"], leaves[0])
    assert_close(params["b"], leaves[1])


def test_state_belongs_to_the_memory_and_is_shared_with_fused_updates():
    both, optimizer, ones = dpnp.zeros((2, 3), dtype="float32"), dp.SGD(1, 0.5), dpnp.ones((1, 3), dtype="float32")
    optimizer.step([both[0], both[1]], [ones[0], 10 * ones[0]])
    optimizer.step([both[1], both[0]], [None, ones[0]])
    dp.scale_grad_weights(ones, ones, both[0], optimizer=optimizer)
    assert_close(optimizer.state(both[0])["momentum"], [1.75] * 3)
    assert_close(both, [[-4.25] * 3, [-10] * 3])
    assert (optimizer.state(both[0])["step"], optimizer.state(both[1])["step"], optimizer.state(both)) == (3, 1, {})


def test_a_new_array_never_inherits_the_state_of_a_dropped_one_which_is_freed():
    optimizer = dp.SGD(1, 0.9)
    for size in range(60, 65):
        ones = dpnp.ones(size, dtype="float32")
        parameter = dp.reorder(ones)
        optimizer.step(parameter, ones)
        assert_close(parameter, [0] * size)
    assert len(optimizer.states) == 1


@pytest.mark.parametrize("way", ["step", "fused", "argument", "captured", "train_step"])
@pytest.mark.parametrize("replace", [lambda w: dp.activation(w, "clamp", -5, 5), lambda w: w * 1])
@pytest.mark.parametrize("is_stateless", [False, True])
def test_a_parameter_that_is_replaced_raises_unless_it_has_no_state(way, replace, is_stateless):
    x, optimizer = dpnp.ones((4, 4), dtype="float32"), (dp.SGD if is_stateless else dp.Adam)(1.0)
    params = {"w": x.copy()}
    with_argument = dp.compile(lambda w: optimizer.step(w, x))
    step = {
        "step": lambda: optimizer.step(params["w"], x),
        "fused": lambda: dp.fully_connected_grad_weights(x / 4, x, params["w"], optimizer=optimizer),
        "argument": lambda: with_argument(params["w"]),
        "captured": dp.compile(lambda: optimizer.step(params["w"], x)),
        "train_step": way == "train_step" and dp.train_step(lambda p: p["w"].sum(), params, optimizer),
    }[way]
    for _ in range(2):
        step()
    params["w"] = replace(params["w"])
    with contextlib.nullcontext() if is_stateless else pytest.raises(ValueError, match="in place"):
        step()
    assert_close(params["w"] + (1 + is_stateless) + 1, x.asnumpy())


def test_a_bad_step_changes_nothing():
    first, second, optimizer = dpnp.ones(3, dtype="float32"), dpnp.ones(4, dtype="float32"), dp.SGD(1, 0.9)
    for params, grads, error, message in [
        ([first, second], [first, first], ValueError, r"grad must have shape \(4,\)"),
        ([first, second], [first], ValueError, "must have the 2 items of params"),
        ({"a": first}, {"b": first}, ValueError, "must have the keys of params"),
        ([first, first], [first, first], ValueError, "is given twice"),
        ([first, second.asnumpy()], [first, second], TypeError, "dpnp.asarray"),
    ]:
        with pytest.raises(error, match=message):
            optimizer.step(params, grads)
    optimizer.lr = float("nan")
    with pytest.raises(ValueError, match="lr must be finite and at least 0, got nan"):
        optimizer.step([first], [first])
    assert (first.asnumpy().tolist(), optimizer.state(first)) == ([1] * 3, {})


def test_adam_fused_into_a_gradient_takes_the_same_steps():
    x, dy = device(random(9, 20)), device(random(9, 7))
    fused, stepped = ([device(random(7, 20)), device(random(7))] for _ in range(2))
    optimizer = dp.AdamW(0.1, weight_decay=0.1)
    for _ in range(3):
        dp.fully_connected_grad_weights(dy, x, *fused, optimizer=optimizer)
        optimizer.step(stepped, dp.fully_connected_grad_weights(dy, x, *stepped))
    for got, expected in zip(fused, stepped, strict=True):
        assert_close(got, expected.asnumpy())
