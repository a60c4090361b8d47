"""The processes of an MPI run. Whatever goes wrong on one rank raises on all, so that none waits for ever."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dpprims.core.operands import Array
from dpprims.core.transfers import downloaded, uploaded
from dpprims.primitives.reorder import reorder
from dpprims.runtime.stream import Host
from dpprims.runtime.streams import stream_of

MAX_MESSAGE = 1 << 30  # elements; MPI counts them in a signed 32-bit integer


def _messages(flat: Host) -> list[Host]:
    return [flat[start : start + MAX_MESSAGE] for start in range(0, flat.size, MAX_MESSAGE)]


class Ranks:
    def __init__(self, comm: Any) -> None:
        if not hasattr(comm, "Allreduce"):
            raise TypeError(f"train_step: comm must be an mpi4py communicator, got {type(comm).__name__}")
        self._comm, self.rank = comm, comm.Get_rank()

    def start_alike(self, arrays: Sequence[Array]) -> None:
        """Broadcast rank 0's values of `arrays` to all ranks."""
        if len(set(self._comm.allgather(str([(array.shape, array.dtype) for array in arrays])))) > 1:
            raise ValueError("train_step: the ranks must all have parameters of the same shapes and types")
        for array in arrays:
            host = downloaded(array)
            for part in _messages(host.reshape(-1).view("uint8")):
                self._comm.Bcast(part)
            if self.rank:
                reorder(uploaded(host, stream_of(array.sycl_queue)), out=array)

    def summed(self, share: float, compute: Callable[[], tuple[Array, str]], queue: Any) -> tuple[Array, str, float]:
        """All-reduce the flat array from `compute`. Return the sum, the string that came with it and the total share.

        `share` is this rank's number of samples. A rank with none does not call `compute`, and contributes zeros.
        """
        try:
            flat, part_kinds = compute() if share else (None, "")
        except Exception as error:
            self._comm.allgather((share, None, f"rank {self.rank} failed: {error}"))
            raise
        shares, layouts, failures = zip(
            *self._comm.allgather((share, flat is not None and (part_kinds, flat.size, flat.dtype), "")), strict=True
        )
        if failure := next(filter(None, failures), None):
            raise RuntimeError(f"train_step: nothing was changed, as {failure}")
        if len(distinct_layouts := set(filter(None, layouts))) != 1:
            cause = (
                "the ranks have gradients for different parameters"
                if distinct_layouts
                else "every rank's batch is empty"
            )
            raise ValueError(f"train_step: {cause}")
        ((part_kinds, size, dtype),), stream = distinct_layouts, stream_of(queue)
        local, total = np.zeros(size, dtype) if flat is None else downloaded(flat), np.empty(size, dtype)
        for part, summed in zip(_messages(local), _messages(total), strict=True):
            self._comm.Allreduce(part, summed)
        return uploaded(total, stream, temporary=True), part_kinds, sum(shares)
