"""A graph made ready for one stream. A run binds the inputs and outputs, and replays the launches."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dpprims.core.apply import COPY, apply, out_of_range
from dpprims.core.modes import current_mode
from dpprims.core.operands import Array, allocation_of, array_on, binding_of, description_of, overlap
from dpprims.core.transfers import input_binding
from dpprims.graph.evaluate import evaluate
from dpprims.graph.feeds import Feed, commits
from dpprims.graph.graph import Scalar, TracedArray
from dpprims.graph.planning import checks_first, plan_steps
from dpprims.graph.sizing import Sizer, Sizing
from dpprims.graph.steps import Check, Lowered
from dpprims.graph.temporaries import Temporaries
from dpprims.runtime.arena import Arena
from dpprims.runtime.executable import reordered
from dpprims.runtime.internals import element_offset
from dpprims.runtime.stream import Action, Bindings, Stream, run_atomically
from dpprims.selector.sizes import Scope
from dpprims.selector.tensor import Slots

CHECKS, MAIN = range(2)  # the phases of a run: up to the checks of the indices, and after them


def _materialised(constant: TracedArray) -> Any:
    """A constant's array, computed now if it has none, in the layout that lowering assumed."""
    if constant.array is not None:
        return constant.array
    array, order = evaluate(constant), constant.tensor.order
    is_dense = description_of("compile", "a constant", array).strides == Slots(0).new(array.shape, order=order).strides
    return array if is_dense and element_offset(array.get_array()) == 0 else apply(COPY, (array,), (order,))


class CompiledGraph:
    def __init__(
        self,
        caller: str,
        lowered: Lowered,
        feeds: Sequence[Feed],
        stream: Stream,
        arena: Arena,
        forced: Mapping[str, str],
        scope: Scope,
        numbers: Sequence[Any],
    ) -> None:
        """`numbers` are the symbolic sizes that the traced function returns."""
        self._caller, self._stream, self._arena, self._lowered, self.feeds = caller, stream, arena, lowered, feeds
        checks_end = checks_first(lowered)
        self.planned = plan_steps(lowered, stream.device, forced)
        self._temporaries, self.appends = Temporaries(lowered, self.planned, checks_end), lowered.appends
        split = checks_end if lowered.checks else 0
        self._phases = self.planned[:split], self.planned[split:]
        checking, main = ([x for each in phase for x in each.plan.launches] for phase in self._phases)
        packing = (x for each in self.planned for reorder in each.plan.reorders for x in reorder.plan.launches)
        main_commands = stream.load(main, later=[*checking, *packing])
        self._commands = [stream.load(checking), main_commands]
        self._may_borrow = all(each.reads_host_memory for each in self._commands)
        self._constant_bindings = self._bind_leaves()
        self._bound: Bindings | None = None  # the constant bindings, plus the temporaries in the arena
        self._counts: list[Array] = []  # for each bounds check, the number of indices out of range

        slots_of = defaultdict[Scalar, list[int]](list)
        for slot, leaf in lowered.leaves.items():
            if isinstance(leaf, Scalar):
                slots_of[leaf].append(slot)
        self._fed_slots = [(feed, [slots_of[scalar] for scalar in feed.scalars]) for feed in feeds]

        self._written = lowered.written_leaves
        self._written_early = {slot for each in self._phases[CHECKS] for slot in each.step.writes & self._written}
        self._captured_slots: dict[int, list[int]] = {}  # by the address of their allocation
        for slot, leaf in lowered.leaves.items():
            if self._written and isinstance(leaf, TracedArray) and leaf.array is not None:
                self._check_writes(slot, self._captured_slots, ())

        self.sizer = sizer = Sizer(scope, lowered, stream)
        self._table_places = [sizer.places_of(commands.tables.sizes) for commands in self._commands]
        self._buffer_places = sizer.places_of(self._temporaries.sizes)
        sizer.finish(numbers)
        self._sizing: Sizing | None = None  # the one that the tables hold

    @property
    def captured_bytes(self) -> int:
        """An upper bound on the constants and captured arrays that this keeps alive."""
        return sum(leaf.tensor.nbytes for leaf in self._lowered.leaves.values() if isinstance(leaf, TracedArray))

    def _bind_leaves(self) -> Bindings:
        """Return the bindings that are the same in every run.

        A constant that kernels read only after reordering is not kept in its original layout.
        """
        leaves, bindings = self._lowered.leaves, dict[int, Any]()
        read = {check.limits.indices.slot for check in self._lowered.checks}.union(*(x.slots for x in self._commands))
        for slot, leaf in leaves.items():
            if isinstance(leaf, TracedArray) and leaf.constant and slot in read:
                leaf.array = _materialised(leaf)
            operand = leaf.array if isinstance(leaf, TracedArray) else leaf
            if operand is not None and not isinstance(operand, Scalar):
                bindings[slot] = binding_of(operand)
        # Packing needs memory of its own for a while, so the largest go first, before the packed forms have piled up.
        reorders = [reorder for each in self.planned for reorder in each.plan.reorders]
        for reorder in sorted(reorders, key=lambda each: -each.target.nbytes):
            weights = leaves[reorder.source.slot]
            if reorder.layout not in weights.reordered:
                source = {reorder.source.slot: binding_of(_materialised(weights))}
                weights.reordered[reorder.layout] = reordered(reorder, source, self._stream)
                del source
            bindings[reorder.target.slot] = weights.reordered[reorder.layout]
        return bindings

    def _array(self, slot: int, inputs: Sequence[Any]) -> Any:
        return inputs[slot] if slot < len(inputs) else self._lowered.leaves[slot].array

    def _check_writes(self, slot: int, seen: dict[int, list[int]], inputs: Sequence[Any]) -> None:
        """Steps were reordered and fused on the assumption that a written array overlaps no other."""
        array = self._array(slot, inputs)
        if slot in self._written and not array.get_array().flags.writable:
            raise ValueError(f"{self._caller}: an array of shape {array.shape} is written, but is read-only")
        allocation = allocation_of(array)
        for other in {*seen.get(allocation, ()), *self._captured_slots.get(allocation, ())}:
            if {slot, other} & self._written and overlap(array, self._array(other, inputs)):
                raise ValueError(f"{self._caller}: an array of shape {array.shape} is written, but overlaps another")
        seen.setdefault(allocation, []).append(slot)

    def nbytes(self, sizing: Sizing) -> int:
        """The memory that the temporaries need at these sizes."""
        return self._temporaries.nbytes_for(sizing.integers[self._buffer_places])

    def _resize(self, sizing: Sizing) -> None:
        self._sizing = None  # in case Ctrl-C comes half way
        if not self._temporaries.fit(needed := sizing.integers[self._buffer_places]):
            self.unbind()
            self._temporaries.grow(needed)
        for commands, places in zip(self._commands, self._table_places, strict=True):
            if places.size:
                commands.resize(sizing.integers[places])
        self._sizing = sizing

    def reserve(self, sizing: Sizing) -> None:
        """Get ready to run at these sizes, and give the temporaries their memory."""
        with self._stream.lock:
            self._resize(sizing)
            if self._bound is not None:
                return
            self._arena.reserve(self._temporaries.nbytes)
            self._arena.users[self] = None
            places = self._temporaries.places
            bound = self._constant_bindings | {slot: self._arena.slice(*at) for slot, at in places.items()}
            for commands in self._commands:
                commands.bind(bound)
            self._counts = [array_on(bound[check.count.slot], check.count) for check in self._lowered.checks]
            self._bound = bound

    def unbind(self) -> None:
        """Drop all slices of the arena, whose block is about to be replaced."""
        self._bound, self._counts = None, []
        self._arena.users.pop(self, None)
        for commands in self._commands:
            commands.bind({})

    def run(self, inputs: Sequence[Any], sizing: Sizing) -> list[Array]:
        """`inputs` are dpnp arrays, or NumPy arrays if the graph writes to none of its inputs."""
        if self._written:
            seen: dict[int, list[int]] = {}
            for slot in range(len(inputs)):
                self._check_writes(slot, seen, inputs)
        stream, bindings = self._stream, sizing.bindings.copy()
        for slot, x in enumerate(inputs):
            bindings[slot] = input_binding(x, stream, self._may_borrow) if isinstance(x, np.ndarray) else x.get_array()
        outputs = [allocation.new(bindings) for allocation in sizing.outputs]
        with stream.lock:
            for feed, slots in self._fed_slots:
                for number, places in zip(feed.read(), slots, strict=True):
                    for slot in places:
                        bindings[slot] = number
            if self._bound is None or self._sizing is not sizing:
                self.reserve(sizing)
            if self._lowered.checks:
                self._run_checked(inputs, bindings, sizing)
            elif self.feeds or current_mode.get().observers:
                self._run_phase(MAIN, bindings, commits(self.feeds))
            else:
                self._commands[MAIN].run(bindings)
        return outputs

    def _run_checked(self, inputs: Sequence[Any], bindings: Bindings, sizing: Sizing) -> None:
        """If an index is bad, or Ctrl-C comes between the phases, the writes of the first phase are undone."""
        backups = {slot: apply(COPY, (self._array(slot, inputs),), (None,)) for slot in self._written_early}
        try:
            self._run_phase(CHECKS, bindings, [])
            for check, count in zip(self._lowered.checks, self._counts, strict=True):
                if self._stream.download(count).item():
                    raise self._index_error(check, bindings, sizing)
            self._run_phase(MAIN, bindings, [*commits(self.feeds), (backups.clear,)])
        finally:
            for slot, backup in backups.items():
                apply(COPY, (backup,), (None,), self._array(slot, inputs))

    def _index_error(self, check: Check, bindings: Bindings, sizing: Sizing) -> ValueError:
        resolve = functools.partial(self.sizer.resolve, sizing=sizing)
        indices = check.limits.indices.map_sizes(resolve)
        bound = ((self._bound or {}) | bindings)[indices.slot]
        memory, offset = (bound.usm_data, element_offset(bound)) if hasattr(bound, "usm_data") else (bound, 0)
        return out_of_range(check.caller, resolve(check.limits), array_on(memory, indices, offset))

    def _run_phase(self, phase: int, bindings: Bindings, then: list[Action]) -> None:
        commands, observers = self._commands[phase], current_mode.get().observers
        if not observers:
            run_atomically(commands.actions(bindings) + then)
            return
        nodes = [each.step.nodes[0] for each in self._phases[phase] for _ in each.plan.launches]
        timings = commands.run_timed(bindings)
        run_atomically(then)
        for node, launch, seconds in zip(nodes, commands.launches, timings, strict=True):
            for observer in observers:
                observer(node.op.name, launch, seconds, node.label)
