"""The interface of a back end: how memory is allocated, kernels are built and launched, and results are read."""

import contextlib
import itertools
import operator
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import dpctl
import dpctl.program
import dpnp
import numpy as np

from dpprims.kernels.language.arguments import KERNEL_NAME, Arguments, KernelKey
from dpprims.runtime import kernel_cache
from dpprims.runtime.devices import describe
from dpprims.runtime.internals import Memory, QueueOrder
from dpprims.runtime.memory import Pool
from dpprims.runtime.progress import progress
from dpprims.runtime.tables import Tables, Words
from dpprims.selector import Launch

Host: TypeAlias = np.ndarray[Any, Any]
Bindings: TypeAlias = dict[int, Any]  # for each slot: a usm_ndarray, memory or a number
Action: TypeAlias = tuple[Any, ...]  # a function that is written in C, followed by its arguments


def run_atomically(actions: Iterable[Action]) -> None:
    """Call the actions in a loop that runs no Python code, so that Ctrl-C takes effect only after the last."""
    deque(itertools.starmap(operator.call, actions), 0)


class CommandList(ABC):
    """A sequence of launches whose kernels are built. The caller holds the stream's lock while it uses one."""

    reads_host_memory = False  # whether a slot may be bound to a `BorrowedBuffer`

    def __init__(self, launches: Sequence[Launch], arguments: Sequence[Arguments]) -> None:
        self.launches, self.tables = launches, Tables(launches, arguments)
        self.slots = {source.slot for each in arguments for source in each.sources if source.kind != "local"}

    @abstractmethod
    def resize(self, values: Words) -> None:
        """Give each of `tables.sizes` its value for the runs that follow."""

    @abstractmethod
    def bind(self, constant: Bindings) -> None:
        """Set the slots that are the same in every run, in place of any that were set before."""

    @abstractmethod
    def actions(self, bindings: Bindings) -> list[Action]:
        """Return the actions that run the launches once, after all earlier work on the queue and before all later work.

        `bindings` has the remaining slots, and must stay alive until the actions have been called.
        """

    def run(self, bindings: Bindings) -> None:
        run_atomically(self.actions(bindings))

    @abstractmethod
    def run_timed(self, bindings: Bindings) -> list[float]:
        """Run the launches one at a time, and return the seconds that each took."""


class Stream(ABC):
    """One SYCL queue, with its memory pool and its built kernels. Each back end is a subclass."""

    def __init__(self, queue: dpctl.SyclQueue, pool: Pool, lock: threading.RLock) -> None:
        self.queue, self.pool, self.lock = queue, pool, lock
        self.device = describe(queue.sycl_device)
        self.order = QueueOrder(queue)
        self._kernels: dict[KernelKey, Any] = {}
        self._building = threading.Lock()

    def load(self, launches: Sequence[Launch], later: Iterable[Launch] = ()) -> CommandList:
        """Build the kernels of `launches`, with no slot bound yet. Those of `later` compile at the same time."""
        arguments = list(map(self._arguments, launches))
        self._build_all(each.key for each in (*arguments, *map(self._arguments, later)))
        return self._commands(launches, arguments)

    def _arguments(self, launch: Launch) -> Arguments:
        return Arguments(launch)

    @abstractmethod
    def _commands(self, launches: Sequence[Launch], arguments: Sequence[Arguments]) -> CommandList: ...

    @abstractmethod
    def wait(self) -> None:
        """Wait until all work on the queue has finished, including dpnp's."""

    @abstractmethod
    def upload(self, host: Host, memory: Memory) -> None:
        """Copy `host` to the start of `memory` in row-major order, once earlier work has finished."""

    @abstractmethod
    def download(self, array: dpnp.ndarray) -> Host:
        """Return a row-major copy on the host, made once earlier work has finished."""

    def kernel(self, key: KernelKey) -> Any:
        if key not in self._kernels:
            self._build_all([key])
        return self._kernels[key]

    def _build_all(self, keys: Iterable[KernelKey]) -> None:
        """The driver builds each kernel while the workers compile the next ones."""
        with self._building:
            missing = [key for key in dict.fromkeys(keys) if key not in self._kernels]
            with contextlib.closing(kernel_cache.spirv_of(missing)) as modules:
                for key, spirv in progress(modules, "compiling", "kernel", len(missing)):
                    self._kernels[key] = self._builder(key)(spirv)

    def _builder(self, key: KernelKey) -> Callable[[bytes], Any]:
        return lambda spirv: dpctl.program.create_program_from_spirv(self.queue, spirv).get_sycl_kernel(KERNEL_NAME)
