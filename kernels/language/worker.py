"""A compiler worker: a script that `dpprims/runtime/workers.py` runs in a Python that has numba-dpex.

Its standard input is a socket. For each request there it sends an empty receipt, and then a pickled pair: the result
and None, or None and the text of an error. The arguments are the parent's `code_version()` and its idle limit.
"""

import contextlib
import gc
import os
import pickle
import resource
import select
import signal
import sys
import threading
import traceback
import types
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

MAX_MEMORY = 500 << 20  # numba frees nothing that it has compiled, so a worker that has grown this large is replaced


def _leave_with_parent() -> None:
    hang_up = select.poll()
    hang_up.register(0, select.POLLHUP)
    hang_up.poll()
    os._exit(0)


def _import_compiler(parent_version: str) -> types.ModuleType:
    # The package's own __init__ imports dpnp, which this Python need not have.
    package = sys.modules["dpprims"] = types.ModuleType("dpprims")
    package.__path__ = [str(Path(__file__).parents[2])]
    from dpprims.kernels.version import COMPILER_PACKAGES, COMPILER_PYTHON, code_version

    if code_version() != parent_version:
        raise ImportError("the files of dpprims have changed since it was imported: start the program again")
    try:
        from dpprims.kernels.language import compiler
    except Exception as error:
        raise ImportError(
            f"{sys.executable} cannot load the kernel compiler ({error!r}). It must be Python "
            f"{'.'.join(map(str, COMPILER_PYTHON))}, after: pip install --no-deps {' '.join(COMPILER_PACKAGES)}"
        ) from None
    return compiler


def _answer(compiler: types.ModuleType, request: bytes) -> tuple[Any, str | None]:
    try:
        function, args = pickle.loads(request)
        return getattr(compiler, function)(*args), None
    except Exception as error:
        # Most of the traceback is numba's recursion. Its own errors say which line of the kernel they are about.
        frames = [each for each in traceback.extract_tb(error.__traceback__) if "/numba" not in each.filename]
        return None, "".join([*traceback.format_exception_only(error), *traceback.format_list(frames[-3:])]).rstrip()


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def serve(parent_version: str, idle_seconds: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group, and the parent may go on
    # A lock or a socket that it inherited must not stay open.
    os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    os.dup2(2, 1)  # standard output is the parent's own
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    gc.disable()  # numba makes millions of short-lived objects, so they are scanned only once, after each kernel
    compiler, failure, parent = None, "", Connection(0)
    try:
        compiler = _import_compiler(parent_version)
    except ImportError as error:
        failure = str(error)
    gc.freeze()
    while parent.poll(float(idle_seconds)):
        request = parent.recv_bytes()
        parent.send_bytes(b"")
        parent.send(_answer(compiler, request) if compiler else (None, failure))
        gc.collect()
        gc.freeze()
        if not compiler or _resident_bytes() > MAX_MEMORY:
            break


# CPython keeps frames in 16 KiB chunks, and maps and unmaps one at each call that crosses their boundary, which deep
# recursion does all the time. A frame of over 512 KiB gets a chunk of 1 MiB, whose other half holds all its callees.
serve.__code__ = serve.__code__.replace(co_stacksize=1 << 16)

if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has left
        serve(*sys.argv[1:])
    os._exit(0)  # tearing down numba's objects would take a second
