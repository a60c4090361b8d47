"""Winograd's minimal filtering F(m x m, r x r), shared by the forward kernel and the weights' gradient.

It computes an m x m tile of outputs of an r x r filter with (m + r - 1)**2 multiplications instead of (m r)**2. For a
filter g and the patch d of inputs under the tile, the outputs are A [(G g G') * (B d B')] A', where * is elementwise
and ' is the transpose. Each element of the elementwise product is called a (transform-domain) point.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from dpprims.kernels.convolution.channels_last import not_empty
from dpprims.kernels.language import Value, View, at, device_function, inline, load, private_of, shifted, store
from dpprims.kernels.language.integers import Integers
from dpprims.selector import Device, DType, Params, Shape, Tensor, ceil_div
from dpprims.selector.expression import Expr, fma
from dpprims.selector.window import Convolution, WeightsGradient

Matrix = tuple[tuple[float, ...], ...]
Element = TypeVar("Element", Value, Expr, Integers)  # weights are transformed by a formula, and images inside a kernel


@dataclass(frozen=True)
class Scheme:
    """The three transform matrices of one F(m, r)."""

    inputs: Matrix  # B
    weights: Matrix  # G
    outputs: Matrix  # A
    divisor: int = 1  # the outputs are this many times too large, where that makes all three matrices integers

    @property
    def lost_bits(self) -> int:
        """The exponent of the power of two in `divisor`."""
        return (self.divisor & -self.divisor).bit_length() - 1

    @property
    def exact_range(self) -> int:
        """Integer sums of a smaller magnitude than this survive being multiplied by `divisor` in int32."""
        return 1 << 31 - self.lost_bits

    @property
    def tile_size(self) -> int:
        """m, the number of outputs along each side of a tile."""
        return len(self.outputs)

    @property
    def taps(self) -> int:
        """r, the number of taps along each side of the filter."""
        return len(self.weights[0])

    @property
    def patch_size(self) -> int:
        """m + r - 1, the number of inputs along each side of a tile."""
        return len(self.inputs)

    @property
    def points(self) -> int:
        return self.patch_size**2

    def tile_count(self, output_shape: Shape) -> int:
        batch, _, _, height, width = output_shape
        return batch * ceil_div(height, self.tile_size) * ceil_div(width, self.tile_size)


def transpose_matrix(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


def _vandermonde(nodes: Sequence[float], columns: int) -> Matrix:
    """Return a row of powers for each interpolation node, and a last row for the node at infinity."""
    return *(tuple(node**power for power in range(columns)) for node in nodes), (*[0] * (columns - 1), 1)


def _scheme(nodes: Sequence[float], taps: int) -> Scheme:
    """Build the Toom-Cook matrices for the interpolation `nodes` and the node at infinity.

    Each row of B is a polynomial that is 0 at every node but its own, and G divides by its value at that node.
    """
    size = len(nodes) + 1
    roots = [[other for other in nodes if other != node] for node in nodes] + [list(nodes)]
    inputs = tuple((*np.poly(each)[::-1].tolist(), 0.0)[:size] for each in roots)
    values = [sum(map(operator.mul, *rows)) for rows in zip(inputs, _vandermonde(nodes, size), strict=True)]
    weights = tuple(
        tuple(each / value for each in row) for row, value in zip(_vandermonde(nodes, taps), values, strict=True)
    )
    return Scheme(inputs, weights, transpose_matrix(_vandermonde(nodes, size + 1 - taps)))


# These nodes amplify rounding errors five times less than the usual 0, +-1 and +-2, and B and A stay exact in float32.
_NODES = 0, 3 / 4, -3 / 4, 11 / 8, -11 / 8
SCHEME_FOR_TAPS = {taps: _scheme(_NODES, taps) for taps in (2, 3, 4, 5)}
F4, F2 = SCHEME_FOR_TAPS[3], _scheme((0, 1, -1), 3)  # F(4 x 4, 3 x 3) and F(2 x 2, 3 x 3)


def _in_integers(nodes: Sequence[int], scale: int, last_scale: int) -> Scheme:
    """Return the scheme for three taps with G times `scale`. Its last row takes only `last_scale`, and A the rest."""
    real = _scheme(nodes, 3)
    scales = [*(scale for _ in nodes), last_scale]
    weights = tuple(tuple(round(each * by) for each in row) for row, by in zip(real.weights, scales, strict=True))
    outputs = tuple(tuple(each * scale // by for each, by in zip(row, scales, strict=True)) for row in real.outputs)
    return Scheme(real.inputs, weights, outputs, scale**2)


# With these nodes, both transforms fit int16: a point is at most 100 times an input, or 144 times a weight.
IN_INTEGERS = {F4: _in_integers((0, 1, -1, 2, -2), 24, 6), F2: _in_integers((0, 1, -1), 2, 2)}


def _linear_combination(terms: Sequence[tuple[float, Element]]) -> Element:
    """The sum of `factor * value` over `terms`, with no multiplication by 1 or -1."""
    (factor, result), *rest = sorted(terms, key=lambda term: term[0] != 1)
    result = result if factor == 1 else result * float(factor)
    for factor, value in rest:
        result = (
            result + value if factor == 1 else result - value if factor == -1 else fma(value, float(factor), result)
        )
    return result


def _paired_columns(matrix: Matrix, vector: Sequence[Element]) -> list[Element] | None:
    """Return matrix @ vector, or None unless columns 1 and 2, 3 and 4, ... differ only in their signs.

    Such pairs belong to opposite nodes. All rows can then share the sum and the difference of each pair's elements.
    """
    pairs = range(1, len(vector) - 1, 2)
    if not pairs or len(vector) % 2 or any(abs(row[n]) != abs(row[n + 1]) for row in matrix for n in pairs):
        return None
    shared = {n: (vector[n] + vector[n + 1], vector[n] - vector[n + 1]) for n in pairs}
    results = []
    for row in matrix:
        terms = [(row[0], vector[0]), (row[-1], vector[-1])]
        terms += [(row[n], shared[n][row[n] != row[n + 1]]) for n in pairs]
        results.append(_linear_combination([(factor, value) for factor, value in terms if factor]))
    return results


def _matrix_times_vector(matrix: Matrix, vector: Sequence[Element]) -> list[Element]:
    """Return matrix @ vector in few operations.

    Two rows that differ only in the signs of their odd columns share the sums of their even and odd terms.
    """
    if len(matrix) < len(vector) and (product := _paired_columns(matrix, vector)):
        return product
    results: dict[tuple[float, ...], Element] = {}
    for row in matrix:
        if row in results:
            continue
        mirrored = tuple(-factor if column % 2 else factor for column, factor in enumerate(row))
        even_terms, odd_terms = (
            [(factor, vector[column]) for column, factor in enumerate(row) if factor and column % 2 == parity]
            for parity in (0, 1)
        )
        if mirrored in matrix and even_terms and odd_terms:
            scale, _ = odd_terms[-1]  # taken out of the sum, it costs nothing in the FMAs below
            even = _linear_combination(even_terms)
            odd = _linear_combination([(factor / scale, value) for factor, value in odd_terms])
            results[row], results[mirrored] = (_linear_combination([(1, even), (x, odd)]) for x in (scale, -scale))
        else:
            results[row] = _linear_combination(even_terms + odd_terms)
    return [results[row] for row in matrix]


def transform_2d(matrix: Matrix, element: Callable[[int, int], Element]) -> Iterator[tuple[int, int, Element]]:
    """Yield each (row, column, value) of matrix @ patch @ matrix', where the patch is `element(row, column)`."""
    size = range(len(matrix[0]))
    columns = [_matrix_times_vector(matrix, [element(row, column) for row in size]) for column in size]
    for row, line in enumerate(zip(*columns, strict=True)):
        for column, value in enumerate(_matrix_times_vector(matrix, line)):
            yield row, column, value


@dataclass(frozen=True)
class Transform:
    """A matrix that is applied to both sides of square patches, for `lanes` features at a time."""

    matrix: Matrix
    lanes: int
    in_int16: bool = False  # whether it computes in int16, and stores words of two features

    @property
    def patch_size(self) -> int:
        return len(self.matrix[0])


@inline
def _transform_vector(transform: Transform, patch: View, target: View) -> None:
    def element(y: int, x: int) -> Value:
        return load(patch, (y, x), transform.lanes, ordered=True)  # type: ignore[no-any-return]

    points: Iterator[tuple[int, int, Value]]
    if transform.in_int16:
        integers = transform_2d(transform.matrix, lambda y, x: Integers.of(element(y, x), DType.INT16))
        points = ((row, column, value.words) for row, column, value in integers)
    else:
        points = transform_2d(transform.matrix, element)
    for row, column, value in points:
        store(target, (row * len(transform.matrix) + column,), value, value.lanes)


@inline
def _filled_patch(transform: Transform, value: Value | int) -> View:
    dtype = DType.INT16 if transform.in_int16 else DType.FLOAT32
    patch = private_of(dtype, transform.patch_size, transform.patch_size, transform.lanes)
    for index in itertools.product(range(transform.patch_size), repeat=2):
        store(patch, index, value, transform.lanes)
    return patch


@device_function
def transform_patch(transform: Transform, image: View, top: int, left: int, target: View, border: Value | int) -> None:
    """Transform the patch at (`top`, `left`) of `image[y, x, feature]` into `target[vector of features, point, lane]`.

    Pixels outside the image have the value `border`.
    """
    features, size, lanes, unmasked = image.shape[2], transform.patch_size, transform.lanes, 0
    if top >= 0 and left >= 0 and top + size <= image.shape[0] and left + size <= image.shape[1]:
        unmasked = features // lanes * lanes
    for feature in range(0, unmasked, lanes):
        _transform_vector(transform, shifted(image, (top, left, feature)), at(target, (feature // lanes,)))
    if unmasked < features:  # copying the part inside the image costs far less than masking each load of the transform
        patch = _filled_patch(transform, border)
        for feature in range(unmasked, features, lanes):
            source = shifted(image, (top, left, feature))
            for y in range(max(-top, 0), min(image.shape[0] - top, size)):
                for x in range(max(-left, 0), min(image.shape[1] - left, size)):
                    if transform.in_int16 and features - feature >= lanes:  # AVX2 has no masks for bytes
                        store(patch, (y, x), load(source, (y, x), lanes), lanes)
                    else:
                        store(patch, (y, x), load(source, (y, x), lanes, features - feature), lanes)
            _transform_vector(transform, patch, at(target, (feature // lanes,)))


@inline
def split_into_vectors(view: View, lanes: int) -> View:
    """View (..., feature) as (vector of features, ..., lane)."""
    return View.of(view.origin, (0, *view.shape), (lanes, *view.steps), view.kind.dtype)


def features_last(tensor: Tensor) -> Tensor:
    """View (batch, group, feature, y, x) as (group, batch, y, x, feature)."""
    return tensor.transpose((1, 0, 3, 4, 2))


def validate_3x3(params: Params[Convolution | WeightsGradient], device: Device) -> str | None:
    if any((axis.size, axis.stride, axis.dilation) != (3, 1, 1) for axis in params.work.window_axes):
        return "needs a 3x3 window with no stride or dilation"
    return validate_features(params, device)


def validate_features(params: Params[Convolution | WeightsGradient], device: Device) -> str | None:
    work = params.work
    if work.x.shape[2] < 2 or (isinstance(work, WeightsGradient) and work.dy.shape[2] < 2):
        return "needs more than one feature a group"
    if isinstance(work, Convolution) and work.is_integer and work.weights.dtype is DType.UINT8:
        return "needs integer weights to be signed, so that their transform fits int16"
    return not_empty(params, device)
