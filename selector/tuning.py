"""The record of one tuning run, and its stored form."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass

from dpprims.selector.device import Device
from dpprims.selector.params import Params
from dpprims.selector.sizes import unguarded
from dpprims.selector.variant import Variant, Verdict
from dpprims.selector.work import Work

FORMAT = 1


def problem_name(params: Params[Work], device: Device) -> str:
    """Return the key of a tuning record. Stored records depend on this exact text."""
    units = device.compute_units + device.withheld_units
    return f"{device.name}, {units} units of {device.lanes} lanes: {unguarded(str, params)}"


@dataclass(frozen=True)
class Choice:
    """A variant, and the values of its tunables."""

    variant: Variant
    tuning: dict[str, int]

    def dumps(self, problem: str) -> bytes:
        record = {"format": FORMAT, "problem": problem, "variant": self.variant.name, "tuning": self.tuning}
        return json.dumps(record).encode()

    @staticmethod
    def loads(stored: bytes, verdicts: Sequence[Verdict]) -> Choice | None:
        """Return the stored choice, or None if it is damaged or names something that is no longer offered."""
        try:
            record = json.loads(stored)
            wanted = record["format"], record["variant"], record["tuning"]
        except (ValueError, KeyError, TypeError):
            return None
        return next((each for each in choices(verdicts) if (FORMAT, each.variant.name, each.tuning) == wanted), None)


def choices(verdicts: Sequence[Verdict]) -> list[Choice]:
    """List every way to run the suitable variants, the default first."""
    suitable = [verdict.variant for verdict in verdicts if verdict.rejection is None]
    return [Choice(variant, tuning) for variant in suitable for tuning in variant.tunings()]
