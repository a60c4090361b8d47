"""The back end for CPUs. The driver compiles the kernels, but most are then called directly, as machine code.

That avoids the driver's 13 microseconds a launch, and its deadlock when threads wait on different queues. All work
has finished when a call returns, and device memory is ordinary memory.
"""

import functools
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import dpctl
import dpnp
import numpy as np

from dpprims.kernels.language.arguments import Arguments, KernelKey
from dpprims.runtime.chain import Chain, Function
from dpprims.runtime.internals import Memory, new_array, numpy_view
from dpprims.runtime.known_answer import gives_known_answer
from dpprims.runtime.machine_code import Loader
from dpprims.runtime.memory import HugePagePool
from dpprims.runtime.stream import Action, Bindings, CommandList, Host, Stream, run_atomically
from dpprims.runtime.sycl_kernel import DeviceTables, SyclKernel
from dpprims.runtime.tables import Words
from dpprims.selector import Launch

_cores_lock = threading.RLock()  # all CPU queues share the cores, so one runs at a time


class CpuStream(Stream):
    def __init__(self, queue: dpctl.SyclQueue) -> None:
        super().__init__(queue, HugePagePool(queue), _cores_lock)
        check = functools.cache(functools.partial(gives_known_answer, stream=self))
        self.device = replace(self.device, passes_check=check)

    def _arguments(self, launch: Launch) -> Arguments:
        arguments = Arguments(launch)
        # A user's kernel may ask about its work-group, which a function does not have.
        if launch.dispatch.on_cores and arguments.key.is_built_in:
            arguments.key = replace(arguments.key, is_function=True)
        return arguments

    def _commands(self, launches: Sequence[Launch], arguments: Sequence[Arguments]) -> CommandList:
        return _CpuCommands(launches, arguments, self)

    def wait(self) -> None:
        if events := self.order.unfinished():
            with self.lock:
                dpctl.SyclEvent.wait_for(events)

    def upload(self, host: Host, memory: Memory) -> None:
        self.wait()
        if host.size:
            target = numpy_view(new_array((host.nbytes,), "u1", (1,), memory).get_array())
            target.view(host.dtype).reshape(host.shape)[...] = host

    def download(self, array: dpnp.ndarray) -> Host:
        self.wait()
        return numpy_view(array.get_array()).copy() if array.size else np.empty(array.shape, array.dtype)

    @functools.cached_property
    def _loader(self) -> Loader:
        return Loader(self.queue.sycl_device.driver_version)

    def _builder(self, key: KernelKey) -> Callable[[bytes], Any]:
        return self._loader.address if key.is_function else super()._builder(key)


class _DriverLaunch:
    """A kernel that needs the driver: `ref`, a GPU variant or a user's own."""

    def __init__(self, kernel: SyclKernel, queue: dpctl.SyclQueue) -> None:
        self._kernel, self._submit, self.resize = kernel, queue.submit_async, kernel.resize

    def actions(self, bindings: Bindings) -> list[Action]:
        # The iterators are lazy: the action submits and waits when `deque` consumes them, without running Python code.
        events = itertools.starmap(self._submit, [self._kernel.submission(bindings)])
        return [(deque, map(dpctl.SyclEvent.wait, events), 0)]


class _CpuCommands(CommandList):
    def __init__(self, launches: Sequence[Launch], arguments: Sequence[Arguments], stream: CpuStream) -> None:
        super().__init__(launches, arguments)
        self._stream = stream
        self.reads_host_memory = all(each.key.is_function for each in arguments)
        self._kernels = [
            Function(number, self.tables, launch, each, stream)
            if each.key.is_function
            else SyclKernel(number, self._device_tables, launch, each, stream)
            for number, (launch, each) in enumerate(zip(launches, arguments, strict=True))
        ]
        self._commands = self._chained(self._kernels)
        self._only_chain = next((x for x in self._commands if isinstance(x, Chain) and self.reads_host_memory), None)

    @functools.cached_property
    def _device_tables(self) -> DeviceTables:
        return DeviceTables(self.tables, self._stream)

    def _chained(self, kernels: Sequence[Any]) -> list[Chain | _DriverLaunch]:
        """Return the commands that run `kernels`. Consecutive functions become one chain."""
        commands: list[Chain | _DriverLaunch] = []
        for kind, run in itertools.groupby(kernels, type):
            if kind is Function:
                commands.append(Chain(list(run), self._stream))
            else:
                commands += [_DriverLaunch(kernel, self._stream.queue) for kernel in run]
        return commands

    def resize(self, values: Words) -> None:
        self.tables.resize(values)
        if not self.reads_host_memory:
            self._device_tables.update()
        for command in self._commands:
            command.resize()

    def bind(self, constant: Bindings) -> None:
        for kernel in self._kernels:
            kernel.bind(constant)
        for command in self._commands:
            if isinstance(command, Chain):
                command.collect_unbound()

    def actions(self, bindings: Bindings) -> list[Action]:
        self._stream.wait()
        actions = []
        for command in self._commands:
            actions += command.actions(bindings)
        return actions

    def run(self, bindings: Bindings) -> None:
        if self._only_chain is None:
            super().run(bindings)
        else:
            self._stream.wait()
            self._only_chain.run(bindings)

    def run_timed(self, bindings: Bindings) -> list[float]:
        # The commands must stay alive, because the actions hold addresses in their memory.
        commands = [each for kernel in self._kernels for each in self._chained([kernel])]
        actions_per_launch = [command.actions(bindings) for command in commands]
        self._stream.wait()
        timestamps = [time.perf_counter()]
        for actions in actions_per_launch:
            run_atomically(actions)
            timestamps.append(time.perf_counter())
        return [end - start for start, end in itertools.pairwise(timestamps)]
