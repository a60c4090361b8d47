"""How everything is timed and reported: one run, the same threads, alternating blocks, medians, results checked."""

import math
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import dpnp
import numpy as np
import torch

import dpprims as dp
from benchmarks.limits import Limits

ROUNDS = 3
BLOCK_SECONDS = 0.03
PAUSE_SECONDS = 0.03  # a library's threads spin after a call, and would steal the next one's cores
Work = Callable[[], Any]


@dataclass
class Case:
    """Each side returns its results, in one order. `nbytes` must be moved and `flops` done by any method."""

    name: str
    ours: Work
    peers: dict[str, Work]
    nbytes: int = 0
    flops: int = 0
    reference: Work | None = None  # for the check, if not the first peer
    tolerance: float = 2e-5
    accuracy: Callable[[], str] | None = None  # measures what is printed under the times


@dataclass
class Suite:
    name: str
    cases: Callable[[], Iterable[Case]]
    rivals: dict[str, tuple[str, ...]] = field(default_factory=dict)  # columns that are the best of several peers


@dataclass
class Report:
    """For figures that are not ratios of times."""

    name: str
    lines: Callable[[], Iterable[str]]


def _median_seconds(work: Work, finish: Work) -> float:
    """Each call is waited for, so nothing of one overlaps the next."""
    times, deadline = [], time.perf_counter() + BLOCK_SECONDS
    while len(times) < 4 or time.perf_counter() < deadline:
        start = time.perf_counter()
        work()
        finish()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def best_seconds(sides: dict[str, Work]) -> dict[str, float]:
    """About one short timing in ten reads half speed for any library, so each side keeps its best median."""
    best = dict.fromkeys(sides, math.inf)
    for _ in range(ROUNDS):
        for name, work in sides.items():
            time.sleep(PAUSE_SECONDS)
            on_device = name.startswith(("dpprims", "dpnp"))
            best[name] = min(best[name], _median_seconds(work, dp.synchronize if on_device else lambda: None))
    return best


def _arrays(results: Any) -> list[np.ndarray[Any, Any]]:
    if isinstance(results, tuple | list):
        return [array for result in results for array in _arrays(result)]
    if isinstance(results, torch.Tensor):
        return [results.detach().to_dense().numpy().copy()]
    return [results.asnumpy() if isinstance(results, dpnp.ndarray) else results]


def check(case: Case) -> None:
    got = _arrays(case.ours())
    expected = _arrays((case.reference or next(iter(case.peers.values())))())
    for ours, theirs in zip(got, expected, strict=True):
        error = np.linalg.norm(ours.ravel() - theirs.ravel().astype("f8")) / np.linalg.norm(theirs.ravel().astype("f8"))
        if not error <= case.tolerance:
            raise AssertionError(f"{case.name}: relative error {error:.1e}")


def run(suite: Suite | Report, limits: Limits, only: str) -> None:
    """Prints each peer's time over ours, so more than 1 is a win."""
    print(f"\n{suite.name}", flush=True)
    if isinstance(suite, Report):
        print(*(f"  {line}" for line in suite.lines()), sep="\n")
        return
    columns: dict[str, list[float]] = {}
    for case in suite.cases():
        if only not in case.name:
            continue
        check(case)
        seconds = best_seconds({"dpprims": case.ours, **case.peers})
        ours = seconds.pop("dpprims")
        seconds |= {name: min(seconds[peer] for peer in peers) for name, peers in suite.rivals.items()}
        ratios = {name: theirs / ours for name, theirs in seconds.items()}
        if case.nbytes or case.flops:
            ratios["of limit"] = limits.seconds(case.nbytes, case.flops) / ours
        for name, ratio in ratios.items():
            columns.setdefault(name, []).append(ratio)
        print(f"  {case.name:44}{1e6 * ours:10.1f} us{_row(ratios)}", flush=True)
        if case.accuracy:
            print(f"    {case.accuracy()}", flush=True)
    for label, summary in (("geometric mean", statistics.geometric_mean), ("worst", min)):
        print(f"  {label:57}{_row({name: summary(ratios) for name, ratios in columns.items()})}")


def _row(ratios: dict[str, float]) -> str:
    return "".join(f"  {r:4.0%} {name}" if name == "of limit" else f"  {r:5.2f}x {name}" for name, r in ratios.items())
