"""Turns the ranges of sizes that `prepare` is given into shapes to compile for."""

import itertools
import math
import random
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from dpprims.onnx.reading import Port

# Ranges with up to this many combinations are tried in full, at under a millisecond for each that needs no new graph.
# Of more, a sample is tried, which favours the small sizes, where most special cases lie.
MAX_SHAPES = 20_000


def _combinations(ranges: Sequence[range]) -> Iterator[tuple[int, ...]]:
    """The largest sizes come first, so that memory is reserved only once."""
    if math.prod(map(len, ranges)) <= MAX_SHAPES:
        yield from itertools.product(*(sorted(each, reverse=True) for each in ranges))
        return
    ascending, generator = [each if each.step > 0 else each[::-1] for each in ranges], random.Random(0)
    yield from itertools.islice(itertools.product(*((each[-1], *each[:2]) for each in ascending)), MAX_SHAPES)
    for _ in range(MAX_SHAPES):
        yield tuple(each[int((len(each) + 1) ** generator.random()) - 1] for each in ascending)


def shapes_to_prepare(ports: Sequence[Port], shapes: Sequence[Any]) -> Iterator[list[Any]]:
    """Yield `shapes` with a value for each range. Equal ranges move together on axes of one name, or else number."""
    labels: dict[tuple[int, int], tuple[Hashable, range]] = {}
    for number, (port, shape) in enumerate(zip(ports, shapes, strict=True)):
        names = [*(port.shape or ())]
        for axis, size in enumerate(shape if isinstance(shape, Sequence) else ()):
            if isinstance(size, range):
                if not size:
                    raise ValueError(f"prepare: axis {axis} of {port.name!r} has the empty {size}")
                is_named = axis < len(names) and isinstance(names[axis], str) and names.count(names[axis]) == 1
                labels[number, axis] = names[axis] if is_named else axis, size
    if not labels:
        yield list(shapes)
        return
    distinct = list(dict.fromkeys(labels.values()))
    for values in _combinations([each for _, each in distinct]):
        chosen = {place: values[distinct.index(label)] for place, label in labels.items()}
        yield [[chosen.get((n, axis), size) for axis, size in enumerate(shape)] for n, shape in enumerate(shapes)]
