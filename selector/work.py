"""`Work`: what one kernel family computes, and all that the graph compiler may ask about it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, Protocol, Self

from dpprims.selector.dtype import DType, promote
from dpprims.selector.program import Store
from dpprims.selector.tensor import Shape, Tensor

if TYPE_CHECKING:
    from dpprims.selector.loop import Loop


def are_8_bit(*factors: object) -> bool:
    """Whether all the factors are plain int8 or uint8 tensors, whose products are summed exactly, in int32."""
    return all(isinstance(each, Tensor) and each.dtype in (DType.INT8, DType.UINT8) for each in factors)


class Work(Protocol):
    """A computation, described without saying how it runs. Each family of variants takes one subclass.

    A work has a main computation, such as a convolution, and usually an epilogue: elementwise stores that consume its
    result. A subclass defines `main_sources`, and either `epilogue` or else `targets`.
    """

    accepts_prologue: ClassVar[bool] = False  # whether fusion may replace any of its loads with an expression
    is_worth_tuning: ClassVar[bool] = False  # whether autotuning a graph times the variants of this work, in isolation

    @property
    @abstractmethod
    def main_sources(self) -> list[Tensor]:
        """The tensors that the main computation reads, in any order and any number of times."""

    @property
    def epilogue(self) -> Loop | None:
        """The stores of the result, which fusion may extend, or None if the kernels write the result themselves."""
        return None

    def with_stores(self, stores: Iterable[Store]) -> Self:
        """Return this work with other stores in its epilogue. By default that is the dataclass field `result`."""
        assert self.epilogue, "a work without an epilogue takes no stores"
        return replace(self, result=self.epilogue.with_stores(stores))  # type: ignore[type-var]

    @property
    def sources(self) -> list[Tensor]:
        """All the tensors that are read."""
        return self.main_sources + (self.epilogue.sources if self.epilogue else [])

    @property
    def targets(self) -> list[Tensor]:
        """All the tensors that are written."""
        assert self.epilogue, "a work without an epilogue must define its targets"
        return self.epilogue.targets

    @property
    def is_elementwise(self) -> bool:
        return False

    @property
    def accumulator_type(self) -> DType:
        """The type in which the main computation keeps its sums."""
        if self.is_integer:
            return DType.INT32
        return promote([DType.FLOAT32, *(tensor.dtype for tensor in self.main_sources)])

    @property
    def is_integer(self) -> bool:
        """Whether this is a product or a convolution of 8-bit factors. Its epilogue reads `INTEGER_SUM`."""
        return False

    @property
    def overwritable(self) -> list[Tensor]:
        """The sources whose memory the first target may reuse.

        They have that target's geometry and only the epilogue reads them, each element just before it is written.
        """
        if self.epilogue is None or self.epilogue.gathers:
            return []
        target, slots = self.targets[0], [tensor.slot for tensor in self.main_sources + self.epilogue.sources]
        read_once = (tensor for tensor in self.epilogue.sources if slots.count(tensor.slot) == 1)
        return [tensor for tensor in read_once if replace(tensor, slot=target.slot) == target]

    def preferred_order(self, result: Tensor, operands: Sequence[Tensor]) -> Shape:
        """Return the order of axes in memory that suits this work's result, when a graph is free to choose."""
        return result.order
