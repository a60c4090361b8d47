"""Cuts work into smaller tasks where the natural ones would leave many of a CPU's cores idle."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from dpprims.kernels.language.tile import Tile
from dpprims.selector import ceil_div, round_up
from dpprims.selector.sizes import per_shape

T = TypeVar("T")

TOLERANCE = 1.1  # smaller tasks reuse less of what they load, so they must shorten the busiest core's work by this much
# Two cores are never more than one task apart, which is not worth smaller tasks or compiling another kernel.
FEW_CORES = 2


def coarsest(candidates: Sequence[T], busiest: Callable[[T], float], cores: int) -> T:
    """Return the first of `candidates` whose busiest core has nearly as little work as with the best of them.

    They are ordered from the largest tasks to the smallest, and `busiest` estimates that core's work for each.
    """
    if cores <= FEW_CORES:
        return candidates[0]
    least = min(map(busiest, candidates))
    return next(each for each in candidates if busiest(each) <= TOLERANCE * least)


def is_unbalanced(tasks: int, cores: int) -> bool:
    """Return whether `tasks` equal tasks leave enough cores idle that smaller ones would pay."""
    return cores > FEW_CORES and round_up(tasks, cores) > TOLERANCE * tasks


@per_shape
def balanced_blocks(rows: int, columns: int, cores: int, at_least: int = 1) -> int:
    """Return the number of blocks to cut `columns` into, where a task is one row of one block."""

    def busiest(blocks: int) -> int:
        return ceil_div(rows * blocks, cores) * ceil_div(columns, blocks)

    return coarsest(range(at_least, min(at_least + 2 * cores, columns) + 1), busiest, cores)


def balanced_tile(tile: Tile, rows: int, panels: int, cores: int) -> Tile:
    """Return `tile`, or one with fewer rows if that balances the cores better.

    The result has `rows` rows and `panels` panels, and a task is one tile of it.
    """

    def busiest(candidate: Tile) -> float:
        return ceil_div(ceil_div(rows, candidate.rows) * panels, cores) * candidate.cycles

    return coarsest([replace(tile, rows=height) for height in range(tile.rows, 0, -1)], busiest, cores)
