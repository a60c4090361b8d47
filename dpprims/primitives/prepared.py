"""A call that has been checked, selected and planned once, for all operands of the same look."""

from __future__ import annotations

import functools
from typing import Any

from dpprims.primitives.operands import Allocation, Array, describe, overlap
from dpprims.primitives.record import Call, Primitive
from dpprims.runtime import disk
from dpprims.runtime.executable import Executable, Observer, Values
from dpprims.runtime.log import log
from dpprims.runtime.stream import stream_of
from dpprims.selector import NoKernelError, Product, Tensor
from dpprims.selector.loop import Loop
from dpprims.selector.tuning import Choice, problem_name
from dpprims.selector.variant import rank, select

_tuned: dict[str, bytes] = {}  # also holds what a read-only disk would not take


class Prepared:
    def __init__(self, primitive: Primitive, options: tuple[Any, ...], forced: str | None, *looks: Any) -> None:
        """The last of `looks` is that of `out`."""
        self.name, self.forced = primitive.name, forced
        self.names = [primitive.operand_name(slot, len(looks) - 1) for slot in range(len(looks))]
        *operands, out = (describe(f"{self.name}: {self.names[slot]}", slot, each) for slot, each in enumerate(looks))
        if out is not None and not isinstance(out, Tensor):
            raise TypeError(f"{self.name}: out must be a dpnp array, got a number")
        self.call = primitive.check(operands, options, out)
        self.stream = stream_of(self._common_queue(looks))
        self.verdicts = rank(primitive.variants, self.call.params, self.stream.device)
        self.problem = problem_name(self.call.params, self.stream.device)

        arrays = {each.slot: each for each in (*operands, out) if isinstance(each, Tensor)}
        self.written = sorted({target.slot for work in self.call.works for target in work.targets} & arrays.keys())
        for slot in self.written:
            self._check_writable(arrays[slot])
        self._pairs = [
            (slot, other, _in_step(self.call, slot, other))
            for slot in self.written
            for other in arrays
            if other != slot and not (other in self.written and other > slot)
        ]
        self._allocations = [Allocation(tensor, self.stream) for tensor in self.call.slots.tensors]
        self._returned = [None if result is None else result.slot for result in self.call.results]

    def _common_queue(self, looks: tuple[Any, ...]) -> Any:
        queues = {each[3]: name for name, each in zip(self.names, looks, strict=True) if isinstance(each, tuple)}
        if len(queues) > 1:
            first, second, *_ = queues.values()
            raise ValueError(f"{self.name}: {first} and {second} are on different queues: move one with .to_device")
        return next(iter(queues))

    def _check_writable(self, tensor: Tensor) -> None:
        if tensor.packed:
            raise TypeError(f"{self.name}: {self.names[tensor.slot]} is packed, and packed weights never change")
        reach = 0
        for size, stride in sorted(zip(tensor.shape, map(abs, tensor.strides), strict=True), key=lambda axis: axis[1]):
            if size > 1 and stride <= reach:
                raise ValueError(f"{self.name}: {self.names[tensor.slot]} is written, but its elements share memory")
            reach += max(size - 1, 0) * stride

    @functools.cached_property
    def tuned(self) -> Choice | None:
        return Choice.loads(_tuned.get(self.problem) or disk.read(self._record), self.verdicts)

    @property
    def _record(self) -> Any:
        return disk.path_of("tuning", self.problem).with_suffix(".json")

    def remember(self, choice: Choice) -> None:
        _tuned[self.problem] = choice.dumps(self.problem)
        disk.write(self._record, _tuned[self.problem])
        prepare.cache_clear()

    @property
    def choice(self) -> Choice:
        if self.forced is None:
            variants = [verdict.variant for verdict in self.verdicts]
            return self.tuned or Choice(select(variants, self.call.params, self.stream.device), {})
        verdict = next(verdict for verdict in self.verdicts if verdict.variant.name == self.forced)
        if verdict.rejection:
            raise NoKernelError(f"{self.call.params} cannot run on {self.forced}, which {verdict.rejection}")
        return Choice(verdict.variant, {})

    def build(self, choice: Choice) -> Executable:
        return Executable(self.call.plan(choice, self.stream.device), self.stream)

    @functools.cached_property
    def executable(self) -> Executable:
        choice = self.choice
        log.info("selected %s for %s", choice.variant.name, self.call.params)
        return self.build(choice)

    def out_overlaps(self, operands: tuple[Any, ...], values: Values) -> bool:
        """Whether `out` shares memory with an input in a way that a kernel would trip over. Other writes may not."""
        for slot in self.written:
            if not operands[slot].get_array().flags.writable:
                raise ValueError(f"{self.name}: {self.names[slot]} is written, but is read-only")
        found = False
        for slot, other, in_step in self._pairs:
            first, second = values[slot], values[other]
            if first._pointer >= second._pointer + second.nbytes or second._pointer >= first._pointer + first.nbytes:
                continue
            if in_step and operands[slot].get_array()._pointer == operands[other].get_array()._pointer:
                continue
            if overlap(operands[slot], operands[other]):
                if slot != len(operands) - 1 or other in self.written:
                    raise ValueError(f"{self.name}: {self.names[slot]} is updated, but overlaps {self.names[other]}")
                found = True
        return found

    def run(
        self, executable: Executable, operands: tuple[Any, ...], values: Values, observer: Observer | None = None
    ) -> Any:
        """One result, a tuple of several, or None."""
        arrays: dict[int | None, Array | None] = {None: None, len(operands) - 1: operands[-1]}
        for allocation in self._allocations:
            arrays[allocation.slot] = allocation(values)
        executable.run(values, operands, observer)
        returned = self._returned
        return arrays[returned[0]] if len(returned) == 1 else tuple(map(arrays.get, returned)) or None


def _in_step(call: Call, written: int, other: int) -> bool:
    """Whether the two may be one view: each element is then read no later than it is written, by the same work-item."""
    work = call.params.work
    if call.followers or not isinstance(work, Loop) or isinstance(work, Product) or work.gathers:
        return False
    if work.reduces and len({source.slot for source in work.sources if source.distinct == work.size}) > 1:
        return False  # a reduction may park values in its result while it still reads another input
    if any(target.slot == other for target in work.targets):
        return False
    views = {(t.strides, t.start, t.dtype) for t in work.tensors if t.slot in (written, other)}
    return len(views) == 1


prepare = functools.lru_cache(maxsize=4096)(Prepared)
