"""The layers of a decoder, written in pieces as exporters write them."""

import pytest

import dpprims as dp
from tests.support import assert_close, device, random

X, COS, SIN = (device(random(*shape, seed=seed)) for seed, shape in enumerate([(2, 2, 3, 16), (2, 3, 16), (2, 3, 16)]))
MATRICES = [device(random(16, 16, seed=seed)) for seed in range(3)]


def primitives(function, *arrays):
    """The primitive of each step, after checking the result against that of the graph as it was traced."""
    compiled = dp.compile(function, freeze=True)
    assert_close(compiled(*arrays), dp.compile(function, optimize=False)(*arrays).asnumpy(), terms=1024)
    return [layer.primitive for layer in compiled.explain(*arrays).layers]


@pytest.mark.parametrize(
    "scaled",
    [
        lambda x, square: x / dp.activation(square, "sqrt"),
        lambda x, square: 1 / dp.activation(square, "sqrt") * x,
        lambda x, square: x * square**-0.5,
    ],
)
def test_rms_norm(scaled):
    assert primitives(lambda x: scaled(x, (x**2).mean(-1, keepdims=True) + 1e-5) * MATRICES[0][0], X) == ["rms_norm"]


def test_rotary_broadcasts_as_its_pieces_do():
    def turned(x, cos, sin, sign=-1):
        return x * cos + dp.concatenate([x[..., 8:] * sign, x[..., :8]], -1) * sin

    assert primitives(turned, X, COS, SIN) == ["rotary"]
    assert "rotary" not in primitives(lambda *arrays: turned(*arrays, sign=2), X, COS, SIN)


def repeated(x):
    batch, heads, length, width = x.shape
    return x[:, :, None].broadcast_to((batch, heads, 3, length, width)).reshape(batch, 3 * heads, length, width)


def repeated_before_transposing(x):
    return x.swapaxes(1, 2)[:, :, :, None].broadcast_to((2, 3, 2, 3, 16)).reshape(2, 3, 6, 16).swapaxes(1, 2)


def tiled(x):
    return x[:, None].broadcast_to((2, 3, 2, 3, 16)).reshape(2, 6, 3, 16)


@pytest.mark.parametrize("repeat", [repeated, repeated_before_transposing, tiled])
def test_repeated_heads_are_not_copied(repeat):
    def attend(q, k, v):
        transposed = repeat(k).reshape(12, 3, 16).mT.reshape(2, 6, 16, 3)
        return dp.softmax((q * 0.5) @ (transposed * 0.5)) @ repeat(v)

    steps = primitives(attend, device(random(2, 6, 1, 16)), X, device(random(*X.shape, seed=7)))
    assert steps == ["copy"] * 2 * (repeat is tiled) + ["attention"]


@pytest.mark.parametrize("product", [dp.gemm, dp.fully_connected])
def test_projections_without_a_bias_are_merged(product):
    def attend(x):
        return dp.attention(*(product(x, each).reshape(2, 3, 2, 8).swapaxes(1, 2) for each in MATRICES))

    def gated(x):
        return dp.activation(product(x, MATRICES[0]), "silu") * product(x, MATRICES[1])

    x = device(random(6, 16))
    assert primitives(attend, x) == [product.__name__, "attention"]
    assert primitives(gated, x) == [product.__name__] * 2
