"""Whole ONNX models beside OpenVINO and ONNX Runtime, from NumPy to NumPy."""

import functools
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import openvino
import torch
from huggingface_hub import hf_hub_download

import dpprims as dp
from benchmarks.architectures import IMAGE_MODELS
from benchmarks.harness import Case, Report, Suite
from benchmarks.onnx_runtime_peer import session_of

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


def _inputs(name: str, batch: int) -> dict[str, Any]:
    generator = np.random.default_rng(0)
    if name == "MiniLM":
        ids = generator.integers(0, 30000, (batch, TOKENS))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return {"x": generator.standard_normal((batch, 3, 224, 224), "float32")}


def _case(name: str, batch: int) -> Case:
    path, inputs = exported(name), _inputs(name, batch)
    net, session, core = dp.load_onnx(path), session_of(path), openvino.Core()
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


def cases(names: Sequence[str] = (*IMAGE_MODELS, "MiniLM")) -> Iterator[Case]:
    for name in names:
        for batch in (8,) if name == "VGG-19" else (1, 8):
            yield _case(name, batch)


_PROCESS = """
import sys, numpy
path, inputs = sys.argv[1], dict(numpy.load(sys.argv[2]))
{}
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""
_OURS = "import dpprims; [y.asnumpy() for y in dpprims.load_onnx(path).run(inputs).values()]"
_THEIRS = 'import openvino; openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(inputs)'
_DRIVER_ALONE = "import dpnp; dpnp.empty(1)"  # which finds the driver through the variable that dpprims has set here


class _Start(NamedTuple):
    seconds: float
    peak_mib: int


def _start(code: str, name: str, folder: str) -> _Start:
    """Run `code` on a model at batch 1 in a new process, whose cache is in `folder`."""
    np.savez(inputs := Path(folder, "inputs.npz"), **_inputs(name, 1))
    command = [sys.executable, "-c", _PROCESS.format(code), exported(name), inputs]
    start = time.perf_counter()
    peak = subprocess.check_output(command, env=os.environ | {"DPPRIMS_CACHE_DIR": folder})
    return _Start(time.perf_counter() - start, int(peak) >> 10)


def _start_up() -> Iterator[str]:
    yield f"{'':16}{'empty cache':>14}{'warm cache':>14}{'OpenVINO':>14}    MiB at the peak, beyond dpnp and the driver"
    for name in (*IMAGE_MODELS, "MiniLM"):
        with tempfile.TemporaryDirectory() as folder:
            empty, warm, theirs, floor = (_start(code, name, folder) for code in (_OURS, _OURS, _THEIRS, _DRIVER_ALONE))
        plan = dp.load_onnx(exported(name)).explain(_inputs(name, 1))
        times = "".join(f"{each.seconds:12.1f} s" for each in (empty, warm, theirs))
        parts = f"packed weights {plan.packed_bytes >> 20}, temporaries {plan.nbytes >> 20}"
        yield f"{name:16}{times}    {warm.peak_mib - floor.peak_mib} ({parts})"


SUITES = [
    Suite("models from ONNX", cases, {"best in float32": ("ORT", "OpenVINO")}),
    Report("start-up, from a new process to its first result", _start_up),
]
