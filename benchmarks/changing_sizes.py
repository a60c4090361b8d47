"""Calls whose shapes are all new, beside the repeats of those same calls and beside the peers."""

import logging
import random
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import dpnp
import numpy as np
import openvino
import torch
from torch import nn

import dpprims as dp
from benchmarks.architectures import IMAGE_MODELS, unet
from benchmarks.harness import PAUSE_SECONDS, Report
from benchmarks.networks import exported
from benchmarks.onnx_runtime_peer import session_of
from benchmarks.translation import forward, parameters_of

BLOCK = 25  # requests that one side serves before the next takes its turn
Serve = Callable[[Any], Any]


def peers_of(path: str) -> dict[str, Serve]:
    """Both take any shape, and compute in float32."""
    session = session_of(path)
    request = openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).create_infer_request()
    return {"ORT": lambda inputs: session.run(None, inputs), "OpenVINO": request.infer}


def _seconds(serve: Serve, request: Any) -> float:
    start = time.perf_counter()
    serve(request)
    return time.perf_counter() - start


def _take_turn(serve: Serve, earlier_request: Any) -> None:
    """Let the last side's threads stop spinning, and bring this side's weights back into the cache."""
    time.sleep(PAUSE_SECONDS)
    serve(earlier_request)


class _CompileCounter(logging.Handler):
    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.count += record.msg.startswith("compiled")


def _compare(name: str, ours: Serve, peers: dict[str, Serve], requests: Sequence[Any], warm_ups: int) -> str:
    """After the warm-up, each request is timed when its shape is new, and twice more, which shows the noise."""
    for serve in (ours, *peers.values()):
        for request in requests[:warm_ups]:
            serve(request)
    log, counter = logging.getLogger("dpprims"), _CompileCounter()
    log.setLevel(logging.INFO)
    log.addHandler(counter)
    times, totals = [], dict.fromkeys(peers, 0.0)
    for start in range(warm_ups, len(requests), BLOCK):
        block = requests[start : start + BLOCK]
        _take_turn(ours, requests[start - 1])
        times += [[_seconds(ours, each) for _ in range(3)] for each in block]
        for peer, serve in peers.items():
            _take_turn(serve, requests[start - 1])
            totals[peer] += sum(_seconds(serve, each) for each in block)
    log.removeHandler(counter)
    new, repeated, _ = np.sum(times, 0)
    (median, _), (extra, noise) = np.percentile(-1e3 * np.diff(times), (50, 95), axis=0)
    ratios = "".join(f"  {total / new:5.2f}x {peer}" for peer, total in totals.items())
    return (
        f"{name:28}{new:7.2f} s, {new / repeated:.3f} of its repeats; {median:.2f} ms more at the median, "
        f"{extra:.2f} at 95% (between repeats {noise:.2f}); {counter.count} kernels compiled{ratios}"
    )


def _network(name: str, path: str, requests: Sequence[Any], warm_ups: int) -> str:
    net = dp.load_onnx(path)
    return _compare(name, lambda x: [y.asnumpy() for y in net.run(x).values()], peers_of(path), requests, warm_ups)


def _texts() -> str:
    shapes = random.Random(0).sample([(batch, length) for batch in range(1, 5) for length in range(5, 130)], 330)
    batches = (np.random.default_rng(0).integers(0, 30000, shape) for shape in shapes)
    requests = [{"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": 0 * x} for x in batches]
    return _network("MiniLM, 300 requests", exported("MiniLM"), requests, warm_ups=30)


def _images(name: str, model: nn.Module, sides: range) -> str:
    shapes = random.Random(0).sample([(1, 3, height, width) for height in sides for width in sides], 55)
    requests = [{"x": np.random.default_rng(0).standard_normal(shape, "float32")} for shape in shapes]
    with tempfile.TemporaryDirectory() as folder, torch.no_grad(), warnings.catch_warnings(action="ignore"):
        path, axes = str(Path(folder, "model.onnx")), {"x": {2: "height", 3: "width"}}
        torch.onnx.export(
            model.eval(), (torch.zeros(shapes[0]),), path, dynamo=False, input_names=["x"], dynamic_axes=axes
        )
        return _network(f"{name}, 50 images", path, requests, warm_ups=5)


def _training() -> str:
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, 0.0, "gelu", batch_first=True) for _ in range(4))
    model = nn.Sequential(nn.Embedding(1000, 256), *layers, nn.Linear(256, 1000))

    def loss(params: Any, tokens: Any) -> Any:
        return dp.softmax_loss(forward(model, params, tokens[:, :-1]).reshape(-1, 1000), tokens[:, 1:].reshape(-1))

    step, lengths = (
        dp.train_step(loss, parameters_of(model), dp.AdamW(1e-4)),
        random.Random(0).sample(range(16, 129), 55),
    )
    batches = [dpnp.asarray(np.random.default_rng(0).integers(0, 1000, (8, length))) for length in lengths]
    return _compare("encoder training, 50 steps", lambda tokens: step(tokens).asnumpy(), {}, batches, warm_ups=5)


def _lines() -> Iterator[str]:
    yield _texts()
    yield _images("ResNet-18", IMAGE_MODELS["ResNet-18"](), range(128, 385))
    yield _images("U-Net", unet(), range(64, 257, 16))
    yield _training()


SUITES = [Report("changing shapes", _lines)]
