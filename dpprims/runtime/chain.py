"""CPU launches as direct calls of machine code. Consecutive ones form a chain, which wakes the threads only once."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from dpprims.kernels.chain import COUNTER_STRIDE, FIRST_CLAIM, FUNCTION, ITEMS, TABLE, Runtime, run_chain
from dpprims.kernels.language.arguments import Arguments
from dpprims.runtime.internals import address_of
from dpprims.runtime.stream import Action, Bindings, Stream
from dpprims.runtime.sycl_kernel import c_type
from dpprims.runtime.tables import WORD, Tables
from dpprims.runtime.threads import openmp
from dpprims.selector import Dispatch, DType, Launch, Tensor
from dpprims.selector.sizes import always_equal, pin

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
    """Launch `number` of `tables`, whose arguments lie in the words before its table.

    Offset arguments stay 0, because a view is passed as the address of its first element.
    """

    def __init__(self, number: int, tables: Tables, launch: Launch, arguments: Arguments, stream: Stream) -> None:
        self.number, self.tables, self.items = number, tables, launch.dispatch.groups
        self.address, self.table = stream.kernel(arguments.key), tables.address + WORD * tables.starts[number]
        tables.rows[number, FUNCTION], tables.rows[number, TABLE] = self.address, self.table
        self._argument_words = [
            _ArgumentWord(kind.from_address(self.table - WORD * place), source.slot, source.kind == "memory")
            for place, source in enumerate(arguments.sources, 1)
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
    """Consecutive functions of one `Tables`, which run one after another, each shared among the threads."""

    def __init__(self, functions: Sequence[Function], stream: Stream) -> None:
        self._functions, first = functions, functions[0]
        self._rows = first.tables.rows[first.number : first.number + len(functions)]
        self.collect_unbound()
        self._on_this_thread: list[Callable[[], None]] = [first.on_this_thread()]
        self._in_parallel = self._on_this_thread
        if len(functions) > 1 or not always_equal(first.items, 1):
            self._start_runner(stream)
        self.resize()

    def _start_runner(self, stream: Stream) -> None:
        threads = stream.device.compute_units
        items = max(2, threads, *(each.items for each in self._functions))
        claims = Tensor(1, (FIRST_CLAIM + pin(items),), (COUNTER_STRIDE,), DType.INT64)
        tickets = Tensor(1, (len(self._functions) + 1,), (1,), DType.INT64, start=claims.size * COUNTER_STRIDE)
        self._counters = _aligned_words(tickets.start + tickets.size)
        runtime = Runtime(*map(_address, (openmp().omp_get_thread_num, _libc.sched_yield, _libc.syscall)))
        rows = Tensor(0, (self._rows.size,), (1,), DType.INT64)
        launch = Launch("chain", run_chain, (rows, claims, tickets, runtime), Dispatch(1))
        arguments = Arguments(launch)
        arguments.key = replace(arguments.key, is_function=True)
        self._runner = runner = Function(0, Tables([launch], [arguments]), launch, arguments, stream)
        addresses = self._rows.ctypes.data, ctypes.addressof(self._counters)
        for argument, address in zip(runner.unbound, addresses, strict=True):
            argument.word.value = address
        counters = memoryview(self._counters).cast("B")
        clear_counters = partial(counters.__setitem__, slice(None), bytes(len(counters)))
        self._on_this_thread = [clear_counters, runner.on_this_thread()]
        # Every team has all the threads, because GNU OpenMP ends those that a smaller team leaves out.
        self._in_parallel = [clear_counters, partial(openmp().GOMP_parallel, runner.address, runner.table, threads, 0)]

    def resize(self) -> None:
        """Wake the other threads only if some launch has work for them at the present sizes."""
        self._calls = self._in_parallel if self._rows[:, ITEMS].max() > 1 else self._on_this_thread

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
