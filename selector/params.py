"""`Params`: one checked call, as plain data, and the features that a variant's key is matched against."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from functools import cached_property
from typing import Any, Generic, TypeVar

from dpprims.selector.device import Capability
from dpprims.selector.dtype import DType
from dpprims.selector.tensor import NO_SLOT, Number, Tensor, same_shape
from dpprims.selector.work import Work


class Feature(Flag):
    NONE = 0
    OFFSET = auto()  # a view that starts inside its allocation
    PITCHES = auto()  # a strided view: one with gaps, broadcasting or a reversed axis
    BATCHING = auto()
    NO_BIAS = auto()
    BIAS_PER_FEATURE = auto()
    BIAS_PER_OUTPUT = auto()
    ACTIVATION_PER_FEATURE = auto()
    GRADIENT = auto()
    MOMENTUM = auto()


def call_features(
    arguments: Mapping[str, Tensor | Number | None],
    results: Sequence[Tensor | None],
    options: Mapping[str, Any],
    activation_parameters: Sequence[Tensor | Number | None],
) -> Feature:
    """Derive the features of a call from its arguments, which include those that were given as None."""
    features = Feature.NONE
    if "dy" in arguments or "rule" in options:
        features |= Feature.GRADIENT
    if options.get("rule") and options["rule"].has_momentum:
        features |= Feature.MOMENTUM
    if any(isinstance(each, Tensor) for each in activation_parameters):
        features |= Feature.ACTIVATION_PER_FEATURE
    if "bias" in arguments:
        bias, output = arguments["bias"], arguments.get("dy") or results[0]
        is_full = isinstance(bias, Tensor) and isinstance(output, Tensor) and same_shape(bias.shape, output.shape)
        features |= Feature.BIAS_PER_OUTPUT if is_full else Feature.BIAS_PER_FEATURE if bias else Feature.NO_BIAS
    return features


W_co = TypeVar("W_co", bound=Work, covariant=True)


@dataclass(frozen=True, eq=False)
class Params(Generic[W_co]):
    """The problem that a variant is asked to run."""

    primitive: str
    work: W_co
    operands: Mapping[str, Tensor | Number] = field(default_factory=dict)  # by argument name, as they arrived
    results: tuple[Tensor | None, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    features: Feature = Feature.NONE  # from `call_features`; `needs` adds those of the tensors' geometry
    windowed: bool = False  # each output reads a small window of an input, as in pooling, resampling and gathers
    # The narrowest type that the factors of products may be rounded to. It permits that, and never forces it.
    precision: DType = DType.FLOAT32

    @property
    def weights(self) -> list[Tensor]:
        weights = self.operands.get("weights")
        return [weights] if isinstance(weights, Tensor) else []

    @cached_property
    def inputs(self) -> list[Tensor]:
        return [tensor for tensor in self._operands_behind(self.work.sources) if tensor not in self.weights]

    @cached_property
    def outputs(self) -> list[Tensor]:
        return self._operands_behind(self.work.targets)

    @property
    def needs(self) -> Feature:
        """All the features that a variant must support."""
        features = self.features
        for tensor in self.inputs + self.weights + self.outputs:
            if tensor.offset or tensor.start:
                features |= Feature.OFFSET
            if not tensor.dense:
                features |= Feature.PITCHES
        if any(tensor.rank > 1 and tensor.shape[0] > 1 for tensor in self.inputs):
            features |= Feature.BATCHING
        return features

    @cached_property
    def requires(self) -> Capability:
        """What the device must have, whichever variant runs."""
        wide = any(tensor.dtype == DType.FLOAT64 for tensor in self.inputs + self.weights + self.outputs)
        return Capability.FLOAT64 if wide else Capability.NONE

    def _operands_behind(self, views: list[Tensor]) -> list[Tensor]:
        """Map the work's views, which are broadcast and reshaped, back to the call's own operands and results."""
        whole = {each.slot: each for each in (*self.operands.values(), *self.results) if isinstance(each, Tensor)}
        return list({view.slot: whole.get(view.slot, view) for view in views if view.slot != NO_SLOT}.values())

    def __str__(self) -> str:
        operands = [f"{name}: {each}" for name, each in self.operands.items() if isinstance(each, Tensor)]
        options = [f"{name}={value}" for name, value in self.options.items() if value is not None]
        precision = [] if self.precision == DType.FLOAT32 else [f"precision={self.precision}"]
        return f"{self.primitive}({', '.join(operands + options + precision)})"
