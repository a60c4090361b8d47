"""Turns steps into plans. It needs no device."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from dpprims.core.selection import Selection
from dpprims.graph.steps import Lowered, Step
from dpprims.selector import Device, Params, Plan, Planner
from dpprims.selector.tuning import Choice
from dpprims.selector.variant import select_variant


@dataclass(frozen=True)
class Planned:
    """A step, the name of the variant that was chosen for it, and its launches."""

    step: Step
    variant: str
    plan: Plan


def checks_first(lowered: Lowered) -> int:
    """Return the number of steps that run before the bounds checks are read back.

    If the graph writes to the user's arrays, the steps that the checks depend on are moved to the front, so that a
    failed check leaves those arrays as they were. Otherwise all steps run first, which is safe as gathers clamp their
    indices.
    """
    if not lowered.checks or not lowered.written_leaves:
        return len(lowered.steps)
    reads, writes, early = {check.count.slot for check in lowered.checks}, set[int](), set()
    for step in reversed(lowered.steps):
        if step.writes & reads or step.writes & writes or step.reads & writes:
            reads |= step.reads
            writes |= step.writes
            early.add(step)
    lowered.steps.sort(key=lambda step: step not in early)
    return len(early)


def selection_for(step: Step, device: Device, forced: Mapping[str, str]) -> Selection | None:
    params = step.params and replace(step.params, work=step.work)
    return Selection(step.variants, params, device, forced.get(params.primitive)) if params else None


def plan_steps(lowered: Lowered, device: Device, forced: Mapping[str, str]) -> list[Planned]:
    planned, taken = [], lowered.slots.count
    for step in lowered.steps:
        selection, planner = selection_for(step, device, forced), Planner(device, taken)
        params = (
            selection.params
            if selection
            else Params("step", step.work, windowed=step.windowed, precision=step.precision)
        )
        choice = selection.choice if selection else Choice(select_variant(step.variants, params, device), {})
        planner.run(choice.variant, params, **choice.tuning)
        planned.append(Planned(step, choice.variant.name, planner.finish()))
        taken = planner.slots_taken
    return planned
