"""Compressed weights: a matrix kept as bfloat16, or as 8-bit or 4-bit codes with a scale for each group of a row.

One array of 32-bit words holds the codes, then the scales, then any zero points. All are cut into panels of 16 rows,
which are interleaved so that a vector holds one word of each row. Neighbours in a row lie at the same bits of a word's
two halves, so a shift and a mask give the pair of int16 that a dot-product instruction takes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from dpprims.selector.dispatch import ceil_div, round_up
from dpprims.selector.dtype import DType
from dpprims.selector.expression import SUM, Expr, affine, quotient, runtime_scalar, take
from dpprims.selector.loop import Product, dot
from dpprims.selector.tensor import Shape, Tensor, dense_strides

BITS = {"bfloat16": 16, "int8": 8, "int4": 4}
PANEL = 16  # rows, so that one word of each fills a cache line
GROUP_ALIGNMENT = 8  # each group is padded to a multiple of this, which is whole words at every width


@dataclass(frozen=True)
class Encoding:
    """How a weight is stored. An integer code stands for (code - zero point) * scale, and is unsigned."""

    bits: int
    scale_type: DType | None  # None for bfloat16 weights
    zero_point_type: DType | None = None  # None if every zero point is `middle`

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    def first_bit(self, place: Any) -> Any:
        """Where the weight numbered `place` within its word starts. `place` is a number or an expression."""
        half = place & 1
        return half * 16 + (place - half) * (self.bits // 2)

    def __str__(self) -> str:
        return next(name for name, bits in BITS.items() if bits == self.bits)


@dataclass(frozen=True)
class Compression:
    """The format of one array of weights. Its last axes, of `columns` elements together, are a row of the matrix."""

    encoding: Encoding
    shape: Shape
    columns: int
    group_size: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // self.columns

    @property
    def groups(self) -> int:
        return ceil_div(self.columns, self.group_size)

    @property
    def padded_group(self) -> int:
        return round_up(self.group_size, GROUP_ALIGNMENT)

    @property
    def panels(self) -> int:
        return ceil_div(self.rows, PANEL)

    @property
    def part_words(self) -> tuple[int, int, int]:
        """The sizes of the codes, the scales and the zero points."""
        encoding, count = self.encoding, self.panels * self.groups * PANEL
        scales, zero_points = (
            count * dtype.bits // 32 if dtype else 0 for dtype in (encoding.scale_type, encoding.zero_point_type)
        )
        return count * self.padded_group // encoding.per_word, scales, zero_points

    def __str__(self) -> str:
        groups = f" in groups of {self.group_size}" if self.encoding.scale_type else ""
        zero_points = " with zero points" if self.encoding.zero_point_type else ""
        return f"{self.encoding}{list(self.shape)}{groups}{zero_points}"


def _read(part: Tensor, offset: Expr) -> Expr:
    return take(part.view((part.size,), (1,)), {0: offset})


@dataclass(frozen=True)
class CompressedMatrix:
    """The views of the words that hold compressed weights."""

    words: Tensor
    compression: Compression

    def _part(self, first_word: int, dtype: DType, *inner: int) -> Tensor:
        shape = (self.compression.panels, self.compression.groups, *inner)
        start = (self.words.start + first_word) * 32 // dtype.bits
        return replace(self.words, shape=shape, strides=dense_strides(shape), dtype=dtype, start=start)

    @property
    def codes(self) -> Tensor:
        """(panel, group, word, row of the panel)"""
        return self._part(0, DType.INT32, self.compression.padded_group // self.compression.encoding.per_word, PANEL)

    @property
    def halves(self) -> Tensor:
        """The codes as bfloat16 weights, with a last axis for the two in each word."""
        return self._part(0, DType.BFLOAT16, *self.codes.shape[2:], 2)

    @property
    def scales(self) -> Tensor | None:
        """(panel, group, row of the panel)"""
        dtype = self.compression.encoding.scale_type
        return self._part(self.compression.part_words[0], dtype, PANEL) if dtype else None

    @property
    def zero_points(self) -> Tensor | None:
        dtype = self.compression.encoding.zero_point_type
        return self._part(sum(self.compression.part_words[:2]), dtype, PANEL) if dtype else None

    @property
    def stand_in(self) -> Tensor:
        """A dense float32 tensor of the weights' shape, with which to make a product for `CompressedProduct.like`."""
        shape = self.compression.shape
        return replace(self.words, shape=shape, strides=dense_strides(shape), dtype=DType.FLOAT32)

    def element(self, row: Expr, column: Expr) -> Expr:
        """The value of one weight."""
        compression, encoding = self.compression, self.compression.encoding
        group, lane = quotient(column, compression.group_size), row & PANEL - 1
        place = column - group * compression.group_size
        cell = quotient(row, PANEL) * runtime_scalar(compression.groups) + group
        word = (cell * self.codes.shape[2] + quotient(place, encoding.per_word)) * PANEL + lane
        if self.scales is None:
            return _read(self.halves, 2 * word + (place & 1))
        first_bit = encoding.first_bit((place & encoding.per_word - 1).to(DType.INT32))
        code = Expr.apply("lshr", _read(self.codes, word), first_bit) & (1 << encoding.bits) - 1
        zero_point = _read(self.zero_points, cell * PANEL + lane) if self.zero_points else encoding.middle
        return (code - zero_point) * _read(self.scales, cell * PANEL + lane)


@dataclass(frozen=True, eq=False, kw_only=True)
class CompressedProduct(Product):
    """A product whose `b` decompresses `matrix`. Variants that know the format read that, and all others `b`."""

    matrix: CompressedMatrix
    # Index tensors: the row and the column of the matrix that each index of the product reads.
    matrix_row: Tensor
    matrix_column: Tensor

    @classmethod
    def like(cls, product: Product, matrix: CompressedMatrix) -> CompressedProduct:
        """Put `matrix` in the place of `product.b`, which is a view of its `stand_in`."""
        assert isinstance(product.b, Tensor)
        steps = [divmod(stride, matrix.compression.columns) for stride in product.b.strides]
        row, column = (
            affine(product.shape, {axis: step[part] for axis, step in enumerate(steps) if step[part]})
            for part in (0, 1)
        )
        b = matrix.element(row, column)
        epilogue = product.replaced({dot(product.a, product.b): SUM}).stores
        plain = Product.of(product.shape, epilogue, product.reduced, product.a, b, product.rows, product.columns)
        return cls(
            plain.shape,
            plain.stores,
            plain.reduced,
            a=plain.a,
            b=plain.b,
            rows=plain.rows,
            columns=plain.columns,
            matrix=matrix,
            matrix_row=row.leaf.broadcast_to(product.shape),
            matrix_column=column.leaf.broadcast_to(product.shape),
        )
