"""Turns steps into plans, and lays their temporaries out in one block of memory. It needs no device."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from dpprims.core.selection import Selection
from dpprims.graph.placement import Buffer, place
from dpprims.graph.steps import Lowered, Step
from dpprims.selector import Device, Params, Plan, Planner, round_up
from dpprims.selector.tuning import Choice
from dpprims.selector.variant import select_variant

ALIGNMENT = 256  # bytes; a multiple of every device's cache line and widest vector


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
    if not lowered.checks or not any(step.writes & lowered.leaves.keys() for step in lowered.steps):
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


def share_memory(lowered: Lowered, planned: list[Planned], checks_end: int) -> tuple[dict[int, tuple[int, int]], int]:
    """Return the offset and size of each temporary by slot, and the size of the block.

    `checks_end` is the result of `checks_first`: what the bounds checks read stays alive until then.
    """
    outputs = {tensor.slot for tensor in lowered.outputs}
    sizes = {tensor.slot: tensor.nbytes for tensor in lowered.slots.tensors if tensor.slot not in outputs}
    sizes |= {tensor.slot: tensor.nbytes for each in planned for tensor in each.plan.scratch}
    touched = ({*each.step.reads, *each.step.writes, *(t.slot for t in each.plan.scratch)} for each in planned)
    used = [sorted(slot for slot in slots if slot in sizes) for slots in touched]
    last = {slot: time for time, slots in enumerate(used) for slot in slots}
    last |= {slot: max(last.get(slot, 0), checks_end) for slot in lowered.observed if slot in sizes}

    buffers: dict[int, Buffer] = {}
    for time, each in enumerate(planned):
        # A result overwrites an input that dies here: that is in cache, so the stores need not fetch its lines.
        for source in (tensor.slot for tensor in each.step.work.overwritable):
            target = each.step.work.targets[0].slot
            is_dying = source in buffers and last[source] == time and source not in each.step.writes
            if is_dying and target not in buffers and sizes.get(target) == sizes[source]:
                buffers[target] = buffers[source]
                buffers[target].last = last[target]
        for slot in used[time]:
            if slot not in buffers:
                buffers[slot] = Buffer(round_up(max(sizes[slot], 1), ALIGNMENT), time, last[slot])
    size = place(list(dict.fromkeys(buffers.values())))
    return {slot: (buffer.offset, buffer.nbytes) for slot, buffer in buffers.items()}, size
