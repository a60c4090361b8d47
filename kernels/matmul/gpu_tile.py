"""Plans a product for the tiled GPU kernel: the tile's shape, the parts of the depth, and how each factor is read."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from dpprims.kernels import reduction
from dpprims.kernels.elementwise.gpu_shapes import VECTOR, WITH_LOCAL_MEMORY, too_large, vector_lanes
from dpprims.kernels.language.narrow import divisors
from dpprims.kernels.matmul.gpu_kernel import Factor, multiply_tiles
from dpprims.kernels.matmul.gpu_kernel import Shape as TileShape
from dpprims.kernels.matmul.matrices import Axes, sizes
from dpprims.selector import (
    BEST,
    FAIR,
    Constants,
    Device,
    Dispatch,
    LocalMemory,
    Loop,
    Operands,
    Params,
    Planner,
    Product,
    Shape,
    Tensor,
    Variant,
    ceil_div,
    round_up,
)
from dpprims.selector.expression import SUM, Expr, lift, reduce_sum, substitute, tensors_in
from dpprims.selector.loop import dot

Element = tuple[Expr, Expr]  # a factor's value, and whether it is there or padding

# Each with its share of the largest one's speed, once the device is full.
TILES = {
    TileShape(16, 16, 2, 2, 8): 1.0,
    TileShape(8, 8, 2, 2, 8): 0.92,
    TileShape(16, 16, 2, 1, 16): 0.85,
    TileShape(8, 16, 2, 1, 8): 0.8,
    TileShape(16, 16, 1, 1, 16): 0.72,
    TileShape(8, 8, 1, 1, 8): 0.45,
}
TUNABLES = {"tile": range(1, len(TILES) + 1), "parts": (1, 4)}
SPARE_REGISTERS = 56
FULL = 256  # items that keep busy what one work-group runs on: an Xe core, or a multiprocessor
# In multiply-adds of one such core.
LAUNCH, PARTIAL_SUM, SET_UP = 400_000, 30, 24


def _cost(tile: TileShape, parts: int, problem: Shape, device: Device) -> float:
    (batch, height, width, depth), cores = problem, max(device.busy_items // (8 * FULL), 1)
    groups = ceil_div(parts * batch * ceil_div(height, tile.rows) * ceil_div(width, tile.columns), cores)
    steps = round_up(ceil_div(depth, parts), tile.depth) + SET_UP
    multiplying = max(groups, 1.25 * FULL / tile.items) * tile.rows * tile.columns * steps / TILES[tile]
    return multiplying + (parts > 1) * (LAUNCH + PARTIAL_SUM * parts * batch * height * width / cores)


def _fits(tile: TileShape, factors: Sequence[Factor], device: Device) -> bool:
    """Whether its sums, the elements in flight and their addresses leave room in the registers for an epilogue."""
    registers = VECTOR * VECTOR * tile.tall * tile.wide + VECTOR * (tile.tall + tile.wide) + SPARE_REGISTERS
    for factor, side in zip(factors, (tile.rows, tile.columns), strict=True):
        gathers = any(step[0] == "take" for step in factor.program.instructions)
        registers += side * tile.depth // (tile.items * factor.lanes) * (factor.lanes + 2 + 3 * gathers)
    return tile.items <= device.max_work_group_size and registers <= device.item_registers


def _choose(factors: Sequence[Factor], problem: Shape, device: Device, tile: int, parts: int) -> tuple[TileShape, int]:
    """A `tile`, counted from the smallest, or a number of `parts` may be given."""
    fitting = [each for each in TILES if _fits(each, factors, device)] or list(TILES)[-1:]
    splits = (
        [parts]
        if parts
        else [n for n in (*range(1, 9), 12, 16, 24, 32, 48, 64, 128, 256) if n == 1 or n * 32 <= problem[3]]
    )
    ways = [(each, split) for each in (fitting[-tile:][:1] if tile else fitting) for split in splits]
    return min(ways, key=lambda way: _cost(way[0], way[1], problem, device))


def _merging(tensors: Sequence[Tensor], batch: Shape, *groups: Shape) -> tuple[Callable[[Tensor], Tensor], Any]:
    """A view with the batch axes and then each group's, merged where all tensors allow; and each group's sizes."""
    runs: list[list[list[int]]] = [[[]] for _ in groups]
    for mine, group in zip(runs, groups, strict=True):
        for axis in group:
            if not all(tensor.merged([[*mine[-1], axis]]) for tensor in tensors):
                mine.append([])
            mine[-1].append(axis)

    def view(tensor: Tensor) -> Tensor:
        merged = tensor.merged([*([axis] for axis in batch), *(run for mine in runs for run in mine)])
        assert merged is not None
        return merged

    return view, [tuple(math.prod(tensors[0].shape[axis] for axis in run) for run in mine) for mine in runs]


def _factor(element: Element, shape: Shape, batch: Shape, side: Shape, depth: Shape) -> tuple[Factor, Any]:
    whole = [substitute(each, {}, lambda tensor: tensor.broadcast_to(shape)) for each in element]
    tensors = tensors_in(whole)
    along_depth = any(tensor.strides[axis] == 1 for tensor in tensors if tensor.slot >= 0 for axis in depth)
    view, shapes = _merging(tensors, batch, *((side, depth) if along_depth else (depth, side)))
    values, operands = [substitute(each, {}, view) for each in whole], Operands()
    steady = not any(tensor.strides[-1] for tensor in tensors_in(values[1:]))
    lanes = VECTOR if steady and vector_lanes(shapes[1][-1], values) == VECTOR else 1
    factor = Factor(operands.program(results=values), lanes, along_depth)
    return factor, (operands.arguments, tuple(map(divisors, shapes if along_depth else shapes[::-1])))


def launch(result: Loop, a: Element, b: Element, axes: Axes, planner: Planner, tile: int = 0, parts: int = 0) -> None:
    """`result` has the axes of both factors, and `SUM` in its stores."""
    rows, columns, depth = sum(axes.rows, ()), axes.columns, sum(axes.depth, ())
    if any(result.targets[0].strides[axis] == 1 for axis in rows):
        a, b, rows, columns = b, a, columns, rows
    batch = tuple(axis for (axis,) in axes.batch if result.shape[axis] > 1)
    problem = _, height, width, deep = tuple(math.prod(result.sizes(each)) for each in (batch, rows, columns, depth))
    (first, of_a), (second, of_b) = (
        _factor(element, result.shape, batch, side, depth) for element, side in ((a, rows), (b, columns))
    )
    shape, parts = _choose((first, second), problem, planner.device, tile, parts)
    chunk = round_up(ceil_div(deep, parts), shape.depth)
    parts = ceil_div(deep, chunk)

    view, shapes = _merging(result.tensors, batch, rows, columns)
    stores = final = result.viewed(lambda tensor: view(tensor).broadcast_to((parts, *view(tensor).shape)), [0])
    if parts > 1:
        sums = planner.scratch(final.shape)
        flat = sums.reshaped((parts, *result.sizes(batch), height, width))
        assert flat is not None
        stores, shapes = Loop(flat.shape, ((flat, SUM),)), [(height,), (width,)]
    epilogue, operands = stores.as_program(given=[SUM])
    lanes = VECTOR if vector_lanes(shapes[1][-1], stores.values, stores.targets) == VECTOR else 1
    grid = (parts, *result.sizes(batch), ceil_div(height, shape.rows), ceil_div(width, shape.columns))
    planner.launch(
        multiply_tiles,
        Dispatch(math.prod(grid), shape.items),
        Constants(shape=shape, a=first, b=second, epilogue=epilogue, lanes=lanes),
        (of_a, of_b),
        (operands, *map(divisors, shapes)),
        divisors(grid),
        (height, width, deep, chunk),
        LocalMemory(2 * shape.slice_floats),
    )
    if parts > 1:
        planner.include(final.replaced({SUM: reduce_sum(sums)}), reduction.GPU_VARIANTS)


def validate(params: Params[Product], device: Device) -> str | None:
    return (
        "does not take empty tensors" if params.work.size == 0 else too_large(params.work.tensors, params.work.values)
    )


def priority(params: Params[Product], device: Device) -> int:
    """A matrix times a vector or two is a reduction."""
    return BEST if min(sizes(params.work)[:2]) > 2 else FAIR + 1


def plan(params: Params[Product], planner: Planner, **tuning: int) -> None:
    product = params.work
    result = product.replaced({dot(product.a, product.b): SUM})
    launch(result, (lift(product.a), lift(True)), (lift(product.b), lift(True)), Axes.of(product), planner, **tuning)


VARIANT = Variant("gpu_tile", WITH_LOCAL_MEMORY, plan, priority, validate, TUNABLES)
