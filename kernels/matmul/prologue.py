"""Reads a factor of a product on a CPU. A factor that is an expression is computed as it is read: a prologue."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dpprims.kernels.language import Index, KernelOperands, Value, View, inline, load, prefetch, run, transposed
from dpprims.kernels.language.memory import first_lanes
from dpprims.kernels.language.values import as_value
from dpprims.selector import DType, Number, Operands, Program, Shape, Tensor
from dpprims.selector.expression import Expr, substitute, tensors_in, where
from dpprims.selector.loop import Factor, lead_of

FactorOperands = View | KernelOperands  # inside a kernel: the matrix itself, or the operands of its prologue


@dataclass(frozen=True)
class Prologue:
    program: Program  # its one result is an element of the matrix
    is_transposed: bool  # whether its largest operand is contiguous along the last axis but one


class Matrix(NamedTuple):
    """A factor as a planner hands it to a kernel, with its axes merged into batch, rows or columns, and depth."""

    lead: Tensor  # the matrix itself, or the largest operand of its prologue
    argument: Tensor | tuple[Tensor | Number, ...]
    prologue: Prologue | None = None

    @classmethod
    def stored(cls, tensor: Tensor) -> Matrix:
        return cls(tensor, tensor)

    @classmethod
    def viewing(cls, factor: Factor, axes: Sequence[Shape]) -> Matrix | None:
        """View `factor` with each tuple of `axes` merged into one axis. Return None if that would need a copy."""
        if isinstance(factor, Tensor):
            view = factor.merged(axes)
            return cls.stored(view) if view else None
        tensors = tensors_in([factor])
        views = {tensor: view for tensor in tensors if (view := tensor.merged(axes))}
        if views.keys() != set(tensors):
            return None
        value: Expr = substitute(factor, {}, views.__getitem__)
        operands, lead = Operands(), lead_of(value)
        program = operands.program(results=[value.to(DType.WEAK_FLOAT)])
        return cls(lead, operands.arguments, Prologue(program, lead.strides[-2] == 1))


@inline
def read_factor(
    prologue: Prologue | None, factor: FactorOperands, index: Index, lanes: int, count: int | None
) -> Value:
    """Load or compute a vector along the last axis. As with `load`, the lanes from `count` on are zeros."""
    if isinstance(factor, View):
        return load(factor, index, lanes, count)  # type: ignore[no-any-return]
    assert prologue is not None
    vector = run(prologue.program, factor, index, (), lanes, count)[0].splat(lanes)
    return vector if count is None else where(first_lanes(as_value(count), lanes), vector, 0)  # type: ignore[no-any-return]


@inline
def prefetch_factor(factor: FactorOperands, index: Index) -> None:
    """Prefetch the matrix at `index`, or those operands of its prologue that are contiguous along the last axis."""
    if isinstance(factor, View):
        return prefetch(factor, index)
    for each in factor:
        if isinstance(each, View) and each.kind.dtype != DType.POSITION and each.kind.strides[-1] == 1:
            prefetch(each, index)


@inline
def transposed_factor(factor: FactorOperands) -> FactorOperands:
    if isinstance(factor, View):
        return transposed(factor)
    return tuple(transposed(each) if isinstance(each, View) else each for each in factor)
