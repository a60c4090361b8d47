"""The compiled graphs of one function, by the signature of its arguments, and the memory that they share."""

import contextvars
import gc
import itertools
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dpprims.core.modes import PLAIN, changed_mode, current_mode, current_precision
from dpprims.core.selection import Selection
from dpprims.graph.compiled_graph import CompiledGraph
from dpprims.graph.constants import ConstantPool
from dpprims.graph.families import Sizes, SplitSignature, Template, flattened
from dpprims.graph.functional import functionalise
from dpprims.graph.fusion import fuse
from dpprims.graph.graph import TracedArray
from dpprims.graph.guards import Guards
from dpprims.graph.lowering import lower
from dpprims.graph.passes import optimise
from dpprims.graph.passes.post_ops import restore_post_ops
from dpprims.graph.sizing import Sizing
from dpprims.graph.steps import Lowered
from dpprims.graph.tracer import Tracer
from dpprims.graph.tuning import tune
from dpprims.runtime.arena import Arena
from dpprims.runtime.log import log
from dpprims.runtime.stream import Stream
from dpprims.runtime.streams import stream_on

MAX_GRAPHS = 256
MAX_RECENT = 16  # signatures whose sizes stay worked out; keeping many would set off full garbage collections
MAX_PER_SIGNATURE = 8  # graphs that differ only in a flag or number that the function reads
TRACES_BEFORE_WARNING = 5
BYTES_BEFORE_COLLECTING = 64 << 20  # dropped graphs are reference cycles, so only a collection frees them
_clock = itertools.count()


class Trace(NamedTuple):
    tracer: Tracer
    nest: Callable[[list[Any]], Any] = list  # makes the function's result from the graph's outputs and `numbers`
    guards: Guards = Guards()
    changed: Sequence[str] = ()  # what the function both read and changed; if anything, the trace serves one call
    numbers: Sequence[Any] = ()  # the symbolic sizes that the function returns


Tracing = Callable[[Sequence[Sizes]], Trace]  # traces a call with these sizes in place of its arguments' own


@dataclass(eq=False)
class Entry:
    graph: CompiledGraph
    template: Template
    inputs: list[TracedArray]
    nest: Callable[[list[Any]], Any]
    guards: Guards
    last_used: int

    def describes(self, arrays: Sequence[Any]) -> bool:
        """Whether this graph is still valid for a call with these arrays, leaving their sizes aside."""
        if self.guards.failed():
            return False
        if not self.graph.feeds:
            return True
        arguments = dict(zip(self.inputs, arrays, strict=True))
        return all(feed.holds(arguments) for feed in self.graph.feeds)

    def sizing_for(self, sizes: Sizes) -> Sizing | None:
        symbols = self.template.symbols_for(sizes)
        return None if symbols is None else self.graph.sizer.sizing(symbols)


class Found(NamedTuple):
    entry: Entry
    sizing: Sizing


class GraphCache:
    def __init__(self, freeze: bool, optimises: bool) -> None:
        self.constants, self._freezes, self._optimises = ConstantPool(), freeze, optimises
        # By family, oldest first. The lists are replaced, never changed, so reading needs no lock.
        self._entries: dict[Hashable, list[Entry]] = {}
        self._recent: dict[Hashable, Found] = {}  # by whole signature
        self._arenas: dict[Stream, Arena] = {}
        self._building = threading.RLock()
        self._causes = Counter[str]()  # how many repeated traces each changed value has caused
        self._dropped_bytes = 0

    def get(
        self, signature: Hashable, arrays: Sequence[Any], split: Callable[[], SplitSignature], trace: Tracing
    ) -> Found:
        """Return the graph for a call, ready for its sizes. `split` is needed only if `signature` is not recent."""
        mode = current_mode.get()
        setting = mode.forced, mode.tuning, current_precision.get(), Selection.changes
        found = self._recent.get((signature, setting))
        if not found or not found.entry.describes(arrays):
            parts = split()
            family, sizes = (parts.family, setting), flattened(parts.sizes)
            if not (found := self._find(family, sizes, arrays)):
                with self._building:
                    # The copy of the context is thrown away, so a Ctrl-C cannot leave this thread in a tracing mode.
                    run = contextvars.copy_context().run
                    found = self._find(family, sizes, arrays) or run(self._add, family, parts, trace)
            if len(self._recent) >= MAX_RECENT:
                self._recent = {}
            if found.entry in self._entries.get(family, ()):
                self._recent[signature, setting] = found
        found.entry.last_used = next(_clock)
        return found

    def _find(self, family: Hashable, sizes: Sizes, arrays: Sequence[Any]) -> Found | None:
        """The oldest graph that fits is taken, so that a shape keeps its graph, and so the bits of its results."""
        for entry in self._entries.get(family, ()):
            if (sizing := entry.sizing_for(sizes)) and entry.describes(arrays):
                return Found(entry, sizing)
        return None

    def _add(self, family: Hashable, signature: SplitSignature, trace: Tracing) -> Found:
        earlier = [entry.template for entry in self._entries.get(family, ())]
        sizes = flattened(signature.sizes)
        causes = self._make_room(family, sizes)
        if self._dropped_bytes >= BYTES_BEFORE_COLLECTING:
            self._dropped_bytes = 0
            gc.collect()
        self.constants.drop_unreachable_snapshots()
        traced, entry = self._compile(signature, earlier, trace)
        self._warn_of_retracing(traced.tracer.caller, [*causes, *traced.changed])
        if traced.changed:
            self._dropped_bytes += entry.graph.captured_bytes
        else:
            self._entries[family] = [*self._entries.get(family, ()), entry]
        sizing = entry.sizing_for(sizes)
        assert sizing is not None, "a graph's guards hold for the sizes that it was traced with"
        return Found(entry, sizing)

    def _compile(self, signature: SplitSignature, earlier: Sequence[Template], trace: Tracing) -> tuple[Trace, Entry]:
        """Trace with as many symbolic sizes as the function allows, and build the graph. Tuning is for exact sizes."""
        all_places = set(range(len(flattened(signature.sizes))))
        fixed = all_places if current_mode.get().tuning else set()
        while True:
            template = Template(signature, earlier, fixed)
            try:
                with template.scope.active():
                    traced = trace(template.traced_sizes)
                    if traced.changed or not template.pinned_places:
                        return traced, self._build(traced, template)
                log.info("tracing again, since the function needs the values of some sizes, as len() and range() do")
                fixed |= template.pinned_places  # as plain numbers, they let more be folded
            except Exception as error:
                if not template.scope.symbols:
                    raise
                # Some code takes only real integers. If that is not the cause, the next trace raises the error again.
                log.info("tracing again with fixed sizes, after %r", error)
                fixed = all_places

    def _make_room(self, family: Hashable, sizes: Sizes) -> list[str]:
        """Evict stale or least recently used graphs. Return the names that changed since these sizes were traced."""
        failures = {entry: entry.guards.failed() for entry in self._entries.get(family, ())}
        # A flag may change back, but an array that was replaced is unlikely to return, and must not be kept alive.
        for entry, failed in failures.items():
            if any(guard.by_identity and not guard.is_on_plain_value for guard in failed):
                self._drop(family, entry)
        siblings = [entry for entry in failures if entry.sizing_for(sizes)]
        candidates = [(family, entry) for entry in self._entries.get(family, ()) if entry in siblings]
        everything = [(each, entry) for each, entries in self._entries.items() for entry in entries]
        for pairs, limit in ((candidates, MAX_PER_SIGNATURE), (everything, MAX_GRAPHS)):
            if len(pairs) >= limit:
                self._drop(*min(pairs, key=lambda pair: pair[1].last_used))
                break
        return [guard.name for entry in siblings[-1:] for guard in failures[entry]]

    def _drop(self, family: Hashable, entry: Entry) -> None:
        self._entries[family] = [each for each in self._entries[family] if each is not entry]
        if not self._entries[family]:
            del self._entries[family]
        self._recent = {}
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

    def _build(self, traced: Trace, template: Template) -> Entry:
        tracer, mode = traced.tracer, current_mode.get()
        stream = stream_on(tracer.queue)
        tracer.arguments.clear()
        lowered = self.lowered(tracer)
        if mode.tuning:
            tune(lowered, stream)
        arena = self._arenas.setdefault(stream, Arena(stream))
        with changed_mode(lambda _: vars(PLAIN)), stream.pool.without_growth():  # constants are not the user's calls
            graph = CompiledGraph(
                tracer.caller, lowered, tracer.feeds, stream, arena, dict(mode.forced), template.scope, traced.numbers
            )
        return Entry(graph, template, tracer.graph.inputs, traced.nest, traced.guards, next(_clock))
