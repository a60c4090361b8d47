"""The memory of a graph's temporaries: which are alive together, and where each lies in one block."""

import operator
from collections.abc import Mapping, Sequence

import numpy as np

from dpprims.graph.placement import Buffer, place
from dpprims.graph.planning import Planned
from dpprims.graph.steps import Lowered
from dpprims.runtime.tables import Words
from dpprims.selector import round_up
from dpprims.selector.sizes import attempt, hint, is_symbolic

ALIGNMENT = 256  # bytes; a multiple of every device's cache line and widest vector
HEADROOM = 1.25  # for buffers that have had to grow, so that steadily growing sizes seldom move them again


def _aligned(nbytes: int) -> int:
    return round_up(max(nbytes, 1), ALIGNMENT)


def _lifetimes(lowered: Lowered, planned: Sequence[Planned], checks_end: int) -> Mapping[int, Buffer]:
    """Return the buffer of each temporary, by slot."""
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
            if is_dying and target not in buffers and attempt(operator.eq, sizes.get(target), sizes[source]):
                buffers[target] = buffers[source]
                buffers[target].last = last[target]
        for slot in used[time]:
            if slot not in buffers:
                buffers[slot] = Buffer(sizes[slot], time, last[slot])
    return buffers


class Temporaries:
    """Each buffer keeps the most room that it has needed, so that most new shapes move nothing.

    `checks_end` is the result of `checks_first`: what the bounds checks read stays alive until then.
    """

    def __init__(self, lowered: Lowered, planned: Sequence[Planned], checks_end: int) -> None:
        self._by_slot = _lifetimes(lowered, planned, checks_end)
        self._buffers = list(dict.fromkeys(self._by_slot.values()))
        self.sizes = tuple(buffer.nbytes for buffer in self._buffers)  # in bytes, and perhaps symbolic
        self._headroom = np.array([HEADROOM if is_symbolic(size) else 1 for size in self.sizes])
        self._place(np.array(hint(self.sizes), np.int64))

    def _place(self, capacities: Words) -> None:
        self._capacities: Words = np.zeros_like(capacities)  # in case Ctrl-C comes half way
        for buffer, nbytes in zip(self._buffers, capacities.tolist(), strict=True):
            buffer.nbytes = _aligned(nbytes)
        self.nbytes = place(self._buffers)
        self._capacities = capacities

    def fit(self, sizes: Words) -> bool:
        """Whether the buffers have room for these values of `self.sizes`."""
        return bool((sizes <= self._capacities).all())

    def grow(self, sizes: Words) -> None:
        self._place(np.maximum(self._capacities, (sizes * self._headroom).astype(np.int64)))

    def nbytes_for(self, sizes: Words) -> int:
        """Return the size of the smallest block for these values of `self.sizes`."""
        pairs = zip(sizes.tolist(), self._buffers, strict=True)
        return place([Buffer(_aligned(size), each.first, each.last) for size, each in pairs])

    @property
    def places(self) -> dict[int, tuple[int, int]]:
        """The offset and the size of each temporary, by slot."""
        return {slot: (buffer.offset, buffer.nbytes) for slot, buffer in self._by_slot.items()}
