import subprocess
import sys
from pathlib import Path

import dpnp
import numpy as np
import optree
import pytest
import torch
import torch.nn.functional as F

import dpprims as dp
from tests.support import assert_close, device, random
from tests.training import networks
from tests.training.networks import NETWORKS, OURS, THEIRS, batch, mlp, our_loss, our_parameters

OPTIMIZERS = {"SGD": {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}, "AdamW": {"lr": 0.003, "weight_decay": 0.1}}


def on_host(params):
    return [each.asnumpy() for each in optree.tree_leaves(params)]


def are_equal(first, second):
    return all(np.array_equal(*pair) for pair in zip(first, second, strict=True))


def tensor(host):
    return torch.tensor(host.astype("f8") if host.dtype.kind == "f" else host)


@pytest.mark.exhaustive
@pytest.mark.parametrize("network", NETWORKS, ids=lambda network: network.__name__)
def test_thirty_steps_follow_pytorch_and_so_does_the_saved_network(network, tmp_path):
    for name, options in OPTIMIZERS.items():
        params, theirs = our_parameters(network), networks.their_parameters(network)
        optimizer = getattr(dp, name)(**options)
        peer = getattr(torch.optim, name)([x for x in optree.tree_leaves(theirs) if x.requires_grad], **options)
        step, losses = dp.train_step(our_loss(network), params, optimizer), []
        for number in range(30):
            x, labels = (each[: 7 if number == 20 else None] for each in batch(network, number))
            optimizer.lr = peer.param_groups[0]["lr"] = options["lr"] * 0.95**number
            expected = F.cross_entropy(network(THEIRS, theirs, tensor(x)), tensor(labels))
            peer.zero_grad()
            expected.backward()
            peer.step()
            losses.append((float(step(device(x), device(labels))), expected.item()))
        np.testing.assert_allclose(*zip(*losses, strict=True), rtol=2e-4)
        assert losses[-1][0] < losses[2][0]

    dp.save(tmp_path / "trained.safetensors", params)
    loaded, x = dp.load(tmp_path / "trained.safetensors"), batch(network, 0)[0]
    got = dp.compile(lambda x: network(OURS, loaded, x, training=False), freeze=True)(device(x))
    np.testing.assert_allclose(got.asnumpy(), network(THEIRS, theirs, tensor(x), False).detach(), atol=2e-4)


def test_gradients_and_updates_fuse_where_that_is_safe():
    x, labels = map(device, batch(mlp, 0))
    layers = dp.train_step(our_loss(mlp), our_parameters(mlp), dp.SGD(0.1)).explain(x, labels).layers
    assert all(layer.primitive != "activation_grad" for layer in layers)
    assert all("optimizer_step" in each.fused for each in layers if each.primitive == "fully_connected_grad_weights")

    def tied(p, x):
        return dp.fully_connected(dp.fully_connected(x, p["first"], activation="tanh"), p["second"]).mean()

    w = device(random(20, 20))
    expected = w.asnumpy() - 0.5 * dp.value_and_grad(lambda w: tied({"first": w, "second": w}, x))(w)[1].asnumpy()
    dp.train_step(tied, {"first": w, "second": w}, dp.SGD(0.5))(x)
    assert_close(w, expected)


def test_entries_without_a_gradient_are_left_alone_and_new_arrays_are_taken_up():
    params = our_parameters(mlp) | {"unused": device(random(3)), "note": "text"}
    step = dp.train_step(our_loss(mlp), params, dp.AdamW(**OPTIMIZERS["AdamW"]))
    step(*map(device, batch(mlp, 0)))
    old, params["hidden"] = params["hidden"], params["hidden"].copy()
    step(*map(device, batch(mlp, 0)))
    assert np.array_equal(params["unused"].asnumpy(), random(3))
    assert (params["hidden"] != old).all()


def test_a_bad_label_changes_nothing():
    params, optimizer, (x, labels) = our_parameters(mlp), dp.AdamW(**OPTIMIZERS["AdamW"]), batch(mlp, 0)
    before, step = on_host(params), dp.train_step(our_loss(mlp), params, optimizer)
    with pytest.raises(ValueError, match="softmax_loss: labels must be from 0 to 3, got 4"):
        step(device(x), device(labels + 1))
    assert are_equal(before, on_host(params))
    assert optimizer.state(params["hidden"]) == {}


def with_dropout(p, x, labels):
    return our_loss(mlp)(p, dp.dropout(x, 0.2, seed=5), labels)


def half_batch(number, gain=1):
    x, labels = batch(mlp, number)
    return device((x * gain).astype("float16")), device(labels)


def test_float16_trains_with_loss_scaling_and_an_overflow_skips_everything():
    params, optimizer = our_parameters(mlp), dp.AdamW(0.01)
    step = dp.train_step(with_dropout, params, optimizer, loss_scale=2.0**30)
    before = on_host(params)
    step(*half_batch(0))
    assert (step.skipped, step.loss_scale) == (True, 2.0**29)
    assert are_equal(before, on_host(params))
    assert optimizer.state(params["hidden"]) == {}
    losses = [float(step(*half_batch(0))) for _ in range(60)]
    assert losses[-1] < 0.5 * losses[0]
    before = on_host(params)
    step(*half_batch(0, np.inf))
    assert are_equal(before, on_host(params))


def test_each_step_and_each_call_has_a_new_mask():
    w = dpnp.zeros((2, 64), dtype="float32")
    step = dp.train_step(lambda w: sum(dp.dropout(row, 0.5, seed=0).sum() for row in w), w, dp.SGD(1.0))
    masks = []
    for _ in range(2):
        w[...] = 0
        step()
        masks += map(tuple, w.asnumpy())
    assert len(set(masks)) == 4
    assert set(np.ravel(masks)) == {0, -2}


def test_a_resumed_run_continues_bit_for_bit(tmp_path):
    def run(params, optimizer, numbers):
        step = dp.train_step(with_dropout, params, optimizer, loss_scale=2.0**21)
        return [float(step(*half_batch(number))) for number in numbers]

    whole, first, optimizer, resumed = our_parameters(mlp), our_parameters(mlp), dp.AdamW(0.01), dp.AdamW(0.01)
    expected, losses = run(whole, dp.AdamW(0.01), range(16)), run(first, optimizer, range(9))
    assert 0 < optimizer.state(first["hidden"])["step"] < 9
    dp.save(tmp_path / "run.safetensors", first, optimizer)
    second = dp.load(tmp_path / "run.safetensors", resumed)
    assert losses + run(second, resumed, range(9, 16)) == expected
    assert are_equal(on_host(whole), on_host(second))


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        ((sum, {"w": random(3)}, dp.SGD(1)), {}, TypeError, "dpnp.asarray"),
        ((sum, {}, dp.SGD(1)), {}, ValueError, "no dpnp array"),
        ((sum, {}, "sgd"), {}, TypeError, "such as dp.SGD"),
        ((sum, {}, dp.SGD(1)), {"loss_scale": 0}, ValueError, "loss_scale"),
        ((sum, {}, dp.SGD(1)), {"comm": 2}, TypeError, "mpi4py"),
    ],
)
def test_bad_arguments(arguments, options, error, words):
    with pytest.raises(error, match=words):
        dp.train_step(*arguments, **options)


def test_two_ranks_on_unequal_parts_match_one_on_the_whole():
    command = [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable, "-m", "tests.training.two_ranks"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=240)
    assert done.stdout.count("agreed") == 2, done.stderr
