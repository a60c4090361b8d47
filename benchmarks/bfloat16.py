"""`precision="bfloat16"` beside float32 and the peers' own bfloat16, with each side's error.

On a CPU without bfloat16 instructions, OpenVINO's default is float32, and PyTorch's autocast is emulated.
"""

import functools
from collections.abc import Iterator

import numpy as np

import dpprims as dp
from benchmarks import networks, training
from benchmarks.harness import Case, Suite, Work

TOLERANCE = 0.05
DEFAULT = "OpenVINO's default"


def _errors(exact: Work, sides: dict[str, Work]) -> str:
    expected = exact()[0].astype("float64")
    errors = {name: np.linalg.norm(work()[0] - expected) / np.linalg.norm(expected) for name, work in sides.items()}
    return "error against float32: " + "; ".join(f"{name} {error:.1e}" for name, error in errors.items())


def _models(*names: str) -> Iterator[Case]:
    for case in networks.cases(names):
        ours, default = dp.precision("bfloat16")(case.ours), case.peers[DEFAULT]
        accuracy = functools.partial(_errors, case.ours, {"dpprims": ours, DEFAULT: default})
        peers = {"dpprims in float32": case.ours, DEFAULT: default}
        yield Case(case.name, ours, peers, tolerance=TOLERANCE, accuracy=accuracy)


def _steps() -> Iterator[Case]:
    for name in (each for each in training.NETWORKS if not each.startswith("MLP")):
        (ours, theirs), (in_float32, _) = training.steps(name, "bfloat16"), training.steps(name)
        peers = {"dpprims in float32": in_float32, "eager": theirs(False), "compiled": theirs(True)}
        yield Case(name, ours, peers, tolerance=TOLERANCE)


SUITES = [
    Suite("bfloat16 VGG-19 and ResNets", functools.partial(_models, "VGG-19", "ResNet-18", "ResNet-50")),
    Suite("bfloat16 other models", functools.partial(_models, "DenseNet-121", "MobileNetV2", "MiniLM")),
    Suite("bfloat16 training", _steps, {"PyTorch": ("eager", "compiled")}),
]
