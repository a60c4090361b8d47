"""Attention by its definition: a product, a softmax and another product, with the whole matrix of scores in memory."""

import functools
from typing import NamedTuple

from dpprims.kernels import reduction
from dpprims.kernels.attention.formulas import Attention
from dpprims.kernels.matmul import gpu_tile
from dpprims.kernels.reduction import gpu_group, ref
from dpprims.selector import EVERYTHING, FALLBACK, Loop, Params, Planner, Product, Tensor, Variant
from dpprims.selector.expression import SUM, substitute
from dpprims.selector.loop import Factor, restride

# Every product runs over the axes (batch, key head, query head within its group, query, key, head_dim).
MEMBER, QUERY, KEY, HEAD_DIM = 2, 3, 4, 5
RANK = 6


class _Matrices(NamedTuple):
    """A tensor of shape (batch, head, rows, columns), and the axes of the product that its last two are."""

    tensor: Tensor
    rows: int
    columns: int

    @property
    def axes(self) -> set[int]:
        return {self.rows, self.columns, *[MEMBER] * (self.rows == QUERY)}

    def place(self, work: Attention, tensor: Tensor) -> Tensor:
        """View `tensor`, which broadcasts to this one, in the axes of the product."""
        heads = work.k.shape[1], work.group if self.rows == QUERY else 1
        grouped = tensor.broadcast_to(self.tensor.shape).split(1, heads)
        return grouped.along((0, 1, MEMBER, self.rows, self.columns), RANK)

    def factor(self, work: Attention) -> Factor:
        """Keys and values that are not valid are read as 0, since a weight of 0 would not clear a NaN."""
        if self.rows == QUERY or not work.key_length:
            return self.place(work, self.tensor)
        return substitute(work.if_valid(self.tensor, self.tensor.shape, 2), {}, functools.partial(self.place, work))


def _product(work: Attention, a: _Matrices, b: _Matrices, result: _Matrices, epilogue: Loop | None = None) -> Product:
    """Return the product of `a` and `b` over the axes that `result` lacks. With no epilogue, it is stored there."""
    sizes = {
        axis: size
        for each in (a, b)
        for axis, size in zip((each.rows, each.columns), each.tensor.shape[2:], strict=True)
    }
    shape = (*work.k.shape[:2], work.group, sizes[QUERY], sizes[KEY], sizes[HEAD_DIM])
    stores = restride(epilogue.stores if epilogue else [(result.tensor, SUM)], functools.partial(result.place, work))
    summed, rows, columns = (tuple(sorted(axes)) for axes in (a.axes & b.axes, a.axes - b.axes, b.axes - a.axes))
    return Product.of(shape, stores, summed, a.factor(work), b.factor(work), rows, columns)


def plan(products: list[Variant], reductions: list[Variant], params: Params[Attention], planner: Planner) -> None:
    work, dtype = params.work, params.work.accumulator_type
    q, y = _Matrices(work.q, QUERY, HEAD_DIM), _Matrices(work.y, QUERY, HEAD_DIM)
    k, v = _Matrices(work.k, KEY, HEAD_DIM), _Matrices(work.v, KEY, HEAD_DIM)
    scores = _Matrices(planner.scratch(work.shape, dtype), QUERY, KEY)
    factors = planner.scratch((*work.shape[:3], 1), dtype)
    planner.include(_product(work, q, k, scores), products)
    planner.include(work.weights(scores.tensor, factors), reductions)
    if work.epilogue:
        planner.include(_product(work, scores, v, y, work.epilogue.replaced({SUM: SUM * factors})), products)
        return
    (dq, dk, dv), dscores = work.gradients, _Matrices(planner.scratch(work.shape, dtype), QUERY, KEY)
    planner.include(_product(work, y, v, dscores), products)
    planner.include(work.score_gradients(scores.tensor, factors, dscores.tensor), reductions)
    planner.include(_product(work, dscores, k, q._replace(tensor=dq)), products)
    planner.include(_product(work, dscores, q, k._replace(tensor=dk)), products)
    planner.include(_product(work, scores, y, v._replace(tensor=dv)), products)


REF = Variant("ref", EVERYTHING, functools.partial(plan, [ref.VARIANT], [ref.VARIANT]), FALLBACK)
_ON_GPU = [*reduction.GPU_VARIANTS, ref.VARIANT]
GPU = Variant("gpu_tile", gpu_group.KEY, functools.partial(plan, [gpu_tile.VARIANT, *_ON_GPU], _ON_GPU))
