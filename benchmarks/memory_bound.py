"""Batch norm, scale and the activations, whose limit is bandwidth."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import dpnp
import torch
import torch.nn.functional as F

import dpprims as dp
from benchmarks.data import PYTORCH, eager_and_compiled, label, pair
from benchmarks.harness import Case, Suite

# Feature maps of ResNet, VGG and MobileNet, and two odd ones.
MAPS = [
    (32, 64, 112, 112), (32, 64, 56, 56), (16, 256, 56, 56), (32, 128, 28, 28), (32, 1024, 14, 14), (32, 2048, 7, 7),
    (64, 64, 32, 32), (16, 96, 112, 112), (13, 37, 61, 53), (7, 200, 29, 31),
]  # fmt: skip
LAYOUTS = ("bfyx", "byxf")
Shape = tuple[int, ...]


def batch_norm(shape: Shape, layout: str) -> Case:
    (x, tx), (dy, tdy) = pair(*shape, layout=layout), pair(*shape, layout=layout)
    (gamma, tgamma), (beta, tbeta) = pair(shape[1], positive=True), pair(shape[1])
    leaves = [each.requires_grad_() for each in (tx, tgamma, tbeta)]

    def ours() -> Any:
        y, mean, inv_std = dp.batch_norm_train(x, gamma, beta, activation="relu")
        return y, *dp.batch_norm_grad(dy, x, mean, inv_std, gamma, beta, activation="relu")

    def with_gradients(forward: Callable[[], torch.Tensor]) -> Any:
        y = forward()
        return y, *torch.autograd.grad(y, leaves, tdy)

    forwards = eager_and_compiled(lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True).relu_(), *leaves)
    peers = {name: functools.partial(with_gradients, forward) for name, forward in forwards.items()}
    # The few elements within rounding of ReLU's kink fall on either side of it.
    return Case(label(shape, layout), ours, dict(peers), 5 * x.nbytes, tolerance=5e-3)


def scale_grad_weights(shape: Shape, layout: str) -> Case:
    (x, tx), (dy, tdy) = pair(*shape, layout=layout), pair(*shape, layout=layout)
    (scale, tscale), (bias, tbias), optimizer = pair(shape[1]), pair(shape[1]), dp.SGD(1e-3, momentum=0.9)
    velocities = torch.zeros(shape[1]), torch.zeros(shape[1])

    def ours() -> Any:
        dp.scale_grad_weights(dy, x, scale, bias, optimizer=optimizer)
        return scale, bias

    def theirs(dy: Any, x: Any, scale: Any, bias: Any, scale_velocity: Any, bias_velocity: Any) -> Any:
        scale.sub_(scale_velocity.mul_(0.9).add_((dy * x).sum((0, 2, 3))), alpha=1e-3)
        bias.sub_(bias_velocity.mul_(0.9).add_(dy.sum((0, 2, 3))), alpha=1e-3)
        return scale, bias

    return Case(
        label(shape, layout), ours, eager_and_compiled(theirs, tdy, tx, tscale, tbias, *velocities), 2 * x.nbytes
    )


def scale(shape: Shape, layout: str) -> Case:
    (x, tx), (factor, tfactor), (bias, tbias) = pair(*shape, layout=layout), pair(shape[1]), pair(shape[1])
    peers = eager_and_compiled(
        lambda x, s, b: torch.addcmul(b, x, s).relu_(), tx, tfactor[:, None, None], tbias[:, None, None]
    )
    return Case(label(shape, layout), lambda: dp.scale(x, factor, bias, activation="relu"), peers, 2 * x.nbytes)


_aten = torch.ops.aten
# The gradients take the forward input, as ours do.
ACTIVATIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "relu": (F.relu, lambda dy, x: _aten.threshold_backward(dy, x, 0)),
    "leaky_relu": (F.leaky_relu, lambda dy, x: _aten.leaky_relu_backward(dy, x, 0.01, False)),
    "sigmoid": (torch.sigmoid, lambda dy, x: _aten.sigmoid_backward(dy, x.sigmoid())),
    "tanh": (torch.tanh, lambda dy, x: _aten.tanh_backward(dy, x.tanh())),
    "elu": (F.elu, lambda dy, x: _aten.elu_backward(dy, 1, 1, 1, False, x)),
    "softplus": (F.softplus, lambda dy, x: _aten.softplus_backward(dy, x, 1, 20)),
    "gelu": (F.gelu, _aten.gelu_backward),
    "gelu_tanh": (
        lambda x: F.gelu(x, approximate="tanh"),
        lambda dy, x: _aten.gelu_backward(dy, x, approximate="tanh"),
    ),
    "silu": (F.silu, _aten.silu_backward),
    "mish": (F.mish, _aten.mish_backward),
    "hardswish": (F.hardswish, _aten.hardswish_backward),
    "exp": (torch.exp, lambda dy, x: dy * x.exp()),
    "log": (torch.log, lambda dy, x: dy / x),
    "sqrt": (torch.sqrt, lambda dy, x: dy / (2 * x.sqrt())),
    "erf": (torch.erf, lambda dy, x: dy * (-x * x).exp() * (2 / math.sqrt(math.pi))),
    "sin": (torch.sin, lambda dy, x: dy * x.cos()),
    "cosh": (torch.cosh, lambda dy, x: dy * x.sinh()),
}


def activations() -> Iterator[Case]:
    large = [shape for shape in MAPS if math.prod(shape) >= 4 << 20] + [(11, 67, 83, 71)]
    for (name, (forward, backward)), shape, layout in zip(
        ACTIVATIONS.items(), itertools.cycle(large), itertools.cycle(LAYOUTS)
    ):
        (x, tx), (dy, tdy) = pair(*shape, layout=layout, positive=name in ("log", "sqrt")), pair(*shape, layout=layout)
        ours = functools.partial(dp.activation, x, name)
        yield Case(label(shape, layout, name), ours, eager_and_compiled(forward, tx), 2 * x.nbytes)
        ours = functools.partial(dp.activation_grad, dy, x, name)
        yield Case(label(shape, layout, name, "grad"), ours, eager_and_compiled(backward, tdy, tx), 3 * x.nbytes)


def on_maps(make: Callable[[Shape, str], Case], *more: Shape) -> Callable[[], Iterator[Case]]:
    return lambda: itertools.starmap(make, itertools.product([*MAPS, *more], LAYOUTS))


def small_calls() -> Iterator[Case]:
    for size in (16, 1024):
        x, _ = pair(8, size)
        ours, theirs = functools.partial(dp.activation, x, "relu"), functools.partial(dpnp.maximum, x, 0)
        yield Case(label(x.shape, "waited for"), ours, {"dpnp.maximum": theirs})
        yield Case(label(x.shape, "100 queued"), _repeated(ours), {"dpnp.maximum": _repeated(theirs)})


def _repeated(work: Callable[[], Any]) -> Callable[[], Any]:
    def hundred_times() -> Any:
        for _ in range(99):
            work()
        return work()

    return hundred_times


SUITES = [
    Suite("batch_norm + relu, forward and backward", on_maps(batch_norm), PYTORCH),
    Suite("scale_grad_weights with momentum", on_maps(scale_grad_weights), PYTORCH),
    Suite("scale + bias + relu", on_maps(scale, (32, 64, 128, 128)), PYTORCH),
    Suite("activations and their gradients", activations, PYTORCH),
    Suite("one small call", small_calls),
]
