"""Chooses a CPU's micro-kernel for a product, and puts 8-bit and 16-bit factors into the words that it takes."""

import math
from collections.abc import Callable
from dataclasses import replace

from dpprims.kernels import reduction
from dpprims.kernels.language.micro_kernel import (
    BFLOAT16_PAIRS,
    BYTE_QUADS,
    FLOAT32_FMA,
    INT16_PAIRS,
    MicroKernel,
    accelerated,
)
from dpprims.kernels.language.tile import SOME_ROWS
from dpprims.kernels.matmul.matrices import Sizes
from dpprims.kernels.matmul.packing import packed_as
from dpprims.selector import Capability, Device, DType, Loop, Planner, Product, Tensor, ceil_div
from dpprims.selector.expression import Expr, lift, reduce_int32_sum, substitute
from dpprims.selector.loop import Factor, dot
from dpprims.selector.sizes import hint
from dpprims.selector.tensor import dense_strides
from dpprims.selector.work import Work, are_8_bit

TO_UNSIGNED = 128  # adding this makes an int8 a uint8
# Rounding to bfloat16 takes about as long as multiplying by one vector, so smaller products stay in float32.
MIN_WIDTH, MIN_DEPTH = 32, 16
MIN_ROWS_TO_PACK = 64  # the same for a B that is packed at every run
# Scaling to int16 takes a launch of its own for each factor, and several passes over B.
MIN_SCALED = Sizes(height=256, width=64, depth=64)  # the height matters only for a B that is packed at every run
MIN_SCALED_PRODUCTS = 1 << 18
MAX_SCALED_DEPTH = 1 << 14  # the error grows with the root of the depth, and reaches that of bfloat16 here


def micro_kernel_for(a: Factor, b: Factor, sizes: Sizes, precision: DType, device: Device) -> MicroKernel:
    """Return the fastest micro-kernel that `precision` permits for the product of `a` and `b`."""
    depth, sizes = sizes.depth, hint(sizes)  # only the limit on the depth affects more than speed
    if are_8_bit(a, b):
        assert isinstance(b, Tensor)
        if b.dtype is DType.INT8 and (quads := accelerated(BYTE_QUADS, device)):
            return quads
        exact = accelerated(INT16_PAIRS, device) or INT16_PAIRS
        # With few rows, fetching B takes longer than widening it.
        return replace(exact, b_type=b.dtype) if sizes.height <= SOME_ROWS else exact
    if precision is not DType.BFLOAT16 or not isinstance(b, Tensor):
        return FLOAT32_FMA
    if pairs := accelerated(BFLOAT16_PAIRS, device):
        pays = sizes.width >= MIN_WIDTH and sizes.depth >= MIN_DEPTH and (b.packed or sizes.height >= MIN_ROWS_TO_PACK)
        return pairs if pays else FLOAT32_FMA
    pays = (
        sizes.width >= MIN_SCALED.width
        and sizes.depth >= MIN_SCALED.depth
        and (b.packed or sizes.height >= MIN_SCALED.height)
        and math.prod(sizes) >= MIN_SCALED_PRODUCTS
    )
    pairs = int16_for_floats(device) if pays else None
    return pairs if pairs and depth <= MAX_SCALED_DEPTH else FLOAT32_FMA


def int16_for_floats(device: Device) -> MicroKernel | None:
    """Return the micro-kernel for pairs of int16, if it is faster on `device` than float32."""
    pairs = accelerated(INT16_PAIRS, device)
    return pairs if pairs and (not pairs.adds_separately or Capability.FAST_VPMADDWD in device.capabilities) else None


def is_scaled(work: Work, micro_kernel: MicroKernel) -> bool:
    """Whether `micro_kernel` multiplies the floats of `work` as scaled integers."""
    return micro_kernel.accumulator.is_integer and not work.is_integer


def offset_of_a(a: Factor, micro_kernel: MicroKernel) -> int:
    """Return what is added to each element of `a` as it is converted for `micro_kernel`."""
    is_signed = isinstance(a, Tensor) and a.dtype is DType.INT8
    return TO_UNSIGNED if is_signed and micro_kernel.a_type is DType.UINT8 else 0


def corrected(product: Product, offset: int, planner: Planner) -> Product:
    """Return `product` with an epilogue that first takes out what adding `offset` to all of A adds to the sums."""
    b = product.b
    assert isinstance(b, Tensor)
    pairs = list(enumerate(zip(b.shape, b.strides, strict=True)))
    terms = b.view((size if stride or axis in product.reduced else 1 for axis, (size, stride) in pairs), b.strides)
    shape = tuple(1 if axis in product.reduced else size for axis, size in enumerate(terms.shape))

    def fill(planner: Planner, target: Tensor) -> None:
        stores = ((target, reduce_int32_sum(lift(terms)) * offset),)
        planner.include(Loop(terms.shape, stores, product.reduced), reduction.VARIANTS)

    excess = packed_as("column sums", terms, shape, DType.INT32, fill, planner).broadcast_to(product.shape)
    return with_sums(product, lambda sums: sums - excess)


def with_sums(product: Product, change: Callable[[Expr], Expr]) -> Product:
    """Return `product` with an epilogue that first applies `change` to the sums."""
    sums = dot(product.a, product.b)
    return product.with_stores((target, substitute(value, {sums: change(sums)})) for target, value in product.stores)


def in_words(a: Tensor, micro_kernel: MicroKernel) -> Tensor:
    """View the first element of each word along the last axis of `a`, which is contiguous."""
    step = micro_kernel.depth_per_word
    return a.narrow(a.rank - 1, 0, ceil_div(a.shape[-1], step), step).with_constant_strides(1)


def scratch_with_slack(shape: tuple[int, ...], dtype: DType, order: tuple[int, ...] | None, planner: Planner) -> Tensor:
    """Allocate scratch in which a word may start at any element, even the last."""
    memory = planner.scratch((math.prod(shape) + 32 // dtype.bits - 1,), dtype)
    return memory.view(shape, dense_strides(shape, order))
