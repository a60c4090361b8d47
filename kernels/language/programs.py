"""Runs an elementwise program at one index. Kernels call it and know nothing of what is in it."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from dpprims.kernels.language.functions import builder, inline
from dpprims.kernels.language.values import Value, as_value, constant
from dpprims.kernels.language.views import Index, KernelOperands, View, as_dense, gather, load, prefetch, store
from dpprims.selector import DType, Program
from dpprims.selector.expression import literal_type
from dpprims.selector.program import Instruction

T = TypeVar("T")


@inline
def run(
    program: Program,
    operands: KernelOperands,
    index: Index = (),
    given: tuple[Any, ...] = (),
    lanes: int = 1,
    count: int | None = None,
    distance: int | None = None,
    streamed: int | None = None,
) -> tuple[Any, ...]:
    """Do the program's stores and return its results. All loads come first, so a target may also be a source.

    `given` holds the values that the kernel supplies, such as its accumulators. Vectors have `lanes` elements, of
    which only the first `count` are used. On a CPU, `distance` is the prefetch distance in elements, and the
    operand numbered `streamed` is written with non-temporal stores.
    """
    fetch_operands(program, operands, index, distance, streamed)
    values: list[Value] = []

    def evaluate(instruction: Instruction) -> Value:
        op, args = instruction.op, [values[earlier] for earlier in instruction.args]
        if op == "constant":
            return _literal(instruction.literal, program.compute_type)
        if op == "given":
            return as_value(given[instruction.number])
        if op not in ("operand", "take"):
            return Value.apply(op.replace("to_weak_float", f"to_{program.compute_type}"), *args)
        operand = operands[instruction.number]
        value: Value = operand
        if op == "take":
            value = gather(operand, index, args[0], lanes, count, distance)
        elif isinstance(operand, View):
            value = load(operand, index, lanes, count)
        return value.to(program.compute_type) if value.is_float else value

    for instruction in program.instructions:
        values.append(evaluate(instruction))
    for target, source in program.stores:
        store(operands[target], index, values[source], lanes, count, target == streamed)
    return tuple(values[source] for source in program.results)


@inline
def run_several(
    program: Program,
    row: KernelOperands,
    begin: int,
    given: tuple[Any, ...],
    lanes: int,
    unroll: int,
    distance: int | None,
    streamed: int | None = None,
) -> tuple[tuple[Any, ...], ...]:
    """Call `run` on `unroll` adjacent vectors, with their instructions interleaved. Return each call's results."""

    def run_vector(number: int) -> tuple[Any, ...]:
        return run(program, row, (begin + number * lanes,), given, lanes, distance=distance, streamed=streamed)

    return interleaved(run_vector, unroll)


def interleaved(emit: Callable[[int], T], unroll: int) -> tuple[T, ...]:
    """Call `emit` for each of `range(unroll)`, and interleave the instructions that the calls emit.

    A long formula is one chain of dependent instructions, and a core cannot look far enough ahead to overlap several.
    """
    instructions, results, chains = builder().block.instructions, [], []
    start = len(instructions)
    for number in range(unroll):
        before = len(instructions)
        results.append(emit(number))
        chains.append(instructions[before:])
    instructions[start:] = itertools.chain.from_iterable(zip(*chains, strict=True))
    return tuple(results)


@inline
def fetch_operands(
    program: Program, operands: KernelOperands, index: Index, distance: int | None, streamed: int | None = None
) -> None:
    """On a CPU, prefetch `distance` elements after `index` in each operand that is contiguous along the last axis.

    Targets are included, as an ordinary store first reads its cache line. The `streamed` one is not.
    """
    numbers = program.loaded_operands | {write.operand for write in program.stores}
    for number in sorted(numbers - {streamed}) if distance is not None else ():
        operand = operands[number]
        if isinstance(operand, View) and operand.kind.strides[-1] == 1 and operand.kind.dtype != DType.POSITION:
            prefetch(as_dense(operand, index, 1), (distance,))


def _literal(text: str, compute_type: DType) -> Value:
    dtype = literal_type(text)
    if dtype.is_float:
        return constant(float(text), compute_type)
    return constant(int(text) if dtype.is_integer else text == "True", dtype)
