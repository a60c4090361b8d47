"""The rule in each primitive's record, against PyTorch's autograd."""

import pytest
import torch
import torch.nn.functional as F

from dpprims.primitives.record import PRIMITIVES
from tests.support import assert_close, device, exact, random

X, FEATURE, OTHER = random(6, 5), random(5), random(5, seed=1)
CASES = {
    "reorder": ((X,), {}, lambda x: x * 1),
    "activation": ((X, "leaky_relu", FEATURE), {}, lambda x, _, a: F.prelu(x, a)),
    "scale": ((X, FEATURE, OTHER), {"activation": "tanh"}, lambda x, s, b: torch.tanh(x * s + b)),
    "batch_norm_train": ((X, FEATURE, OTHER), {}, lambda x, g, b: F.batch_norm(x, None, None, g, b, training=True)),
    "fully_connected": ((X, random(5, 5), FEATURE), {"activation": "silu"}, lambda *args: F.silu(F.linear(*args))),
    "convolution": (
        (X[None], random(4, 6, 2), random(4)),
        {"activation": "tanh"},
        lambda *args: F.conv1d(*args).tanh(),
    ),
    "group_norm": ((X, 1, FEATURE, OTHER), {}, F.group_norm),
    "embed": ((torch.arange(4).numpy(), X), {}, F.embedding),
    "softmax": ((X,), {}, lambda x: x.softmax(-1)),
    "softmax_loss": ((X, torch.arange(6).numpy() % 5), {}, F.cross_entropy),
}


def is_float(argument):
    return getattr(argument, "dtype", None) == "float32"


@pytest.mark.parametrize("name", CASES)
def test_rule(name):
    arguments, options, reference = CASES[name]
    leaves = [
        exact(each) if is_float(each) else torch.tensor(each) if hasattr(each, "dtype") else each for each in arguments
    ]
    y = reference(*leaves)
    dy = random(*y.shape, seed=7)
    y.backward(exact(dy))
    got = PRIMITIVES[name].gradient(
        device(dy), *(device(a) if hasattr(a, "dtype") else a for a in arguments), **options
    )
    for gradient, argument, leaf in zip(got, arguments, leaves, strict=False):
        assert assert_close(gradient, leaf.grad) is None if is_float(argument) else gradient is None
