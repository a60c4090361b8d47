"""Steps as plans, in the order that they run, with their temporaries laid out in one block. It needs no device."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from dpprims.core.selection import Selection
from dpprims.graph.steps import Lowered, Step
from dpprims.selector import Device, Params, Plan, Planner, Product, round_up
from dpprims.selector.expression import tensors_in
from dpprims.selector.tuning import Choice
from dpprims.selector.variant import select_variant

ALIGNMENT = 256


@dataclass(frozen=True)
class Planned:
    step: Step
    variant: str
    plan: Plan


def checks_first(lowered: Lowered) -> int:
    """How many steps run before the indices are looked at. A graph that writes to users' arrays does that early."""
    if not lowered.checks or not any(step.writes & lowered.leaves.keys() for step in lowered.steps):
        return len(lowered.steps)
    reads, writes, early = {check.count.slot for check in lowered.checks}, set[int](), set()
    for step in reversed(lowered.steps):
        if step.writes & (reads | writes) or step.reads & writes:
            reads, writes = reads | step.reads, writes | step.writes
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
        params = selection.params if selection else Params("step", step.work)
        choice = selection.choice if selection else Choice(select_variant(step.variants, params, device), {})
        planner.run(choice.variant, params, **choice.tuning)
        planned.append(Planned(step, choice.variant.name, planner.finish()))
        taken = planner.slots_taken
    return planned


@dataclass
class _Buffer:
    nbytes: int
    first: int
    last: int
    offset: int = 0


def _overwritable(step: Step) -> list[tuple[int, int]]:
    """Pairs of a slot that is written and one that is read only element by element, in step with that."""
    loop, work = step.loop, step.work
    if loop is None or (work is loop and not step.is_elementwise and not isinstance(work, Product)):
        return []
    factors = [getattr(work, name) for name in ("a", "b", "x", "dy", "weights") if hasattr(work, name)]
    views = [] if loop.gathers else tensors_in(loop.values)
    once = [view for view in views if sum(other.slot == view.slot for other in (*views, *factors)) == 1]
    return [(t.slot, s.slot) for t in loop.targets[:1] for s in once if replace(s, slot=t.slot) == t]


def share_memory(lowered: Lowered, planned: list[Planned], gate: int) -> tuple[dict[int, tuple[int, int]], int]:
    """The offset and size of each temporary, and the size of the block. Those alive together never overlap."""
    outputs = {tensor.slot for tensor in lowered.outputs}
    whole = {each.slot: each for each in lowered.slots.tensors if each.slot not in outputs}
    whole |= {tensor.slot: tensor for each in planned for tensor in each.plan.scratch}
    used = [
        {*each.step.reads, *each.step.writes, *(t.slot for t in each.plan.scratch)} & whole.keys() for each in planned
    ]
    last = {slot: time for time, slots in enumerate(used) for slot in slots}
    last |= {slot: max(last.get(slot, 0), gate) for slot in lowered.observed & whole.keys()}
    buffers: dict[int, _Buffer] = {}
    for time, each in enumerate(planned):
        for target, source in _overwritable(each.step):
            new, dying = target in whole and target not in buffers, source in buffers and last[source] == time
            if new and dying and whole[target].nbytes == whole[source].nbytes and source not in each.step.writes:
                buffers[target] = buffers[source]  # it is in cache, and its lines need not be fetched for the store
                buffers[target].last = last[target]
        for slot in sorted(used[time] - buffers.keys()):
            buffers[slot] = _Buffer(round_up(max(whole[slot].nbytes, 1), ALIGNMENT), time, last[slot])

    placed: list[_Buffer] = []
    for buffer in sorted({id(each): each for each in buffers.values()}.values(), key=lambda each: -each.nbytes):
        beside = (other for other in placed if other.first <= buffer.last and buffer.first <= other.last)
        for other in sorted(beside, key=lambda each: each.offset):
            if buffer.offset + buffer.nbytes > other.offset:
                buffer.offset = max(buffer.offset, other.offset + other.nbytes)
        placed.append(buffer)
    size = max((each.offset + each.nbytes for each in placed), default=0)
    return {slot: (each.offset, each.nbytes) for slot, each in buffers.items()}, size
