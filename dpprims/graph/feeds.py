"""Numbers that a compiled graph asks for at each run, such as a learning rate."""

from collections.abc import Callable, Sequence
from typing import Any

from dpprims.core.operands import identity_of
from dpprims.graph.graph import Scalar, TracedArray
from dpprims.optimizers.optimizer import Optimizer, State
from dpprims.runtime.stream import Action
from dpprims.selector import DType


class Feed:
    """A source of run-time numbers. `read` returns the current value of each of `scalars`."""

    scalars: list[Scalar]

    def read(self) -> Sequence[Any]:
        raise NotImplementedError

    def holds(self, arguments: dict[TracedArray, Any]) -> bool:
        """Whether the trace that made this still describes a call with these arrays."""
        return True

    def commits(self) -> Sequence[Action]:
        """Return the actions to take after a successful run."""
        return ()


class NumberFeed(Feed):
    """Feeds what a function returns: floats, and integers of 32 bits."""

    def __init__(self, read: Callable[[], Sequence[Any]]) -> None:
        self._read = read
        self.scalars = [Scalar(DType.WEAK_FLOAT if isinstance(each, float) else DType.INT32) for each in read()]

    def read(self) -> Sequence[Any]:
        return self._read()


class OptimizerFeed(Feed):
    """One step of one parameter. Its buffers are captured like any other array."""

    def __init__(self, optimizer: Optimizer, array: Any, value: TracedArray, previous: "OptimizerFeed | None") -> None:
        """`previous` is the step of the same parameter that comes earlier in the same trace, if there is one."""
        self._optimizer, self._value, self._rule = optimizer, value, optimizer.rule()
        self.state: State = previous.state if previous else optimizer.states_of([array])[0]
        self._earlier_steps: int = previous._earlier_steps + 1 if previous else 0
        self.scalars = [Scalar(DType.WEAK_FLOAT) for _ in self.read()]
        self.operands = *self.scalars, *optimizer.buffers(self.state)

    def read(self) -> Sequence[Any]:
        return self._optimizer.numbers(self.state.steps + self._earlier_steps)

    def holds(self, arguments: dict[TracedArray, Any]) -> bool:
        state = self.state
        return (
            self._optimizer.states.get(state.identity, None if state.steps else state) is state
            and (self._value not in arguments or identity_of(arguments[self._value]) == state.identity)
            and self._optimizer.rule() == self._rule
        )

    def commits(self) -> Sequence[Action]:
        return self._optimizer.counting(self.state, self._earlier_steps + 1)


class CommitFeed(Feed):
    """Feeds no numbers. It only adds actions that run atomically with the launches."""

    def __init__(self, commits: Callable[[], Sequence[Action]]) -> None:
        self._commits, self.scalars = commits, []

    def read(self) -> Sequence[Any]:
        return ()

    def commits(self) -> Sequence[Action]:
        return self._commits()


def commits(feeds: Sequence[Feed]) -> list[Action]:
    return [action for feed in feeds for action in feed.commits()]
