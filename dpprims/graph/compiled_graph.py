"""A graph made ready for one stream. A run binds the inputs and outputs, and replays the launches."""

from collections.abc import Mapping, Sequence
from typing import Any

from dpprims.core.apply import COPY, apply, out_of_range
from dpprims.core.modes import current_mode
from dpprims.core.operands import Allocation, Array, array_on, description_of, overlap, signature_of
from dpprims.graph.evaluate import evaluate
from dpprims.graph.feeds import Feed, commits
from dpprims.graph.graph import Scalar
from dpprims.graph.planning import checks_first, plan_steps, share_memory
from dpprims.graph.steps import Lowered
from dpprims.graph.traced_array import TracedArray
from dpprims.runtime.arena import Arena
from dpprims.runtime.executable import Bindings, reordered
from dpprims.runtime.stream import Action, Call, Stream, uninterrupted
from dpprims.runtime.submissions import Bound, Chain, submissions
from dpprims.selector.tensor import Slots


def _bind(slot: int, operand: Any, values: Bindings) -> None:
    found: Bindings = {}
    signature_of((operand,), found)
    values.update({slot if key == 0 else ~slot: each for key, each in found.items()})


def _worked_out(value: TracedArray) -> Any:
    """Its array, or one for the moment, in the layout that lowering counted on."""
    if value.array is not None:
        return value.array
    array = evaluate(value)
    fits = (
        array.get_array()._element_offset == 0
        and description_of("compile", "a constant", array).strides
        == Slots(0).new(value.shape, order=value.tensor.order).strides
    )
    return array if fits else apply(COPY, (array,), (value.tensor.order,))


class CompiledGraph:
    def __init__(
        self,
        caller: str,
        lowered: Lowered,
        feeds: Sequence[Feed],
        stream: Stream,
        arena: Arena,
        forced: Mapping[str, str],
    ) -> None:
        self._caller, self._stream, self._arena, self._lowered, self.feeds = caller, stream, arena, lowered, feeds
        gate = checks_first(lowered)
        self.planned = plan_steps(lowered, stream.device, forced)
        self._places, self.nbytes = share_memory(lowered, self.planned, gate)
        split = gate if lowered.checks else 0
        self._parts = self.planned[:split], self.planned[split:]  # before the indices are looked at, and after
        self._submissions = [
            submissions([launch for each in part for launch in each.plan.launches], stream) for part in self._parts
        ]
        self.reads_any_memory = all(isinstance(each, Chain) for part in self._submissions for each in part)
        self._fixed = self._fixed_values()
        self._outputs = [Allocation(tensor, stream) for tensor in lowered.outputs]
        slots_of: dict[Scalar, list[int]] = {scalar: [] for feed in feeds for scalar in feed.scalars}
        for slot, leaf in lowered.leaves.items():
            if isinstance(leaf, Scalar):
                slots_of[leaf].append(slot)
        self._fed = [(feed, [slots_of[scalar] for scalar in feed.scalars]) for feed in feeds]

        written = [slot for each in self.planned for slot in each.step.writes if slot in lowered.leaves]
        self._at_risk = {s for each in self.planned[:gate] for s in each.step.writes & set(written) if lowered.checks}
        self._written = set(written)
        self._captured: dict[int, list[int]] = {}  # by allocation
        for slot, leaf in lowered.leaves.items():
            if written and isinstance(leaf, TracedArray) and leaf.array is not None:
                self._refuse_overlap(slot, self._fixed[slot]._pointer, self._captured, ())

    def _fixed_values(self) -> Bindings:
        """Constants that kernels read only in another form are dropped once that is made."""
        leaves, values, stream = self._lowered.leaves, dict[int, Any](), self._stream
        read = {slot for part in self._submissions for each in part for slot in each.slots}
        read |= {check.limits.indices.slot for check in self._lowered.checks}
        for slot, leaf in leaves.items():
            if isinstance(leaf, TracedArray) and leaf.constant and slot in read:
                leaf.array = _worked_out(leaf)
            if not isinstance(leaf, Scalar):
                _bind(slot, leaf.array if isinstance(leaf, TracedArray) else leaf, values)
        for reorder in (reorder for each in self.planned for reorder in each.plan.reorders):
            weights, source = leaves[reorder.source.slot], dict[int, Any]()
            if reorder.layout not in weights.reordered:
                _bind(reorder.source.slot, array := _worked_out(weights), source)
                weights.reordered[reorder.layout] = reordered(reorder, source, stream)
                del array
            values[reorder.target.slot] = weights.reordered[reorder.layout]
        return values

    def _array(self, slot: int, inputs: Sequence[Any]) -> Any:
        return inputs[slot] if slot < len(inputs) else self._lowered.leaves[slot].array

    def _refuse_overlap(self, slot: int, pointer: int, known: dict[int, list[int]], inputs: Sequence[Any]) -> None:
        """Steps were reordered and fused as if no two arrays shared memory."""
        array = self._array(slot, inputs)
        if slot in self._written and not array.get_array().flags.writable:
            raise ValueError(f"{self._caller}: an array of shape {array.shape} is written, but is read-only")
        for other in {*known.get(pointer, ()), *self._captured.get(pointer, ())}:
            if {slot, other} & self._written and overlap(array, self._array(other, inputs)):
                raise ValueError(f"{self._caller}: an array of shape {array.shape} is written, but overlaps another")
        known.setdefault(pointer, []).append(slot)

    def _in_arena(self) -> tuple[Bindings, list[list[Bound]]]:
        """All that is known before a run, and each part's submissions with that filled in."""
        self._arena.reserve(self.nbytes)
        if (bound := self._arena.bound.get(self)) is None:
            values = self._fixed | {slot: self._arena.part(*place) for slot, place in self._places.items()}
            bound = self._arena.bound[self] = values, [[s.bind(values) for s in part] for part in self._submissions]
        return bound

    def reserve(self) -> None:
        with self._stream.lock:
            self._in_arena()

    def run(self, inputs: Sequence[Any], values: Bindings) -> list[Array]:
        """`values` are those that `signature_of` found in `inputs`."""
        if self._written:
            known: dict[int, list[int]] = {}
            for slot in range(len(inputs)):
                self._refuse_overlap(slot, values[slot]._pointer, known, inputs)
        outputs = [allocation(values) for allocation in self._outputs]
        with self._stream.lock:
            for feed, slots in self._fed:
                for number, places in zip(feed.read(), slots, strict=True):
                    for slot in places:
                        values[slot] = number
            fixed, parts = self._in_arena()
            self._replay([[bound(values) for bound in part] for part in parts], inputs, values, fixed)
        return outputs

    def _replay(self, calls: list[list[Call]], inputs: Sequence[Any], values: Bindings, fixed: Bindings) -> None:
        saved = {slot: apply(COPY, (self._array(slot, inputs),), (None,)) for slot in self._at_risk}
        self._submit(0, calls[0], (values, fixed), ())
        for check in self._lowered.checks:
            if self._is_positive(fixed[check.count.slot]):
                indices, known = check.limits.indices, fixed | values
                error = out_of_range(
                    check.caller, check.limits, array_on(known[indices.slot], indices, known.get(~indices.slot, 0))
                )
                for slot, before in saved.items():
                    apply(COPY, (before,), (None,), self._array(slot, inputs))
                raise error
        self._submit(1, calls[1], (values, fixed), commits(self.feeds))

    def _is_positive(self, count: Any) -> bool:
        self._stream.wait()
        return any(memoryview(count if self._stream.is_cpu else count.copy_to_host())[:4])

    def _submit(self, part: int, calls: list[Call], keep: Any, then: Sequence[Action]) -> None:
        if not (observers := current_mode.get().observers):
            self._stream.submit_all(calls, keep, then)
            return
        nodes = [each.step.nodes[0] for each in self._parts[part] for _ in each.plan.launches]
        timings = (pair for each, call in zip(self._submissions[part], calls, strict=True) for pair in each.timed(call))
        for node, (launch, seconds) in zip(nodes, timings, strict=True):
            for observer in observers:
                observer(node.op.name, launch, seconds, node.label)
        uninterrupted(then)
