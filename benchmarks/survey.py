"""Looks for the slowest places: every function on problems that nothing was tuned to, with the worst ratios first."""

import argparse
import contextlib
import io
import random
import re
import statistics
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import dpnp
import numpy as np
import torch

import dpprims as dp
from benchmarks.draws import PROBLEMS, Problem
from benchmarks.harness import Case, Work, best_seconds, check
from dpprims import cli
from dpprims.selector.tensor import LAYOUTS

WAYS = ("eager", "eager", "compile", "train_step", "train_step", "ONNX", "command")
FORMS = ("bfyx", "bfyx", "byxf", "byxf", "yxfb", "fyxb", "strided")
SIZES = (1 << 16, 1 << 20, 1 << 22)  # elements
NOTICEABLE = 200e-6  # seconds; below this the launch decides


@dataclass
class Finding:
    name: str
    ours: float
    theirs: float
    over_float32: float | None
    on_ref: bool

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    def __str__(self) -> str:
        half = f", {self.over_float32:.2f} of float32's time" if self.over_float32 else ""
        return f"{self.ratio:5.2f}x {1e6 * self.theirs:8.0f} us  {self.name}{half}{', ON REF' * self.on_ref}"


def _in_form(host: np.ndarray[Any, Any], form: str, convert: Any) -> Any:
    """The same strides on either side."""
    if form == "strided":
        return convert(np.pad(host, [(0, 0)] * (host.ndim - 1) + [(1, 2)]))[..., 1:-2]
    order = LAYOUTS[form] if host.ndim == 4 else (1, 0) if host.ndim == 2 and form == "fyxb" else range(host.ndim)
    dense, back = convert(np.ascontiguousarray(host.transpose(order))), np.argsort(order).tolist()
    return dense.permute(back) if isinstance(dense, torch.Tensor) else dense.transpose(back)


def _arrays(problem: Problem, form: str, dtype: str, convert: Any) -> list[Any]:
    generator = np.random.default_rng(0)
    hosts = [generator.standard_normal(shape, "float32").astype("float16").astype(dtype) for shape in problem.shapes]
    if problem.indices:
        hosts[-1] = generator.integers(problem.indices, size=problem.shapes[-1])
    return [_in_form(host, form if host.shape == hosts[0].shape else "bfyx", convert) for host in hosts]


def _exported(problem: Problem, tensors: list[torch.Tensor], folder: str) -> str:
    module, path = torch.nn.Module(), str(Path(folder, "model.onnx"))
    module.forward = lambda *inputs: problem.theirs(*inputs)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, tuple(tensors), path, dynamo=False)
    return path


def _our_step(problem: Problem, arrays: list[Any], dy: Any) -> Work:
    count = len(arrays) - bool(problem.indices)
    step = dp.train_step(lambda params: (problem.ours(*params, *arrays[count:]) * dy).sum(), arrays[:count], dp.SGD(0))
    return step


def _their_step(problem: Problem, tensors: list[torch.Tensor], dy: torch.Tensor) -> Work:
    optimizer = torch.optim.SGD([each.requires_grad_() for each in tensors if each.is_floating_point()], 0)

    def step() -> Any:
        optimizer.zero_grad()
        (problem.theirs(*tensors) * dy).sum().backward()
        optimizer.step()

    return step


def _sides(problem: Problem, way: str, form: str, dtype: str, folder: str) -> tuple[Work, Work]:
    arrays, tensors = (_arrays(problem, form, dtype, convert) for convert in (dpnp.asarray, torch.tensor))
    if way == "train_step":
        return _our_step(problem, arrays, dpnp.ones_like(problem.ours(*arrays))), _their_step(
            problem, tensors, torch.ones_like(problem.theirs(*tensors))
        )
    function = {"eager": problem.ours, "compile": dp.compile(problem.ours)}.get(way) or dp.load_onnx(
        _exported(problem, tensors, folder)
    )
    return lambda: function(*arrays), lambda: problem.theirs(*tensors)


def _latency_by_command(folder: str) -> float:
    """From NumPy to NumPy."""
    arguments = ["dpprims", "bench", str(Path(folder, "model.onnx")), "--seconds", "0.1"]
    with mock.patch.object(sys, "argv", arguments), contextlib.redirect_stdout(io.StringIO()) as said:
        cli.main()
    return float(re.findall(r"latency +([\d.]+)", said.getvalue())[0]) / 1e3


def examine(function: str, seed: int, gain: int) -> Finding:
    draw = random.Random(f"{function} {seed}")
    way, form, dtype = draw.choice(WAYS), draw.choice(FORMS), draw.choice(("float32", "float32", "float16"))
    problem = PROBLEMS[function](draw, draw.choice(SIZES) * gain)
    if (way == "train_step" and not problem.differentiable) or (
        way in ("ONNX", "command") and function in NOT_EXPORTED
    ):
        way = "compile"
    form = "bfyx" if way == "command" else form
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = _sides(problem, way, form, dtype, folder)
        sides = {"dpprims": ours, "PyTorch": theirs}
        if dtype == "float16":
            sides["dpprims in float32"], exact = _sides(problem, way, form, "float32", tempfile.mkdtemp(dir=folder))
        if way != "train_step":
            check(
                Case(
                    function,
                    ours,
                    {"PyTorch": exact if dtype == "float16" else theirs},
                    tolerance=2e-3 if dtype == "float16" else 2e-5,
                )
            )
        with dp.profile() as profile:
            ours()
        seconds = best_seconds(sides)
        half = seconds["dpprims"] / seconds["dpprims in float32"] if dtype == "float16" else None
        mine = _latency_by_command(folder) if way == "command" else seconds["dpprims"]
    shapes = " ".join("x".join(map(str, shape)) for shape in dict.fromkeys(problem.shapes[:2]))
    name = " ".join(filter(None, [f"{function}:{seed}", problem.detail, shapes, form, dtype, way]))
    return Finding(name, mine, seconds["PyTorch"], half, any(record.kernel == "ref" for record in profile.records))


NOT_EXPORTED = ("dropout", "batch_norm_train", "lrn", "reorder")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.survey", description=__doc__)
    parser.add_argument("only", nargs="*", help="functions, or FUNCTION:SEED for one problem again")
    parser.add_argument("--seed", type=int, default=0, help="the first")
    parser.add_argument("--draws", type=int, default=6, help="for each function")
    parser.add_argument("--gain", type=int, default=1, help="multiplies every size")
    options = parser.parse_args()
    torch.set_num_threads(dpnp.empty(0).sycl_device.max_compute_units)
    wanted = [each.partition(":") for each in options.only or PROBLEMS]
    seeds = range(options.seed, options.seed + options.draws)
    jobs = [(name, each) for name, _, seed in wanted for each in ([int(seed)] if seed else seeds)]
    findings = []
    for job in jobs:
        findings.append(examine(*job, options.gain))
        print(findings[-1], file=sys.stderr)
    findings.sort(key=lambda each: each.ratio)
    for title, part in (
        ("over", [f for f in findings if f.theirs > NOTICEABLE]),
        ("under", [f for f in findings if f.theirs <= NOTICEABLE]),
    ):
        if ratios := [each.ratio for each in part]:
            summary = f"geometric mean {statistics.geometric_mean(ratios):.2f}x, "
            summary += f"{sum(ratio < 0.8 for ratio in ratios)} of {len(ratios)} below 0.8x"
            print(f"\nPyTorch's time over ours, where it takes {title} 200 us: {summary}", *part, sep="\n")
    halves = [each.over_float32 for each in findings if each.over_float32]
    print(f"\nfloat16 takes over 1.1 of float32's time in {sum(each > 1.1 for each in halves)} of {len(halves)}")
