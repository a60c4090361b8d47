"""Variants, their ranking, and the planner that they write their launches into."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dpprims.selector.device import Device
from dpprims.selector.dtype import DType
from dpprims.selector.key import ParamsKey
from dpprims.selector.params import Params
from dpprims.selector.plan import Dispatch, Launch, LocalMemory, Plan, Reorder
from dpprims.selector.sizes import is_tracing_sizes, unguarded
from dpprims.selector.tensor import Shape, Slots, Tensor
from dpprims.selector.work import Work

# The lowest priority wins, and the earlier variant wins a tie.
BEST, GOOD, FAIR, FALLBACK, ON_REQUEST = 10, 20, 30, 100, 200


class NoKernelError(ValueError):
    """No variant, or not the forced one, can run this call on this device."""


@dataclass(frozen=True, eq=False)
class Variant:
    """One way to run a primitive.

    `plan(params, planner, **tuning)` adds its launches and depends on nothing else. `validate` gives the reason for
    refusing what the key cannot express. `tunables` lists the values of each keyword of `plan` for `autotune` to try.
    """

    name: str
    key: ParamsKey
    plan: Callable[..., None]
    priority: int | Callable[[Params[Any], Device], int] = GOOD
    validate: Callable[[Params[Any], Device], str | None] | None = None
    tunables: Mapping[str, Sequence[int]] = field(default_factory=dict)

    def rejection(self, params: Params[Work], device: Device) -> str | None:
        """Return the reason why this variant cannot run a problem, if there is one."""
        reason = next(self.key.mismatches(params, device), None)
        return self.validate(params, device) if reason is None and self.validate else reason

    def tunings(self) -> Iterator[dict[str, int]]:
        """Yield the default tuning, and then every combination of the tunables."""
        yield {}
        if self.tunables:
            for values in itertools.product(*self.tunables.values()):
                yield dict(zip(self.tunables, values, strict=True))


@dataclass(frozen=True)
class Verdict:
    """Why a variant cannot run a problem, or else its priority."""

    variant: Variant
    rejection: str | None
    priority: int = 0


def rank(variants: Sequence[Variant], params: Params[Work], device: Device) -> list[Verdict]:
    """Return a verdict on each variant: the suitable ones, best first, and then the rejected ones."""

    def judge(variant: Variant) -> Verdict:
        if (rejection := variant.rejection(params, device)) is not None:
            return Verdict(variant, rejection)
        if variant.key.on_request_with & device.capabilities:
            return Verdict(variant, None, ON_REQUEST)
        priority = variant.priority
        return Verdict(variant, None, priority if isinstance(priority, int) else priority(params, device))

    # The ranking affects only speed. `Planner.run` guards what the variant that is chosen needs.
    verdicts = [unguarded(judge, variant) for variant in variants]
    return sorted(verdicts, key=lambda verdict: (verdict.rejection is not None, verdict.priority))


def select_variant(variants: Sequence[Variant], params: Params[Work], device: Device) -> Variant:
    return best_of(rank(variants, params, device), params, device)


def best_of(verdicts: Sequence[Verdict], params: Params[Work], device: Device) -> Variant:
    """Return the first variant of the ranked `verdicts`, or raise `NoKernelError` if all were rejected."""
    if verdicts[0].rejection is not None:
        reasons = "; ".join(f"{verdict.variant.name} {verdict.rejection}" for verdict in verdicts)
        raise NoKernelError(f"{params} cannot run on {device.name}: {reasons}")
    return verdicts[0].variant


class Planner:
    """Collects the launches, scratch and reorders of one plan."""

    def __init__(self, device: Device, slots_taken: int) -> None:
        self.device = device
        self._slots = Slots(slots_taken)
        self._launches: list[Launch] = []
        self._reorders: list[Reorder] = []
        self._notes: list[str] = []
        self._variant = ""
        self.precision = DType.FLOAT32  # that of the problem being planned, which included works inherit

    def launch(self, kernel: Callable[..., None], dispatch: Dispatch, *arguments: object) -> None:
        if dispatch.group_size > self.device.max_work_group_size:
            raise ValueError(
                f"{self._variant} asks for work-groups of {dispatch.group_size}, "
                f"but {self.device.name} allows {self.device.max_work_group_size}"
            )
        local = sum(each.nbytes for each in arguments if isinstance(each, LocalMemory))
        if local > self.device.local_memory_bytes:
            raise ValueError(
                f"{self._variant} asks for {local} bytes of local memory, "
                f"but {self.device.name} has {self.device.local_memory_bytes}"
            )
        if dispatch.groups:
            self._launches.append(Launch(self._variant, kernel, arguments, dispatch))

    def scratch(self, shape: Shape, dtype: DType = DType.FLOAT32, order: Sequence[int] | None = None) -> Tensor:
        """Allocate uninitialised memory that lasts for one run."""
        return self._slots.new(shape, dtype, order)

    @property
    def slots_taken(self) -> int:
        return self._slots.count

    def note(self, text: str) -> None:
        self._notes.append(text)

    def run(self, variant: Variant, params: Params[Work], **tuning: int) -> None:
        if is_tracing_sizes():
            variant.rejection(params, self.device)
        outer = self._variant
        self._variant = outer or variant.name  # nested launches are reported under the outermost variant's name
        self.precision = self.precision if outer else params.precision
        variant.plan(params, self, **tuning)
        self._variant = outer

    def include(self, work: Work, variants: Sequence[Variant], windowed: bool = False) -> None:
        """Add the launches of `work`, as planned by the best of `variants`."""
        params = Params("step", work, windowed=windowed, precision=self.precision)
        self.run(select_variant(variants, params, self.device), params)

    def reordered(
        self, weights: Tensor, layout: Hashable, shape: Shape, dtype: DType, fill: Callable[[Planner, Tensor], None]
    ) -> Tensor:
        """Return `weights` in another layout, which `fill` writes: once if they are packed, else at every run.

        `layout` is the cache key, so it must tell apart all the forms that one set of weights can be asked for.
        """
        self.note(f"reorders weights to {unguarded(str, layout)}{', once' if weights.packed else ''}")
        target = self.scratch(shape, dtype)
        if not weights.packed:
            fill(self, target)
            return target
        reorder_planner = Planner(self.device, self._slots.count)
        reorder_planner._variant = self._variant
        fill(reorder_planner, target)
        self._reorders.append(Reorder(weights, layout, self._slots.tensors.pop(), reorder_planner.finish()))
        return target

    def finish(self) -> Plan:
        return Plan(tuple(self._launches), tuple(self._slots.tensors), tuple(self._reorders), tuple(self._notes))
