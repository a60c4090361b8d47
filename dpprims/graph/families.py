"""Splits a call's signature into its *family* and its sizes. The graphs of a family differ only in those sizes."""

import functools
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from dpprims.selector import DType, Shape, Tensor
from dpprims.selector.sizes import Scope
from dpprims.selector.tensor import NO_SLOT, dense_strides

Sizes = tuple[int, ...]
MIN_SYMBOL = 2  # 0 and 1 change the structure of a graph, since they mean emptiness and broadcasting


class SplitSignature(NamedTuple):
    family: Hashable
    sizes: Sequence[Sizes]  # of each argument
    # The names of the axes that are declared to vary, by argument and axis. Others are learned from the calls.
    names: Sequence[Sequence[str | None]] = ()


@functools.lru_cache(maxsize=1024)
def split_geometry(shape: Shape, strides: Shape) -> tuple[Hashable, Sizes]:
    """Return an array's part of the family, and its sizes: the shape, followed by the strides unless it is dense."""
    tensor = Tensor(NO_SLOT, shape, dense_strides(shape) if 0 in shape else strides, DType.FLOAT32)
    return (tensor.order, shape) if tensor.dense else (tensor.rank, shape + tensor.strides)


def with_sizes(tensor: Tensor, sizes: Sizes) -> Tensor:
    """The inverse of `split_geometry`."""
    shape, strides = sizes[: tensor.rank], sizes[tensor.rank :]
    return replace(tensor, shape=shape, strides=strides or dense_strides(shape, tensor.order))


class Template:
    """Says which sizes of a family's calls are symbols of `scope`, and which must stay what they are in `signature`.

    A size becomes a symbol if it is declared to vary, or has been seen to, unless its place is among the `fixed` ones.
    """

    def __init__(self, signature: SplitSignature, earlier: Sequence["Template"], fixed: Collection[int]) -> None:
        self.scope, self.sizes = Scope(), flattened(signature.sizes)
        self._symbol_at: dict[int, int] = {}  # by place in `sizes`
        numbers: dict[Hashable, int] = {}
        place = 0
        for argument, sizes in enumerate(signature.sizes):
            names, repeats = signature.names[argument] if signature.names else (), Counter[Hashable]()
            for axis, size in enumerate(sizes):
                name, history = names[axis] if axis < len(names) else None, tuple(x.sizes[place] for x in earlier)
                varies = name is not None or any(x.sizes[place] != size or place in x._symbol_at for x in earlier)
                if varies and size >= MIN_SYMBOL and place not in fixed:
                    # Sizes of different arguments that have always agreed share a symbol. Two of one argument never
                    # do, as a square image says nothing of the next one.
                    label = name, size, history
                    repeats[label] += 1
                    self._symbol_at[place] = numbers.setdefault((label, repeats[label]), len(numbers))
                place += 1
        first_places = {number: place for place, number in reversed(self._symbol_at.items())}
        self._first_places = [first_places[number] for number in range(len(numbers))]
        symbols = [self.scope.symbol(self.sizes[place]) for place in self._first_places]
        # For each place, where to find its value in the symbols followed by the traced sizes.
        self._sources = [self._symbol_at.get(place, len(symbols) + place) for place in range(len(self.sizes))]
        traced = map([*symbols, *self.sizes].__getitem__, self._sources)
        self.traced_sizes = [tuple(next(traced) for _ in sizes) for sizes in signature.sizes]

    @property
    def pinned_places(self) -> set[int]:
        return {place for place, number in self._symbol_at.items() if number in self.scope.pinned}

    def symbols_for(self, sizes: Sizes) -> Sizes | None:
        """Return the values of the symbols for a call with these sizes, or None if it does not fit."""
        values = tuple(sizes[place] for place in self._first_places)
        fits = sizes == tuple(map((values + self.sizes).__getitem__, self._sources))
        return values if fits and min(values, default=MIN_SYMBOL) >= MIN_SYMBOL else None


def flattened(sizes: Sequence[Sizes]) -> Sizes:
    return tuple(size for each in sizes for size in each)
