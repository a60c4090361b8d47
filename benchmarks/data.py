"""The same random data for every side."""

from collections.abc import Callable
from typing import Any

import dpnp
import numpy as np
import torch

import dpprims as dp

_generator = np.random.default_rng(0)


def pair(*shape: int, layout: str | None = None, positive: bool = False, gain: float = 1.0) -> tuple[Any, torch.Tensor]:
    """One array for dpprims and one for PyTorch, in the same layout."""
    host = _generator.standard_normal(shape, dtype="float32") * gain
    host = np.abs(host) + 0.5 if positive else host
    theirs = torch.tensor(host)
    if layout == "byxf":
        theirs = theirs.contiguous(memory_format=torch.channels_last)
    return dp.reorder(dpnp.asarray(host), layout), theirs


def eager_and_compiled(function: Callable[..., Any], *args: Any) -> dict[str, Callable[[], Any]]:
    torch.compiler.reset()  # so that each shape gets code of its own
    compiled = torch.compile(function, dynamic=False)
    return {"eager": lambda: function(*args), "compiled": lambda: compiled(*args)}


def label(shape: tuple[int, ...], *words: str | None) -> str:
    return " ".join(["x".join(map(str, shape)), *filter(None, words)])


PYTORCH = {"PyTorch": ("eager", "compiled")}
