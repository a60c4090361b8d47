"""Runs an elementwise program at one index. Kernels call it and know nothing of what is in it."""

from typing import Any

from dpprims.kernels.language.functions import inline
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
def fetch_inputs(program: Program, operands: Any, index: Index, distance: Any) -> None:
    """Have a CPU fetch, of each input that runs along the last axis, what lies `distance` elements after `index`."""
    for op, number, *_ in program.steps if distance is not None else ():
        operand = operands[number] if op == "operand" else None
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
