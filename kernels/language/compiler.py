"""Teaches numba the language's functions and values, and compiles a kernel to SPIR-V."""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.datamodel import default_manager, models
from numba.core.imputils import lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import typeof_impl

from dpprims.kernels.language import adapter, memory
from dpprims.kernels.language.arguments import KernelKey, enter
from dpprims.kernels.language.calls import as_function
from dpprims.kernels.language.functions import DeviceFunction, InlineFunction, emitter
from dpprims.kernels.language.memory import Pointer
from dpprims.kernels.language.values import TYPES, Value, as_value
from dpprims.kernels.language.views import tuple_like
from dpprims.selector import DType

_SCALARS = {dtype: types.boolean if dtype == DType.BOOL else getattr(types, dtype) for dtype in TYPES}


class Static(types.Type):  # type: ignore[misc]
    """The numba type of one Python object, such as a JIT constant, which exists only at compile time."""

    _numbers = itertools.count()

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(f"Static{next(self._numbers)}")

    @property
    def key(self) -> Any:
        return self.value


class Native(types.Type):  # type: ignore[misc]
    """A vector or a pointer, which numba only passes along. (Its own pointer type forgets the address space.)"""

    def __init__(self, llvm_type: ir.Type) -> None:
        self.llvm_type = llvm_type
        super().__init__(re.sub(r"\W+", "_", str(llvm_type)))


class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Static | Native) -> None:
        super().__init__(manager, numba_type, getattr(numba_type, "llvm_type", TYPES[DType.INT32]))


for _manager, _type in itertools.product((adapter.data_models, default_manager), (Static, Native)):
    _manager.register(_type, _Model)


def _constant_type(value: Any) -> Any:
    return types.literal(value) if isinstance(value, int) else types.none if value is None else Static(value)


@infer_getattr
class _StaticAttribute(AttributeTemplate):  # type: ignore[misc]
    key = Static

    def generic_resolve(self, owner: Static, name: str) -> Any:
        return _constant_type(getattr(owner.value, name))


@lower_getattr_generic(Static)  # type: ignore[untyped-decorator]
def _static_attribute(context: Any, builder: ir.IRBuilder, owner: Static, _: Any, name: str) -> Any:
    value = getattr(owner.value, name)
    return as_value(value).ir if isinstance(value, int) else context.get_constant_null(_constant_type(value))


def _type_of(thing: Any) -> Any:
    """Return the numba type of what an inline function returns, or passes to a device function."""
    match thing:
        case bool() | int() | float():
            return _type_of(as_value(thing))
        case Value(lanes=1):
            return _SCALARS[thing.dtype]
        case Value() | Pointer():
            return Native(thing.ir.type)
        case tuple():
            return types.BaseTuple.from_types([_type_of(item) for item in thing], type(thing))
    return _constant_type(thing)


@dataclasses.dataclass
class _Emitter:
    """Runs an inline function inside numba's lowering, converting between numba's values and the language's."""

    context: Any
    builder: ir.IRBuilder
    infers_types: bool  # whether the code is thrown away, and only the types of its results are wanted

    def to_python(self, numba_type: Any, value: ir.Value) -> Any:
        match numba_type:
            case Static():
                return numba_type.value
            case types.NoneType():
                return None
            case types.Literal():
                return numba_type.literal_value
            case Native(llvm_type=ir.PointerType()):
                return Pointer(value)
            case types.BaseTuple():
                items = map(self.to_python, numba_type, cgutils.unpack_tuple(self.builder, value, len(numba_type)))
                return tuple_like(getattr(numba_type, "instance_class", tuple), items)
        return Value(value)

    def to_llvm(self, numba_type: Any, thing: Any) -> ir.Value:
        match thing:
            case bool() | int() | float():
                return as_value(thing).ir
            case Value() | Pointer():
                return thing.ir
            case tuple():
                return self.context.make_tuple(self.builder, numba_type, list(map(self.to_llvm, numba_type, thing)))
        return self.context.get_constant_null(numba_type)

    def call(self, function: DeviceFunction, args: tuple[Any, ...]) -> Any:
        callee, arg_types = _function_type(function), tuple(map(_type_of, args))
        signature = adapter.typing_context.resolve_function_type(callee, arg_types, {})
        if self.infers_types:
            result = self.context.get_constant_null(signature.return_type)
        else:
            result = self.context.get_function(callee, signature)(
                self.builder, list(map(self.to_llvm, arg_types, args))
            )
        return self.to_python(signature.return_type, result)

    def run(self, function: Callable[..., Any], arg_types: Sequence[Any], args: Sequence[ir.Value]) -> Any:
        token = emitter.set(self)
        try:
            return function(*map(self.to_python, arg_types, args))
        finally:
            emitter.reset(token)


def _result_type(function: Callable[..., Any], arg_types: Sequence[Any]) -> Any:
    """Infer an inline function's result type, by emitting it into a module that is thrown away."""
    context = adapter.target_context
    scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), map(context.get_value_type, arg_types)), "f")
    inference = _Emitter(context, ir.IRBuilder(scratch.append_basic_block()), infers_types=True)
    return _type_of(inference.run(function, arg_types, scratch.args))


def _function_type(function: DeviceFunction | InlineFunction) -> Any:
    return adapter.typing_context.resolve_value_type(_numba_function(function))


@functools.cache  # also keeps it alive: numba holds only a weak reference
def _numba_function(function: DeviceFunction | InlineFunction) -> Any:
    if isinstance(function, DeviceFunction):
        return adapter.jit(function.source)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Sequence[ir.Value]) -> ir.Value:
        emitting, (arg_types,) = _Emitter(context, builder, infers_types=False), signature.args
        result = emitting.run(function, arg_types, cgutils.unpack_tuple(builder, args[0], len(arg_types)))
        return emitting.to_llvm(signature.return_type, result)

    def resolve(typing_context: Any, *arg_types: Any) -> Any:
        # numba files an implementation under itself, and searches all the signatures that share one.
        return _result_type(function, arg_types)(types.StarArgTuple.from_types(arg_types)), lambda *args: emit(*args)

    resolve.__name__ = function.__name__.strip("<>")
    intrinsic = adapter.spirv_intrinsic(resolve)
    adapter.typing_context.refresh()
    return intrinsic


for _kind in (DeviceFunction, InlineFunction):
    typeof_impl.register(_kind)(lambda function, _: _function_type(function))


def _parameter_type(kind: str, dtype: DType) -> Any:
    if kind in ("number", "offset"):
        return _SCALARS[dtype]
    return Native(memory.STORED[dtype].as_pointer(memory.LOCAL if kind == "local" else memory.GLOBAL))


@functools.lru_cache(maxsize=256)  # a kernel may be wanted as a function too
def llvm_ir(key: KernelKey) -> str:
    call_kernel = InlineFunction(lambda real: enter(key, real))

    def entry(real: tuple[Any, ...]) -> None:  # numba passes each item of a tuple as an argument of its own
        call_kernel(real)

    parameters = types.Tuple([_parameter_type(*each) for each in (("memory", DType.INT64), *key.parameters)])
    return adapter.compile_kernel(entry, parameters, key.alone)


def compile_key(key: KernelKey) -> bytes:
    text = llvm_ir(dataclasses.replace(key, is_function=False))
    return adapter.to_spirv(as_function(text) if key.is_function else text)


def version() -> str:
    return f"numba-dpex {importlib.metadata.version('numba-dpex')}"
