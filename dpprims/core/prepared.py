"""A call that has been checked, selected and planned once, for all operands of the same signatures."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from dpprims.core.operands import Allocation, Array, ArraySignature, describe, overlap
from dpprims.core.primitive import Call, Description, Primitive
from dpprims.core.selection import Selection
from dpprims.runtime.executable import Executable, Observer
from dpprims.runtime.internals import address_of
from dpprims.runtime.log import log
from dpprims.runtime.stream import Bindings
from dpprims.runtime.streams import stream_of
from dpprims.selector import DType, Tensor
from dpprims.selector.tuning import Choice


class PreparedCall:
    def __init__(
        self, primitive: Primitive, options: tuple[Any, ...], forced: str | None, precision: DType, *signatures: Any
    ) -> None:
        """The last of `signatures` is that of `out`."""
        self.name = primitive.name
        self.names = [primitive.operand_name(slot, len(signatures) - 1) for slot in range(len(signatures))]
        operands, out = describe_all(primitive, signatures)
        self.call = primitive.check(operands, options, out, precision=precision)
        self.stream = stream_of(self._common_queue(signatures))
        self.selection = Selection(primitive.variants, self.call.params, self.stream.device, forced)

        arrays = {each.slot: each for each in (*operands, out) if isinstance(each, Tensor)}
        self.written = sorted({target.slot for work in self.call.works for target in work.targets} & arrays.keys())
        for slot in self.written:
            check_writable(f"{self.name}: {self.names[slot]}", arrays[slot])
        # Each written slot is paired once with every other array, with whether the two may be the same view.
        self._overlap_checks = [
            (slot, other, _may_alias(self.call, slot, other))
            for slot in self.written
            for other in arrays
            if other != slot and not (other in self.written and other > slot)
        ]
        self._allocations = [Allocation.of(tensor, self.stream) for tensor in self.call.slots.tensors]
        self._returned = [None if result is None else result.slot for result in self.call.results]
        # Most calls make one array and need no check that depends on the operands' addresses or contents.
        is_simple = not self.written and not self.call.ranges and self._returned == [x.slot for x in self._allocations]
        self.only_result = self._allocations[0] if is_simple and len(self._returned) == 1 else None

    def _common_queue(self, signatures: tuple[Any, ...]) -> Any:
        pairs = zip(self.names, signatures, strict=True)
        queues = {ArraySignature(*each).queue: name for name, each in pairs if isinstance(each, tuple)}
        if len(queues) > 1:
            first, second, *_ = queues.values()
            raise ValueError(f"{self.name}: {first} and {second} are on different queues: move one with .to_device")
        return next(iter(queues))

    def build(self, choice: Choice) -> Executable:
        return Executable(self.call.plan(choice, self.stream.device), self.stream)

    @functools.cached_property
    def executable(self) -> Executable:
        choice = self.selection.choice
        log.info("selected %s for %s", choice.variant.name, self.call.params)
        return self.build(choice)

    def out_overlaps(self, operands: tuple[Any, ...], bindings: Bindings) -> bool:
        """Return whether `out` overlaps an input unsafely. Any other written operand that does so raises."""
        for slot in self.written:
            if not operands[slot].get_array().flags.writable:
                raise ValueError(f"{self.name}: {self.names[slot]} is written, but is read-only")
        found = False
        for slot, other, may_alias in self._overlap_checks:
            first, second = bindings[slot].usm_data, bindings[other].usm_data
            if not -second.nbytes < address_of(second) - address_of(first) < first.nbytes:
                continue  # their allocations are disjoint
            if may_alias and address_of(bindings[slot]) == address_of(bindings[other]):
                continue
            if overlap(operands[slot], operands[other]):
                if slot != len(operands) - 1 or other in self.written:
                    raise ValueError(f"{self.name}: {self.names[slot]} is updated, but overlaps {self.names[other]}")
                found = True
        return found

    def allocate(self, bindings: Bindings) -> dict[int | None, Array | None]:
        """Allocate and bind the results and temporaries, and return them by slot."""
        arrays: dict[int | None, Array | None] = {None: None}
        for allocation in self._allocations:
            arrays[allocation.slot] = allocation.new(bindings)
        return arrays

    def run(
        self, executable: Executable, operands: tuple[Any, ...], bindings: Bindings, observer: Observer | None = None
    ) -> Any:
        """Run the launches, and return one result, a tuple of several, or None."""
        arrays = self.allocate(bindings)
        executable.run(bindings, operands, observer)
        arrays[len(operands) - 1], returned = operands[-1], self._returned
        return arrays[returned[0]] if len(returned) == 1 else tuple(map(arrays.get, returned)) or None


def describe_all(primitive: Primitive, signatures: Sequence[Any]) -> tuple[list[Description], Tensor | None]:
    """Return the descriptions of the operands, and that of `out`, whose signature is the last."""
    *operands, out = (
        describe(f"{primitive.name}: {primitive.operand_name(slot, len(signatures) - 1)}", slot, each)
        for slot, each in enumerate(signatures)
    )
    if out is not None and not isinstance(out, Tensor):
        raise TypeError(f"{primitive.name}: out must be a dpnp array, got a number")
    return operands, out


def check_writable(name: str, tensor: Any) -> None:
    """Raise if `tensor` is packed, or if its strides may map two elements to the same address."""
    if tensor.packed:
        raise TypeError(f"{name} is packed, and packed weights never change")
    reach = 0
    for size, stride in sorted(zip(tensor.shape, map(abs, tensor.strides), strict=True), key=lambda axis: axis[1]):
        if size > 1 and stride <= reach:
            raise ValueError(f"{name} is written, but its elements share memory")
        reach += max(size - 1, 0) * stride


def _may_alias(call: Call, written: int, other: int) -> bool:
    """Whether the two slots may hold the same view, because each work-item reads an element before it writes it."""
    work = call.params.work
    if call.followers or not work.accepts_prologue or (loop := work.epilogue) is None or loop.gathers:
        return False
    if loop.reduces and len({source.slot for source in loop.sources if source.distinct == loop.size}) > 1:
        return False  # a reduction may cache values in its result while it still reads another input
    if any(target.slot == other for target in work.targets):
        return False
    views = {(t.strides, t.start, t.dtype) for t in loop.tensors if t.slot in (written, other)}
    return len(views) == 1


prepare = functools.lru_cache(maxsize=4096)(PreparedCall)


def forget_choices() -> None:
    """Discard every cached choice of variant. Call this after a variant is added or a call is tuned."""
    prepare.cache_clear()
    Selection.changes += 1
