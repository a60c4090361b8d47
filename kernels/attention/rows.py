"""What the CPU variants share: which keys a query sees, and running a formula along one query's scores."""

from dpprims.kernels.attention.formulas import KEY_AXIS, Attention
from dpprims.kernels.language import (
    Index,
    KernelOperands,
    Value,
    View,
    at,
    constant,
    device_function,
    inline,
    load,
    run,
    shifted,
    store,
)
from dpprims.kernels.language.tile import Tile
from dpprims.kernels.reduction.accumulators import run_stages
from dpprims.kernels.reduction.stages import schedule
from dpprims.kernels.reduction.sweep import sweep
from dpprims.selector import Constants, Device, DType, Loop, Number, Params, Shape, Tensor


def validate(params: Params[Attention], device: Device) -> str | None:
    return "does not take empty tensors" if any(tensor.size == 0 for tensor in params.work.main_sources) else None


def key_lengths(work: Attention) -> Tensor | Number | int:
    """Return the number of valid keys as a kernel argument, for `position_of`."""
    return work.key_length or work.k.shape[2]


@device_function
def visible_keys(c: Constants, stop: int, queries: int, length: int) -> int:
    """Return how many of `length` keys the queries before `stop` see. A causal mask hides the rest."""
    if not c.is_causal:
        return length
    return max(min(stop + (length - queries if c.aligns_ends else 0), length), 0)


def causal_constants(work: Attention) -> dict[str, bool]:
    return {"is_causal": bool(work.causal), "aligns_ends": work.causal == "end"}


@device_function
def copy_rows(tile: Tile, source: View, target: View, height: int, width: int) -> None:
    for row in range(height):
        for column in range(0, width, tile.lanes):
            value = load(source, (row, column), tile.lanes, width - column)
            store(target, (row, column), value, tile.lanes, width - column)


@inline
def zero_vector(lanes: int) -> Value:
    return constant(0, DType.FLOAT32, lanes)


@device_function
def clear_rows(tile: Tile, target: View, height: int, width: int) -> None:
    for row in range(height):
        for column in range(0, width, tile.lanes):
            store(target, (row, column), zero_vector(tile.lanes), tile.lanes, width - column)


def as_whole(block: Tensor, shape: Shape) -> Tensor:
    """Return a placeholder that lets a core's block of rows appear in a loop over all the rows, of `shape`.

    `reduce_row` replaces it with one row of the block.
    """
    return block.view((*shape[:KEY_AXIS], max(shape[KEY_AXIS], 2) if block.strides[-1] else 1), (0, 0, 0, 1))


def row_step(loop: Loop, lanes: int, *blocks: Tensor) -> tuple[Constants, tuple[Tensor | Number, ...]]:
    """Compile `loop` for `reduce_row`, and return its constants and its operands."""
    stages, operands = schedule(loop, lanes)
    numbers = {tensor.slot: number for number, tensor in enumerate(blocks)}
    block_of_operand = tuple(numbers.get(each.slot) for each in operands)
    return Constants(schedule=stages, sweep=sweep, blocks=block_of_operand), operands


@inline
def reduce_row(
    step: Constants, operands: KernelOperands, start: Index, blocks: tuple[View, ...], row: int, keys: int
) -> None:
    """Run the reduction `step` over `keys` scores of one query, from the index `start` of the scores on.

    `step.blocks` gives each operand's index in `blocks`, or None if it is an ordinary tensor, such as the mask.
    """
    pairs = zip(step.blocks, shifted(at(operands, start[:KEY_AXIS]), start[KEY_AXIS:]), strict=True)
    own = tuple(operand if block is None else at(blocks[block], (row,)) for block, operand in pairs)
    run(step.schedule.finish, own, (), run_stages(step.schedule, step.sweep, own, (keys,), None))
