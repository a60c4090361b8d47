"""numba-dpex's compiler pipeline, arranged for functions that are compiled for many argument types.

The passes before type inference run once for a function, and not once for each of its specialisations. The passes
that serve arrays and reference counts are left out, since kernels have neither.
"""

import copy
import functools
import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from numba.core import analysis, bytecode, compiler, funcdesc, ir, ir_utils, lowering, typed_passes, types, typing
from numba.core.targetconfig import ConfigStack
from numba.core.untyped_passes import ExtractByteCode

from dpprims.kernels.language.tuples import TupleBuilder, mark_used_tuples

# numba's untyped passes look at a function's argument types in full only if it uses one of these.
_TYPE_QUERIES = frozenset({"hasattr", "isinstance", "len", "literal_unroll"})


class _Untyped(NamedTuple):
    """A function's IR. The two forms share their expressions, so the types found in one apply to the other."""

    ssa: Any
    without_phis: Any
    registers: frozenset[str]  # the variables that need no place in memory


_untyped: dict[Any, _Untyped] = {}


@functools.cache
def _queries_types(function: Callable[..., Any]) -> bool:
    code = function.__code__
    is_plain = function.__module__.startswith("dpprims.") and not any(map(inspect.iscode, code.co_consts))
    return not (is_plain and _TYPE_QUERIES.isdisjoint(code.co_names))


def _seen_before_typing(function: Callable[..., Any], arg_types: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return what the untyped passes can learn from the arguments. They prune branches on None and on literals."""
    if _queries_types(function):
        return arg_types
    return tuple(
        each if isinstance(each, types.NoneType | types.Literal | types.Omitted) else None for each in arg_types
    )


def _registers(blocks: dict[int, Any]) -> frozenset[str]:
    """Return the variables whose one assignment precedes every use, both in execution and in the order of lowering."""
    assigned = [(each.target.name, label) for label, block in blocks.items() for each in block.find_insts(ir.Assign)]
    counts, dominators = Counter(name for name, _ in assigned), analysis.compute_cfg_from_blocks(blocks).dominators()
    home = {name: label for name, label in assigned if counts[name] == 1}
    for label, names in analysis.compute_use_defs(blocks).usemap.items():
        for name in names & home.keys():
            if home[name] >= label or home[name] not in dominators.get(label, ()):
                del home[name]
    return frozenset(home.keys() - analysis.must_use_alloca(blocks))


class _Lower(lowering.Lower):  # type: ignore[misc]
    def _find_singly_assigned_variable(self) -> None:
        """numba keeps a variable out of memory only within one block."""
        self._singly_assigned_vars, self._blk_local_varmap = self.metadata["registers"], dict[str, Any]()

    def _compute_def_location(self) -> Any:
        return self.func_ir.loc  # numba would parse the source file, for debug information

    def emit_environment_object(self) -> None:
        """That is for Python objects, which a kernel cannot hold."""

    def setup_function(self, description: Any) -> None:
        super().setup_function(description)
        self.builder = TupleBuilder(self.entry_block)
        self.call_helper = self.call_conv.init_call_helper(self.builder)

    def lower_normal_function(self, description: Any) -> None:
        super().lower_normal_function(description)
        mark_used_tuples(self.function)

    def incref(self, numba_type: Any, value: Any) -> None:
        """Nothing in a kernel has a reference count."""

    decref = incref


class Pipeline(compiler.CompilerBase):  # type: ignore[misc]
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        state = self.state
        state.func_id = bytecode.FunctionIdentity.from_function(function)
        with ConfigStack().enter(state.flags.copy()):
            key = function, _seen_before_typing(function, state.args)
            if key not in _untyped:
                _untyped[key] = self._run_untyped_passes()
            untyped = _untyped[key]
            typed = typed_passes.type_inference_stage(
                state.typingctx, state.targetctx, untyped.ssa, state.args, state.return_type
            )
            return self._lower(untyped, typed)

    def _run_untyped_passes(self) -> _Untyped:
        state = self.state
        ExtractByteCode().run_pass(state)
        state.lifted = ()
        compiler.DefaultPassBuilder.define_untyped_pipeline(state).run(state)
        without_phis = typed_passes.PreLowerStripPhis()._strip_phi_nodes(copy.copy(state.func_ir))
        without_phis._definitions = ir_utils.build_definitions(without_phis.blocks)
        return _Untyped(state.func_ir, without_phis, _registers(without_phis.blocks))

    def _lower(self, untyped: _Untyped, typed: Any) -> Any:
        state, context = self.state, self.state.targetctx
        name = f"{state.func_id.func_name.strip('<>')}_{state.func_id.unique_id}"
        description = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            untyped.without_phis,
            typed.typemap,
            typed.return_type,
            typed.calltypes,
            mangler=lambda *_, **__: name,  # a name that spells out the argument types has thousands of letters
            inline=False,
            noalias=False,
            abi_tags=(),
        )
        description.qualname = name  # the dispatcher registers the function under this
        library = context.codegen().create_library(name)
        with context.push_code_library(library):
            lower = _Lower(context, library, description, untyped.without_phis, {"registers": untyped.registers})
            lower.lower()
        return compiler.compile_result(
            typing_context=state.typingctx,
            target_context=context,
            library=library,
            signature=typing.signature(typed.return_type, *state.args),
            objectmode=False,
            fndesc=description,
            environment=lower.env,
            metadata=state.metadata,
        )
