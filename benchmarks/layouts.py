"""Our own time on yxfb, beside our own time on bfyx."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import dpprims as dp
from benchmarks.data import label, pair
from benchmarks.harness import Case, Suite
from benchmarks.memory_bound import MAPS


def _batch_norm(x: Any, dy: Any, gamma: Any, beta: Any) -> Any:
    y, mean, inv_std = dp.batch_norm_train(x, gamma, beta, activation="relu")
    return y, dp.batch_norm_grad(dy, x, mean, inv_std, gamma, beta, activation="relu")


WORK: dict[str, Callable[..., Any]] = {
    "batch_norm": _batch_norm,
    "scale_grad_weights": lambda x, dy, scale, bias: dp.scale_grad_weights(dy, x, scale, bias),
    "scale": lambda x, dy, scale, bias: dp.scale(x, scale, bias, activation="relu"),
    "gelu grad": lambda x, dy, scale, bias: dp.activation_grad(dy, x, "gelu"),
}


def _case(name: str, work: Callable[..., Any], data: list[Any], *others: Any) -> Case:
    turned = [dp.reorder(each, "yxfb") for each in data]
    ours, plain = functools.partial(work, *turned, *others), functools.partial(work, *data, *others)
    return Case(label(data[0].shape, name), ours, {"dpprims on bfyx": plain}, tolerance=5e-3)


def cases() -> Iterator[Case]:
    for name, work in WORK.items():
        for shape in MAPS:
            yield _case(name, work, [pair(*shape)[0], pair(*shape)[0]], pair(shape[1])[0], pair(shape[1])[0])
    for shape, outputs in [((32, 256, 6, 6), 4096), ((128, 64, 4, 4), 512), ((8, 512, 7, 7), 1000)]:
        x, weights = pair(*shape)[0], pair(outputs, *shape[1:])[0]
        yield _case("fully_connected", dp.fully_connected, [x], dp.pack(weights))


SUITES = [Suite("dense yxfb", cases)]
