"""Reads from a function's bytecode which variables, attributes and items it accesses, as in `self.config["rate"]`."""

import dis
import functools
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from types import CodeType
from typing import Any, NamedTuple


class Scope(Enum):
    GLOBAL = auto()
    CLOSURE = auto()
    MODULE = auto()  # imported inside the function
    UNKNOWN = auto()  # a local variable or the result of an expression, which may be any object


class Use(Enum):
    READ = auto()
    STORE_INTO = auto()  # only an attribute or an item of the value is assigned
    UPDATE = auto()  # the target of an augmented assignment
    PROBE = auto()  # a name that may be given to `getattr` or `hasattr`, and so may be missing


class Attribute(NamedTuple):
    name: str


class Item(NamedTuple):
    key: Any
    is_item: bool = True  # keeps it unequal to an attribute of the same name


class Path(NamedTuple):
    scope: Scope
    variable: str
    steps: tuple[Attribute | Item, ...] = ()
    use: Use = Use.READ

    def then(self, step: Attribute | Item) -> "Path":
        return self._replace(steps=(*self.steps, step))


ANY_OBJECT = Path(Scope.UNKNOWN, "")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")


@functools.lru_cache(maxsize=4096)
def paths_in(code: CodeType) -> frozenset[Path]:
    """Return the access paths of `code`, including those of the functions and comprehensions defined inside it."""
    paths = set(_Scanner(code).paths())
    if {"getattr", "hasattr", "attrgetter", "methodcaller"} & set(code.co_names):
        names = (each for each in code.co_consts if isinstance(each, str) and each.isidentifier())
        paths |= {Path(Scope.UNKNOWN, "", (Attribute(name),), Use.PROBE) for name in names}
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        for path in paths_in(inner):
            is_our_local = path.scope is Scope.CLOSURE and path.variable not in code.co_freevars
            paths.add(path._replace(scope=Scope.UNKNOWN, variable="") if is_our_local else path)
    return frozenset(path for path in paths if path.scope is not Scope.UNKNOWN or path.steps)


class _Scanner:
    def __init__(self, code: CodeType) -> None:
        self._code = code
        self._instructions = list(_without_prefixes(dis.get_instructions(code)))

    def _at(self, place: int, *names: str) -> Sequence[dis.Instruction]:
        """The instructions from `place` on, if they have these names and no jump lands among them."""
        run = self._instructions[place : place + len(names)]
        fits = tuple(each.opname for each in run) == names and not any(each.is_jump_target for each in run)
        return run if fits else ()

    def paths(self) -> Iterator[Path]:
        place = 0
        while place < len(self._instructions):
            path, end = self._start(self._instructions[place]), place + 1
            if path is not None:
                path, end = self._extended(path, end)
                is_len_argument = place and self._instructions[place - 1].argval == "len" and self._at(end, "PRECALL")
                yield path.then(Attribute("__len__")) if is_len_argument else path
            place = end

    def _start(self, instruction: dis.Instruction) -> Path | None:
        name = instruction.argval
        match instruction.opname:
            case "LOAD_GLOBAL" | "LOAD_NAME":
                return Path(Scope.GLOBAL, name)
            case "LOAD_DEREF" | "LOAD_CLASSDEREF" if name in self._code.co_freevars:
                return Path(Scope.CLOSURE, name)
            case "LOAD_DEREF" | "LOAD_FAST":
                return ANY_OBJECT
            case "IMPORT_NAME":
                return Path(Scope.MODULE, name)
        return ANY_OBJECT.then(Attribute(name)) if instruction.opname in _ATTRIBUTE_LOADS else None

    def _extended(self, path: Path, place: int) -> tuple[Path, int]:
        """`path` with the accesses that follow from `place` on, and the place after them."""
        while run := self._at(place, "LOAD_ATTR") or self._at(place, "LOAD_METHOD") or self._at(place, *_SUBSCRIPT):
            path = path.then((Item if len(run) > 1 else Attribute)(run[0].argval))
            place += len(run)
        if run := self._at(place, "COPY", "LOAD_ATTR"):
            return path.then(Attribute(run[1].argval))._replace(use=Use.UPDATE), place + len(run)
        if run := self._at(place, "LOAD_CONST", "COPY", "COPY", "BINARY_SUBSCR"):
            return path.then(Item(run[0].argval))._replace(use=Use.UPDATE), place + len(run)
        if self._at(place, "STORE_ATTR") or self._at(place, "LOAD_CONST", "STORE_SUBSCR"):
            return path._replace(use=Use.STORE_INTO), place
        for store in ("STORE_GLOBAL", "STORE_DEREF"):
            if (run := self._at(place, "LOAD_CONST", "BINARY_OP", store)) and run[2].argval == path.variable:
                return path._replace(use=Use.READ if path.steps else Use.UPDATE), place
        return path, place


_SUBSCRIPT = "LOAD_CONST", "BINARY_SUBSCR"


def _without_prefixes(instructions: Iterator[dis.Instruction]) -> Iterator[dis.Instruction]:
    is_target = False
    for each in instructions:
        is_target |= each.is_jump_target
        if each.opname != "EXTENDED_ARG":
            yield each._replace(is_jump_target=is_target)
            is_target = False
