"""Runs an elementwise program at one index. Kernels call it and know nothing of what is in it."""

import itertools
from typing import Any

from dpprims.kernels.language.functions import builder, inline
from dpprims.kernels.language.values import Value, as_value, constant
from dpprims.kernels.language.views import Index, View, carved, gather, load, prefetch, store
from dpprims.selector import Program
from dpprims.selector.tensor import POSITION


@inline
def run(
    program: Program,
    operands: Any,
    index: Index = (),
    given: tuple[Any, ...] = (),
    lanes: int = 1,
    count: Any = None,
    streamed: int = -1,
) -> tuple[Any, ...]:
    """Do the program's stores and return its results. All loads come first, so a target may also be a source.

    `lanes` and `count` are those of `load`. The operand numbered `streamed` is written past the caches.
    """
    values: list[Value] = []
    for op, *args in program.steps:
        values.append(_step(program, op, args, values, operands, index, given, lanes, count))
    for target, step in program.stores:
        store(operands[target], index, values[step], lanes, count, target == streamed)
    return tuple(values[step] for step in program.results)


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
    """`run` on `times` adjacent vectors, with their instructions taken in turn.

    A long formula is one chain of dependent instructions, and a core cannot look far enough ahead to overlap several.
    """
    instructions, results, chains = builder().block.instructions, [], []
    for number in range(times):
        fetch_inputs(program, row, (begin + number * lanes,), ahead, streamed)
    start = len(instructions)
    for number in range(times):
        before = len(instructions)
        results.append(run(program, row, (begin + number * lanes,), given, lanes, None, streamed))
        chains.append(instructions[before:])
    instructions[start:] = itertools.chain.from_iterable(zip(*chains, strict=True))
    return tuple(results)


@inline
def fetch_inputs(program: Program, operands: Any, index: Index, distance: Any, streamed: int = -1) -> None:
    """Have a CPU fetch, of each operand that runs along the last axis, what lies `distance` elements after `index`.

    Targets count too, as a store first reads its line, unless it is the `streamed` one.
    """
    numbers = {step[1] for step in program.steps if step[0] == "operand"} | {target for target, _ in program.stores}
    for number in sorted(numbers - {streamed}) if distance is not None else ():
        operand = operands[number]
        if isinstance(operand, View) and operand.kind.strides[-1] == 1 and operand.kind.dtype != POSITION:
            prefetch(carved(operand, index, 1), (distance,))


def _step(
    program: Program,
    op: str,
    args: list[Any],
    values: list[Value],
    operands: Any,
    index: Index,
    given: tuple[Any, ...],
    lanes: int,
    count: Any,
) -> Any:
    if op == "constant":
        return _literal(args[0], program.real)
    if op == "given":
        return as_value(given[args[0]])
    if op in ("operand", "take"):
        value = operands[args[0]]
        if op == "take":
            value = gather(value, index, values[args[1]], lanes, count)
        elif isinstance(value, View):
            value = load(value, index, lanes, count)
        return value.to(program.real) if value.is_float else value
    return Value.apply(op.replace("to_real", f"to_{program.real}"), *(values[step] for step in args))


def _literal(text: str, real: str) -> Value:
    if text in ("True", "False"):
        return constant(text == "True", "bool")
    if text.lstrip("-").isdigit():
        return constant(int(text), "int32" if abs(int(text)) < 1 << 31 else "int64")
    return constant(float(text), real)
