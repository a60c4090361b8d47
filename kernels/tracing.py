"""Turns a user's scalar Python function into an expression, by running it on symbols.

Each path through its `if`s is run once and the results are joined with `where`, so the function vectorises. The
expression is all that is compiled, and so covers whatever the function read: closure values, globals and callees.
"""

import builtins
import functools
import math
import numbers
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from dpprims.kernels.language.maths import BUILTINS
from dpprims.selector import DType
from dpprims.selector.expression import Expr, branch_oracle, lift, maximum, minimum, operation, where

MAX_PATHS = 256  # through a function; each is traced, and all are evaluated for every element
MAX_BRANCHES = 64  # along one path


def _log(x: Any, base: Any = None) -> Any:
    return operation("log")(x) if base is None else _log(x) / _log(base)


def _to_integer(x: Any) -> Any:
    return operation("trunc")(x)


_SAME_NAME = (*BUILTINS, "erf", "exp", "expm1", "fmod", "log1p", "log2", "pow", "tanh")
_BY_NAME: dict[str, Callable[..., Any]] = {name: operation(name) for name in _SAME_NAME} | {
    "log": _log,
    "fabs": abs,
    "gamma": operation("tgamma"),
    "degrees": lambda x: x * (180 / math.pi),
    "radians": lambda x: x * (math.pi / 180),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
}
_SYMBOLIC: dict[Any, Callable[..., Any]] = {
    **{
        getattr(module, name): each for module in (math, np) for name, each in _BY_NAME.items() if hasattr(module, name)
    },
    max: lambda *args: functools.reduce(maximum, args[0] if len(args) == 1 else args),
    min: lambda *args: functools.reduce(minimum, args[0] if len(args) == 1 else args),
    float: lambda x: x.to(DType.WEAK_FLOAT),
    int: _to_integer,
    round: operation("rint"),
    np.float32: lambda x: x.to(DType.WEAK_FLOAT),
    np.maximum: maximum,
    np.minimum: minimum,
    np.where: where,
}


def _overloaded(real: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `real` so that it records an operation when it is given an expression, and runs as usual otherwise."""

    def function(*args: Any, **options: Any) -> Any:
        items = args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args
        return (_SYMBOLIC[real] if any(isinstance(item, Expr) for item in items) else real)(*args, **options)

    return function


class _Module:
    """A module whose attributes are translated by `_symbolic`."""

    def __init__(self, module: types.ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return _symbolic(getattr(self._module, name))


class _Globals(dict[str, Any]):
    """A function's globals and the built-ins, translated as they are looked up."""

    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__(
            __builtins__={"__import__": lambda *args: _Module(__import__(*args))}, __name__=real.get("__name__")
        )
        self._real = real

    def __missing__(self, name: str) -> Any:
        return _symbolic(self._real[name] if name in self._real else vars(builtins)[name])


def _symbolic(value: Any) -> Any:
    """Return `value`, or a replacement for it in which the `math` and NumPy functions accept expressions."""
    match value:
        case types.ModuleType():
            return _Module(value)
        case types.FunctionType():
            return functools.partial(_call, value)
        case types.MethodType():
            return functools.partial(_symbolic(value.__func__), value.__self__)
        case functools.partial():
            return functools.partial(_symbolic(value.func), *value.args, **value.keywords)
        case np.number():
            return value.item()
        case type() | types.BuiltinFunctionType() | np.ufunc() if value in _SYMBOLIC:
            return _overloaded(value)
    return _overloaded(value) if value is np.where else value


def _call(function: types.FunctionType, *args: Any, **options: Any) -> Any:
    """Call a copy of `function` whose globals, closure and defaults are translated by `_symbolic`."""
    closure = tuple(types.CellType(_symbolic(cell.cell_contents)) for cell in function.__closure__ or ())
    defaults = tuple(map(_symbolic, function.__defaults__ or ()))
    translated = types.FunctionType(function.__code__, _Globals(function.__globals__), None, defaults, closure)
    translated.__kwdefaults__ = function.__kwdefaults__
    return translated(*args, **options)


def trace(function: Callable[..., Any], *args: Expr) -> Expr:
    """Return the expression that `function` computes from `args`, covering every path through its branches."""
    is_object = isinstance(type(function).__call__, types.FunctionType)
    callee, paths = _symbolic(function.__call__ if is_object else function), 0  # type: ignore[operator]

    def explore(decided: dict[Expr, bool]) -> Expr:
        nonlocal paths
        taken, paths = dict(decided), paths + 1

        def choose(condition: Expr) -> bool:
            if paths > MAX_PATHS or len(taken) > MAX_BRANCHES:
                raise ValueError(f"it branches more than {MAX_PATHS} ways, or has a loop whose length depends on x")
            return taken.setdefault(condition, True)

        token = branch_oracle.set(choose)
        try:
            result = callee(*args)
        finally:
            branch_oracle.reset(token)
        if not isinstance(result, Expr | numbers.Real):
            raise TypeError(f"it must return a number, got {type(result).__name__}")
        value, conditions = lift(result).to(DType.WEAK_FLOAT), list(taken)  # type: ignore[arg-type]
        # Each new condition was taken as true. Trace its false side too, from the last condition to the first.
        for number in reversed(range(len(decided), len(conditions))):
            otherwise = {each: taken[each] for each in conditions[:number]} | {conditions[number]: False}
            value = where(conditions[number], value, explore(otherwise))
        return value

    return explore({})
