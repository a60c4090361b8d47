"""A plan: launches over numbered slots. It holds no queue, array or pointer; those are bound at each run."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from dpprims.selector.dtype import DType
from dpprims.selector.sizes import pin
from dpprims.selector.tensor import Tensor


class Constants:
    """JIT constants: a kernel argument whose attributes are compiled in, and so are part of the cache key."""

    def __init__(self, **values: Hashable) -> None:
        values = {name: pin(value) for name, value in values.items()}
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
    """A kernel argument: an array of `count` elements that the items of a work-group share."""

    count: int
    dtype: DType = DType.FLOAT32

    @property
    def nbytes(self) -> int:
        return DType(self.dtype).nbytes(self.count)


@dataclass(frozen=True)
class Dispatch:
    """The size of a launch: `groups` work-groups of `group_size` work-items.

    Both are explicit, so that no driver rounds the range up.
    """

    groups: int
    group_size: int = 1
    on_cores: bool = False  # each work-item is one CPU core, and the kernel does not use work-groups


@dataclass(frozen=True)
class Launch:
    """One kernel launch. Its arguments are `Tensor`, `Number`, `LocalMemory`, `Constants`, integers and tuples."""

    variant: str
    kernel: Callable[..., None]
    arguments: tuple[Any, ...]
    dispatch: Dispatch


@dataclass(frozen=True)
class Reorder:
    """A conversion of packed weights to a kernel's layout. `plan` runs on first use; `layout` is the cache key."""

    source: Tensor
    layout: Hashable
    target: Tensor
    plan: Plan


@dataclass(frozen=True)
class Plan:
    launches: tuple[Launch, ...]
    scratch: tuple[Tensor, ...] = ()
    reorders: tuple[Reorder, ...] = ()
    notes: tuple[str, ...] = ()  # for `explain`
