"""Running sums by the Hillis-Steele scan: each elementwise pass adds the element twice as far back as the last did."""

import functools
from dataclasses import dataclass

from dpprims.kernels.elementwise import gpu_vector, ref
from dpprims.selector import EVERYTHING, FALLBACK, FOR_GPU, DType, Loop, Params, Planner, Tensor, Variant, Work
from dpprims.selector.expression import affine, lift, take, where, within


@dataclass(frozen=True)
class Scan(Work):
    """y[i] = x[0] + ... + x[i] along `axis`, or the sum from i to the end if `reverse`."""

    x: Tensor
    y: Tensor
    axis: int
    reverse: bool

    @property
    def main_sources(self) -> list[Tensor]:
        return [self.x]

    @property
    def targets(self) -> list[Tensor]:
        return [self.y]

    @property
    def accumulator_type(self) -> DType:
        return self.y.dtype.compute_type


def plan(variants: list[Variant], params: Params[Scan], planner: Planner) -> None:
    work, source = params.work, params.work.x
    passes = max((source.shape[work.axis] - 1).bit_length(), 1)
    buffers = [planner.scratch(source.shape, work.accumulator_type, source.order) for _ in range(min(passes - 1, 2))]
    for number in range(passes):
        target = work.y if number == passes - 1 else buffers[number % 2]
        other = affine(source.shape, {work.axis: 1}, (1 if work.reverse else -1) << number)
        value = lift(source) + where(within(other, source.shape[work.axis]), take(source, {work.axis: other}), 0)
        planner.include(Loop(source.shape, ((target, value),)), variants)
        source = target


GPU = Variant("gpu_vector", FOR_GPU, functools.partial(plan, [gpu_vector.VARIANT, ref.VARIANT]))
REF = Variant("ref", EVERYTHING, functools.partial(plan, [ref.VARIANT]), FALLBACK)
