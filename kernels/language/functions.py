"""The three kinds of function. Only a compiler worker runs them.

`@kernel` and `@device_function` mark numba-dpex code: loops, branches and index arithmetic. `@inline` marks ordinary
Python that runs while its caller compiles, on `Value`s, and leaves straight-line code behind. It sees JIT constants as
the objects they are, so it can unroll a tile or emit a `Program`.
"""

from __future__ import annotations

import functools
import linecache
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar, cast

from dpprims.kernels.language.llvm import ir

F = TypeVar("F", bound=Callable[..., Any])


class Emitter(Protocol):
    """What an inline function needs of the compiler: where to emit code, and how to call a device function."""

    builder: ir.IRBuilder

    def call(self, function: DeviceFunction, args: tuple[Any, ...]) -> Any: ...


emitter: ContextVar[Emitter] = ContextVar("emitter")


def builder() -> ir.IRBuilder:
    return emitter.get().builder


class Function:
    __name__: str

    def __init__(self, source: Callable[..., Any]) -> None:
        self.source = source
        if not source.__module__.startswith("dpprims."):
            linecache.getlines(source.__code__.co_filename)  # a worker may need the text, and the file may change
        functools.update_wrapper(cast(Any, self), source)

    def __repr__(self) -> str:
        return f"{self.source.__module__}.{self.source.__qualname__}"


class DeviceFunction(Function):
    def __call__(self, *args: Any) -> Any:
        return emitter.get().call(self, args)


class InlineFunction(Function):
    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.source(*args, **options)


def device_function(source: F) -> F:
    return cast(F, DeviceFunction(source))


def kernel(source: F) -> F:
    """Mark a device function that a plan launches."""
    return device_function(source)


def inline(source: F) -> F:
    return cast(F, InlineFunction(source))
