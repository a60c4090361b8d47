"""Keeps a model's weights on disk. Most are needed only to be packed, which a new shape may ask for again."""

import contextlib
import functools
import os
import tempfile
import weakref
from typing import IO, Any

import numpy as np

from dpprims.core.operands import Array
from dpprims.core.transfers import row_major, uploaded
from dpprims.graph.constants import constant_of
from dpprims.graph.graph import TracedArray
from dpprims.runtime.stream import Host, Stream
from dpprims.selector import Shape

MIN_BYTES = 1 << 16  # smaller weights stay on the device


class WeightFile:
    """A temporary file with no name. It is a copy, so the model's own file may change or go."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def constant(self, host: Host, name: str) -> TracedArray:
        """Return a constant with these contents. It is on the device from the start if the disk has no room."""
        if host.nbytes >= MIN_BYTES:
            with contextlib.suppress(OSError):
                offset, value = self._append(host), TracedArray(row_major(host.shape, host.dtype), name=name)
                value.constant, value.read = True, functools.partial(self._read, offset, host.shape, host.dtype)
                return value
        return constant_of(uploaded(host, self._stream), name)

    def _append(self, host: Host) -> int:
        offset, rest = self._file.tell(), np.ascontiguousarray(host).reshape(-1).view("uint8").data
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError:
            self._file.truncate(offset)  # so that a disk that is nearly full is not left full
            raise
        finally:
            self._file.seek(0, os.SEEK_END)
        return offset

    def _read(self, offset: int, shape: Shape, dtype: np.dtype[Any]) -> Array:
        return uploaded(np.memmap(self._file, dtype, "r", offset, shape), self._stream)
