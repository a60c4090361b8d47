"""Plans a product for the GPU's tiled kernel: the tile, the split of the depth, and how each factor is read."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from dpprims.kernels import reduction
from dpprims.kernels.elementwise.gpu_shapes import VECTOR, WITH_LOCAL_MEMORY, too_large, vector_lanes
from dpprims.kernels.language.int32 import divisors
from dpprims.kernels.language.micro_kernel import INT32_MULTIPLY_ADD
from dpprims.kernels.matmul.gpu_kernel import FactorArguments, FactorProgram, GroupTile, ResultArguments, multiply_tiles
from dpprims.kernels.matmul.matrices import Axes, Sizes, epilogue_of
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
from dpprims.selector.sizes import hint

# Each tile's speed on a full device, relative to the largest one's.
TILES = {
    GroupTile(items_down=16, items_across=16, blocks_down=2, blocks_across=2, depth=8): 1.0,
    GroupTile(items_down=8, items_across=8, blocks_down=2, blocks_across=2, depth=8): 0.92,
    GroupTile(items_down=16, items_across=16, blocks_down=2, blocks_across=1, depth=16): 0.85,
    GroupTile(items_down=8, items_across=16, blocks_down=2, blocks_across=1, depth=8): 0.8,
    GroupTile(items_down=16, items_across=16, blocks_down=1, blocks_across=1, depth=16): 0.72,
    GroupTile(items_down=8, items_across=8, blocks_down=1, blocks_across=1, depth=8): 0.45,
}
DEPTH_PARTS = (*range(1, 9), 12, 16, 24, 32, 48, 64, 128, 256)  # the choices for split-K
MIN_PART_DEPTH = 32
TUNABLES = {"tile": range(1, len(TILES) + 1), "parts": (1, 4)}

# Registers of a work-item, besides its sums and the vectors in flight.
EPILOGUE_REGISTERS, ADDRESS_REGISTERS, GATHER_REGISTERS = 56, 2, 3

# A core is what one work-group runs on: an Xe core, or a streaming multiprocessor.
RESIDENT_ITEMS = 2048  # the work-items that one core holds at once
SATURATING_ITEMS = 320  # with fewer, a core is bound by latency and takes just as long
# Costs, in multiply-adds of one core.
LAUNCH_COST, PARTIAL_SUM_COST = 400_000, 30
SETUP_DEPTH = 24  # a tile's set-up and epilogue take as long as this many steps along the depth
MAX_VECTOR_SIDE = 2  # a product with at most this many rows or columns runs faster as a reduction


class Element(NamedTuple):
    """One element of a factor."""

    value: Expr
    is_data: Expr = lift(True)  # false in padding
    narrow_integers: bool = True  # whether all its integers are known to fit 32 bits


class _Choice(NamedTuple):
    tile: GroupTile
    parts: int


def _cost(choice: _Choice, matrices: int, sizes: Sizes, device: Device) -> float:
    """Estimate the time that `choice` takes, in multiply-adds of one core."""
    (tile, parts), (height, width, depth), cores = choice, sizes, max(device.busy_items // RESIDENT_ITEMS, 1)
    groups_per_core = ceil_div(parts * matrices * ceil_div(height, tile.rows) * ceil_div(width, tile.columns), cores)
    steps = round_up(ceil_div(depth, parts), tile.depth) + SETUP_DEPTH
    multiplying = max(groups_per_core, SATURATING_ITEMS / tile.items) * tile.rows * tile.columns * steps / TILES[tile]
    return multiplying + (parts > 1) * (LAUNCH_COST + PARTIAL_SUM_COST * parts * matrices * height * width / cores)


def _fits(tile: GroupTile, factors: Sequence[FactorProgram], device: Device) -> bool:
    """Return whether the device allows `tile`'s work-group, and its work-items have registers left for an epilogue."""
    sums, operands = VECTOR**2 * tile.blocks_down * tile.blocks_across, VECTOR * (tile.blocks_down + tile.blocks_across)
    registers = sums + operands + EPILOGUE_REGISTERS
    for factor, extent in zip(factors, (tile.rows, tile.columns), strict=True):
        gathers = factor.program.gathers
        vectors = extent * tile.depth // (tile.items * factor.lanes)
        registers += vectors * (factor.lanes + ADDRESS_REGISTERS + GATHER_REGISTERS * gathers)
    return tile.items <= device.max_work_group_size and registers <= device.item_registers


def _choices(factors: Sequence[FactorProgram], depth: int, device: Device, tile: int, parts: int) -> list[_Choice]:
    """Return the candidate pairs of a tile and a number of split-K parts.

    Tuning may fix `tile`, counted from 1 for the smallest, or the number of `parts`. 0 leaves either free.
    """
    tiles = [each for each in TILES if _fits(each, factors, device)] or list(TILES)[-1:]
    splits = [parts] if parts else [n for n in DEPTH_PARTS if n == 1 or n * MIN_PART_DEPTH <= depth]
    return [_Choice(each, split) for each in (tiles[-tile:][:1] if tile else tiles) for split in splits]


class _Merging:
    """Keeps the batch axes, and merges the axes in each of `classes` (rows, columns or depth) as `tensors` allow."""

    def __init__(self, tensors: Sequence[Tensor], batch: Shape, *classes: Shape) -> None:
        self._axes = [[axis] for axis in batch]
        self.shapes: list[Shape] = []  # each class's shape after merging
        for axes in classes:
            runs: list[list[int]] = [[]]
            for axis in axes:
                if not all(tensor.merged([[*runs[-1], axis]]) for tensor in tensors):
                    runs.append([])
                runs[-1].append(axis)
            self._axes += runs
            self.shapes.append(tuple(math.prod(tensors[0].shape[axis] for axis in run) for run in runs))

    def view(self, tensor: Tensor) -> Tensor:
        merged = tensor.merged(self._axes)
        assert merged is not None
        return merged


def _factor(
    element: Element, shape: Shape, batch: Shape, extent: Shape, depth: Shape
) -> tuple[FactorProgram, FactorArguments]:
    """Return the program that reads one factor, and its run-time arguments.

    `batch`, `extent` and `depth` are axes of `shape`. The extent is the rows of A, or the columns of B.
    """
    whole = [
        substitute(each, {}, lambda tensor: tensor.broadcast_to(shape)) for each in (element.value, element.is_data)
    ]
    tensors = tensors_in(whole)
    along_depth = any(tensor.strides[axis] == 1 for tensor in tensors if tensor.slot >= 0 for axis in depth)
    merging = _Merging(tensors, batch, *((extent, depth) if along_depth else (depth, extent)))
    (value, is_data), operands = (substitute(each, {}, merging.view) for each in whole), Operands()
    # A vector load needs all its lanes to agree on whether they are padding.
    lanes_agree = not any(tensor.strides[-1] for tensor in tensors_in([is_data]))
    lanes = VECTOR if lanes_agree and vector_lanes(merging.shapes[1][-1], [value, is_data]) == VECTOR else 1
    program = FactorProgram(operands.program(results=[value, is_data]), lanes, along_depth, element.narrow_integers)
    return program, FactorArguments(operands.arguments, *map(divisors, merging.shapes[:: 1 if along_depth else -1]))


def launch(
    result: Loop, a: Element, b: Element, axes: Axes, planner: Planner, is_integer: bool, tile: int = 0, parts: int = 0
) -> None:
    """Plan the launch of `multiply_tiles`, and the reduction that follows a split-K.

    `result` is the epilogue, over the axes of both factors.
    """
    rows, columns, depth = sum(axes.rows, ()), axes.columns, sum(axes.depth, ())
    # Vectors are stored along the columns, so a result that is contiguous along its rows is computed transposed.
    if any(result.targets[0].strides[axis] == 1 for axis in rows):
        a, b, rows, columns = b, a, columns, rows
    batch = tuple(axis for (axis,) in axes.batch if result.shape[axis] > 1)
    batch_shape, sizes = result.sizes(batch), Sizes(*(math.prod(result.sizes(each)) for each in (rows, columns, depth)))
    a_program, a_arguments = _factor(a, result.shape, batch, rows, depth)
    b_program, b_arguments = _factor(b, result.shape, batch, columns, depth)
    choices = _choices((a_program, b_program), hint(sizes.depth), planner.device, tile, 1 if is_integer else parts)
    best = min(choices, key=lambda choice: _cost(choice, *hint((math.prod(batch_shape), sizes)), planner.device))
    if is_integer:  # it has one part, since the GPU's reductions sum only floats
        best = best._replace(tile=replace(best.tile, micro_kernel=INT32_MULTIPLY_ADD))
    part_depth = round_up(ceil_div(sizes.depth, best.parts), best.tile.depth)
    parts = 1 if best.parts == 1 else ceil_div(sizes.depth, part_depth)

    merging = _Merging(result.tensors, batch, rows, columns)
    final = result.viewed(lambda tensor: merging.view(tensor).broadcast_to((parts, *merging.view(tensor).shape)), [0])
    stores, (row_shape, column_shape) = final, merging.shapes
    if parts > 1:  # the kernel then stores partial sums, and a reduction adds them up and runs the epilogue
        sums = planner.scratch(final.shape, best.tile.micro_kernel.accumulator)
        flat = sums.reshaped((parts, *batch_shape, sizes.height, sizes.width))
        assert flat is not None
        stores, row_shape, column_shape = Loop(flat.shape, ((flat, SUM),)), (sizes.height,), (sizes.width,)
    epilogue, operands = stores.as_program(given=[SUM])
    lanes = VECTOR if vector_lanes(column_shape[-1], stores.values, stores.targets) == VECTOR else 1
    grid = (parts, *batch_shape, ceil_div(sizes.height, best.tile.rows), ceil_div(sizes.width, best.tile.columns))
    planner.launch(
        multiply_tiles,
        Dispatch(math.prod(grid), best.tile.items),
        Constants(tile=best.tile, a=a_program, b=b_program, epilogue=epilogue, lanes=lanes),
        a_arguments,
        b_arguments,
        ResultArguments(operands, divisors(row_shape), divisors(column_shape)),
        divisors(grid),
        sizes,
        part_depth,
        LocalMemory(2 * best.tile.buffer_words, best.tile.micro_kernel.a_type),
    )
    if parts > 1:
        planner.include(final.replaced({SUM: reduce_sum(sums)}), reduction.GPU_VARIANTS)


def validate(params: Params[Product], device: Device) -> str | None:
    product = params.work
    return "does not take empty tensors" if product.size == 0 else too_large(product.tensors, product.values)


def priority(params: Params[Product], device: Device) -> int:
    """Rank first, except that a near matrix-vector product ranks below gpu_group and gpu_columns (at worst `FAIR`)."""
    sizes = Sizes.of(params.work)
    return BEST if min(sizes.height, sizes.width) > MAX_VECTOR_SIDE else FAIR + 1


def plan(params: Params[Product], planner: Planner, **tuning: int) -> None:
    product = params.work
    a, b = (Element(lift(factor), narrow_integers=isinstance(factor, Tensor)) for factor in (product.a, product.b))
    launch(epilogue_of(product), a, b, Axes.of(product), planner, product.is_integer, **tuning)


VARIANT = Variant("gpu_tile", WITH_LOCAL_MEMORY, plan, priority, validate, TUNABLES)
