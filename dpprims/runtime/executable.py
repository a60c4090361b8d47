"""A plan made ready for one stream: kernels built, tables uploaded. The rest is bound at each run."""

import array
import ctypes
import time
from collections.abc import Callable, Sequence
from typing import Any

import dpctl
from dpctl.memory import MemoryUSMDevice

from dpprims.kernels.language.arguments import Arguments, Source
from dpprims.runtime.memory import block_size
from dpprims.runtime.stream import Stream
from dpprims.selector import Launch, Plan
from dpprims.selector.plan import Reorder

# dpctl checks no argument: a wrong type is reinterpreted, and a missing one keeps its last value.
_C_TYPES = {"int32": ctypes.c_int32, "int64": ctypes.c_int64, "float32": ctypes.c_float, "float64": ctypes.c_double}

Values = dict[int, Any]  # by slot: memory or a number; and under ~slot, the offset of a view that has one
Observer = Callable[[Launch, float], None]


def _binder(source: Source) -> tuple[Any, Callable[[Any], Any] | None]:
    """Where in the values an argument is, if anywhere, and how to convert it."""
    if source.kind == "local":
        local = dpctl.LocalAccessor("f4", (source.slot,))
        return None, lambda _: local
    if source.kind == "memory":
        return source.slot, None
    return ~source.slot if source.kind == "offset" else source.slot, _C_TYPES[source.dtype]


class Built:
    """One launch, with its kernel built and its table uploaded."""

    def __init__(self, launch: Launch, arguments: Arguments, stream: Stream) -> None:
        self.launch = launch
        self.kernel = stream.kernel(arguments.signature)
        self.binders = list(map(_binder, arguments.sources))
        table = array.array("q", arguments.table or [0]).tobytes()
        self.table = MemoryUSMDevice(len(table), queue=stream.queue)
        self.table.copy_from_host(bytearray(table))
        self.global_size = [launch.dispatch.groups * launch.dispatch.group_size]
        self.local_size = [launch.dispatch.group_size]

    def timed(self, arguments: list[Any], stream: Stream) -> float:
        stream.wait()
        start = time.perf_counter()
        stream.submit(self.kernel, arguments, self.global_size, self.local_size)
        stream.wait()
        return time.perf_counter() - start


def reordered(reorder: Reorder, values: Values, stream: Stream, observer: Observer | None = None) -> Any:
    """New memory with the form of the packed weights that `values` hold."""
    block = stream.pool.allocate(reorder.target.nbytes)
    Executable(reorder.plan, stream).run(values | {reorder.target.slot: block}, (), observer)
    return block


class Executable:
    def __init__(self, plan: Plan, stream: Stream) -> None:
        self._stream = stream
        self._steps = [Built(launch, Arguments(launch), stream) for launch in plan.launches]
        self._scratch = [(tensor.slot, block_size(tensor.nbytes)) for tensor in plan.scratch]
        self._reorders = plan.reorders

    def run(self, values: Values, operands: Sequence[Any] = (), observer: Observer | None = None) -> None:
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
            for step in self._steps:
                arguments = [step.table]
                for key, convert in step.binders:
                    arguments.append(values[key] if convert is None else convert(values.get(key)))
                if observer is None:
                    stream.submit(step.kernel, arguments, step.global_size, step.local_size)
                else:
                    observer(step.launch, step.timed(arguments, stream))
            for slot, _ in self._scratch:
                stream.pool.give_back(values[slot])
