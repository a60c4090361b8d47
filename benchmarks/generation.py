"""Generating text: attention to a cache beside PyTorch, and exported decoders beside ONNX Runtime and OpenVINO."""

import functools
import itertools
import math
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import torch
import torch.nn.functional as F
import transformers

import dpprims as dp
from benchmarks.data import pair
from benchmarks.harness import PAUSE_SECONDS, Case, Report, Suite
from benchmarks.limits import reader
from benchmarks.onnx_runtime_peer import session_of

DECODERS = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, WARM_UP_TOKENS, TURN = 500, 8, 25
PROMPT, WARM_UP_PROMPT = 37, 20
Step = Callable[[dict[str, Any]], Sequence[Any]]  # from a decoder's inputs to its logits and caches


def attention() -> Iterator[Case]:
    for batch, heads, key_heads, queries, keys, width in [
        (1, 9, 3, 1, 512, 64), (1, 9, 3, 1, 8192, 64), (1, 12, 12, 1, 1024, 64), (1, 14, 2, 1, 4096, 64),
        (1, 32, 8, 1, 4096, 128), (8, 9, 3, 1, 1000, 64), (1, 9, 3, 4, 2048, 64), (1, 12, 12, 4, 1024, 64),
    ]:  # fmt: skip
        shapes = (batch, heads, queries, width), *[(batch, key_heads, keys, width)] * 2
        ours, theirs = zip(*(pair(*shape) for shape in shapes), strict=True)
        yield Case(
            f"{batch}x{heads}x{queries}x{width} on {key_heads}x{keys} keys",
            functools.partial(dp.attention, *ours),
            {"PyTorch": functools.partial(F.scaled_dot_product_attention, *theirs, enable_gqa=True)},
            nbytes=2 * theirs[1].nbytes,
            flops=4 * math.prod(shapes[0]) * keys,
        )


class _WithPast(torch.nn.Module):
    """A decoder whose cache is a flat list of tensors, as ONNX needs."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Any, mask: Any, positions: Any, past: list[Any]) -> tuple[Any, ...]:
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        result = self.model(input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return result.logits, *(each for layer in result.past_key_values.layers for each in (layer.keys, layer.values))


def _export(model: Any, path: Path) -> dict[str, Any]:
    """Write the decoder to `path`, and return its empty cache by the names of its inputs."""
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = config.hidden_size // config.num_attention_heads
    names = [f"past.{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in ("key", "value")]
    axes = {"ids": {1: "length"}, "mask": {1: "total"}, "positions": {1: "length"}} | {n: {2: "past"} for n in names}
    ones, past = torch.ones(1, 8, dtype=torch.int64), [torch.zeros(1, heads, 5, width) for _ in names]
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _WithPast(model).eval(),
            (ones[:, :3], ones, torch.arange(5, 8)[None], past),
            path,
            dynamo=False,
            input_names=list(axes),
            output_names=["logits", *(name.replace("past", "present") for name in names)],
            dynamic_axes=axes,
        )
    return dict.fromkeys(names, np.zeros((1, heads, 0, width), "float32"))


def _generate(step: Step, past: dict[str, Any], prompt: int) -> Iterator[int]:
    """Yield the greedy tokens that follow a prompt."""
    ids, total = np.arange(100, 100 + prompt)[None], 0
    while True:
        positions, total = np.arange(total, total + ids.size)[None], total + ids.size
        logits, *present = step({"ids": ids, "mask": np.ones((1, total), "int64"), "positions": positions, **past})
        past = dict(zip(past, present, strict=True))
        ids = (logits if isinstance(logits, np.ndarray) else logits.asnumpy())[:, -1:].argmax(-1)
        yield ids.item()


def _steps(path: Path) -> dict[str, Step]:
    net, session = dp.load_onnx(path), session_of(path)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    model = openvino.Core().compile_model(path, "CPU", settings)
    requests = itertools.cycle([model.create_infer_request() for _ in range(2)])  # each holds the other's past
    return {
        "dpprims": lambda inputs: list(net.run(inputs).values()),
        "ONNX Runtime": lambda inputs: session.run(None, inputs),
        "OpenVINO": lambda inputs: next(requests).infer(inputs, share_inputs=True, share_outputs=True).to_tuple(),
    }


def decoders() -> Iterator[str]:
    for name in DECODERS:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        with tempfile.TemporaryDirectory() as folder:
            past = _export(model, path := Path(folder, "decoder.onnx"))
            steps = _steps(path)
        # A token reads the matrices, of which a table of positions is not one, and on average half of the cache.
        nbytes = sum(each.nbytes for key, each in model.named_parameters() if "wpe" not in key)
        nbytes += sum(4 * each.shape[1] * each.shape[3] for each in past.values()) * (PROMPT + TOKENS // 2)
        for step in steps.values():
            list(itertools.islice(_generate(step, past, WARM_UP_PROMPT), WARM_UP_TOKENS))
        answers = {side: _generate(step, past, PROMPT) for side, step in steps.items()}
        seconds, read, bandwidths = dict.fromkeys(steps, 0.0), reader(nbytes), []
        for _ in range(TOKENS // TURN):  # the bandwidth changes from minute to minute, so the sides take turns
            tokens = {}
            for side, answer in answers.items():
                time.sleep(PAUSE_SECONDS)
                bandwidths += [read()] if side == "dpprims" else []
                start = time.perf_counter()
                tokens[side] = list(itertools.islice(answer, TURN))
                seconds[side] += (time.perf_counter() - start) / TOKENS
            if tokens["dpprims"] != tokens["ONNX Runtime"]:
                raise AssertionError(f"{name}: the greedy tokens differ")
        ours, bandwidth = seconds.pop("dpprims"), statistics.harmonic_mean(bandwidths)
        ratios = "".join(f"  {theirs / ours:5.2f}x {side}" for side, theirs in seconds.items())
        share = f"{nbytes / ours / bandwidth:.0%} of {bandwidth / 1e9:.1f} GB/s"
        yield f"{name:40}{1e3 * ours:7.2f} ms a token, with the prompt{ratios}  {share}"


SUITES: list[Suite | Report] = [
    Suite("decoding: attention to a cache", attention),
    Report(f"decoding: {TOKENS} tokens from ONNX with past", decoders),
]
