"""The definition, step by step, through the whole matrix of scores."""

import functools

from dpprims.kernels import reduction
from dpprims.kernels.attention.formulas import Attention
from dpprims.kernels.matmul import gpu_tile
from dpprims.kernels.reduction import gpu_group, ref
from dpprims.selector import EVERYTHING, FALLBACK, DType, Params, Planner, Product, Tensor, Variant
from dpprims.selector.expression import SUM

QUERY, KEY, WIDTH = 2, 3, 4


def plan(products: list[Variant], rows: list[Variant], params: Params[Attention], planner: Planner) -> None:
    work = params.work
    dtype = DType.FLOAT64 if work.q.dtype == DType.FLOAT64 else DType.FLOAT32

    def multiply(*factors: tuple[Tensor, int, int], into: tuple[Tensor, int, int]) -> None:
        """Each tensor comes with the places of its last two axes. The one that `into` lacks is summed."""
        target, *sources = (tensor.along((0, 1, *axes), 5) for tensor, *axes in (into, *factors))
        (summed,) = {QUERY, KEY, WIDTH} - set(into[1:])
        shape = tuple(
            max((each.shape[axis] for each in (target, *sources)), key=lambda size: size != 1) for axis in range(5)
        )
        kept = (
            [axis for axis in into[1:] if axis in factors[0][1:]],
            [axis for axis in into[1:] if axis in factors[1][1:]],
        )
        stores = [(target, SUM * sources[2] if sources[2:] else SUM)]
        planner.include(
            Product.of(shape, stores, (summed,), sources[0], sources[1], tuple(kept[0]), tuple(kept[1])), products
        )

    scores, factors = planner.scratch(work.shape, dtype), planner.scratch((*work.shape[:3], 1), dtype)
    multiply((work.q, QUERY, WIDTH), (work.k, KEY, WIDTH), into=(scores, QUERY, KEY))
    planner.include(work.weights(scores, factors), rows)
    if not work.gradients:
        multiply((scores, QUERY, KEY), (work.v, KEY, WIDTH), (factors, QUERY, KEY), into=(work.y, QUERY, WIDTH))
        return
    (dq, dk, dv), slopes = work.gradients, planner.scratch(work.shape, dtype)
    multiply((work.y, QUERY, WIDTH), (work.v, KEY, WIDTH), into=(slopes, QUERY, KEY))
    planner.include(work.score_gradients(scores, factors, slopes), rows)
    multiply((slopes, QUERY, KEY), (work.k, KEY, WIDTH), into=(dq, QUERY, WIDTH))
    multiply((slopes, QUERY, KEY), (work.q, QUERY, WIDTH), into=(dk, KEY, WIDTH))
    multiply((scores, QUERY, KEY), (work.y, QUERY, WIDTH), into=(dv, KEY, WIDTH))


REF = Variant("ref", EVERYTHING, functools.partial(plan, [ref.VARIANT], [ref.VARIANT]), FALLBACK)
_ON_GPU = [*reduction.GPU_VARIANTS, ref.VARIANT]
GPU = Variant("gpu_tile", gpu_group.KEY, functools.partial(plan, [gpu_tile.VARIANT, *_ON_GPU], _ON_GPU))
