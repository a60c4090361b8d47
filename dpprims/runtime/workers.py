"""The processes that run the kernel compiler, `kernels/language/worker.py`.

They start when they are needed, and leave when they are idle or this process ends. A worker runs a script of its own,
and never imports the user's `__main__`.
"""

import contextlib
import functools
import os
import pickle
import signal
import subprocess
import threading
import weakref
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

import dpprims.kernels.language as language
from dpprims.kernels.language import pickling
from dpprims.kernels.language.llvm import WORKER_OPTION
from dpprims.kernels.version import code_version
from dpprims.runtime import compiler_environment
from dpprims.runtime.errors import CompileError
from dpprims.runtime.threads import usable_cores, usable_memory

LIMIT_VARIABLE = "DPPRIMS_COMPILE_WORKERS"
IDLE_SECONDS = 30.0
MAX_WORKERS = 4  # the driver builds one kernel at a time, and more would only wait for it
MEMORY_PER_WORKER = 1 << 30  # a worker may take half of this, and the rest is left for the program
SCRIPT = Path(language.__file__).absolute().with_name("worker.py")


class _Worker:
    def __init__(self) -> None:
        python = compiler_environment.interpreter()
        self.connection, theirs = Pipe()
        command = [python, "-P", "-Wignore", f"-X{WORKER_OPTION}", str(SCRIPT), code_version(), str(IDLE_SECONDS)]
        with theirs:
            try:
                # With close_fds, Python may fork, and the next pass over every large array would take page faults.
                self.process = subprocess.Popen(
                    command, stdin=theirs.fileno(), env=compiler_environment.variables(python), close_fds=False
                )
            except OSError as error:
                raise CompileError(f"the kernel compiler cannot be started: {error}") from None
        threading.Thread(target=self.process.wait, name="dpprims-reaper", daemon=True).start()
        _started.add(self)

    def accepts(self, request: bytes) -> bool:
        """Send a request. A worker that has left, or been killed, since its last one gives no receipt."""
        try:
            self.connection.send_bytes(request)
            self.connection.recv_bytes()
        except (EOFError, ConnectionError):
            return False
        return True

    def cause_of_death(self) -> str:
        self.connection.close()
        if (status := self.process.wait()) >= 0:
            return f"the compiler's process, {self.process.args[0]!s}, ended with status {status}"  # type: ignore[index]
        hint = ", perhaps for lack of memory" * (status == -signal.SIGKILL)
        return f"the compiler's process was ended by signal {-status} ({signal.strsignal(-status)}){hint}"


_started = weakref.WeakSet[_Worker]()
_idle: list[_Worker] = []


@functools.cache
def limit() -> int:
    """The most workers that there may be."""
    if not (text := os.environ.get(LIMIT_VARIABLE)):
        return max(min(usable_cores(), usable_memory() // MEMORY_PER_WORKER, MAX_WORKERS), 1)
    if not text.isdecimal() or not int(text):
        raise ValueError(f"{LIMIT_VARIABLE} must be a number from 1 up, got {text!r}")
    return int(text)


@functools.cache
def _places() -> threading.Semaphore:
    return threading.Semaphore(limit())


def start_early() -> None:
    """Start the workers, unless their environment has yet to be made. Any error waits until a kernel is needed."""
    with contextlib.suppress(CompileError, ValueError):
        while compiler_environment.is_ready() and len(_started) < limit():
            _idle.append(_Worker())


def _worker_on(request: bytes) -> _Worker:
    """Return a worker that has been given `request`. The one that was used last has most compiled already."""
    with contextlib.suppress(IndexError):
        while True:
            if (worker := _idle.pop()).accepts(request):
                return worker
    worker = _Worker()
    worker.accepts(request)  # if not, reading the answer fails
    return worker


def call(function: str, *args: Any, doing: str = "compile") -> Any:
    """Call a function of `kernels/language/compiler.py` in a worker."""
    try:
        request = pickling.dumps((function, args))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise CompileError(f"cannot {doing}, since not all that it uses can be sent to the compiler: {error}") from None
    with _places():
        worker = _worker_on(request)
        try:
            result, failure = worker.connection.recv()
        except (EOFError, ConnectionError):
            raise CompileError(f"cannot {doing}: {worker.cause_of_death()}") from None
        _idle.append(worker)
    if failure is not None:
        raise CompileError(f"cannot {doing}: {failure}")
    return result


def _forget_in_child() -> None:
    """A worker leaves when the other end of its socket is closed, so a forked child must not hold that open."""
    for worker in _started:
        worker.connection.close()
    _started.clear()
    _idle.clear()
    _places.cache_clear()


os.register_at_fork(after_in_child=_forget_in_child)
