"""The operations that only change strides. Each maps one description to another."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dpprims.core import checks
from dpprims.selector import Shape, Tensor, ceil_div
from dpprims.selector.sizes import as_index, hint, key_of
from dpprims.selector.tensor import matching_runs


class Cut(NamedTuple):
    """The indices that a slice keeps along one axis. Unlike a `range`, it takes symbolic sizes."""

    start: int
    length: int
    step: int = 1

    @classmethod
    def of(cls, size: int, key: slice = slice(None)) -> Cut:
        """Apply Python's rules for slices."""
        step = 1 if key.step is None else operator.index(key.step)
        if not step:
            raise ValueError("slice step cannot be zero")
        low, high = (0, size) if step > 0 else (-1, size - 1)

        def clamped(bound: Any, default: int) -> int:
            if bound is None:
                return default
            index = as_index(bound)
            return max(index + size, low) if index < 0 else min(index, high)

        first, last = (low, high) if step > 0 else (high, low)
        start, stop = clamped(key.start, first), clamped(key.stop, last)
        length = ceil_div(stop - start, step)
        return cls(start, length, step) if length > 0 else cls(0, 0)

    @classmethod
    def all_of(cls, shape: Shape) -> Cuts:
        return tuple(cls(0, size) for size in shape)

    def __hash__(self) -> int:
        return hash(key_of(self))


Cuts = tuple[Cut, ...]


@dataclass(frozen=True, eq=False)
class ViewOp:
    name: str
    of: Callable[[Tensor, Any], Tensor | None]  # None where the strides do not allow it, and a copy must come first


def sliced(tensor: Tensor, cuts: Cuts) -> Tensor:
    for axis, cut in enumerate(cuts):
        tensor = tensor.narrow(axis, *cut)
    return tensor


RESHAPE = ViewOp("reshape", Tensor.reshaped)
TRANSPOSE = ViewOp("transpose", Tensor.transpose)
BROADCAST = ViewOp("broadcast", Tensor.broadcast_to)
SLICE = ViewOp("slice", sliced)
ALIAS = ViewOp("alias", lambda tensor, _: tensor)
STRIDED = ViewOp("as_strided", lambda flat, layout: flat.view(layout.shape, layout.strides, layout.start))
STOP = ViewOp("stop_gradient", ALIAS.of)


def order_for_reshape(tensor: Tensor, shape: Shape) -> Shape:
    """The layout nearest to the tensor's own in which it can be viewed with `shape`."""
    groups = [old for old, _ in matching_runs(tensor.shape, shape)]
    groups.sort(key=lambda group: -min(abs(hint(tensor.strides[axis])) or math.inf for axis in group))
    return *(axis for axis, size in enumerate(tensor.shape) if size == 1), *(axis for group in groups for axis in group)


def new_shape(old: Shape, sizes: Sequence[Any]) -> Shape:
    """Check the sizes of a reshape, and return them with any -1 resolved."""
    shape, size = checks.integers("reshape", "shape", sizes), math.prod(old)
    rest = math.prod(each for each in shape if each != -1)
    full = tuple(size // rest if each == -1 and rest else each for each in shape)
    if shape.count(-1) > 1 or any(each < 0 for each in full) or math.prod(full) != size:
        raise ValueError(f"reshape: an array of shape {old} cannot take shape {shape}")
    return full


def permutation(rank: int, axes: Sequence[Any]) -> Shape:
    order = tuple(checks.axis_of(axis, rank) for axis in axes)
    if sorted(order) != list(range(rank)):
        raise ValueError(f"transpose: axes must name each of {rank} axes once, got {tuple(axes)}")
    return order


def basic_index(shape: Shape, key: Any) -> tuple[Cuts, Shape]:
    """Apply NumPy's basic indexing. Return the indices kept along each axis, and the shape of the result."""
    items = list(key) if isinstance(key, tuple) else [key]
    named = sum(item is not None and item is not ... for item in items)
    dots = [place for place, item in enumerate(items) if item is ...]
    if named > len(shape) or len(dots) > 1:
        raise IndexError(f"too many indices for an array of shape {shape}")
    place = dots[0] if dots else len(items)
    items[place : place + 1] = [slice(None)] * (len(shape) - named)
    cuts, sizes = list[Cut](), []
    for item in items:
        if item is None:
            sizes.append(1)
        elif isinstance(item, slice):
            cuts.append(Cut.of(shape[len(cuts)], item))
            sizes.append(cuts[-1].length)
        elif isinstance(item, bool) or not hasattr(item, "__index__") or (hasattr(item, "ndim") and item.ndim):
            raise TypeError(
                f"a traced value takes integers, slices, None and ... as indices: use dp.gather, got {item!r}"
            )
        elif -(size := shape[len(cuts)]) <= (index := as_index(item)) < size:
            cuts.append(Cut(index + size if index < 0 else index, 1))
        else:
            raise IndexError(f"index {index} is out of range for axis {len(cuts)} of shape {shape}")
    return tuple(cuts), tuple(sizes)
