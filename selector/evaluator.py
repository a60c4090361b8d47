"""Compiles a scope's guards and sizes into one straight-line Python function, which runs once for each new shape."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from dpprims.selector.sizes import Comparison, Scope, Size, inputs_of, is_size

Evaluator = Callable[[Sequence[int]], tuple[Any, ...] | None]


class _Writer:
    def __init__(self, scope: Scope) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {}  # functions and other objects are referred to by name, never as text
        self._variables = scope.variables
        self._names: dict[Hashable, str] = {each.key: f"symbols[{n}]" for n, each in enumerate(scope.symbols)}

    def expression(self, item: Any) -> str:
        """Return the code for `item`, after adding the lines that it needs."""
        if is_size(item):
            return self._names.get(item.key) or self._define(item)
        if type(item) is int:
            return repr(item)
        if isinstance(item, tuple):
            items = "".join(f"{self.expression(each)}, " for each in item)
            return f"({items})" if type(item) is tuple else f"{self.expression(type(item))}({items})"
        self.namespace[f"object_{id(item)}"] = item
        return f"object_{id(item)}"

    def _define(self, size: Size) -> str:
        pending = [size]  # a stack, since a chain of sizes may be as long as the graph
        while pending:
            if waiting := [each for each in inputs_of(pending[-1]) if each.key not in self._names]:
                pending += waiting
            elif (ready := pending.pop()).key not in self._names:
                name = f"size_{len(self._names)}"
                self.lines.append(f"{name} = {self._formula(ready)}")
                self._names[ready.key] = name
        return self._names[size.key]

    def _formula(self, size: Size) -> str:
        if size.function:
            return self.expression(size.function) + self.expression(size.arguments)
        return " + ".join(
            " * ".join([str(coefficient), *(self.expression(self._variables[number]) for number in monomial)])
            for monomial, coefficient in size.terms.items()
        )


_OPERATORS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}


def compile_evaluator(scope: Scope, wanted: Sequence[Any], guards: Iterable[Comparison]) -> Evaluator:
    """Return a function from the values of the symbols to those of `wanted`, or to None if a guard fails."""
    writer = _Writer(scope)
    # The guards keep the order of the trace, since a size may be defined only where the earlier ones hold.
    for function, left, right, result in guards:
        condition = f"{writer.expression(left)} {_OPERATORS[function.__name__]} {writer.expression(right)}"
        writer.lines.append(f"if {'not ' * result}{condition}: return None")
    writer.lines.append(f"return {writer.expression(tuple(wanted))}")
    body = "".join(f"        {line}\n" for line in writer.lines)
    exec(f"def evaluate(symbols):\n    try:\n{body}    except ArithmeticError:\n        return None", writer.namespace)
    evaluator: Evaluator = writer.namespace["evaluate"]
    return evaluator
