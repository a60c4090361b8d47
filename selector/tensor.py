"""Descriptions of what a kernel reads and writes. Each names a slot, to which memory is bound at run time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dpprims.selector.dtype import DType
from dpprims.selector.sizes import always_equal, attempt, is_size, is_symbolic, key_of

Shape = tuple[int, ...]

# The slot of an operand with no memory: an index tensor (`DType.POSITION`), or a number that the plan fixes.
NO_SLOT = -1

# Each layout lists the logical axes from the slowest in memory to the fastest. The letters are batch, feature
# (channel), y and x, so bfyx is NCHW and byxf is NHWC.
LAYOUTS: dict[str, Shape] = {
    "bf": (0, 1),
    "fb": (1, 0),
    "bfyx": (0, 1, 2, 3),
    "byxf": (0, 2, 3, 1),
    "yxfb": (2, 3, 1, 0),
    "fyxb": (1, 2, 3, 0),
}


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Return the strides of an array without gaps whose axes lie in `order`, slowest first."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return tuple(strides)


def same_shape(a: Shape, b: Shape) -> bool:
    """`a == b`, except that Python compares the items of tuples before their lengths, which would add guards."""
    return len(a) == len(b) and a == b


def matching_runs(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """Pair up the shortest runs of axes that hold the same elements in two shapes. Axes of size 1 are left out."""
    waiting = [[axis for axis, size in enumerate(shape) if size != 1][::-1] for shape in (old, new)]
    pairs = []
    while waiting[0]:
        pair: tuple[list[int], list[int]] = [], []
        sizes = [1, 1]
        while not pair[0] or sizes[0] != sizes[1]:
            side = sizes[1] < sizes[0]  # the run with fewer elements takes its next axis
            axis = waiting[side].pop()
            pair[side].append(axis)
            sizes[side] *= (old, new)[side][axis]
        pairs.append(pair)
    return pairs


@dataclass(frozen=True)
class Tensor:
    """A strided view of the memory in one slot. Strides count elements, and are 0 on axes of size 1."""

    slot: int
    shape: Shape
    strides: Shape
    dtype: DType
    offset: bool = False  # whether the array starts inside its allocation; the distance is bound at each run
    start: int = 0  # the offset of this view within the array, in elements
    packed: bool = False  # a snapshot that never changes, so its reorders may be kept
    constant_strides: int = 0  # the number of trailing strides that a kernel compiles in as constants

    def __post_init__(self) -> None:
        if type(self.dtype) is not DType:  # a user's variant may give the type's name
            object.__setattr__(self, "dtype", DType(self.dtype))
        if 1 in self.shape:
            strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
            object.__setattr__(self, "strides", tuple(strides))

    def __hash__(self) -> int:
        """Hashing adds no guard. Two views of one slot whose sizes match in the traced call are taken to be the same.

        All index tensors share a slot, so theirs often match by chance, as in a square image, and are kept apart.
        """
        numbers = *self.shape, *self.strides, self.start
        if self.slot == NO_SLOT:
            return hash(key_of(numbers))
        return hash((self.slot, *[(each.scope, each.value) if is_size(each) else each for each in numbers]))

    @property
    def is_symbolic(self) -> bool:
        return is_symbolic((self.shape, self.strides, self.start))

    def map_sizes(self, function: Callable[[Any], Any]) -> Tensor:
        """Return this tensor with `function` applied to its shape, its strides and its start."""
        return replace(self, shape=function(self.shape), strides=function(self.strides), start=function(self.start))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def distinct(self) -> int:
        """The number of elements, not counting those that broadcasting repeats."""
        return math.prod(size for size, stride in zip(self.shape, self.strides, strict=True) if stride)

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.distinct)

    @property
    def order(self) -> Shape:
        """The axes from slowest to fastest. Axes of stride 0 go where a named layout has them, if one fits."""
        for name in self.layouts:
            return LAYOUTS[name]
        strided = iter(self._strided_order)
        return tuple(next(strided) if stride else axis for axis, stride in enumerate(self.strides))

    @property
    def layouts(self) -> tuple[str, ...]:
        """Every named layout that the strides fit, gaps or not."""
        return tuple(
            name
            for name, order in LAYOUTS.items()
            if len(order) == self.rank and [axis for axis in order if self.strides[axis]] == self._strided_order
        )

    @property
    def dense(self) -> bool:
        return self.strides == self.view(self.shape, dense_strides(self.shape, self.order)).strides

    @property
    def _strided_order(self) -> list[int]:
        return sorted((axis for axis in range(self.rank) if self.strides[axis]), key=lambda a: -abs(self.strides[a]))

    def view(self, shape: Iterable[int], strides: Iterable[int], skip: int = 0) -> Tensor:
        """Return a view of the same memory that starts `skip` elements after this one."""
        start = self.start + skip
        return Tensor(
            self.slot, tuple(shape), tuple(strides), self.dtype, self.offset, start, self.packed, self.constant_strides
        )

    def with_constant_strides(self, axes: int) -> Tensor:
        """Have kernels compile in the last `axes` strides, which makes addresses immediate offsets."""
        return replace(self, constant_strides=axes)

    def transpose(self, axes: Sequence[int]) -> Tensor:
        """Permute the axes. Those that are left out are fixed at index 0."""
        return self.view((self.shape[axis] for axis in axes), (self.strides[axis] for axis in axes))

    def broadcast_to(self, shape: Shape) -> Tensor:
        if always_equal(shape, self.shape):
            return self
        return self.view(shape, (0,) * (len(shape) - self.rank) + self.strides)

    def along(self, axes: Sequence[int], rank: int) -> Tensor:
        """Return the same elements with `rank` axes, of which `axes` are this tensor's and the rest have size 1."""
        shape, strides = [1] * rank, [0] * rank
        for axis, size, stride in zip(axes, self.shape, self.strides, strict=True):
            shape[axis], strides[axis] = size, stride
        return self.view(shape, strides)

    def narrow(self, axis: int, first: int, count: int, step: int = 1) -> Tensor:
        """Keep `count` indices of `axis`, from `first` in steps of `step`."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, step * strides[axis]
        return self.view(shape, strides, first * self.strides[axis])

    def split(self, axis: int, sizes: Shape) -> Tensor:
        """Split one axis into several of `sizes`, slowest first."""
        strides = tuple(self.strides[axis] * step for step in dense_strides(sizes))
        return self.view(
            self.shape[:axis] + sizes + self.shape[axis + 1 :], self.strides[:axis] + strides + self.strides[axis + 1 :]
        )

    def merged(self, runs: Iterable[Sequence[int]]) -> Tensor | None:
        """Merge each run of axes into one axis. Return None if no single stride steps through some run."""
        return attempt(self._merged, runs)

    def _merged(self, runs: Iterable[Sequence[int]]) -> Tensor | None:
        shape, strides = [], []
        for run in runs:
            axes = [axis for axis in run if self.shape[axis] != 1]
            sizes = tuple(self.shape[axis] for axis in axes)
            stride = self.strides[axes[-1]] if axes else 0
            if [self.strides[axis] for axis in axes] != [stride * step for step in dense_strides(sizes)]:
                return None
            shape.append(math.prod(sizes))
            strides.append(stride)
        return self.view(shape, strides)

    def reshaped(self, shape: Shape) -> Tensor | None:
        """Return a view of the same elements in the same logical order, or None if that needs a copy."""
        if self.size == 0:
            return self.view(shape, dense_strides(shape))
        pairs = matching_runs(self.shape, shape)
        runs = self.merged(old for old, _ in pairs)
        if runs is None:
            return None
        strides = [0] * len(shape)
        for (_, new), stride in zip(pairs, runs.strides, strict=True):
            for axis, step in zip(new, dense_strides(tuple(shape[axis] for axis in new)), strict=True):
                strides[axis] = stride * step
        return self.view(shape, strides)

    def __str__(self) -> str:
        layout = self.layouts[0] if self.layouts and self.dense else f"strides {self.strides}"
        form = " packed" if self.packed else "" if self.rank < 2 and self.dense else f" {layout}"
        return f"{self.dtype}{list(self.shape)}{form}"


@dataclass(frozen=True)
class Number:
    """A scalar kernel argument: the Python number in a slot, or `value` if it has none. Neither is compiled in."""

    slot: int
    dtype: DType = DType.WEAK_FLOAT
    value: float = 0.0

    def __hash__(self) -> int:
        return hash((self.slot, self.dtype, self.value.key if is_size(self.value) else self.value))


class Slots:
    """Allocates the slot numbers of results and scratch, after the `taken` slots of the operands."""

    def __init__(self, taken: int) -> None:
        self.count = taken
        self.tensors: list[Tensor] = []

    def new(self, shape: Shape, dtype: DType = DType.FLOAT32, order: Sequence[int] | None = None) -> Tensor:
        tensor = Tensor(self.count, shape, dense_strides(shape, order), dtype)
        self.count += 1
        self.tensors.append(tensor)
        return tensor
