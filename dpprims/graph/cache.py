"""The compiled graphs of one function, by the signature of its arguments, and the memory that they share."""

import contextvars
import gc
import itertools
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dpprims.core.modes import PLAIN, changed_mode, current_mode, current_precision
from dpprims.core.selection import Selection
from dpprims.graph.compiled_graph import CompiledGraph
from dpprims.graph.constants import ConstantPool
from dpprims.graph.functional import functionalise
from dpprims.graph.fusion import fuse
from dpprims.graph.graph import TracedArray
from dpprims.graph.guards import Guards
from dpprims.graph.lowering import lower
from dpprims.graph.passes import optimise
from dpprims.graph.passes.post_ops import restore_post_ops
from dpprims.graph.steps import Lowered
from dpprims.graph.tracer import Tracer
from dpprims.graph.tuning import tune
from dpprims.runtime.arena import Arena
from dpprims.runtime.stream import Stream
from dpprims.runtime.streams import stream_on

MAX_GRAPHS = 256
MAX_PER_SIGNATURE = 8  # graphs that differ only in a flag or number that the function reads
TRACES_BEFORE_WARNING = 5
BYTES_BEFORE_COLLECTING = 64 << 20  # dropped graphs are reference cycles, so only a collection frees them
_clock = itertools.count()


class Trace(NamedTuple):
    tracer: Tracer
    nest: Callable[[list[Any]], Any] = list  # makes the function's result from the graph's outputs
    guards: Guards = Guards()
    changed: Sequence[str] = ()  # what the function both read and changed; if anything, the trace serves one call


@dataclass(eq=False)
class Entry:
    graph: CompiledGraph
    inputs: list[TracedArray]
    nest: Callable[[list[Any]], Any]
    guards: Guards
    last_used: int

    def describes(self, arrays: Sequence[Any]) -> bool:
        """Whether this graph is still valid for a call with these arrays."""
        if self.guards.failed():
            return False
        if not self.graph.feeds:
            return True
        arguments = dict(zip(self.inputs, arrays, strict=True))
        return all(feed.holds(arguments) for feed in self.graph.feeds)


class GraphCache:
    def __init__(self, freeze: bool, optimises: bool) -> None:
        self.constants, self._freezes, self._optimises = ConstantPool(), freeze, optimises
        self._entries: dict[Any, list[Entry]] = {}  # the lists are replaced, never changed, so reading needs no lock
        self._arenas: dict[Stream, Arena] = {}
        self._building = threading.RLock()
        self._causes = Counter[str]()  # how many repeated traces each changed value has caused
        self._dropped_bytes = 0

    def get(self, signature: Any, arrays: Sequence[Any], trace: Callable[[], Trace]) -> Entry:
        mode = current_mode.get()
        key = signature, mode.forced, mode.tuning, current_precision.get(), Selection.changes
        if entry := self._find(key, arrays):
            return entry
        with self._building:
            # The copy of the context is thrown away, so a Ctrl-C cannot leave this thread in a tracing mode.
            return self._find(key, arrays) or contextvars.copy_context().run(self._add, key, trace)

    def _find(self, key: Any, arrays: Sequence[Any]) -> Entry | None:
        for entry in self._entries.get(key, ()):
            if entry.describes(arrays):
                entry.last_used = next(_clock)
                return entry
        return None

    def _add(self, key: Any, trace: Callable[[], Trace]) -> Entry:
        causes = self._make_room(key)
        if self._dropped_bytes >= BYTES_BEFORE_COLLECTING:
            self._dropped_bytes = 0
            gc.collect()
        self.constants.drop_unreachable_snapshots()
        traced = trace()
        self._warn_of_retracing(traced.tracer.caller, [*causes, *traced.changed])
        entry = self._build(traced)
        if traced.changed:
            self._dropped_bytes += entry.graph.captured_bytes
        else:
            self._entries[key] = [entry, *self._entries.get(key, ())]
        return entry

    def _make_room(self, key: Any) -> list[str]:
        """Evict stale or least recently used graphs. Return the names that changed since this key's last trace."""
        siblings = self._entries.get(key, [])
        failures = [each.guards.failed() for each in siblings]
        # A flag may change back, but an array that was replaced is unlikely to return, and must not be kept alive.
        for entry, failed in zip(siblings, failures, strict=True):
            if any(guard.by_identity and not guard.is_on_plain_value for guard in failed):
                self._drop(key, entry)
        all_entries = [(each, entry) for each, entries in self._entries.items() for entry in entries]
        same_key = [(key, entry) for entry in self._entries.get(key, ())]
        if len(same_key) >= MAX_PER_SIGNATURE or len(all_entries) >= MAX_GRAPHS:
            self._drop(
                *min(
                    same_key if len(same_key) >= MAX_PER_SIGNATURE else all_entries, key=lambda pair: pair[1].last_used
                )
            )
        return [guard.name for failed in failures[:1] for guard in failed]

    def _drop(self, key: Any, entry: Entry) -> None:
        self._entries[key] = [each for each in self._entries[key] if each is not entry]
        if not self._entries[key]:
            del self._entries[key]
        # An optimizer notices that a parameter was replaced only once nothing holds the old one.
        self._dropped_bytes += BYTES_BEFORE_COLLECTING if entry.graph.feeds else entry.graph.captured_bytes

    def _warn_of_retracing(self, caller: str, causes: Sequence[str]) -> None:
        for name in list(dict.fromkeys(causes))[:1]:
            self._causes[name] += 1
            if self._causes[name] == TRACES_BEFORE_WARNING:
                warnings.warn(
                    f"{caller}: the function keeps being traced again, which is slow, because {name} changes: "
                    "keep the value in a dpnp array and update that in place",
                    RuntimeWarning,
                    stacklevel=6,
                )

    def lowered(self, tracer: Tracer) -> Lowered:
        """A finished trace as steps, which can be planned for any device."""
        graph = tracer.graph
        wanted = [value.tensor for value in graph.outputs]
        if self._freezes:
            frozen = [each for each in tracer.captured.values() if not each.root.volatile and not each.constant]
            graph.nodes = list(graph.walk({value: self.constants.snapshot(value.array) for value in frozen}))
            for value in frozen:
                value.array = None
        if not self._optimises:
            restore_post_ops(graph)
            for value in (each for node in graph.nodes for each in node.outputs):
                value.constant = False
            return lower(graph, wanted, arranges=False)
        graph.outputs = functionalise(tracer, graph.outputs, keeps_writes=False)
        optimise(tracer, self.constants)
        lowered = lower(graph, wanted)
        fuse(lowered)
        return lowered

    def _build(self, traced: Trace) -> Entry:
        tracer, mode = traced.tracer, current_mode.get()
        stream = stream_on(tracer.queue)
        tracer.arguments.clear()
        lowered = self.lowered(tracer)
        if mode.tuning:
            tune(lowered, stream)
        arena = self._arenas.setdefault(stream, Arena(stream))
        with changed_mode(lambda _: vars(PLAIN)), stream.pool.without_growth():  # constants are not the user's calls
            graph = CompiledGraph(tracer.caller, lowered, tracer.feeds, stream, arena, dict(mode.forced))
        return Entry(graph, tracer.graph.inputs, traced.nest, traced.guards, next(_clock))
