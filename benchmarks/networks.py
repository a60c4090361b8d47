"""Whole ONNX models beside OpenVINO and ONNX Runtime, from NumPy to NumPy."""

import functools
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import openvino
import torch
from huggingface_hub import hf_hub_download

import dpprims as dp
from benchmarks.architectures import IMAGE_MODELS
from benchmarks.harness import Case, Report, Suite

TOKENS = 128
_folder = tempfile.TemporaryDirectory()


def export(model: torch.nn.Module, name: str) -> str:
    """The path of an image model's ONNX file."""
    path = str(Path(_folder.name, f"{name}.onnx"))
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
        torch.onnx.export(model.eval(), (torch.zeros(1, 3, 224, 224),), path, dynamo=False, **options)
    return path


@functools.cache
def exported(name: str) -> str:
    if name == "MiniLM":
        return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model = IMAGE_MODELS[name]()
    with torch.no_grad():
        for _ in range(0 if name == "VGG-19" else 20):  # running statistics, to keep each layer's output in range
            model(torch.randn(2, 3, 64, 64))
    return export(model, name)


def _case(name: str, batch: int) -> Case:
    path, generator = exported(name), np.random.default_rng(0)
    net, options = dp.load_onnx(path), onnxruntime.SessionOptions()
    if name == "MiniLM":
        ids = generator.integers(0, 30000, (batch, TOKENS))
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    else:
        inputs = {"x": generator.standard_normal((batch, 3, 224, 224), "float32")}
    options.intra_op_num_threads = torch.get_num_threads()
    session, core = onnxruntime.InferenceSession(path, options), openvino.Core()
    model = core.read_model(path)
    model.reshape({key: list(array.shape) for key, array in inputs.items()})

    def request(**config: Any) -> Any:
        return functools.partial(core.compile_model(model, "CPU", config).create_infer_request().infer, inputs)

    peers = {
        "ORT": lambda: session.run(None, inputs),
        "OpenVINO": request(INFERENCE_PRECISION_HINT="f32"),
        "OpenVINO's default": request(),
    }
    return Case(
        f"{name}, batch {batch}", lambda: [y.asnumpy() for y in net.run(inputs).values()], peers, tolerance=1e-4
    )


def _cases() -> Iterator[Case]:
    for name in (*IMAGE_MODELS, "MiniLM"):
        for batch in (8,) if name == "VGG-19" else (1, 8):
            yield _case(name, batch)


_PROCESS = """
import sys, numpy
x = numpy.zeros((1, 3, 224, 224), "float32")
{}
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""
_OURS = "import dpprims; dpprims.load_onnx(sys.argv[1])(x).asnumpy()"
_THEIRS = 'import openvino; openvino.compile_model(sys.argv[1], "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x)'


def _start_up() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as cache:
        for label, code in (("empty cache", _OURS), ("warm cache", _OURS), ("OpenVINO", _THEIRS)):
            command = [sys.executable, "-c", _PROCESS.format(code), exported("ResNet-50")]
            start = time.perf_counter()
            peak = subprocess.check_output(command, env=os.environ | {"DPPRIMS_CACHE_DIR": cache})
            yield f"{label:44}{time.perf_counter() - start:6.1f} s  {int(peak) >> 10:5} MiB at the peak"


SUITES = [
    Suite("models from ONNX", _cases, {"best in float32": ("ORT", "OpenVINO")}),
    Report("start-up of ResNet-50, from a new process to its first result", _start_up),
]
