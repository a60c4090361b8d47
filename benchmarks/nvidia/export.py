"""Plans each case for an H100, as dpprims would for any GPU, and writes its launches and kernels to a folder."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import dpnp
import optree
from tqdm import tqdm

import dpprims as dp
from benchmarks.nvidia.cases import CASES, Case, Input
from benchmarks.nvidia.ptx import to_ptx
from dpprims.graph.cache import GraphCache
from dpprims.graph.graph import Scalar, TracedArray
from dpprims.graph.planning import plan_steps
from dpprims.graph.tracer import Tracer
from dpprims.kernels.language.arguments import Arguments
from dpprims.selector import Capability, Device, Launch, Plan
from dpprims.selector.tensor import Slots

# A quarter of a multiprocessor has one scheduler, as one of Intel's vector engines does.
H100 = Device(
    "NVIDIA H100", Capability.SUB_GROUPS | Capability.LOCAL_MEMORY, 4 * 132, 1024, (32,), 48 << 10, 1, 50 << 20, 192
)


class Bundle:
    def __init__(self, folder: Path, device: Device = H100) -> None:
        self.folder, self._device, self._files = folder, device, dict[Any, str]()

    def launch(self, launch: Launch) -> dict[str, Any]:
        arguments, items = Arguments(launch), launch.dispatch.group_size
        if (key := (arguments.key, items)) not in self._files:
            self._files[key] = f"{launch.kernel.__name__}.{len(self._files)}.ptx"
            (self.folder / self._files[key]).write_text(to_ptx(arguments, items))
        described = {"variant": launch.variant, "groups": launch.dispatch.groups, "items": items}
        return described | {"kernel": self._files[key], "table": arguments.table or [0], "sources": arguments.sources}

    def case(self, case: Case) -> dict[str, Any]:
        tracer = Tracer("export")
        inputs = [_input(tracer, each) for each in case.inputs]
        with tracer.active():
            tracer.graph.outputs = optree.tree_leaves(case.ours(dp, *inputs))
        lowered = GraphCache(freeze=False, optimises=True).lowered(tracer)
        plans = [each.plan for each in plan_steps(lowered, self._device, case.forced)]
        reorders = [reorder for plan in plans for reorder in plan.reorders]
        once = [reorder.plan for reorder in reorders]
        fed = {scalar: x for feed in tracer.feeds for scalar, x in zip(feed.scalars, feed.read(), strict=True)}
        leaves = {slot: leaf for slot, leaf in lowered.leaves.items() if slot >= len(inputs)}
        tensors = [
            *lowered.slots.tensors,
            *(r.target for r in reorders),
            *(t for plan in plans + once for t in plan.scratch),
        ]
        return {
            "once": self._launches(once),
            "launches": self._launches(plans),
            "memory": [(tensor.slot, tensor.nbytes) for tensor in tensors],
            "zeros": [(slot, leaf.tensor.nbytes) for slot, leaf in leaves.items() if isinstance(leaf, TracedArray)],
            "numbers": [
                (s, fed[x] if isinstance(x, Scalar) else x) for s, x in leaves.items() if not isinstance(x, TracedArray)
            ],
            "outputs": [(t.slot, t.dtype, t.shape, t.strides, t.start) for t in lowered.outputs],
        }

    def _launches(self, plans: list[Plan]) -> list[Any]:
        return [self.launch(launch) for plan in plans for launch in plan.launches]


def _input(tracer: Tracer, given: Input) -> TracedArray:
    if len(given.shape) == 1 and given.shape[0] < 1 << 16:  # an optimizer needs a real array to hang its state on
        return tracer.argument(dpnp.empty(given.shape, dtype=given.dtype))
    return tracer.input(replace(Slots(0).new(given.shape, given.dtype, given.order), packed=given.packed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("words", nargs="*", default=[""], help="take only the cases whose names hold one of these")
    parser.add_argument("--registers", type=int, default=H100.item_registers, help="128 gives the tiles of Intel GPUs")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    bundle, chosen = (
        Bundle(options.folder, replace(H100, item_registers=options.registers)),
        [name for name in CASES if any(word in name for word in options.words)],
    )
    (options.folder / "plans.json").write_text(
        json.dumps({name: bundle.case(CASES[name]) for name in tqdm(chosen, disable=None)})
    )
