"""A lowered graph: a list of works over numbered slots, and what each slot holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from dpprims.core.primitive import Range
from dpprims.graph.graph import Node
from dpprims.selector import DType, Params, Tensor, Variant, Work
from dpprims.selector.program import Store
from dpprims.selector.tensor import NO_SLOT, Slots


@dataclass(frozen=True, eq=False)
class Step:
    """One work, and the variants that can run it."""

    work: Work
    variants: Sequence[Variant]
    nodes: tuple[Node, ...]  # the node that it comes from, and then those that were fused into it
    params: Params[Work] | None = None  # the call's, if this is the main work of a call
    windowed: bool = False  # as in `Params`
    precision: DType = DType.FLOAT32  # likewise

    @cached_property
    def reads(self) -> set[int]:
        return {tensor.slot for tensor in self.work.sources} - {NO_SLOT}

    @cached_property
    def writes(self) -> set[int]:
        return {tensor.slot for tensor in self.work.targets}

    def with_stores(self, stores: Iterable[Store], *fused: Step) -> Step:
        """Return this step with other stores in its epilogue, which also do the work of the `fused` steps."""
        nodes = dict.fromkeys(node for step in (self, *fused) for node in step.nodes)
        return replace(self, work=self.work.with_stores(stores), nodes=tuple(nodes))


@dataclass(frozen=True)
class Check:
    """A bounds check. A step writes the number of indices outside `limits` to `count`, which must come out as 0."""

    caller: str
    limits: Range
    count: Tensor


class Append(NamedTuple):
    """An output that is an input with more rows along `axis`. If `is_in_place`, it lies in that input's slot."""

    input: int
    output: int
    axis: int
    is_in_place: bool


@dataclass
class Lowered:
    """The steps of a graph in the order that they run. The first slots hold the graph's inputs."""

    slots: Slots
    steps: list[Step] = field(default_factory=list)
    # What is bound from outside, by slot: an input, a captured array, a constant, a Scalar or a Python number.
    leaves: dict[int, Any] = field(default_factory=dict)
    outputs: list[Tensor] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    # The slots of concatenations that are built in place. Their parts are disjoint, and each is written once.
    concatenations: set[int] = field(default_factory=set)
    appends: list[Append] = field(default_factory=list)

    @property
    def written_leaves(self) -> set[int]:
        """The slots of the arrays from outside that a run changes. Rows that it appends are no part of those."""
        written = {slot for step in self.steps for slot in step.writes if slot in self.leaves}
        return written - {each.input for each in self.appends if each.is_in_place}

    @property
    def observed(self) -> set[int]:
        """The slots whose contents matter after the last step."""
        checked = (tensor for check in self.checks for tensor in (check.count, check.limits.indices))
        return {tensor.slot for tensor in (*self.outputs, *checked)} | self.leaves.keys()

    def readers(self) -> Counter[int]:
        """Count the steps that read each slot. An observed slot has one more reader."""
        return Counter([*(slot for step in self.steps for slot in step.reads), *self.observed])
