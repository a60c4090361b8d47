"""Each rule against PyTorch's autograd in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dpprims as dp
from dpprims.core.primitive import PRIMITIVES
from tests.support import QUANTISED_PRIMITIVES, assert_close, device, exact, random

X, Y, ROW, OTHER = random(6, 5), random(6, 5, seed=1), random(5), random(5, seed=1)
POSITIVE, IMAGE, HEADS = np.abs(Y) + 0.5, random(2, 4, 6, 6), random(3, 2, 2, 5, 8)
LABELS, PLACES = np.arange(6) % 5, np.array([[4, 0, 0], [1, 2, 3]] * 3)
labels, places = device(LABELS), device(PLACES)


def both(function):
    return function, function


CASES = {
    "operators": ([X, ROW, POSITIVE], *both(lambda x, r, p: (x - r) * x / p + 2 / p - (-r) ** 2 + p**x + 2**x)),
    "views": ([X], *both(lambda x: x.T.reshape(3, 10)[1:, ::2].sum() * x[0] + x[:4, 1:2] * x[2:, None, 0])),
    "slices that tile": ([HEADS], *both(lambda x: x[0] * x[1] - x[2])),
    "used twice": ([random(5, 5)], *both(lambda w: w @ w @ w.T)),
    "extremes": (
        [X, Y],
        lambda x, y: dp.eltwise("max", x, y, 0.0) + dp.eltwise("min", x, x) + x.max(0),
        lambda x, y: torch.maximum(x, y).clamp(min=0) + torch.minimum(x, x) + x.amax(0),
    ),
    "remainders": (
        [X * 3, POSITIVE],
        lambda x, p: dp.eltwise("mod", x, p) + dp.eltwise("remainder", x, p),
        lambda x, p: x.fmod(p) + x.remainder(p),
    ),
    "where": ([X, ROW], lambda x, r: dp.where(x > r, x, r), lambda x, r: torch.where(x > r, x, r)),
    "prelu": (
        [X, random(5, 5), ROW, OTHER],
        lambda x, w, b, a: dp.fully_connected(x, w, b, activation=dp.Activation("leaky_relu", a)),
        lambda x, w, b, a: F.prelu(F.linear(x, w, b), a),
    ),
    "scale": (
        [X, ROW, OTHER],
        lambda x, s, b: dp.scale(x, s, b) * dp.scale(x, 2.0, b) + dp.scale(dp.reorder(x, "fb"), s, 1.0),
        lambda x, s, b: (x * s + b) * (2 * x + b) + x * s + 1,
    ),
    "batch_norm": (
        [X, ROW, POSITIVE[0], OTHER, Y[0]],
        dp.batch_norm,
        lambda x, mean, var, gamma, beta: (x - mean) / (var + 1e-5).sqrt() * gamma + beta,
    ),
    "convolutions": (
        [IMAGE, random(4, 4, 2, 2), random(4)],
        lambda x, w, b: dp.deconvolution(dp.convolution(x, w, b, residual=x[..., 1:, 1:]), w, b),
        lambda x, w, b: F.conv_transpose2d(F.conv2d(x, w, b) + x[..., 1:, 1:], w, b),
    ),
    "images": (
        [IMAGE],
        lambda x: dp.upsample(dp.pad(dp.lrn(x, 3), [(0, 0), (0, 0), (1, 0), (0, 1)]), 2),
        lambda x: F.interpolate(F.pad(F.local_response_norm(x, 3), (0, 1, 1, 0)), scale_factor=2),
    ),
    "rows": (
        [X, ROW, OTHER],
        lambda x, g, b: dp.concatenate([dp.group_norm(x, 1, g, b), dp.log_softmax(x), dp.normalize(x), dp.softmax(x)]),
        lambda x, g, b: torch.cat([F.group_norm(x, 1, g, b), x.log_softmax(1), F.normalize(x), x.softmax(1)]),
    ),
    "indices": (
        [X, Y[:, :2]],
        lambda x, u: dp.cumsum(dp.gather(dp.scatter(x, places[:, :2], u), places)),
        lambda x, u: x.scatter(1, torch.tensor(PLACES[:, :2]), u).gather(1, torch.tensor(PLACES)).cumsum(1),
    ),
    "learned mask": (
        [*HEADS, random(2, 5, 5)],
        lambda q, k, v, m: dp.attention(q, k, v, mask=m),
        lambda q, k, v, m: (q @ k.mT / 8**0.5 + m).softmax(-1) @ v,
    ),
    "stopped": ([X], lambda x: x * dp.stop_gradient(x), lambda x: x * x.detach()),
}


@pytest.mark.parametrize("name", CASES)
def test_rule(name):
    hosts, ours, theirs = CASES[name]
    leaves = [exact(host) for host in hosts]
    y = theirs(*leaves)
    dy = random(*y.shape, seed=7)
    (y * exact(dy)).sum().backward()
    function = dp.value_and_grad(lambda params, dy: ((y := ours(*params)).__mul__(dy).sum(), y), has_aux=True)
    for run in (function, dp.compile(function)):
        (_, got), gradients = run(list(map(device, hosts)), device(dy))
        assert_close(got, y, terms=1024)
        for gradient, leaf in zip(gradients, leaves, strict=True):
            assert_close(gradient, leaf.grad, terms=1024)


def test_every_differentiable_primitive_has_a_rule():
    lacking = {name for name, record in PRIMITIVES.items() if record.gradient is None and "_grad" not in name}
    assert lacking == {"argmax", "optimizer_step", *QUANTISED_PRIMITIVES}


def test_gradients_are_shaped_like_the_parameters():
    params = {"used": {"a": device(X), "b": device(Y)}, "unused": device(ROW), "mean": device(ROW * 0), "n": labels}

    def loss(p):
        y = dp.batch_norm_train(p["used"]["a"] + p["used"]["b"], running_mean=p["mean"], momentum=1.0).y
        return dp.softmax_loss(y, p["n"])

    _, gradients = dp.value_and_grad(loss)(params)
    assert (gradients["mean"], gradients["n"]) == (None, None)
    assert gradients["unused"].asnumpy().tolist() == [0] * 5
    assert_close(params["mean"], (X + Y).mean(0))
    gradients["used"]["a"][...] = 0
    assert gradients["used"]["b"].any()


def test_python_values_are_read_at_every_call():
    x, factor = device(X), 1.0
    function = dp.value_and_grad(lambda p, data: (p * data).sum() * factor)
    for factor in (1.0, 3.0):
        assert_close(function(x, x)[1], X * factor)
    assert_close(dp.compile(lambda x: function(x, x)[1])(x), X * 3)


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda x: x * 2, "one floating number"),
        (lambda x: dp.activation(x, lambda v: v * v).sum(), "no derivative"),
        (lambda x: dp.softmax_grad(x, x).sum(), "softmax_grad has no gradient with respect to dy"),
        (lambda x: dp.batch_norm_train(x).mean.sum(), "only the first result of batch_norm_train"),
        (lambda x: dp.scatter(x, places, x[:, :3], mode="max").sum(), "scatter has no gradient"),
    ],
)
def test_what_has_no_gradient_raises(loss, words):
    with pytest.raises(ValueError, match=words):
        dp.value_and_grad(loss)(device(X))
