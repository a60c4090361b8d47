"""Inspects and overrides the choices of the selector, and profiles launches."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from dpprims.core.apply import Explained
from dpprims.core.modes import at_precision, changed_mode, checked_precision
from dpprims.core.prepared import PreparedCall, forget_choices
from dpprims.core.primitive import primitive_named
from dpprims.selector import Launch, Plan, Variant

PrimitiveName = str | Callable[..., Any]


def variants(primitive: PrimitiveName) -> list[str]:
    """The names of a primitive's variants. "ref" accepts every call, and those written for GPUs start with "gpu_"."""
    return [variant.name for variant in primitive_named(primitive).variants]


def register_variant(primitive: PrimitiveName, variant: Variant) -> None:
    """Offer one more variant of a primitive to the selector. It wins ties with those that were there."""
    record = primitive_named(primitive)
    if not isinstance(variant, Variant):
        raise TypeError(f"register_variant: variant must be a dpprims.selector.Variant, got {type(variant).__name__}")
    if variant.name in variants(primitive):
        raise ValueError(f"register_variant: {record.name} already has a variant {variant.name!r}")
    record.variants.insert(0, variant)
    forget_choices()


def force_kernel(primitive: PrimitiveName, variant: str) -> AbstractContextManager[None]:
    """In this thread, run `primitive` on `variant`. A call that it cannot run raises `NoKernelError`, saying why."""
    name = primitive_named(primitive).name
    if variant not in variants(name):
        raise ValueError(f"force_kernel: {name} has no variant {variant!r}: choose from {', '.join(variants(name))}")
    return changed_mode(lambda mode: {"forced": (*mode.forced, (name, variant))})


def precision(name: str) -> AbstractContextManager[None]:
    """In this thread, "bfloat16" permits 16-bit factors in products, convolutions and attention; "float32" does not.

    Sums, and the arrays that calls take and return, stay float32. In a trace, it applies to the calls that are made
    in the block, and to their gradients.
    """
    return at_precision(checked_precision("precision", name))


def autotune() -> AbstractContextManager[None]:
    """Time and check the suitable variants at each call that has no tuning record yet, and store the best."""
    return changed_mode(lambda _: {"tuning": True})


@dataclass(frozen=True, repr=False)
class Explanation:
    problem: str
    chosen: str
    reasons: dict[str, str]  # for each variant, why it won or lost
    plan: Plan

    def __repr__(self) -> str:
        width = max(map(len, self.reasons))
        lines = [f"{'*' if name == self.chosen else ' '} {name:{width}}  {why}" for name, why in self.reasons.items()]
        launches = [
            f"launches {each.kernel.__name__} of {each.variant}, {each.dispatch}" for each in self.plan.launches
        ]
        return "\n".join([self.problem, *lines, *self.plan.notes, *launches])


def explain(primitive: PrimitiveName, *args: Any, **kwargs: Any) -> Explanation:
    """Which variant this call would run on, and why each of the others would not. Runs nothing."""
    record = primitive_named(primitive)
    name = record.name
    if (function := getattr(inspect.getmodule(record.infer), name, None)) is None:
        raise ValueError(f"explain: {name} has no function to call: see its launches with profile()")
    try:
        with changed_mode(lambda _: {"explaining": True}):
            function(*args, **kwargs)
    except Explained as stopped:
        return _explanation(stopped.prepared)
    raise AssertionError(f"{name} did not go through apply")


def _explanation(prepared: PreparedCall) -> Explanation:
    selection = prepared.selection
    choice = selection.choice
    chosen = choice.variant.name
    why = "forced" if selection.forced else "the fastest when tuned" if selection.tuned else "first by priority"
    reasons = {
        verdict.variant.name: verdict.rejection or f"suitable at priority {verdict.priority}, but {chosen} is {why}"
        for verdict in selection.verdicts
    }
    reasons[chosen] = f"chosen: {why}"
    return Explanation(selection.problem, chosen, reasons, prepared.call.plan(choice, prepared.stream.device))


@dataclass(frozen=True)
class Record:
    primitive: str
    kernel: str  # the variant's name
    seconds: float
    layer: str = ""  # in a model, the name of the node


@dataclass(repr=False)
class Profile:
    records: list[Record] = field(default_factory=list)

    def __repr__(self) -> str:
        rows: dict[tuple[str, str], list[float]] = {}
        for record in self.records:
            rows.setdefault((record.primitive, record.kernel), []).append(record.seconds)
        lines = [f"{'primitive':30} {'kernel':16} {'launches':>8} {'total ms':>10} {'mean us':>10}"]
        for (primitive, kernel), times in sorted(rows.items(), key=lambda row: -sum(row[1])):
            total = sum(times)
            lines.append(
                f"{primitive:30} {kernel:16} {len(times):8} {1e3 * total:10.3f} {1e6 * total / len(times):10.1f}"
            )
        return "\n".join(lines)


@contextmanager
def profile() -> Iterator[Profile]:
    """Time each launch of this thread, waiting before and after it. Printing the profile shows a table."""
    result = Profile()

    def observe(primitive: str, launch: Launch, seconds: float, layer: str = "") -> None:
        result.records.append(Record(primitive, launch.variant, seconds, layer))

    with changed_mode(lambda mode: {"observers": (*mode.observers, observe)}):
        yield result
