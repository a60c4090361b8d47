"""A plan made ready for one stream: kernels built, tables uploaded. The rest is bound at each run."""

from collections.abc import Callable, Sequence
from typing import Any

from dpprims.runtime.memory import block_size
from dpprims.runtime.stream import Stream
from dpprims.runtime.submissions import Bindings as Bindings
from dpprims.runtime.submissions import submissions
from dpprims.selector import Launch, Plan
from dpprims.selector.plan import Reorder

Observer = Callable[[Launch, float], None]


def reordered(reorder: Reorder, values: Bindings, stream: Stream, observer: Observer | None = None) -> Any:
    """New memory with the form of the packed weights that `values` hold."""
    block = stream.pool.allocate(reorder.target.nbytes)
    Executable(reorder.plan, stream).run(values | {reorder.target.slot: block}, (), observer)
    return block


class Executable:
    def __init__(self, plan: Plan, stream: Stream) -> None:
        self._stream = stream
        self._steps = [(each, each.bind({})) for each in submissions(plan.launches, stream)]
        self._scratch = [(tensor.slot, block_size(tensor.nbytes)) for tensor in plan.scratch]
        self._reorders = plan.reorders

    def run(self, values: Bindings, operands: Sequence[Any] = (), observer: Observer | None = None) -> None:
        """`operands` are the call's, by slot; packed weights among them keep their reorders."""
        stream = self._stream
        with stream.lock:
            for reorder in self._reorders:
                kept = operands[reorder.source.slot].reordered
                if reorder.layout not in kept:
                    kept[reorder.layout] = reordered(reorder, values, stream, observer)
                values[reorder.target.slot] = kept[reorder.layout]
            for slot, size in self._scratch:
                values[slot] = stream.pool.take(size)
            for submission, bound in self._steps:
                if observer is None:
                    stream.submit(bound(values), values)
                else:
                    for launch, seconds in submission.timed(bound(values)):
                        observer(launch, seconds)
            for slot, _ in self._scratch:
                stream.pool.give_back(values[slot])
