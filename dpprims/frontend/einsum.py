"""Einsum, lowered to diagonals, sums and batched matrix products."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dpprims.core import checks
from dpprims.frontend.indexing import diagonal
from dpprims.graph.graph import TracedArray


class _Term(NamedTuple):
    """An operand, with one label for each of its axes."""

    array: TracedArray
    labels: list[str]

    def without_repeats(self) -> "_Term":
        """A label that occurs twice selects a diagonal."""
        array, labels = self.array, list(self.labels)
        for axis in reversed(range(len(labels))):
            if (first := labels.index(labels[axis])) != axis:
                array = diagonal(array, first, axis)
                del labels[axis]
        return _Term(array, labels)

    def without_broadcast_axes(self, sizes: dict[str, int]) -> "_Term":
        """An axis of size 1 is dropped if another operand gives its label a different size."""
        labels = [label for label, size in zip(self.labels, self.array.shape, strict=True) if size == sizes[label]]
        return _Term(self.array.reshape([sizes[label] for label in labels]), labels)

    def summed_except(self, kept: set[str]) -> "_Term":
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in kept)
        return _Term(self.array.sum(axes) if axes else self.array, [label for label in self.labels if label in kept])

    def transposed(self, labels: Sequence[str]) -> TracedArray:
        return self.array.transpose([self.labels.index(label) for label in labels])

    def as_matrices(self, batch: list[str], rows: list[str], columns: list[str]) -> TracedArray:
        array = self.transposed(batch + rows + columns)
        first, split = len(batch), len(batch) + len(rows)
        return array.reshape(*array.shape[:first], math.prod(array.shape[first:split]), math.prod(array.shape[split:]))


def _labels(subscripts: str, ellipsis_axes: int) -> list[str]:
    """The axes under an ellipsis (written ".") are numbered from the right, which aligns them for broadcasting."""
    numbered = [str(number) for number in range(-ellipsis_axes, 0)]
    return [label for letter in subscripts for label in (numbered if letter == "." else letter)]


def _parse(equation: str, operands: Sequence[TracedArray]) -> tuple[list[_Term], list[str]]:
    """The operands with their labels, and the labels of the result."""
    left, arrow, right = equation.replace(" ", "").replace("...", ".").partition("->")
    terms, most_ellipsis_axes = [], 0
    for array, subscripts in zip(operands, left.split(","), strict=True):
        ellipsis_axes = array.ndim - len(subscripts) + 1 if "." in subscripts else 0
        terms.append(_Term(array, _labels(subscripts, ellipsis_axes)))
        if len(terms[-1].labels) != array.ndim:
            raise ValueError(f"the equation {equation!r} does not fit an operand of shape {array.shape}")
        most_ellipsis_axes = max(most_ellipsis_axes, ellipsis_axes)
    implicit = "." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    return terms, _labels(right if arrow else implicit, most_ellipsis_axes)


def _contract(a: _Term, b: _Term, kept: set[str], sizes: dict[str, int]) -> _Term:
    """The product of two terms, summed over the labels that are not `kept`."""
    a, b = a.summed_except(kept.union(b.labels)), b.summed_except(kept.union(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in kept]
    depth = [label for label in a.labels if label in b.labels and label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    product = a.as_matrices(batch, rows, depth) @ b.as_matrices(batch, depth, columns)
    labels = batch + rows + columns
    return _Term(product.reshape([sizes[label] for label in labels]), labels)


def einsum(equation: str, operands: Sequence[TracedArray]) -> TracedArray:
    """As NumPy's einsum. The operands are contracted from left to right."""
    terms, wanted = _parse(equation, operands)
    terms = [term.without_repeats() for term in terms]
    sizes: dict[str, int] = {}
    for term in terms:
        for label, size in zip(term.labels, term.array.shape, strict=True):
            (sizes[label],) = checks.broadcast_shapes((sizes.get(label, 1),), (size,))
    result, *rest = (term.without_broadcast_axes(sizes) for term in terms)
    for number, term in enumerate(rest, 1):
        result = _contract(result, term, set(wanted).union(*(later.labels for later in rest[number:])), sizes)
    return result.summed_except(set(wanted)).transposed(wanted)
