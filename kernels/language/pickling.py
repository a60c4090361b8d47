"""Pickles a kernel's key for a compiler worker.

A worker imports the built-in kernels, but none of the user's modules: those may be a notebook, do work when they are
imported, or need packages that the worker lacks. So the user's functions and classes travel whole, with the globals
that they name. Bytecode belongs to one version of Python, so from any other they travel as source text.
"""

import __future__

import ast
import collections
import contextlib
import dataclasses
import dis
import enum
import functools
import importlib
import inspect
import io
import linecache
import marshal
import pickle
import pkgutil
import sys
import types
import typing
from collections.abc import Iterator
from typing import Any

from dpprims.kernels.language.functions import Function
from dpprims.kernels.version import COMPILER_PYTHON

_LIBRARIES = sys.stdlib_module_names | {"llvmlite", "numba", "numpy"}
_CACHED_FUNCTION = type(functools.cache(print))
_PROTOCOL = 5  # the newest that a worker reads


def dumps(thing: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, _PROTOCOL).dump(thing)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        match thing:
            case Function():
                return _by_name(thing) or (type(thing), (thing.source,))
            case types.CodeType() if sys.version_info[:2] == COMPILER_PYTHON:
                return marshal.loads, (marshal.dumps(thing),)
            case types.CodeType():
                return _compiled, (_source_of(thing), thing.co_filename, thing.co_name)
            case _Attributes():
                return _new_module, (thing.module,), thing.values
            case types.ModuleType() if _is_library(thing.__name__):
                return importlib.import_module, (thing.__name__,)
            case types.FunctionType() if not _is_importable(thing):
                return _reduce_function(thing)
            case type() if not _is_importable(thing):
                return _reduce_class(thing)
            case type() if "._" in thing.__module__ and _is_library(thing.__module__):
                return _by_public_name(thing)
            case staticmethod() | classmethod():
                return type(thing), (thing.__func__,)
            case property():
                return property, (thing.fget,)
            case functools.cached_property():
                return property, (thing.func,)
        if isinstance(thing, _CACHED_FUNCTION) and not _is_importable(thing):
            return functools.cache, (thing.__wrapped__,)
        return NotImplemented


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _is_importable(thing: Any) -> bool:
    module = thing.__module__ or ""
    is_shared = _is_library(module) or module.startswith(("dpprims.kernels", "dpprims.selector"))
    return is_shared and "<" not in thing.__qualname__


def _by_name(function: Function) -> tuple[Any, ...] | None:
    """A built-in function keeps its identity, so that what a worker has compiled of it is used again."""
    if function.__module__.startswith("dpprims.kernels"):
        for name, value in vars(sys.modules[function.__module__]).items():
            if value is function:
                return pkgutil.resolve_name, (f"{function.__module__}:{name}",)
    return None


def _by_public_name(kind: type) -> Any:
    """A private module, such as `pathlib._local`, may not exist in the worker's version of a library."""
    public = kind.__module__.partition("._")[0]
    if getattr(sys.modules[public], kind.__name__, None) is not kind:
        return NotImplemented
    return pkgutil.resolve_name, (f"{public}:{kind.__name__}",)


@dataclasses.dataclass
class _Attributes:
    """The part of a module that a function names."""

    module: str
    values: dict[str, Any]


def _new_module(name: str) -> types.ModuleType:
    return types.ModuleType(name)


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _codes_in(inner)


def _narrowed(value: Any, names: set[str], around: tuple[str, ...] = ()) -> Any:
    """Replace a module that a worker must not import with those of its attributes that are among `names`."""
    if not inspect.ismodule(value) or _is_library(value.__name__):
        return value
    found = () if value.__name__ in around else names & vars(value).keys()
    inside = (*around, value.__name__)
    return _Attributes(value.__name__, {name: _narrowed(vars(value)[name], names, inside) for name in found})


def _reduce_function(function: types.FunctionType) -> tuple[Any, ...]:
    code, cells = function.__code__, {}
    names = {name for each in _codes_in(code) for name in each.co_names}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            cells[name] = _narrowed(cell.cell_contents, names)
    loaded = {x.argval for each in _codes_in(code) for x in dis.get_instructions(each) if x.opname == "LOAD_GLOBAL"}
    used = {name: _narrowed(function.__globals__[name], names) for name in loaded & function.__globals__.keys()}
    state = used, cells, function.__defaults__, function.__kwdefaults__
    return _new_function, (code, function.__module__), state, None, None, _fill_function


def _new_function(code: types.CodeType, module: str) -> types.FunctionType:
    return types.FunctionType(code, {"__name__": module}, closure=tuple(types.CellType() for _ in code.co_freevars))


def _fill_function(function: types.FunctionType, state: tuple[Any, ...]) -> None:
    used, cells, function.__defaults__, function.__kwdefaults__ = state
    function.__globals__.update(used)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name in cells:
            cell.cell_contents = cells[name]


def _file_of(code: types.CodeType) -> str:
    if lines := linecache.getlines(code.co_filename):
        return "".join(lines)
    with contextlib.suppress(OSError):
        return "".join(inspect.findsource(code)[0])  # newer Pythons keep what is typed at the prompt
    is_command = code.co_filename == "<string>" and sys.argv[0] == "-c"
    return sys.orig_argv[-len(sys.argv)] if is_command else ""


def _defines(node: ast.AST, code: types.CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first_line = min([node.lineno, *(each.lineno for each in node.decorator_list)])
        return (node.name, first_line) == (code.co_name, code.co_firstlineno)
    if not isinstance(node, ast.Lambda) or code.co_name != "<lambda>" or node.lineno != code.co_firstlineno:
        return False
    # A line may hold several lambdas.
    body: Any = node.body
    spans = (((line, column), (end, stop)) for line, end, column, stop in code.co_positions() if column is not None)
    return any((body.lineno, body.col_offset) <= a < b <= (body.end_lineno, body.end_col_offset) for a, b in spans)


def _source_of(code: types.CodeType) -> str:
    """Return a module that defines the function of `code`, on the same line and with the same free variables."""
    text = _file_of(code)
    tree = compile(text, code.co_filename, "exec", ast.PyCF_ONLY_AST | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    found: list[Any] = [each for each in ast.walk(tree) if _defines(each, code)]
    if not found:
        raise pickle.PicklingError(
            f"the source of {code.co_qualname} in {code.co_filename} cannot be found, and the kernel compiler needs it "
            "on this version of Python: define the function in a file or a notebook"
        )
    node = found[-1]  # the innermost
    source, outer = ast.get_source_segment(text, node, padded=True), f"def _({', '.join(code.co_freevars)}):"
    above = "\n" * int(node.lineno - 1)
    if isinstance(node, ast.Lambda):
        return f"{above}{outer} ({source})"
    return f"{outer}{above}{source}" if node.col_offset else f"{above}{source}"


def _compiled(source: str, filename: str, name: str) -> types.CodeType:
    _module, *functions = _codes_in(compile(source, filename, "exec", __future__.annotations.compiler_flag))
    return next(code for code in functions if code.co_name == name)


def _reduce_class(kind: Any) -> tuple[Any, ...]:
    """Make the class as its decorator or its base class did, and then give it what the user wrote in its body."""
    recipe: tuple[Any, ...]
    if issubclass(kind, enum.Enum):
        members = {name: member.value for name, member in kind.__members__.items()}
        recipe, made = (_new_enum, (kind.__name__, kind.__bases__, members)), set(members)
    elif "_fields" in vars(kind):
        defaults = tuple(kind._field_defaults.values())
        recipe, made = (_new_named_tuple, (kind.__name__, kind._fields, defaults)), set(kind._fields)
    else:
        bases = tuple(each for each in kind.__bases__ if each is not typing.Generic)
        recipe = types.new_class, (kind.__name__, bases)
        made = {name for name, value in vars(kind).items() if inspect.ismemberdescriptor(value)}
        if options := vars(kind).get("__dataclass_params__"):
            fields = {each.name: each.default for each in dataclasses.fields(kind)}
            defaults_by_name = {name: value for name, value in fields.items() if value is not dataclasses.MISSING}
            recipe = (
                _new_dataclass,
                (kind.__name__, bases, list(fields), defaults_by_name, options.frozen, hasattr(kind, "__slots__")),
            )
    body = {name: value for name, value in vars(kind).items() if name not in made and _is_written(kind, name, value)}
    return *recipe, body, None, None, _fill_class


def _is_written(kind: type, name: str, value: Any) -> bool:
    """Whether an attribute comes from the class's body, and not from Python, `dataclass`, `NamedTuple` or `Enum`."""
    function = getattr(value, "__func__", value)
    if inspect.isfunction(function):
        is_in_body = function.__code__.co_qualname.startswith(f"{kind.__qualname__}.")
        return not name.startswith("__annotate") and (is_in_body or not name.startswith("_"))
    return not (name.endswith("_") or name.startswith(("_abc_", "_field")))


def _new_enum(name: str, bases: tuple[Any, ...], members: dict[str, Any]) -> Any:
    return bases[-1](name, members, type=bases[0] if len(bases) > 1 else None)


def _new_named_tuple(name: str, fields: tuple[str, ...], defaults: tuple[Any, ...]) -> Any:
    return collections.namedtuple(name, fields, defaults=defaults)


def _new_dataclass(
    name: str, bases: tuple[type, ...], fields: list[str], defaults: dict[str, Any], frozen: bool, slots: bool
) -> type:
    return dataclasses.make_dataclass(name, fields, bases=bases, namespace=defaults, frozen=frozen, slots=slots)


def _fill_class(kind: type, body: dict[str, Any]) -> None:
    for name, value in body.items():
        setattr(kind, name, value)
