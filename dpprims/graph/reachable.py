"""Finds the Python state that a function can read, by following the access paths of its code through live objects.

No code of the user's runs here. A path that starts at a global or a closure variable is followed exactly. A value that
is then used in any other way has *escaped*: it may turn up in any local variable, so every path that starts at an
unknown object is tried on it. That finds too much rather than too little, which costs at worst an extra trace.
"""

import contextvars
import functools
import inspect
import io
import operator
import pickle
import random
import sys
import sysconfig
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import dpnp
import numpy as np

from dpprims.core.activations import Activation
from dpprims.core.operands import Packed
from dpprims.graph.access_paths import ANY_OBJECT, Attribute, Item, Path, Scope, Use, paths_in
from dpprims.graph.guards import PLAIN_TYPES, Guard

MISSING = object()
_RANDOM_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_INTROSPECTION = {"getattr", "vars", "__dict__", "asdict", "astuple", "__getattribute__"}
# Accesses that do not depend on an object's contents.
_METADATA = {np.ndarray: {"shape", "ndim", "size", "dtype", "__len__"}, list: {"append", "extend"}, set: {"add"}}
_NOT_CALLED_ON_INSTANCES = {"__init__", "__post_init__", "__new__", "__del__", "__repr__", "__init_subclass__"}
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def _is_library(module_name: str | None) -> bool:
    """Whether a module's code is not followed: it is dpprims's own, or is installed and does not import dpprims."""
    package = str(module_name).partition(".")[0]
    if package == "dpprims" or package in sys.builtin_module_names:
        return True
    module = sys.modules.get(package)
    location = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
    is_installed = location.startswith(_INSTALLED) or "-packages/" in location
    return is_installed and package != "__main__" and not _imports_dpprims(package, len(sys.modules))


@functools.lru_cache(maxsize=256)
def _imports_dpprims(package: str, modules_loaded: int) -> bool:
    """Whether a package uses dpprims. `modules_loaded` only keys the cache, as new modules may change the answer."""
    modules = (module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package)
    values = (value for module in modules for value in list(getattr(module, "__dict__", {}).values()))
    names = (
        value.__name__ if type(value) is types.ModuleType else value.__module__
        for value in values
        if type(value) in (types.ModuleType, types.FunctionType)
    )
    return any(str(name).partition(".")[0] == "dpprims" for name in names)


def _checksum(array: np.ndarray[Any, Any]) -> int:
    return zlib.crc32(array.data if array.flags.c_contiguous and array.dtype.kind in "biufc" else array.tobytes())


class Reachable:
    """The state that can be reached from `roots`, which are a function and its arguments by name."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._guards: dict[Any, Guard] = {}
        self.counters: list[Guard] = []  # numbers that are only updated, which no result can depend on
        self.random_states: list[Guard] = []
        self.iterators: list[str] = []  # their state cannot be read
        self.arrays: list[Any] = []
        self._escaped: dict[int, tuple[str, Any]] = {}
        self._objects: list[tuple[str, Any]] = []  # the escaped values that have attributes
        self._paths: set[Path] = set()  # those that start at an unknown object
        self._is_introspective = False
        self._work = deque[Callable[[], None]]()
        for name, root in roots.items():
            self._escape(name, root)
        while self._work:
            self._work.popleft()()

    @property
    def guards(self) -> list[Guard]:
        return list(self._guards.values())

    def _guard(self, key: Any, name: str, read: Callable[[], Any], **options: Any) -> Any:
        if key not in self._guards:
            self._guards[key] = Guard(name, read, read(), **options)
        return self._guards[key].value

    def _escape(self, name: str, value: Any) -> None:
        if value is not MISSING and not isinstance(value, PLAIN_TYPES) and id(value) not in self._escaped:
            self._escaped[id(value)] = name, value
            self._work.append(partial(self._visit, name, value))

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, dpnp.ndarray | Packed):
            self.arrays.append(value)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, np.ndarray):
            self._guard((id(value), "contents"), name, partial(_checksum, value), by_identity=False)
        elif isinstance(value, _RANDOM_GENERATORS) and not isinstance(value, random.SystemRandom):
            self.random_states.append(Guard(name, partial(pickle.dumps, value), pickle.dumps(value)))
        elif isinstance(value, Iterator | random.SystemRandom) and not isinstance(value, io.IOBase):
            self.iterators.append(name)
        elif isinstance(value, contextvars.ContextVar):
            self._escape(name, self._guard(id(value), name, partial(value.get, MISSING)))
        elif not (isinstance(value, types.ModuleType) and _is_library(value.__name__)):
            self._visit_contents(name, value)
            for part in _wrapped(value):
                self._escape(name, part)
            self._add_object(name, value)

    def _visit_contents(self, name: str, value: Any) -> None:
        if isinstance(value, tuple | frozenset):
            for place, item in enumerate(value):
                self._escape(f"{name}[{place}]", item)
        elif isinstance(value, set):
            self._guard((id(value), "members"), name, partial(frozenset, value), by_identity=False)
        elif isinstance(value, dict | list | deque):
            is_dict = isinstance(value, dict)
            keys = self._guard((id(value), "keys"), name, partial(tuple if is_dict else len, value), by_identity=False)
            for key in keys if is_dict else range(keys):
                self._follow(name, value, ANY_OBJECT.then(Item(key)))
        elif isinstance(value, Mapping) and _is_library(type(value).__module__):
            self._guard(
                (id(value), "items"), name, lambda: [_comparable(each) for each in value.items()], by_identity=False
            )

    def _visit_function(self, function: types.FunctionType) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if _is_library(function.__globals__.get("__name__")):  # it may be a wrapper of the user's function
            for variable, cell in cells.items():
                self._escape(variable, getattr(cell, "cell_contents", None) if _is_filled(cell) else None)
            return
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._escape(f"a default of {function.__name__}", default)
        self._add_object(function.__name__, function)
        for path in paths_in(function.__code__):
            variable = path.variable
            if not self._is_introspective and _INTROSPECTION & {variable, *(step[0] for step in path.steps)}:
                self._is_introspective = True
                self._work.extend(partial(self._visit_all_attributes, *each) for each in self._objects)
            if path.scope is Scope.UNKNOWN:
                self._add_path(path)
            elif path.scope is Scope.MODULE:
                self._follow(variable, sys.modules.get(variable, MISSING), path)
            elif path.scope is Scope.GLOBAL:
                space = function.__globals__
                place = partial(space.get, variable, MISSING), partial(space.__setitem__, variable)
                self._guard_and_follow((id(space), variable), variable, *place, path)
            elif _is_filled(cell := cells[variable]):
                place = partial(getattr, cell, "cell_contents"), partial(setattr, cell, "cell_contents")
                self._guard_and_follow(id(cell), variable, *place, path)

    def _add_object(self, name: str, value: Any) -> None:
        self._objects.append((name, value))
        self._work.extend(partial(self._try_path, name, value, path) for path in self._paths)
        if self._is_introspective:
            self._visit_all_attributes(name, value)
        is_class = isinstance(value, type)
        for owner in _user_classes(value):
            for key, method in vars(owner).items():
                if key.startswith("__") and (is_class or key not in _NOT_CALLED_ON_INSTANCES) and callable(method):
                    self._escape(f"{name}.{key}", method)

    def _visit_all_attributes(self, name: str, value: Any) -> None:
        spaces = getattr(value, "__dict__", {}), *map(vars, _user_classes(value))
        if _user_classes(value) or isinstance(value, types.ModuleType) or type(value).__name__.endswith("Namespace"):
            for key in {key for space in spaces for key in space if isinstance(key, str) and not key.startswith("__")}:
                self._follow(name, value, ANY_OBJECT.then(Attribute(key)))

    def _add_path(self, path: Path) -> None:
        if path not in self._paths:
            self._paths.add(path)
            self._work.extend(partial(self._try_path, *each, path) for each in self._objects)

    def _try_path(self, name: str, value: Any, path: Path) -> None:
        """Follow a path that starts at an unknown object from `value`, if `value` could be that object.

        An escaped container is already guarded whole, so for an item only the rest of the path matters.
        """
        first, *rest = path.steps
        if isinstance(first, Item):
            if rest:
                self._add_path(path._replace(steps=tuple(rest)))
        elif path.use is Use.PROBE or _find_attribute(value, first.name) is not MISSING:
            self._follow(name, value, path)

    def _guard_and_follow(self, key: Any, name: str, read: Callable[[], Any], write: Any, rest: Path) -> None:
        """Guard one variable, attribute or item, and follow the rest of a path from its value."""
        if rest.use is Use.UPDATE and not rest.steps and isinstance(read(), PLAIN_TYPES):
            self.counters.append(Guard(name, read, read(), write=write))
        else:
            self._follow(name, self._guard(key, name, read, write=write), rest)

    def _follow(self, name: str, value: Any, path: Path) -> None:
        if not path.steps:
            if path.use is not Use.STORE_INTO:
                self._escape(name, value)
            return
        step, rest = path.steps[0], ANY_OBJECT._replace(steps=path.steps[1:], use=path.use)
        if isinstance(step, Attribute):
            if any(isinstance(value, kind) and step.name in names for kind, names in _METADATA.items()):
                return
            if step.name == "__len__" and type(value) in (list, dict, set, deque):
                self._guard((id(value), "length"), name, partial(len, value), by_identity=False)
                return
            if self._follow_attribute(f"{name}.{step.name}", value, step.name, rest):
                return
        elif (get := _item_getter(value, step.key)) is not None:
            write = partial(operator.setitem, value, step.key)
            self._guard_and_follow(
                (id(value), step), f"{name}[{step.key!r}]", partial(get, value, step.key), write, rest
            )
            return
        self._escape(name, value)  # code is run to take this step, and may return anything
        if rest.steps:
            self._add_path(rest)

    def _follow_attribute(self, name: str, value: Any, attribute: str, rest: Path) -> bool:
        """Guard an attribute and follow `rest` from it. Return False if it is computed: a method or property, say."""
        found, key = _find_attribute(value, attribute), (id(value), attribute)
        read = partial(getattr, value, attribute, MISSING)
        is_own = not isinstance(value, type) and attribute in getattr(value, "__dict__", ())
        if found is MISSING and hasattr(type(value), "__getattr__"):
            return False
        if is_own or isinstance(found, types.MemberDescriptorType) or not hasattr(type(found), "__get__"):
            if read() is not read():  # computed, although it looks like data
                return False
            self._guard_and_follow(key, name, read, partial(setattr, value, attribute), rest)
            return True
        if isinstance(found, types.FunctionType) and _user_classes(value):
            self._guard(key, name, read, by_identity=False)  # each read makes a new bound method
        for owner in _user_classes(value):  # `super()` reaches the overridden ones
            self._escape(name, vars(owner).get(attribute))
        return False


def _is_filled(cell: types.CellType) -> bool:
    return cell != types.CellType()


def _comparable(item: tuple[Any, Any]) -> tuple[Any, ...]:
    """A mapping's item in a form that compares safely."""
    return tuple(each if isinstance(each, PLAIN_TYPES) else id(each) for each in item)


def _user_classes(value: Any) -> list[type]:
    return [
        each for each in (value if isinstance(value, type) else type(value)).__mro__ if not _is_library(each.__module__)
    ]


def _find_attribute(value: Any, name: str) -> Any:
    """Return an attribute as it is stored, without running a descriptor, or MISSING."""
    own = {} if isinstance(value, type) else getattr(value, "__dict__", {})
    return own[name] if name in own else inspect.getattr_static(value, name, MISSING)


def _item_getter(container: Any, key: Any) -> Callable[[Any, Any], Any] | None:
    """The built-in way to read an item, if the item is there."""
    if isinstance(container, dict):
        return dict.get if dict.__contains__(container, key) else None
    for kind in (list, tuple, deque):
        if isinstance(container, kind) and type(key) is int and -len(container) <= key < len(container):
            return kind.__getitem__
    return None


def _wrapped(value: Any) -> Iterable[Any]:
    """Return the objects that `value` wraps, such as a partial's function and arguments."""
    match value:
        case types.MethodType():
            return value.__func__, value.__self__
        case types.BuiltinMethodType() | types.MethodWrapperType():
            return (value.__self__,)
        case partial() | functools.partialmethod():
            return value.func, *value.args, *value.keywords.values()
        case property():
            return (value.fget,)
        case functools.cached_property():
            return (value.func,)
        case staticmethod() | classmethod():
            return (value.__func__,)
        case Activation():
            return vars(value).values()
    return (getattr(value, "__dict__", {}).get("__wrapped__"),)
