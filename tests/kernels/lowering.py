"""Whole networks as lowered steps, which can be planned for any description of a device."""

from unittest import mock

import pytest


class _Stopped(Exception):
    pass


def lowered_by(call):
    """The steps of the first graph that `call` compiles. It is stopped before any kernel is built."""

    def stop(caller, lowered, *_):
        raise _Stopped(lowered)

    with mock.patch("dpprims.graph.cache.CompiledGraph", stop), pytest.raises(_Stopped) as stopped:
        call()
    return stopped.value.args[0]
