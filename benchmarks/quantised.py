"""8-bit ONNX models beside ONNX Runtime and OpenVINO, with each side's agreement with the float32 model."""

import functools
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import torch
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from safetensors.torch import load_file
from sklearn.datasets import load_sample_images
from tokenizers import Tokenizer

import dpprims as dp
from benchmarks.architectures import IMAGE_MODELS
from benchmarks.harness import Case, Suite
from benchmarks.networks import TOKENS, export, exported
from benchmarks.onnx_runtime_peer import session_of

Inputs = dict[str, np.ndarray[Any, Any]]
Model = Callable[[Inputs], np.ndarray[Any, Any]]

PRETRAINED = {"ResNet-18": "timm/resnet18.a1_in1k", "ResNet-50": "timm/resnet50.a1_in1k"}
MINILM = "Xenova/all-MiniLM-L6-v2"
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])  # of ImageNet's pixels
CALIBRATION_IMAGES, TEST_INPUTS = 4, 32
TOLERANCE = 0.2  # a value near a tie rounds either way, and each later layer spreads that as quantisation noise
_folder = tempfile.TemporaryDirectory()


def _crops(count: int, seed: int) -> Inputs:
    """Random parts of scikit-learn's two photographs."""
    photographs, generator, crops = load_sample_images().images, np.random.default_rng(seed), []
    for number in range(count):
        photograph = photographs[number % len(photographs)]
        top, left = (generator.integers(size - 224) for size in photograph.shape[:2])
        crops.append(photograph[top : top + 224, left : left + 224])
    return {"x": np.ascontiguousarray(((np.float32(crops) / 255 - MEAN) / DEVIATION).transpose(0, 3, 1, 2))}


def _passages(count: int) -> Inputs:
    """Consecutive pieces of this project's manual."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_truncation()
    text = " ".join(path.read_text() for path in sorted(Path(__file__).parents[1].glob("docs/*.md")))
    first, *words, last = tokenizer.encode(text).ids
    bodies = np.int64(words[: count * (TOKENS - 2)]).reshape(count, -1)
    ids = np.pad(bodies, ((0, 0), (1, 1)), constant_values=(first, last))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def _batches(inputs: Inputs, batch: int) -> list[Inputs]:
    count = len(next(iter(inputs.values())))
    return [{name: x[start : start + batch] for name, x in inputs.items()} for start in range(0, count, batch)]


def _pretrained(name: str) -> torch.nn.Module:
    """The architecture with timm's weights, whose layers are matched in order of execution."""
    model, weights = IMAGE_MODELS[name](), load_file(hf_hub_download(PRETRAINED[name], "model.safetensors"))

    def position(layer: str) -> tuple[Any, ...]:
        return layer == "fc", re.findall(r"layer\d\.\d", layer), "downsample" in layer, layer[-1], "bn" in layer

    theirs = sorted({key.rpartition(".")[0] for key in weights}, key=position)
    ours = [layer for layer in model.modules() if hasattr(layer, "weight")]
    for layer, prefix in zip(ours, theirs, strict=True):
        layer.load_state_dict({key: weights[f"{prefix}.{key}"] for key in layer.state_dict()})
    return model


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self) -> None:
        self._batches = iter(_batches(_crops(CALIBRATION_IMAGES, seed=0), 1))

    def get_next(self) -> Inputs | None:
        return next(self._batches, None)


@functools.cache
def _files(name: str) -> tuple[str, str]:
    """The float32 model and the quantised one. Image models have uint8 activations and int8 weights per channel."""
    if name == "MiniLM":
        return exported(name), hf_hub_download(MINILM, "onnx/model_quantized.onnx")
    source = export(_pretrained(name), f"pretrained {name}") if name in PRETRAINED else exported(name)
    path = str(Path(_folder.name, f"{name}.onnx"))
    quantization.quantize_static(
        source, path, _Calibration(), per_channel=True, activation_type=quantization.QuantType.QUInt8
    )
    return source, path


def _onnx_runtime(path: str, optimised: bool = True) -> Model:
    session = session_of(path, optimised)
    return lambda inputs: session.run(None, inputs)[0]


def _openvino(path: str, example: Inputs) -> Model:
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({key: list(array.shape) for key, array in example.items()})
    request = core.compile_model(model, "CPU").create_infer_request()
    return lambda inputs: request.infer(inputs)[0]


def _answers(model: Model, batches: Sequence[Inputs]) -> np.ndarray[Any, Any]:
    """One vector for each input: its logits, or the mean of its tokens' embeddings."""
    y = np.concatenate(list(map(model, batches)))
    return y.mean(1) if y.ndim == 3 else y


def _accuracy(name: str, sides: dict[str, Model], batches: Sequence[Inputs]) -> str:
    exact, phrases = _answers(_onnx_runtime(_files(name)[0]), batches), []
    for side, model in sides.items():
        y = _answers(model, batches)
        cosines = (y * exact).sum(1) / np.linalg.norm(y, axis=1) / np.linalg.norm(exact, axis=1)
        top = f", top-1 {(y.argmax(1) == exact.argmax(1)).sum()}/{len(y)}" if name in PRETRAINED else ""
        phrases.append(f"{side} cosine {cosines.mean():.4f}{top}")
    weights = "" if name in (*PRETRAINED, "MiniLM") else " (random weights)"
    return f"agreement with float32{weights}: {'; '.join(phrases)}"


def _case(name: str, batch: int) -> Case:
    _, path = _files(name)
    count = batch if name == "VGG-19" else TEST_INPUTS
    batches = _batches(_passages(count) if name == "MiniLM" else _crops(count, seed=1), batch)
    net, example = dp.load_onnx(path), batches[0]
    peers = {"ORT": _onnx_runtime(path), "OpenVINO": _openvino(path, example)}

    def ours(inputs: Inputs) -> Any:
        return net(**inputs).asnumpy()

    return Case(
        f"{name}, batch {batch}",
        lambda: ours(example),
        {peer: functools.partial(model, example) for peer, model in peers.items()},
        reference=lambda: _onnx_runtime(path, optimised=False)(example),
        tolerance=TOLERANCE,
        accuracy=lambda: _accuracy(name, {"dpprims": ours, **peers}, batches),
    )


def _cases(*names: str) -> Iterator[Case]:
    for name in names:
        for batch in (8,) if name == "VGG-19" else (1, 8):
            yield _case(name, batch)


SUITES = [
    Suite(title, functools.partial(_cases, *names), {"the faster": ("ORT", "OpenVINO")})
    for title, names in (
        ("static int8 ResNets", PRETRAINED),
        ("static int8 VGG-19", ["VGG-19"]),
        ("dynamic int8 MiniLM", ["MiniLM"]),
    )
]
