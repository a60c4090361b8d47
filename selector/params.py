"""`Params`: one checked call, as plain data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any, Generic, Protocol, TypeVar

from dpprims.selector.device import Capability
from dpprims.selector.dtype import DType
from dpprims.selector.tensor import Number, Tensor


class Feature(Flag):
    NONE = 0
    OFFSET = auto()  # a view that starts inside its allocation
    PITCHES = auto()  # a view with gaps, repeats or a reversed axis
    BATCHING = auto()
    NO_BIAS = auto()
    BIAS_PER_FEATURE = auto()
    BIAS_PER_OUTPUT = auto()
    ACTIVATION_PER_FEATURE = auto()
    GRADIENT = auto()
    MOMENTUM = auto()


class Work(Protocol):
    """The computation itself. Each family of variants understands one kind, such as `Loop`."""

    @property
    def sources(self) -> list[Tensor]: ...

    @property
    def targets(self) -> list[Tensor]: ...


W_co = TypeVar("W_co", bound=Work, covariant=True)


@dataclass(frozen=True, eq=False)
class Params(Generic[W_co]):
    primitive: str
    work: W_co
    operands: Mapping[str, Tensor | Number] = field(default_factory=dict)  # by argument name, as they arrived
    results: tuple[Tensor | None, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    features: Feature = Feature.NONE  # those that the tensors do not show

    @property
    def weights(self) -> list[Tensor]:
        weights = self.operands.get("weights")
        return [weights] if isinstance(weights, Tensor) else []

    @property
    def inputs(self) -> list[Tensor]:
        return [tensor for tensor in self._whole(self.work.sources) if tensor not in self.weights]

    @property
    def outputs(self) -> list[Tensor]:
        return self._whole(self.work.targets)

    @property
    def needs(self) -> Feature:
        features = self.features
        for tensor in self.inputs + self.weights + self.outputs:
            if tensor.offset or tensor.start:
                features |= Feature.OFFSET
            if not tensor.dense:
                features |= Feature.PITCHES
        if any(tensor.rank > 1 and tensor.shape[0] > 1 for tensor in self.inputs):
            features |= Feature.BATCHING
        return features

    @property
    def requires(self) -> Capability:
        wide = any(tensor.dtype == DType.FLOAT64 for tensor in self.inputs + self.weights + self.outputs)
        return Capability.FLOAT64 if wide else Capability.NONE

    def _whole(self, views: list[Tensor]) -> list[Tensor]:
        """The operands behind the work's views, which are broadcast and reshaped."""
        whole = {each.slot: each for each in (*self.operands.values(), *self.results) if isinstance(each, Tensor)}
        return list({view.slot: whole.get(view.slot, view) for view in views if view.slot >= 0}.values())

    def __str__(self) -> str:
        operands = [f"{name}: {each}" for name, each in self.operands.items() if isinstance(each, Tensor)]
        options = [f"{name}={value}" for name, value in self.options.items() if value is not None]
        return f"{self.primitive}({', '.join(operands + options)})"
