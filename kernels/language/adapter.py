"""Uses numba-dpex 0.23 as a compiler only, in a worker process. Every patch that it needs is in this file."""

import contextlib
import functools
import importlib.util
import re
import subprocess
import sys
import types
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import llvmlite.binding as llvm
import numba
from numba.core.compiler_lock import global_compiler_lock

from dpprims.kernels.language.arguments import KERNEL_NAME


class _Absent(types.ModuleType):
    """A module that serves arrays or launches. To compile for bare pointers, numba-dpex needs only its names."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, type(name, (), {"nin": 1, "nout": 1, "nargs": 2, "types": (), "__module__": self.__name__}))
        return getattr(self, name)


def _import_numba_dpex() -> None:
    """Import the part that makes SPIR-V. The package's __init__ would load its launcher, which needs oneAPI 2024."""
    if not numba.__version__.startswith("0.60."):
        raise ImportError(f"numba-dpex does not work with numba {numba.__version__}")
    if (spec := importlib.util.find_spec("numba_dpex")) is None:
        raise ImportError("numba-dpex is not installed")
    sys.modules["numba_dpex"] = importlib.util.module_from_spec(spec)
    unused = (f"numba_dpex.core.{name}" for name in ("passes.passes", "runtime", "runtime.context"))
    for name in ("dpctl", "dpctl.tensor", "dpctl._sycl_queue", "dpnp", *unused):
        sys.modules[name] = _Absent(name)
    sys.modules["scipy"] = None  # type: ignore[assignment]  # numba would import it, for its BLAS

    # numba 0.60 registers these lazily, and only for its own CPU target.
    from numba.cpython import builtins, enumimpl, iterators, numbers, rangeobj, slicing, tupleobj  # noqa: F401
    from numba.np import arrayobj  # noqa: F401
    from numba_dpex.core.descriptor import dpex_kernel_target
    from numba_dpex.kernel_api_impl.spirv import target

    vars(sys.modules["numba_dpex"]).update(spirv_kernel_target=target)  # its maths functions look here
    # At every refresh numba-dpex would add dpnp's functions, and the maths functions again.
    target.SPIRVTargetContext.load_additional_registries = lambda self: self.install_registry(target.printimpl.registry)
    dpex_kernel_target.target_context.insert_func_defn(target.mathimpl.registry.functions)
    dpex_kernel_target.target_context.refresh()


_import_numba_dpex()

import dpcpp_llvm_spirv  # noqa: E402
from numba.extending import intrinsic  # noqa: E402
from numba_dpex.core.descriptor import dpex_kernel_target  # noqa: E402
from numba_dpex.kernel_api_impl.spirv import codegen, dispatcher, spirv_generator  # noqa: E402
from numba_dpex.kernel_api_impl.spirv.target import CompilationMode, SPIRVDevice  # noqa: E402

from dpprims.kernels.language.pipeline import Pipeline  # noqa: E402

target_context = dpex_kernel_target.target_context
data_models = target_context.data_model_manager
typing_context = dpex_kernel_target.typing_context
spirv_intrinsic = intrinsic(target="spirv", prefer_literal=True)
# Under Python's error model, a division by zero silently ends the work-item.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_attributes = ContextVar[str]("attributes")
# Stops the CPU driver from also vectorising across work-items, which makes its build many times longer for nothing.
_SINGLE_ITEM_ATTRIBUTES = "!reqd_work_group_size !{i32 1, i32 1, i32 1} !vec_type_hint !{<16 x float> undef, i32 0}"


def jit(function: Callable[..., Any], mode: Any = CompilationMode.DEVICE_FUNC) -> Any:
    """Do what numba-dpex's `device_func` or `kernel` does. Those cannot be given a pipeline."""
    return dispatcher.SPIRVKernelDispatcher(function, None, _OPTIONS | {"_compilation_mode": mode}, Pipeline)


def compile_kernel(function: Callable[..., None], parameters: Any, alone: bool) -> str:
    """Return the LLVM IR of a kernel that takes one tuple. If `alone`, each work-group has a single work-item."""
    _attributes.set(_SINGLE_ITEM_ATTRIBUTES if alone else "")
    with global_compiler_lock:
        result = jit(function, CompilationMode.KERNEL).get_compile_result(numba.void(parameters))
    return bytes(result.kernel_device_ir_module.kernel_bitcode).decode()


def _promote_variables(library: Any, module: Any) -> None:
    """Take each function's variables out of memory once, which halves what is later copied, linked and inlined."""
    passes = llvm.ModulePassManager()
    passes.add_sroa_pass()
    passes.run(module)


def _linkable(library: Any) -> Any:
    """numba would copy a device function's module, only to let the copy be defined more than once."""
    library._ensure_finalized()
    for function in library.final_module.functions:
        if not function.is_declaration:
            function.linkage = "linkonce_odr"
    return library.final_module


def _simplify(module: Any) -> None:
    """Only inline and clean up, as the driver optimises anyway, for its own hardware."""
    passes = llvm.ModulePassManager()
    passes.add_function_inlining_pass(1 << 22)  # everything; a far higher threshold overflows in LLVM
    for _ in range(2):
        passes.add_sroa_pass()
        passes.add_instruction_combining_pass()  # dissolves tuples: llvm-spirv mistypes a pointer inside one
        passes.add_sccp_pass()
        passes.add_cfg_simplification_pass()
        passes.add_aggressive_dead_code_elimination_pass()
    passes.add_lower_switch_pass()  # cases that share a block would give its phi two entries for one edge
    passes.add_global_dce_pass()
    passes.run(module)


# Before version 1.4, a SPIR-V select between vectors needs a vector condition, so scalar conditions are splatted.
_SCALAR_SELECT = re.compile(r'^  %("?)(\S+?)"? = select i1 (\S+), (<(\d+) x .*)$', re.M)
_VECTOR_SELECT = r"""  %"\2.one" = insertelement <\5 x i1> undef, i1 \3, i32 0
  %"\2.all" = shufflevector <\5 x i1> %"\2.one", <\5 x i1> undef, <\5 x i32> zeroinitializer
  %\1\2\1 = select <\5 x i1> %"\2.all", \4"""


def _finish(context: Any, module: Any, bitcode: bytes) -> bytes:
    """Stand in for numba-dpex's translation to SPIR-V: repair the module, and return it as LLVM text."""
    _simplify(module)
    text = re.sub(r"^@\S*(NumbaEnv|\.const).*$", "", str(module), flags=re.M)  # private globals are illegal in SPIR-V
    text = re.sub(r"(spir_kernel void @)\S+?(\(.*) {$", rf"\1{KERNEL_NAME}\2 {_attributes.get()} {{", text, flags=re.M)
    return text.encode()


def to_spirv(text: str) -> bytes:
    text = _SCALAR_SELECT.sub(_VECTOR_SELECT, text)
    text += "!opencl.ocl.version = !{!999999}\n!999999 = !{i32 2, i32 0}\n"  # makes built-ins SPIR-V instructions
    module, passes = llvm.parse_assembly(text), llvm.ModulePassManager()
    passes.add_strip_symbols_pass()  # the values' names would be half of the SPIR-V
    passes.run(module)
    command = [
        dpcpp_llvm_spirv.get_llvm_spirv_path(),
        "--spirv-max-version=1.2",
        "--spirv-allow-unknown-intrinsics=llvm.masked.,llvm.prefetch,llvm.x86.",
        "--spirv-ext=+SPV_INTEL_function_pointers,+SPV_INTEL_inline_assembly",
        "-o",
        "-",
    ]
    # With close_fds, Python may fork, and every page that numba touches afterwards would fault.
    done = subprocess.run(command, input=module.as_bitcode(), capture_output=True, close_fds=False)
    if done.returncode:
        raise RuntimeError(f"llvm-spirv failed: {done.stderr.decode()}")
    return bytes(done.stdout)


def _remember_typing() -> None:
    """Type inference asks the same questions in each of its rounds, and in each specialisation of a function."""
    resolve_call = typing_context.resolve_function_type
    remembered = functools.cache(lambda callee, args, keywords: resolve_call(callee, args, dict(keywords)))

    def resolve(callee: Any, args: Any, keywords: Any) -> Any:
        if isinstance(callee, str):  # a static index, which is a value and not a type
            return resolve_call(callee, args, keywords)
        return remembered(callee, tuple(args), tuple(dict(keywords or ()).items()))

    typing_context.resolve_function_type = resolve
    typing_context.resolve_getattr = functools.cache(typing_context.resolve_getattr)


def _hash_once(numba_type: Any) -> int:
    """numba would hash all the types inside a tuple's type again at every look-up."""
    try:
        return numba_type.cached_hash  # type: ignore[no-any-return]
    except AttributeError:
        numba_type.cached_hash = hash(numba_type.key)
        return hash(numba_type)


_remember_typing()
# The pipeline has no pass that inlines an overload. Only `bool(None)` asks for one, and LLVM inlines it anyway.
for _template in typing_context.resolve_value_type(bool).templates:
    if hasattr(_template, "_inline"):
        _template._inline = numba.core.cpu_options.InlineOptions("never")
numba.core.target_extension.jit_registry[SPIRVDevice] = lambda **_: jit  # for the built-ins that numba writes in Python
# numba formats its flags and its IR for logs that nobody reads.
numba.core.compiler_machinery.pformat = numba.core.ssa.pformat = numba.core.ir.FunctionIR.dump_to_string = lambda _: ""
numba.types.BaseTuple.__hash__ = _hash_once
numba.core.errors.WarningsFixer.catch_warnings = lambda *_, **__: contextlib.nullcontext()  # a worker shows none
# Without the native widths LLVM emits integers such as i2 or i63, and the driver's build crashes.
codegen.SPIR_DATA_LAYOUT[64] += "-n8:16:32:64"
codegen.SPIRVCodeLibrary._optimize_final_module = lambda self: None  # `_finish` does it once, for the whole kernel
codegen.SPIRVCodeLibrary._optimize_functions = _promote_variables
codegen.SPIRVCodeLibrary._get_module_for_linking = _linkable
spirv_generator.llvm_to_spirv = _finish
dispatcher.SPIRVKernelDispatcher._get_dispatcher_for_current_target = lambda self: self
dispatcher._SPIRVKernelCompiler.check_queue_equivalence_of_args = lambda *_: None  # our kernels take bare pointers
