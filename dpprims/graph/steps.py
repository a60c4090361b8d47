"""A graph lowered: works over numbered slots, and what lies in each slot."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from dpprims.core.primitive import Range
from dpprims.graph.graph import Node
from dpprims.selector import Loop, Params, Tensor, Variant
from dpprims.selector.params import Work
from dpprims.selector.program import Store
from dpprims.selector.tensor import NO_SLOT, Slots


@dataclass(frozen=True, eq=False)
class Step:
    work: Work
    variants: Sequence[Variant]
    nodes: tuple[Node, ...]  # its own, then those fused into it
    params: Params[Any] | None = None  # of the call, if this is its main work

    @cached_property
    def reads(self) -> set[int]:
        return {tensor.slot for tensor in self.work.sources} - {NO_SLOT}

    @cached_property
    def writes(self) -> set[int]:
        return {tensor.slot for tensor in self.work.targets}

    @property
    def loop(self) -> Loop | None:
        """The work's stores, if it has any that more can be added to."""
        return self.work if isinstance(self.work, Loop) else getattr(self.work, "result", None)

    @cached_property
    def is_elementwise(self) -> bool:
        return type(self.work) is Loop and not self.work.reduces

    def storing(self, stores: Sequence[Store], *fused: Step) -> Step:
        assert self.loop is not None
        loop = replace(self.loop, stores=tuple(stores))
        work = loop if self.work is self.loop else replace(self.work, result=loop)  # type: ignore[type-var]
        nodes = dict.fromkeys(node for step in (self, *fused) for node in step.nodes)
        return replace(self, work=work, nodes=tuple(nodes))


@dataclass(frozen=True)
class Check:
    """`count` is written by a step, and must come out as 0."""

    caller: str
    limits: Range
    count: Tensor


@dataclass
class Lowered:
    """The first slots are the graph's inputs."""

    slots: Slots
    steps: list[Step] = field(default_factory=list)
    leaves: dict[int, Any] = field(default_factory=dict)  # a Value from outside, a Scalar or a number
    outputs: list[Tensor] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    joined: set[int] = field(default_factory=set)  # concatenations, whose parts are apart and each written once

    @property
    def observed(self) -> set[int]:
        """The slots whose contents matter after the last step."""
        checked = (tensor for check in self.checks for tensor in (check.count, check.limits.indices))
        return {tensor.slot for tensor in (*self.outputs, *checked)} | self.leaves.keys()

    def readers(self) -> Counter[int]:
        return Counter([*(slot for step in self.steps for slot in step.reads), *self.observed])
