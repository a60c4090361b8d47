"""Running sums in one pass.

A vector lies along the summed axis if that is the fastest, and otherwise holds a separate sum in each lane.
"""

from dpprims.kernels.elementwise.rows import PREFETCH_DISTANCE
from dpprims.kernels.language import (
    Index,
    Value,
    View,
    at,
    constant,
    inline,
    kernel,
    load,
    prefetch,
    share,
    shifted,
    size_of,
    store,
    unravel,
)
from dpprims.kernels.language.values import shuffle
from dpprims.kernels.scan.doubling import Scan
from dpprims.selector import ON_CPU, Constants, Loop, Params, Planner, Variant, ceil_div, core_each
from dpprims.selector.expression import lift, where

ROWS_AHEAD = 8  # the prefetch distance when each step is a new row


Carry = tuple[Value, Value]  # the sum so far, and its rounding error (Kahan's summation)


@inline
def _no_carry(c: Constants) -> Carry:
    zero = constant(0, c.dtype, c.lanes)
    return zero, zero


@inline
def _add(c: Constants, x: View, y: View, index: Index, count: int, carry: Carry) -> Carry:
    """Store one vector of running sums, and return the new carry."""
    (total, error), zero = carry, _no_carry(c)[0]
    direction = -1 if c.reverse else 1
    for view in (x, y):  # the processor does not fetch ahead of masked loads
        prefetch(
            shifted(view, index), (0, direction * PREFETCH_DISTANCE) if c.along_scan else (direction * ROWS_AHEAD, 0)
        )
    terms = load(x, index, c.lanes, count).to(c.dtype).splat(c.lanes)
    # Scan within the vector in log2(lanes) steps. Lane number `c.lanes` of the shuffle is a zero.
    for step in (1 << n for n in range(c.lanes.bit_length() - 1)) if c.along_scan else ():
        sources = (lane + step if c.reverse else lane - step for lane in range(c.lanes))
        terms += shuffle(terms, zero, [lane if 0 <= lane < c.lanes else c.lanes for lane in sources])
    store(y, index, total + (terms + error), c.lanes, count)
    added = (shuffle(terms, terms, [0 if c.reverse else c.lanes - 1] * c.lanes) if c.along_scan else terms) + error
    new = total + added
    # `new - new` is 0 only if the sum is finite. Otherwise the error would be NaN.
    return new, where(new - new == 0, added - (new - total), 0)


@kernel
def sum_lines(c: Constants, x: View, y: View, lines: Index, steps: int) -> None:
    """`x` and `y` have the axes (..., step, lane), or (..., 1, step) if the vectors lie along the summed axis."""
    first, last = share(size_of(lines))
    for number in range(first, last):
        index, carry = unravel(number, lines), _no_carry(c)
        source, target = at(x, index[:-1]), at(y, index[:-1])
        for done in range(steps):
            step = steps - 1 - done if c.reverse else done
            row, column = (0, step * c.lanes) if c.along_scan else (step, index[-1] * c.lanes)
            carry = _add(c, source, target, (row, column), x.shape[-1] - column, carry)


def plan(params: Params[Scan], planner: Planner) -> None:
    work, lanes = params.work, planner.device.lanes
    loop = Loop(work.x.shape, ((work.y, lift(work.x)),), reduced=(work.axis,)).collapsed
    (x,), (y,), (*outer, inner, summed) = loop.sources, loop.targets, range(len(loop.shape))
    along_scan = x.strides[summed] == 1
    x, y = (
        each.along([*outer, inner, summed + 1], summed + 2) if along_scan else each.transpose([*outer, summed, inner])
        for each in (x, y)
    )
    vectors = ceil_div(x.shape[-1], lanes)
    lines = (*x.shape[:-2], 1 if along_scan else vectors)  # the scans that are independent of each other
    steps = vectors if along_scan else x.shape[-2]
    constants = Constants(lanes=lanes, along_scan=along_scan, reverse=work.reverse, dtype=work.accumulator_type)
    planner.launch(sum_lines, core_each(planner.device, size_of(lines), loop.nbytes), constants, x, y, lines, steps)


VARIANT = Variant("cpu_running", ON_CPU, plan)
