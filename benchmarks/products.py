"""The fully connected layer, whose limit is FMA peak for large batches and bandwidth for small ones."""

import itertools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

import dpprims as dp
from benchmarks.data import PYTORCH, eager_and_compiled, label, pair
from benchmarks.harness import Case, Suite

# Batch, inputs, outputs: layers of VGG, ResNet, BERT and an MLP, and odd ones.
LAYERS = [
    (1, 4096, 4096), (1, 2048, 1000), (8, 4096, 1000), (16, 9216, 4096), (32, 2048, 1000), (64, 784, 512),
    (128, 768, 3072), (256, 3072, 768), (512, 1024, 1024), (1024, 768, 768), (37, 1234, 567), (201, 333, 1111),
]  # fmt: skip


def _case(
    layer: tuple[int, int, int], name: str, ours: Callable[[], object], peers: dict[str, Callable[[], object]]
) -> Case:
    batch, inputs, outputs = layer
    nbytes = 4 * (batch * inputs + inputs * outputs + batch * outputs)
    return Case(label(layer, name), ours, peers, nbytes, 2 * batch * inputs * outputs)


def packed(batch: int, inputs: int, outputs: int) -> Case:
    (x, tx), (weights, tweights), (bias, tbias) = pair(batch, inputs), pair(outputs, inputs), pair(outputs)
    ours, theirs = dp.pack(weights), torch.ops.mkldnn._reorder_linear_weight(tweights, batch)
    peers: dict[str, Callable[[], object]] = {
        "F.linear": lambda: F.linear(tx, tweights, tbias),
        "oneDNN": lambda: torch.ops.mkldnn._linear_pointwise(tx, theirs, tbias, "none", [], ""),
    }
    return _case((batch, inputs, outputs), "", lambda: dp.fully_connected(x, ours, bias), peers)


def unpacked(batch: int, inputs: int, outputs: int) -> Iterator[Case]:
    layer = batch, inputs, outputs
    (x, tx), (weights, tweights), (bias, tbias) = pair(batch, inputs), pair(outputs, inputs), pair(outputs)
    dy, tdy = pair(batch, outputs)
    peers = eager_and_compiled(lambda x, w, b: F.linear(x, w, b), tx, tweights, tbias)
    yield _case(layer, "forward", lambda: dp.fully_connected(x, weights, bias), peers)
    peers = eager_and_compiled(lambda dy, w: dy @ w, tdy, tweights)
    yield _case(layer, "grad_input", lambda: dp.fully_connected_grad_input(dy, weights), peers)
    peers = eager_and_compiled(lambda dy, x: (dy.T @ x, dy.sum(0)), tdy, tx)
    yield _case(layer, "grad_weights", lambda: dp.fully_connected_grad_weights(dy, x, weights, bias), peers)


SUITES = [
    Suite("fully_connected, packed", lambda: itertools.starmap(packed, LAYERS)),
    Suite(
        "fully_connected, unpacked, and its gradients",
        lambda: (c for layer in LAYERS for c in unpacked(*layer)),
        PYTORCH,
    ),
]
