"""A plan: launches over numbered slots. It holds no queue, array or pointer; those are bound at each run."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from dpprims.selector.tensor import Tensor


class Constants:
    """JIT constants: a kernel argument whose attributes are compiled in, and so are part of the cache key."""

    def __init__(self, **values: Hashable) -> None:
        self.__dict__.update(values)
        self._text = f"Constants({values})"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constants) and self._text == other._text


@dataclass(frozen=True)
class LocalMemory:
    """A kernel argument: float32 values shared by each work-group."""

    count: int


@dataclass(frozen=True)
class Dispatch:
    """`groups` work-groups of `group_size` items. Counting groups means that no driver rounds the range up."""

    groups: int
    group_size: int = 1
    on_cores: bool = False  # each item is one of a CPU's cores, and the kernel knows nothing of groups


@dataclass(frozen=True)
class Launch:
    """Arguments are `Tensor`, `Number`, `LocalMemory`, `Constants`, run-time integers, and tuples of those."""

    variant: str
    kernel: Callable[..., None]
    arguments: tuple[Any, ...]
    dispatch: Dispatch


@dataclass(frozen=True)
class Reorder:
    """Packed weights in the form that a kernel wants: made by `plan` on first use, then kept under `layout`."""

    source: Tensor
    layout: str
    target: Tensor
    plan: Plan


@dataclass(frozen=True)
class Plan:
    launches: tuple[Launch, ...]
    scratch: tuple[Tensor, ...] = ()
    reorders: tuple[Reorder, ...] = ()
    notes: tuple[str, ...] = ()  # for `explain`
