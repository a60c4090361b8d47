"""Which variant runs a call: the forced one, the one that was tuned, or the first by priority."""

import functools
from collections.abc import Sequence
from typing import Any

from dpprims.runtime import disk
from dpprims.selector import Device, NoKernelError, Params, Variant
from dpprims.selector.tuning import Choice, problem_name
from dpprims.selector.variant import best_of, rank

_tuned: dict[str, bytes] = {}  # tuning records by problem, kept here too in case the disk is read-only


class Selection:
    changes = 0  # incremented whenever a choice may have changed, which invalidates compiled graphs

    def __init__(self, variants: Sequence[Variant], params: Params[Any], device: Device, forced: str | None) -> None:
        self.params, self.device, self.forced = params, device, forced
        self.verdicts = rank(variants, params, device)
        self.problem = problem_name(params, device)
        self._record = disk.path_of("tuning", self.problem).with_suffix(".json")

    @functools.cached_property
    def tuned(self) -> Choice | None:
        return Choice.loads(_tuned.get(self.problem) or disk.read(self._record), self.verdicts)

    def remember(self, choice: Choice) -> None:
        _tuned[self.problem] = choice.dumps(self.problem)
        disk.write(self._record, _tuned[self.problem])

    @property
    def choice(self) -> Choice:
        if self.forced is None:
            return self.tuned or Choice(best_of(self.verdicts, self.params, self.device), {})
        verdict = next(verdict for verdict in self.verdicts if verdict.variant.name == self.forced)
        if verdict.rejection:
            raise NoKernelError(f"{self.params} cannot run on {self.forced}, which {verdict.rejection}")
        return Choice(verdict.variant, {})
