"""Numbers that a program asks for at each run."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from dpprims.core.operands import identity_of
from dpprims.graph.graph import Scalar
from dpprims.graph.traced_array import TracedArray
from dpprims.optimizers.optimizer import Optimizer, State
from dpprims.runtime.stream import Action
from dpprims.selector import DType


class Feed:
    scalars: list[Scalar]

    def read(self) -> Sequence[Any]:
        raise NotImplementedError

    def holds(self, arguments: dict[TracedArray, Any]) -> bool:
        """Whether the trace that made this still describes a call with these arrays."""
        return True

    def commits(self) -> Sequence[Action]:
        """What to do after a run that went through."""
        return ()


class NumberFeed(Feed):
    """Floats, and integers of 32 bits."""

    def __init__(self, read: Callable[[], Sequence[Any]]) -> None:
        self._read = read
        self.scalars = [Scalar(DType.WEAK_FLOAT if isinstance(each, float) else DType.INT32) for each in read()]

    def read(self) -> Sequence[Any]:
        return self._read()


class OptimizerFeed(Feed):
    """One step of one parameter. Its buffers are captured like any other array."""

    state: State

    def __init__(self, optimizer: Optimizer, array: Any, value: TracedArray, others: Sequence[Feed]) -> None:
        self._optimizer, self._array, self._value, self._rule = optimizer, array, value, optimizer.rule()
        self.state = optimizer.state_of(array)
        earlier = [
            each.state
            for each in others
            if isinstance(each, OptimizerFeed)
            and (each._optimizer, each.state.identity) == (optimizer, self.state.identity)
        ]
        self.state, self._ahead = earlier[0] if earlier else self.state, len(earlier)
        operands = optimizer.operands(array, self.state)
        self.operands = tuple(Scalar(DType.WEAK_FLOAT) if isinstance(each, float) else each for each in operands)
        self.scalars = [each for each in self.operands if isinstance(each, Scalar)]

    def read(self) -> Sequence[Any]:
        state = replace(self.state, steps=self.state.steps + self._ahead) if self._ahead else self.state
        return self._optimizer.operands(self._array, state)[: len(self.scalars)]

    def holds(self, arguments: dict[TracedArray, Any]) -> bool:
        state = self.state
        return (
            self._optimizer.states.get(state.identity, None if state.steps else state) is state
            and (self._value not in arguments or identity_of(arguments[self._value]) == state.identity)
            and self._optimizer.rule() == self._rule
        )

    def commits(self) -> Sequence[Action]:
        state = self.state
        counted = setattr, state, "steps", state.steps + self._ahead + 1
        return counted, (operator.setitem, self._optimizer.states, state.identity, state)


def commits(feeds: Sequence[Feed]) -> list[Action]:
    return [action for feed in feeds for action in feed.commits()]
