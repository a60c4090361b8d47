"""The operations that only change strides. Each maps one description to another."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dpprims.core import checks
from dpprims.selector import Shape, Tensor
from dpprims.selector.tensor import matching_runs

Cuts = tuple[range, ...]  # the indices that are kept along each axis


@dataclass(frozen=True, eq=False)
class ViewOp:
    name: str
    of: Callable[[Tensor, Any], Tensor | None]  # None where the strides do not allow it, and a copy must come first


def sliced(tensor: Tensor, cuts: Cuts) -> Tensor:
    for axis, cut in enumerate(cuts):
        tensor = tensor.narrow(axis, cut.start if cut else 0, len(cut), cut.step)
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
    groups.sort(key=lambda group: -min(abs(tensor.strides[axis]) or math.inf for axis in group))
    return *(axis for axis, size in enumerate(tensor.shape) if size == 1), *(axis for group in groups for axis in group)


def new_shape(old: Shape, sizes: Sequence[Any]) -> Shape:
    """Check the sizes of a reshape, and return them with any -1 resolved."""
    shape, size = checks.integers("reshape", "shape", sizes), math.prod(old)
    rest = math.prod(each for each in shape if each != -1)
    full = tuple(size // rest if each == -1 and rest else each for each in shape)
    if shape.count(-1) > 1 or min(full, default=0) < 0 or math.prod(full) != size:
        raise ValueError(f"reshape: an array of shape {old} cannot take shape {shape}")
    return full


def permutation(rank: int, axes: Sequence[Any]) -> Shape:
    order = tuple(checks.axis_of(axis, rank) for axis in axes)
    if sorted(order) != list(range(rank)):
        raise ValueError(f"transpose: axes must name each of {rank} axes once, got {tuple(axes)}")
    return order


def basic_index(shape: Shape, key: Any) -> tuple[Cuts, Shape]:
    """Apply NumPy's basic indexing. Return the range kept along each axis, and the shape of the result."""
    items = list(key) if isinstance(key, tuple) else [key]
    named = sum(item is not None and item is not ... for item in items)
    dots = [place for place, item in enumerate(items) if item is ...]
    if named > len(shape) or len(dots) > 1:
        raise IndexError(f"too many indices for an array of shape {shape}")
    place = dots[0] if dots else len(items)
    items[place : place + 1] = [slice(None)] * (len(shape) - named)
    cuts, sizes = list[range](), []
    for item in items:
        if item is None:
            sizes.append(1)
        elif isinstance(item, slice):
            cuts.append(range(shape[len(cuts)])[item])
            sizes.append(len(cuts[-1]))
        elif isinstance(item, bool) or not hasattr(item, "__index__") or (hasattr(item, "ndim") and item.ndim):
            raise TypeError(
                f"a traced value takes integers, slices, None and ... as indices: use dp.gather, got {item!r}"
            )
        elif -(size := shape[len(cuts)]) <= (index := operator.index(item)) < size:
            cuts.append(range(index % size, index % size + 1))
        else:
            raise IndexError(f"index {index} is out of range for axis {len(cuts)} of shape {shape}")
    return tuple(cuts), tuple(sizes)
