"""A plan made ready for one stream. Its operands and scratch memory are bound at each run."""

from collections.abc import Callable, Sequence
from typing import Any

from dpprims.runtime.internals import Memory
from dpprims.runtime.memory import block_size
from dpprims.runtime.stream import Action, Bindings, Stream
from dpprims.selector import Launch, Plan
from dpprims.selector.plan import Reorder

Observer = Callable[[Launch, float], None]  # called with each launch and its time in seconds


def reordered(reorder: Reorder, bindings: Bindings, stream: Stream, observer: Observer | None = None) -> Memory:
    """New memory that holds the packed weights of `bindings` in the layout of `reorder`."""
    block = stream.pool.allocate(reorder.target.nbytes)
    Executable(reorder.plan, stream).run(bindings | {reorder.target.slot: block}, (), observer)
    return block


class Executable:
    def __init__(self, plan: Plan, stream: Stream) -> None:
        packing = (launch for reorder in plan.reorders for launch in reorder.plan.launches)
        self._stream, self._commands, self._reorders = stream, stream.load(plan.launches, packing), plan.reorders
        self._scratch = [(tensor.slot, block_size(tensor.nbytes)) for tensor in plan.scratch]

    def run(self, bindings: Bindings, operands: Sequence[Any] = (), observer: Observer | None = None) -> None:
        """`operands` are the call's, by slot. Packed weights among them keep their reordered copies."""
        with self._stream.lock:
            if self._scratch or self._reorders:
                self._bind_own_memory(bindings, operands, observer)
            if observer is None:
                self._commands.run(bindings)
                return
            for launch, seconds in zip(self._commands.launches, self._commands.run_timed(bindings), strict=True):
                observer(launch, seconds)

    def actions(self, bindings: Bindings, operands: Sequence[Any], observer: Observer | None) -> list[Action]:
        """Return the actions that do what `run` does. The caller must hold the stream's lock.

        With an observer, the launches run immediately and no actions are returned.
        """
        if observer is not None:
            self.run(bindings, operands, observer)
            return []
        self._bind_own_memory(bindings, operands, observer)
        return self._commands.actions(bindings)

    def _bind_own_memory(self, bindings: Bindings, operands: Sequence[Any], observer: Observer | None) -> None:
        for reorder in self._reorders:
            copies = operands[reorder.source.slot].reordered
            if reorder.layout not in copies:
                copies[reorder.layout] = reordered(reorder, bindings, self._stream, observer)
            bindings[reorder.target.slot] = copies[reorder.layout]
        for slot, size in self._scratch:
            bindings[slot] = self._stream.pool.take(size)
