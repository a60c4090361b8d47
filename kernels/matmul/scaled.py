"""Turns a product of floats into one of int16 (see scaled_kernels.py), whose epilogue multiplies by the scales."""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

from dpprims.kernels.language.micro_kernel import MAX_LANES
from dpprims.kernels.language.tile import Tile
from dpprims.kernels.matmul import panels
from dpprims.kernels.matmul.matrices import Axes
from dpprims.kernels.matmul.packing import packed_as
from dpprims.kernels.matmul.prologue import Matrix
from dpprims.kernels.matmul.scaled_kernels import scale_panels, scale_rows
from dpprims.selector import Constants, DType, Planner, Product, Shape, Tensor, ceil_div, core_each, round_up
from dpprims.selector.tensor import dense_strides


class Scaled(NamedTuple):
    integers: Tensor
    scales: Tensor  # over the product's axes


def _over_product(scales: Tensor, runs: tuple[Shape, ...], product: Product) -> Tensor:
    """View `scales`, which has an axis for each of `runs`, over the product's own axes."""
    for axis, run in reversed(list(enumerate(runs))):
        scales = scales.split(axis, product.sizes(run))
    return scales.along(list(itertools.chain(*runs)), len(product.shape)).broadcast_to(product.shape)


def rows(product: Product, axes: Axes, a: Matrix, planner: Planner) -> Scaled:
    """Return A as (*batch, *rows, depth), with the axes of its depth merged and filled up to whole words."""
    outer, depth = a.lead.shape[: -len(axes.depth)], a.lead.shape[-len(axes.depth) :]
    count, length = math.prod(outer), math.prod(depth)
    integers = planner.scratch((count, round_up(length, MAX_LANES) + MAX_LANES), DType.INT16)
    scales = planner.scratch((count,))
    dispatch = core_each(planner.device, count, 3 * integers.nbytes)
    planner.launch(scale_rows, dispatch, Constants(prologue=a.prologue), a.argument, outer, depth, integers, scales)
    in_words = integers.narrow(1, 0, round_up(length, 2)).split(0, outer)
    return Scaled(in_words, _over_product(scales.split(0, outer), (*axes.batch, *axes.rows), product))


def round_panels(floats: Tensor, words: Tensor, scales: Tensor | None, tile: Tile, planner: Planner) -> None:
    """Plan `scale_panels`. The leading axes of each tensor number the panels."""

    def numbered(tensor: Tensor, kept: int) -> Tensor | None:
        return tensor.merged([range(tensor.rank - kept), *([axis] for axis in range(tensor.rank - kept, tensor.rank))])

    dispatch = core_each(planner.device, math.prod(floats.shape[:-2]), floats.nbytes + words.nbytes)
    arguments = numbered(floats, 2), numbered(words, 2), (numbered(scales, 1),) if scales else ()
    planner.launch(scale_panels, dispatch, Constants(tile=Tile(1, tile.vectors, tile.lanes)), *arguments)


def columns(product: Product, axes: Axes, tile: Tile, planner: Planner) -> Scaled:
    """Return B as panels of words. One block of memory holds them, and then their scales."""
    b = product.b
    assert isinstance(b, Tensor)
    b = panels.without_broadcast_batch(b, axes.of_b)
    *batch, depth, width = panels.merged_shape(b, axes.of_b)
    across = ceil_div(width, tile.columns)
    of_words, of_scales = (*batch, across, ceil_div(depth, 2), tile.columns), (*batch, across, tile.columns)

    def parts(block: Tensor) -> tuple[Tensor, Tensor]:
        scales = replace(block, dtype=DType.FLOAT32).view(of_scales, dense_strides(of_scales), math.prod(of_words))
        return block.view(of_words, dense_strides(of_words)), scales

    def fill(planner: Planner, block: Tensor) -> None:
        floats = panels.packed(replace(b, packed=False), axes.of_b, Tile(1, tile.vectors, tile.lanes), planner)
        round_panels(floats.narrow(floats.rank - 2, 0, depth), *parts(block), tile, planner)

    source, size = b.transpose(list(itertools.chain(*axes.of_b))), math.prod(of_words) + math.prod(of_scales)
    words, scales = parts(packed_as("scaled panels", source, (size,), DType.INT32, fill, planner, of_words))
    whole_batch = tuple(product.shape[axis] for (axis,) in axes.batch)
    by_column = scales.view((*whole_batch, width), (*scales.strides[:-2], 1))
    integers = words.broadcast_to((*whole_batch, *of_words[-3:])).with_constant_strides(2)
    return Scaled(integers, _over_product(by_column, (*axes.batch, axes.columns), product))
