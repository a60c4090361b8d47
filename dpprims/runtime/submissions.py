"""Launches made ready to submit: each on its own, or on a CPU, a run of them as one chain."""

import array
import ctypes
import itertools
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import dpctl
from dpctl.memory import MemoryUSMDevice, MemoryUSMHost

from dpprims.kernels.chain import CLOCK, run_chain
from dpprims.kernels.language.arguments import Arguments, Source
from dpprims.runtime.progress import progress
from dpprims.runtime.stream import Call, Stream
from dpprims.selector import Dispatch, DType, Launch, Tensor

# dpctl checks no argument: a wrong type is reinterpreted, and a missing one keeps its last value.
_C_TYPES = {
    DType.INT32: ctypes.c_int32,
    DType.INT64: ctypes.c_int64,
    DType.FLOAT32: ctypes.c_float,
    DType.FLOAT64: ctypes.c_double,
}
_LIBC = [ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value for name in ("clock_gettime", "sched_yield")]
LINE = 8  # words in a cache line, which no two of a chain's counters share

Bindings = dict[int, Any]  # by slot: memory or a number; and under ~slot, the offset of a view that has one
Bound = Callable[[Bindings], Call]  # takes the values that were not known before


def _key(source: Source) -> int:
    return ~source.slot if source.kind == "offset" else source.slot


def _slots(*launches: Arguments) -> set[int]:
    return {source.slot for each in launches for source in each.sources if source.kind != "local"}


class Single:
    """One launch, with its kernel built and its table uploaded."""

    def __init__(self, launch: Launch, arguments: Arguments, stream: Stream) -> None:
        self.launches, self._stream, self._sources = [launch], stream, arguments.sources
        self.slots = _slots(arguments)
        self._kernel = stream.kernel(arguments.signature)
        table = array.array("q", arguments.table or [0]).tobytes()
        self._table = MemoryUSMDevice(len(table), queue=stream.queue)
        self._table.copy_from_host(bytearray(table))

    def bind(self, known: Bindings) -> Bound:
        kernel, dispatch, fixed, places = self._kernel, self.launches[0].dispatch, [self._table], []
        sizes = [dispatch.groups * dispatch.group_size], [dispatch.group_size]
        for source in self._sources:
            key, convert = _key(source), None if source.kind in ("memory", "local") else _C_TYPES[source.dtype]
            if source.kind == "local":
                fixed.append(dpctl.LocalAccessor(f"u{source.dtype.nbytes()}", (source.slot,)))
            elif key in known:
                fixed.append(convert(known[key]) if convert else known[key])
            else:
                places.append((len(fixed), key, convert))
                fixed.append(None)

        def bound(values: Bindings) -> Call:
            arguments = fixed.copy()
            for place, key, convert in places:
                arguments[place] = convert(values[key]) if convert else values[key]
            return kernel, arguments, *sizes

        return bound

    def timed(self, call: Call) -> Iterator[tuple[Launch, float]]:
        start, end = _span(call, self._stream)
        yield self.launches[0], end - start


class Chain:
    """Its arguments lie in host memory, so the last run must be over before the next is bound."""

    def __init__(self, links: Sequence[tuple[Launch, Arguments]], stream: Stream) -> None:
        self.launches, self._stream = [launch for launch, _ in links], stream
        self.slots = _slots(*(each for _, each in links))
        workers = max(launch.dispatch.groups for launch in self.launches)
        counters = Tensor(0, (1 + workers,), (LINE,), DType.INT64)
        rows = Tensor(0, (len(links), 4), (4, 1), DType.INT64, start=counters.size * LINE)
        stamps = rows.start + rows.size  # seconds and nanoseconds
        place = stamps + 2 * len(links)
        size = place + sum(len(each.sources) + len(each.table) for _, each in links)
        block = MemoryUSMHost(8 * size, alignment=8 * LINE, queue=stream.queue)
        words, start = memoryview(block).cast("q"), block._pointer
        self._counters, self._zeros = words[: rows.start], array.array("q", [0] * rows.start)
        self._stamps, self._cells = words[stamps:place], list[tuple[Source, int]]()
        for number, (launch, each) in enumerate(links):
            function, table = stream.kernel(each.signature), place + len(each.sources)
            self._cells += [(source, start + 8 * (table - n)) for n, source in enumerate(each.sources, 1)]
            row = function, start + 8 * table, launch.dispatch.groups, start + 8 * (stamps + 2 * number)
            struct.pack_into("4q", words, 8 * (rows.start + 4 * number), *row)
            struct.pack_into(f"{len(each.table)}q", words, 8 * table, *each.table)
            place = table + len(each.table)
        launch = Launch("chain", run_chain, (rows, counters, *_LIBC), Dispatch(workers))
        self._call = Single(launch, Arguments(launch), stream).bind({0: block})({})

    def bind(self, known: Bindings) -> Bound:
        places = []
        for source, address in self._cells:
            key, is_memory = _key(source), source.kind == "memory"
            cell: Any = (ctypes.c_void_p if is_memory else _C_TYPES[source.dtype]).from_address(address)
            if key in known:
                cell.value = known[key]._pointer if is_memory else known[key]
            else:
                places.append((cell, key, is_memory))

        def bound(values: Bindings) -> Call:
            self._stream.wait_for_earlier()
            for cell, key, is_memory in places:
                cell.value = values[key]._pointer if is_memory else values[key]
            self._counters[:] = self._zeros
            return self._call

        return bound

    def timed(self, call: Call) -> Iterator[tuple[Launch, float]]:
        start, _ = _span(call, self._stream)
        ends = [seconds + 1e-9 * rest for seconds, rest in zip(self._stamps[::2], self._stamps[1::2], strict=True)]
        for launch, (before, after) in zip(self.launches, itertools.pairwise([start, *ends]), strict=True):
            yield launch, max(after - before, 1e-9)  # a thread can be held up on its way to the clock


def _span(call: Call, stream: Stream) -> tuple[float, float]:
    stream.wait()
    start = time.clock_gettime(CLOCK)
    stream.submit(call, None)
    stream.wait()
    return start, time.clock_gettime(CLOCK)


def submissions(launches: Sequence[Launch], stream: Stream) -> list[Single | Chain]:
    """Even a lone launch is chained if it can be, as a function loads far sooner than a kernel is built."""
    links = [(launch, Arguments(launch)) for launch in launches]
    for launch, each in links:
        if stream.is_cpu and launch.dispatch.on_cores and each.signature.is_built_in:
            each.signature = replace(each.signature, is_function=True)
    missing = {each.signature for _, each in links if not stream.has_built(each.signature)}
    for signature in progress(missing, "compiling", "kernel"):
        stream.kernel(signature)
    ready: list[Single | Chain] = []
    for are_functions, group in itertools.groupby(links, lambda link: link[1].signature.is_function):
        run = list(group)
        ready += [Chain(run, stream)] if are_functions else [Single(*link, stream) for link in run]
    return ready
