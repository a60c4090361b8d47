"""Small networks, each written once over either library."""

import functools
from types import SimpleNamespace

import numpy as np
import optree
import torch
import torch.nn.functional as F

import dpprims as dp
from tests.support import device, random


def _our_norm(x, p, training):
    if not training:
        return dp.batch_norm(x, p["mean"], p["var"], p["gamma"], p["beta"])
    return dp.batch_norm_train(x, p["gamma"], p["beta"], running_mean=p["mean"], running_var=p["var"]).y


OURS = SimpleNamespace(
    linear=dp.fully_connected,
    convolution=functools.partial(dp.convolution, padding=1),
    norm=_our_norm,
    relu=lambda x: dp.activation(x, "relu"),
    gelu=lambda x: dp.activation(x, "gelu"),
    pool=lambda x: dp.pooling(x, "max", 2),
    layer_norm=dp.layer_norm,
    attention=dp.attention,
    embed=dp.embed,
)
THEIRS = SimpleNamespace(
    linear=F.linear,
    convolution=functools.partial(F.conv2d, padding=1),
    norm=lambda x, p, training: F.batch_norm(x, p["mean"], p["var"], p["gamma"], p["beta"], training),
    relu=F.relu,
    gelu=F.gelu,
    pool=lambda x: F.max_pool2d(x, 2),
    layer_norm=lambda x, gamma, beta: F.layer_norm(x, gamma.shape, gamma, beta),
    attention=F.scaled_dot_product_attention,
    embed=F.embedding,
)


def weights(*shape, seed=0):
    return random(*shape, seed=seed) / np.float32(np.prod(shape[1:]) ** 0.5)


def norm(size):
    return {name: np.full(size, value, "f4") for name, value in {"gamma": 1, "beta": 0, "mean": 0, "var": 1}.items()}


def mlp(lib, p, x, training=True):
    return lib.linear(lib.relu(lib.norm(lib.linear(x, p["hidden"]), p["norm"], training)), *p["head"])


def residual_cnn(lib, p, x, training=True):
    x = lib.pool(lib.relu(lib.norm(lib.convolution(x, p["stem"]), p["norms"][0], training)))
    x = lib.relu(lib.norm(lib.convolution(x, p["block"]), p["norms"][1], training) + x)
    return lib.linear(x.mean((2, 3)), *p["head"])


def transformer(lib, p, tokens, training=True):
    x = lib.embed(tokens, p["table"]) + p["places"]
    heads = (lib.layer_norm(x, *p["norm"]) @ p["qkv"]).reshape(len(x), 6, 6, 8).swapaxes(1, 2)
    x = x + lib.attention(heads[:, :2], heads[:, 2:4], heads[:, 4:]).swapaxes(1, 2).reshape(x.shape)
    x = x + lib.gelu(x @ p["mix"] + p["bias"]) @ p["mix"].T
    return lib.linear(x.mean(1), *p["head"])


HEAD = [weights(4, 16), np.zeros(4, "f4")]
NETWORKS = {
    mlp: ({"hidden": weights(16, 20), "norm": norm(16), "head": HEAD}, lambda seed: random(12, 20, seed=seed)),
    residual_cnn: (
        {"stem": weights(16, 3, 3, 3), "block": weights(16, 16, 3, 3), "norms": [norm(16), norm(16)], "head": HEAD},
        lambda seed: random(12, 3, 8, 8, seed=seed),
    ),
    transformer: (
        {
            "table": random(9, 16),
            "places": weights(6, 16),
            "norm": [np.ones(16, "f4"), np.zeros(16, "f4")],
            "qkv": weights(48, 16).T.copy(),
            "mix": weights(16, 16),
            "bias": np.zeros(16, "f4"),
            "head": HEAD,
        },
        lambda seed: np.random.default_rng(seed).integers(0, 9, (12, 6)),
    ),
}


def batch(network, step):
    return NETWORKS[network][1](step % 3), (np.arange(12) + step % 3) % 4


def our_parameters(network):
    return optree.tree_map(device, NETWORKS[network][0])


def their_parameters(network):
    return optree.tree_map_with_path(
        lambda path, x: torch.tensor(x, dtype=torch.float64, requires_grad=path[-1] not in ("mean", "var")),
        NETWORKS[network][0],
    )


def our_loss(network):
    return lambda p, x, labels: dp.softmax_loss(network(OURS, p, x), labels)
