"""Winograd's transforms: an r x r convolution of an m x m tile in (m + r - 1)**2 products instead of (m r)**2.

With the matrices of a scheme, the tile is A [(G g G') * (B d B')] A'. The points are 0, +-1, +-2 and infinity.
"""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dpprims.kernels.convolution.channels_last import not_empty
from dpprims.kernels.language import View, at, device_function, inline, load, private, shifted, store
from dpprims.selector import Device, DType, Params, Shape, Tensor, ceil_div
from dpprims.selector.expression import fma
from dpprims.selector.window import Convolution, WeightsGradient

Matrix = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Scheme:
    inputs: Matrix  # B
    weights: Matrix  # G
    outputs: Matrix  # A

    @property
    def side(self) -> int:
        return len(self.outputs)

    @property
    def taps(self) -> int:
        return len(self.weights[0])

    @property
    def points(self) -> int:
        return len(self.inputs) ** 2

    def tile_count(self, output_shape: Shape) -> int:
        batch, _, _, height, width = output_shape
        return batch * ceil_div(height, self.side) * ceil_div(width, self.side)


def transpose_matrix(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


def _powers(points: Sequence[int], count: int) -> Matrix:
    """A row for each point, and one for infinity."""
    return *(tuple(point**power for power in range(count)) for point in points), (*[0] * (count - 1), 1)


def _scheme(inputs: Matrix, points: Sequence[int], taps: int) -> Scheme:
    """Each row of B is a polynomial that is 0 at all the points but its own, and G divides by its value there."""
    values = [sum(map(operator.mul, *rows)) for rows in zip(inputs, _powers(points, len(inputs)), strict=True)]
    weights = tuple(
        tuple(each / value for each in row) for row, value in zip(_powers(points, taps), values, strict=True)
    )
    return Scheme(inputs, weights, transpose_matrix(_powers(points, len(inputs) + 1 - taps)))


_FOUR_POINTS = (1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, -1, 0, 1)
_SIX_POINTS = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
FOR_TAPS = {taps: _scheme(_SIX_POINTS, (0, 1, -1, 2, -2), taps) for taps in (2, 3, 4, 5)}
F4, F2 = FOR_TAPS[3], _scheme(_FOUR_POINTS, (0, 1, -1), 3)


def _combination(terms: Sequence[tuple[float, Any]]) -> Any:
    (factor, result), *rest = sorted(terms, key=lambda term: term[0] != 1)
    result = result if factor == 1 else result * float(factor)
    for factor, value in rest:
        result = (
            result + value if factor == 1 else result - value if factor == -1 else fma(value, float(factor), result)
        )
    return result


def _times(matrix: Matrix, vector: Sequence[Any]) -> list[Any]:
    """Rows that differ only in the signs of their odd terms share the sums of their even and of their odd ones."""
    results: dict[tuple[float, ...], Any] = {}
    for row in matrix:
        twin = tuple(-factor if place % 2 else factor for place, factor in enumerate(row))
        halves = [
            [(factor, vector[place]) for place, factor in enumerate(row) if factor and place % 2 == odd]
            for odd in (0, 1)
        ]
        if row in results:
            continue
        if twin in matrix and all(halves):
            even, odd = map(_combination, halves)
            results[row], results[twin] = even + odd, even - odd
        else:
            results[row] = _combination(halves[0] + halves[1])
    return [results[row] for row in matrix]


def both_sides(matrix: Matrix, element: Any) -> Any:
    """Each (row, column, value) of matrix @ patch @ matrix', where the patch is `element(row, column)`."""
    size = range(len(matrix[0]))
    columns = [_times(matrix, [element(row, column) for row in size]) for column in size]
    for row, line in enumerate(zip(*columns, strict=True)):
        for column, value in enumerate(_times(matrix, line)):
            yield row, column, value


@dataclass(frozen=True)
class Transform:
    matrix: Matrix
    lanes: int

    @property
    def size(self) -> int:
        return len(self.matrix[0])


@inline
def _transform_vector(transform: Transform, patch: View, target: View) -> None:
    for row, column, value in both_sides(
        transform.matrix, lambda y, x: load(patch, (y, x), transform.lanes, ordered=True)
    ):
        store(target, (row * len(transform.matrix) + column,), value, transform.lanes)


@inline
def _cleared(transform: Transform) -> View:
    patch = private(transform.size, transform.size, transform.lanes)
    for index in itertools.product(range(transform.size), repeat=2):
        store(patch, index, 0.0, transform.lanes)
    return patch


@device_function
def transform_patch(transform: Transform, image: View, top: int, left: int, target: View) -> None:
    """From `image[y, x, feature]` to `target[vector of features, point, lane]`. What lies outside counts as zeros."""
    features, size, lanes, whole = image.shape[2], transform.size, transform.lanes, 0
    if top >= 0 and left >= 0 and top + size <= image.shape[0] and left + size <= image.shape[1]:
        whole = features // lanes * lanes
    for feature in range(0, whole, lanes):
        _transform_vector(transform, shifted(image, (top, left, feature)), at(target, (feature // lanes,)))
    if whole < features:  # copying the part that is there costs far less than a mask for each load
        patch = _cleared(transform)
        for feature in range(whole, features, lanes):
            source = shifted(image, (top, left, feature))
            for y in range(max(-top, 0), min(image.shape[0] - top, size)):
                for x in range(max(-left, 0), min(image.shape[1] - left, size)):
                    store(patch, (y, x), load(source, (y, x), lanes, features - feature), lanes)
            _transform_vector(transform, patch, at(target, (feature // lanes,)))


@inline
def in_vectors(view: View, lanes: int) -> View:
    """(..., feature) as (vector, ..., lane)."""
    return View.of(view.origin, (0, *view.shape), (lanes, *view.steps), DType.FLOAT32)


def by_pixel(tensor: Tensor) -> Tensor:
    """(batch, group, feature, y, x) as (group, batch, y, x, feature)."""
    return tensor.transpose((1, 0, 3, 4, 2))


def validate(params: Params[Convolution | WeightsGradient], device: Device) -> str | None:
    work = params.work
    if any(
        (window_axis.size, window_axis.stride, window_axis.dilation) != (3, 1, 1) for window_axis in work.window_axes
    ):
        return "needs a 3x3 window with no stride or dilation"
    return has_features(params, device)


def has_features(params: Params[Convolution | WeightsGradient], device: Device) -> str | None:
    work = params.work
    if work.x.shape[2] < 2 or (isinstance(work, WeightsGradient) and work.dy.shape[2] < 2):
        return "needs more than one feature a group"
    return not_empty(params, device)
