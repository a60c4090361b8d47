"""`ParamsKey`: the coarse filter that says which problems a variant takes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Flag

from dpprims.selector.device import Capability, Device
from dpprims.selector.dtype import STORED_TYPES, DType
from dpprims.selector.params import Feature, Params
from dpprims.selector.tensor import Tensor
from dpprims.selector.work import Work

ALL_TYPES = frozenset(STORED_TYPES)
NARROW_TYPES = ALL_TYPES - {DType.FLOAT64}


@dataclass(frozen=True)
class ParamsKey:
    """What a variant supports and what it needs of the device. By default: every type but float64, on any device."""

    input_types: frozenset[str] = NARROW_TYPES
    output_types: frozenset[str] = NARROW_TYPES
    weights_types: frozenset[str] = NARROW_TYPES
    # None takes any order of axes. Tensors of rank 0 and 1 have no layout, and always pass.
    input_layouts: frozenset[str] | None = None
    output_layouts: frozenset[str] | None = None
    weights_layouts: frozenset[str] | None = None
    features: Feature = ~Feature.NONE
    requires: Capability = Capability.NONE  # instruction sets included
    accumulator_types: frozenset[str] = ALL_TYPES
    windowed: bool | None = None  # True takes only windowed problems (see `Params`), and False only the others
    # On a device with any of these capabilities, the variant ranks last: it is meant to be forced or picked by tuning.
    on_request_with: Capability = Capability.NONE

    def takes_kind(self, windowed: bool) -> bool:
        return self.windowed in (None, windowed)

    def mismatches(self, params: Params[Work], device: Device) -> Iterator[str]:
        """Yield each reason why this key does not cover the problem."""
        if not self.takes_kind(params.windowed):
            yield "does not take windows" if params.windowed else "takes only windows"
        if lacking := (self.requires | params.requires) & ~device.capabilities:
            yield f"needs a device with {_names(lacking)}"
        yield from _operand_mismatches("input", params.inputs, self.input_types, self.input_layouts)
        yield from _operand_mismatches("weights", params.weights, self.weights_types, self.weights_layouts)
        yield from _operand_mismatches("output", params.outputs, self.output_types, self.output_layouts)
        if params.work.accumulator_type not in self.accumulator_types:
            yield f"does not accumulate in {params.work.accumulator_type}"
        if ~self.features and (unsupported := params.needs & ~self.features):
            yield f"does not support {_names(unsupported)}"


def _operand_mismatches(
    role: str, tensors: list[Tensor], types: frozenset[str], layouts: frozenset[str] | None
) -> Iterator[str]:
    for tensor in tensors:
        if tensor.dtype not in types:
            yield f"does not take {tensor.dtype} {role}"
        if layouts is not None and tensor.rank > 1 and layouts.isdisjoint(tensor.layouts):
            yield f"takes {role} in {', '.join(sorted(layouts))}, got {tensor}"


def _names(flags: Flag) -> str:
    return ", ".join(str(flag.name).lower() for flag in flags)


EVERYTHING = ParamsKey(ALL_TYPES, ALL_TYPES, ALL_TYPES)
ON_CPU = ParamsKey(requires=Capability.CPU)
FLOATS_ON_CPU = replace(ON_CPU, accumulator_types=frozenset({DType.FLOAT32}))
FOR_GPU = ParamsKey(on_request_with=Capability.CPU)  # portable code whose launches are shaped for a GPU
