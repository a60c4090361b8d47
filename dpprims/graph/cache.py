"""The programs of one function, one for each look of its arguments, and all that they share."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dpprims.core.modes import PLAIN, changed_mode, current_mode
from dpprims.core.selection import Selection
from dpprims.graph.compiled_graph import CompiledGraph
from dpprims.graph.constants import ConstantPool
from dpprims.graph.fusion import fuse
from dpprims.graph.lowering import lower
from dpprims.graph.passes import optimise
from dpprims.graph.steps import Lowered
from dpprims.graph.tracer import Tracer
from dpprims.graph.tuning import tune
from dpprims.runtime.arena import Arena
from dpprims.runtime.stream import Stream
from dpprims.runtime.streams import stream_on

MAX_PROGRAMS = 256
Trace = Callable[[], tuple[Tracer, Any]]  # gives a finished trace, and whatever its caller needs to hand out results


@dataclass(frozen=True)
class Entry:
    program: CompiledGraph
    inputs: list[Any]
    packing: Any


class GraphCache:
    def __init__(self, freeze: bool, optimises: bool) -> None:
        self.constants, self._freezes, self._optimises = ConstantPool(), freeze, optimises
        self._entries: OrderedDict[Any, Entry] = OrderedDict()
        self._arenas: dict[Stream, Arena] = {}
        self._building = threading.RLock()

    def get(self, key: Any, arrays: Sequence[Any], trace: Trace) -> Entry:
        if entry := self._find(key, arrays):
            return entry
        with self._building:
            if entry := self._find(key, arrays):
                return entry
            entry = self._entries[self._full(key)] = self._build(*trace())
            if len(self._entries) > MAX_PROGRAMS:
                self._entries.popitem(last=False)
            return entry

    @staticmethod
    def _full(key: Any) -> Any:
        mode = current_mode.get()
        return key, mode.forced, mode.tuning, Selection.changes

    def _find(self, key: Any, arrays: Sequence[Any]) -> Entry | None:
        entry = self._entries.get(self._full(key))
        if entry and entry.program.feeds:
            arguments = dict(zip(entry.inputs, arrays, strict=True))
            return entry if all(feed.holds(arguments) for feed in entry.program.feeds) else None
        return entry

    def lowered(self, tracer: Tracer) -> Lowered:
        """A finished trace as steps, which can be planned for any device."""
        graph = tracer.graph
        wanted = [value.tensor for value in graph.outputs]
        frozen = [v for v in tracer.captured.values() if self._freezes and not v.volatile and not v.constant]
        graph.nodes = list(graph.walk({value: self.constants.snapshot(value.array) for value in frozen}))
        if not self._optimises:
            for value in (each for node in graph.nodes for each in node.outputs):
                value.constant = False
            return lower(graph, wanted, arranges=False)
        optimise(tracer, self.constants)
        lowered = lower(graph, wanted)
        fuse(lowered)
        return lowered

    def _build(self, tracer: Tracer, packing: Any) -> Entry:
        stream, mode = stream_on(tracer.queue), current_mode.get()
        tracer.arguments.clear()
        lowered = self.lowered(tracer)
        if mode.tuning:
            tune(lowered, stream)
        arena = self._arenas.setdefault(stream, Arena(stream))
        with changed_mode(lambda _: vars(PLAIN)), stream.pool.without_growth():  # constants are not the user's calls
            program = CompiledGraph(tracer.caller, lowered, tracer.feeds, stream, arena, dict(mode.forced))
        return Entry(program, tracer.graph.inputs, packing)
