"""Runs an elementwise program at one index. Kernels call it and know nothing of what is in it."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from dpprims.kernels.language.functions import builder, inline
from dpprims.kernels.language.values import Value, as_value, constant
from dpprims.kernels.language.views import Index, View, as_dense, gather, load, prefetch, store
from dpprims.selector import DType, Program
from dpprims.selector.expression import literal_type

T = TypeVar("T")


@inline
def run(
    program: Program,
    operands: Any,
    index: Index = (),
    given: tuple[Any, ...] = (),
    lanes: int = 1,
    count: Any = None,
    ahead: Any = None,
    streamed: int = -1,
) -> tuple[Any, ...]:
    """Do the program's stores and return its results. All loads come first, so a target may also be a source.

    `lanes` and `count` are those of `load`. On a CPU, `ahead` is the distance of `fetch_operands`, and the operand
    numbered `streamed` is written past the caches.
    """
    fetch_operands(program, operands, index, ahead, streamed)
    values: list[Value] = []

    def step(op: str, *args: Any) -> Any:
        if op == "constant":
            return _literal(args[0], program.compute_type)
        if op == "given":
            return as_value(given[args[0]])
        if op not in ("operand", "take"):
            return Value.apply(
                op.replace("to_weak_float", f"to_{program.compute_type}"), *(values[earlier] for earlier in args)
            )
        value = operands[args[0]]
        if op == "take":
            value = gather(value, index, values[args[1]], lanes, count, ahead)
        elif isinstance(value, View):
            value = load(value, index, lanes, count)
        return value.to(program.compute_type) if value.is_float else value

    for each in program.instructions:
        values.append(step(*each))
    for target, source in program.stores:
        store(operands[target], index, values[source], lanes, count, target == streamed)
    return tuple(values[source] for source in program.results)


@inline
def run_several(
    program: Program,
    row: Any,
    begin: Any,
    given: tuple[Any, ...],
    lanes: int,
    times: int,
    ahead: Any,
    streamed: int = -1,
) -> tuple[tuple[Any, ...], ...]:
    """`run` on `times` adjacent vectors together."""
    return interleaved(lambda n: run(program, row, (begin + n * lanes,), given, lanes, None, ahead, streamed), times)


def interleaved(emit: Callable[[int], T], times: int) -> tuple[T, ...]:
    """`emit` for each of `range(times)`, with their instructions taken in turn.

    A long formula is one chain of dependent instructions, and a core cannot look far enough ahead to overlap several.
    """
    instructions, results, chains = builder().block.instructions, [], []
    start = len(instructions)
    for number in range(times):
        before = len(instructions)
        results.append(emit(number))
        chains.append(instructions[before:])
    instructions[start:] = itertools.chain.from_iterable(zip(*chains, strict=True))
    return tuple(results)


@inline
def fetch_operands(program: Program, operands: Any, index: Index, distance: Any, streamed: int = -1) -> None:
    """Have a CPU fetch, of each operand that runs along the last axis, what lies `distance` elements after `index`.

    Targets count too, as a store first reads its line, unless it is the `streamed` one.
    """
    numbers = {step[1] for step in program.instructions if step[0] == "operand"} | {
        target for target, _ in program.stores
    }
    for number in sorted(numbers - {streamed}) if distance is not None else ():
        operand = operands[number]
        if isinstance(operand, View) and operand.kind.strides[-1] == 1 and operand.kind.dtype != DType.POSITION:
            prefetch(as_dense(operand, index, 1), (distance,))


def _literal(text: str, compute_type: DType) -> Value:
    dtype = literal_type(text)
    if dtype.is_float:
        return constant(float(text), compute_type)
    return constant(int(text) if dtype.is_integer else text == "True", dtype)
