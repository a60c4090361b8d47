"""A whole training step beside PyTorch's, eager and compiled, with channels last and a fused optimizer."""

import copy
import ctypes
import gc
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import dpnp
import torch
import torch.nn.functional as F
from torch import nn

import dpprims as dp
from benchmarks.architectures import IMAGE_MODELS, small_vgg
from benchmarks.harness import Case, Report, Suite
from benchmarks.translation import forward, parameters_of


def _mlp() -> nn.Module:
    hidden = [each for a, b in ((784, 512), (512, 256)) for each in (nn.Linear(a, b), nn.BatchNorm1d(b), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(256, 10))


def _encoder() -> nn.Module:
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, 0.0, "gelu", batch_first=True) for _ in range(4))
    return nn.Sequential(nn.Embedding(1000, 256), *layers, nn.Flatten(), nn.Linear(128 * 256, 10))


SGD, ADAMW = ("SGD", {"lr": 0.01, "momentum": 0.9}), ("AdamW", {"lr": 1e-4, "weight_decay": 0.01})
NETWORKS = {
    "VGG-style CNN, 64x3x32x32": (small_vgg, (64, 3, 32, 32), SGD),
    "ResNet-18, 16x3x128x128": (IMAGE_MODELS["ResNet-18"], (16, 3, 128, 128), SGD),
    "MLP 784-512-256-10, batch 64": (_mlp, (64, 784), SGD),
    "4-layer encoder, 16x128 tokens": (_encoder, (16, 128), ADAMW),
}


def steps(name: str, precision: str = "float32") -> tuple[Callable[[], Any], Callable[[bool], Callable[[], Any]]]:
    """Ours, and what makes PyTorch's."""
    torch.manual_seed(0)
    make, shape, (kind, options) = NETWORKS[name]
    model, labels = make(), torch.randint(10, shape[:1])
    x = torch.randint(1000, shape) if make is _encoder else torch.randn(shape)
    layout = {"memory_format": torch.channels_last} if len(shape) == 4 else {}

    def theirs(compiled: bool) -> Callable[[], Any]:
        own, data = copy.deepcopy(model).to(**layout), x.to(**layout)
        optimizer = getattr(torch.optim, kind)(own.parameters(), fused=True, **options)
        loss_of = (torch.compile if compiled else lambda f: f)(lambda: F.cross_entropy(own(data), labels))

        def step() -> Any:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
                loss = loss_of()
            loss.backward()
            optimizer.step()
            return loss

        return step

    def loss(params: Any, x: Any, labels: Any) -> Any:
        return dp.softmax_loss(forward(model, params, x), labels)

    step = dp.train_step(loss, parameters_of(model), getattr(dp, kind)(**options), precision=precision)
    batch = dpnp.asarray(x.numpy()), dpnp.asarray(labels.numpy())
    return lambda: step(*batch), theirs


def _cases() -> Iterator[Case]:
    for name in NETWORKS:
        ours, theirs = steps(name)
        yield Case(name, ours, {"eager": theirs(False), "compiled": theirs(True)})


def _resident(field: str) -> float:
    return (
        int(next(line for line in Path("/proc/self/status").read_text().splitlines() if field in line).split()[1])
        / 1024
    )


def added_memory(side: str) -> float:
    """In MiB, in a process of its own. A first step builds the kernels, and all else that it took is given back."""
    name = next(iter(NETWORKS))
    if side == "dpprims":
        steps(name)[0]()
    ours, theirs = steps(name)
    step = ours if side == "dpprims" else theirs(False)
    gc.collect()
    dp.release_memory()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    for _ in range(3):
        step()
    return _resident("VmHWM") - before


def _memory() -> Iterator[str]:
    for side in ("dpprims", "PyTorch"):
        code = f"from benchmarks.training import added_memory; print(added_memory({side!r}))"
        yield f"{'the CNN step of ' + side:44}{float(subprocess.check_output([sys.executable, '-c', code])):8.0f} MiB"
    step, sizes = steps("MLP 784-512-256-10, batch 64")[0], []
    for count in (100, 5000):
        for _ in range(count):
            step()
        sizes.append(_resident("VmRSS"))
    yield f"{'5,000 more steps of the MLP':44}{sizes[1] - sizes[0]:8.1f} MiB"


SUITES = [Suite("train_step", _cases, {"PyTorch": ("eager", "compiled")}), Report("memory that training adds", _memory)]
