"""CPU launches as direct calls of machine code. Consecutive ones form a chain, which wakes the threads only once."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from dpprims.kernels.chain import COUNTER_STRIDE, FIRST_CLAIM, Runtime, run_chain
from dpprims.kernels.language.arguments import Arguments
from dpprims.runtime.internals import address_of
from dpprims.runtime.stream import Action, Bindings, Stream
from dpprims.runtime.sycl_kernel import c_type
from dpprims.runtime.threads import openmp
from dpprims.selector import Dispatch, DType, Launch, Tensor

WORD = ctypes.sizeof(ctypes.c_int64)
# A function takes the address of its table, the index of its work-item and the number of work-items.
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
_libc = ctypes.CDLL(None)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class _ArgumentWord(NamedTuple):
    """The place of one argument in a function's memory."""

    word: Any
    slot: int
    is_pointer: bool


class Function:
    """One launch, whose arguments lie in the words before its table, as `as_function` describes.

    Offset arguments stay 0, because a view is passed as the address of its first element.
    """

    def __init__(self, launch: Launch, arguments: Arguments, stream: Stream) -> None:
        self.address, self.items = stream.kernel(arguments.key), launch.dispatch.groups
        count = len(arguments.sources)
        self._words = (ctypes.c_int64 * (count + len(arguments.table)))(*[0] * count, *arguments.table)
        self.table = ctypes.addressof(self._words) + WORD * count
        self._argument_words = [
            _ArgumentWord(kind.from_address(self.table - WORD * number), source.slot, source.kind == "memory")
            for number, source in enumerate(arguments.sources, 1)
            if source.kind != "offset"
            for kind in [ctypes.c_int64 if source.kind == "memory" else c_type(source.dtype)]
        ]
        self.unbound = self._argument_words

    def on_this_thread(self) -> Callable[[], None]:
        """Return a callable that runs the function on the calling thread, as a single work-item."""
        return partial(_Entry(self.address), *map(ctypes.c_int64, (self.table, 0, 1)))

    def bind(self, constant: Bindings) -> None:
        self.unbound = [argument for argument in self._argument_words if argument.slot not in constant]
        for word, slot, is_pointer in self._argument_words:
            if slot in constant:
                word.value = address_of(constant[slot]) if is_pointer else constant[slot]


def _aligned_words(count: int) -> Any:
    """Zeroed 64-bit words in host memory, which start on a cache line."""
    block = (ctypes.c_int64 * (count + COUNTER_STRIDE))()
    return (ctypes.c_int64 * count).from_buffer(block, -ctypes.addressof(block) % (WORD * COUNTER_STRIDE))


class Chain:
    """Functions that run one after another, each shared among the threads."""

    def __init__(self, functions: Sequence[Function], stream: Stream) -> None:
        self._functions = functions
        self.collect_unbound()
        first, items = functions[0], max(each.items for each in functions)
        if len(functions) == items == 1:
            self._calls: list[Callable[[], None]] = [first.on_this_thread()]
            return
        rows = [word for each in functions for word in (each.address, each.table, each.items)]
        self._rows = (ctypes.c_int64 * len(rows))(*rows)
        claims = Tensor(1, (FIRST_CLAIM + max(items, 2),), (COUNTER_STRIDE,), DType.INT64)
        tickets = Tensor(1, (len(functions) + 1,), (1,), DType.INT64, start=claims.size * COUNTER_STRIDE)
        self._counters = _aligned_words(tickets.start + tickets.size)
        runtime = Runtime(*map(_address, (openmp().omp_get_thread_num, _libc.sched_yield, _libc.syscall)))
        launches = Tensor(0, (len(rows),), (1,), DType.INT64)
        launch = Launch("chain", run_chain, (launches, claims, tickets, runtime), Dispatch(1))
        arguments = Arguments(launch)
        arguments.key = replace(arguments.key, is_function=True)
        self._runner = runner = Function(launch, arguments, stream)
        for argument, memory in zip(runner.unbound, (self._rows, self._counters), strict=True):
            argument.word.value = ctypes.addressof(memory)
        # Every team has all the threads, because GNU OpenMP ends those that a smaller team leaves out.
        in_parallel = partial(openmp().GOMP_parallel, runner.address, runner.table, stream.device.compute_units, 0)
        # Each run zeroes the counters first.
        counters = memoryview(self._counters).cast("B")
        self._calls = [
            partial(counters.__setitem__, slice(None), bytes(len(counters))),
            in_parallel if items > 1 else runner.on_this_thread(),
        ]

    def collect_unbound(self) -> None:
        """Gather the arguments that each run must set. Call this after binding the functions."""
        # Plain tuples unpack faster than named ones.
        self._unbound = [(*argument,) for function in self._functions for argument in function.unbound]

    def actions(self, bindings: Bindings) -> list[Action]:
        actions: list[Action] = []
        for word, slot, is_pointer in self._unbound:
            actions.append((setattr, word, "value", address_of(bindings[slot]) if is_pointer else bindings[slot]))
        return actions + [(call,) for call in self._calls]

    def run(self, bindings: Bindings) -> None:
        """The same as running `actions`, in half the time. The kernels all run inside the last call."""
        for word, slot, is_pointer in self._unbound:
            word.value = address_of(bindings[slot]) if is_pointer else bindings[slot]
        for call in self._calls:
            call()
