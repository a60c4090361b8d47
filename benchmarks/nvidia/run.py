"""Checks a bundle against PyTorch in float64, and times it beside PyTorch in float32 with TF32 off."""

import argparse
import functools
import json
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cupy
import numpy as np
import torch

from benchmarks.nvidia.cases import CASES, Case, Input

TOLERANCE = {"float32": 1e-5, "float16": 2e-3}  # in relative norm
ON_A_KINK = 1e-3  # for the gradients of ReLU, where an input within rounding of 0 may fall on either side
REPEATS = 10


@functools.cache
def _kernel(path: Path) -> Any:
    return cupy.RawModule(path=str(path)).get_function("dpprims_kernel")


def _made_up(given: Input) -> torch.Tensor:
    order = given.order or range(len(given.shape))
    shape, options = [given.shape[axis] for axis in order], {"dtype": getattr(torch, given.dtype), "device": "cuda"}
    dense = torch.randint(given.below, shape, **options) if given.below else torch.randn(shape, **options)
    return dense.permute(np.argsort(order).tolist())


class Replay:
    def __init__(self, folder: Path, plan: dict[str, Any], inputs: list[torch.Tensor]) -> None:
        self._folder, self._plan, self._numbers = folder, plan, dict(plan["numbers"])
        sizes = dict(sorted(plan["memory"]))  # the largest, where a slot serves two plans
        # NaN, so that whatever is left unwritten shows.
        self._memory = {
            slot: torch.full((size,), 255, dtype=torch.uint8, device="cuda") for slot, size in sizes.items()
        }
        self._memory |= {slot: torch.zeros(size, dtype=torch.uint8, device="cuda") for slot, size in plan["zeros"]}
        self._memory |= {slot: each.clone() for slot, each in enumerate(inputs)}
        for launch in plan["once"]:
            self.bound(launch)()
        self.launches = list(map(self.bound, plan["launches"]))

    def bound(self, launch: dict[str, Any]) -> Callable[[], None]:
        table = np.array((launch["table"],), [("integers", "int64", (len(launch["table"]),))])
        arguments, local = [table], 0
        for kind, slot, dtype in launch["sources"]:
            if kind == "local":
                local = 4 * slot
            else:
                arguments.append(
                    np.uint64(self._memory[slot].data_ptr())
                    if kind == "memory"
                    else np.dtype(dtype).type(self._numbers[slot])
                )
        kernel, sizes = _kernel(self._folder / launch["kernel"]), ((launch["groups"],), (launch["items"],))
        return lambda: kernel(
            *sizes,
            tuple(arguments),
            shared_mem=local,
            stream=cupy.cuda.Stream.from_external(torch.cuda.current_stream()),
        )

    def __call__(self) -> None:
        for launch in self.launches:
            launch()

    def outputs(self) -> list[torch.Tensor]:
        return [
            self._memory[slot].view(getattr(torch, dtype)).as_strided(*view)
            for slot, dtype, *view in self._plan["outputs"]
        ]


def device_seconds(work: Callable[[], Any]) -> float:
    """From a CUDA graph, so that neither side's host code counts."""
    for _ in range(3):
        work()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for _ in range(REPEATS):
            work()
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / REPEATS)
    return statistics.median(times)


def is_right(case: Case, replay: Replay, inputs: list[torch.Tensor], place: str) -> bool:
    replay()
    expected = case.theirs(*(each.to(place, torch.float64 if each.is_floating_point() else None) for each in inputs))
    pairs = zip(replay.outputs(), [expected] if isinstance(expected, torch.Tensor) else expected, strict=True)
    errors = [float((got.to(exact) - exact.detach()).norm() / exact.detach().norm()) for got, exact in pairs]
    tolerance = TOLERANCE[case.inputs[-1].dtype]
    limits = [tolerance, *[ON_A_KINK if "ReLU" in case.row else tolerance] * (len(errors) - 1)]
    if not (right := all(error <= limit for error, limit in zip(errors, limits, strict=True))):
        print(f"{case.name}: WRONG, with relative errors {errors}")
    return right


def _their_seconds(case: Case, inputs: list[torch.Tensor]) -> float:
    """A convolution takes the better of the two layouts."""
    forms = [inputs]
    if case.name.startswith("convolution"):
        layouts = torch.contiguous_format, torch.channels_last
        forms = [[x.contiguous(memory_format=layout) if x.ndim == 4 else x for x in inputs] for layout in layouts]
    return min(device_seconds(functools.partial(case.theirs, *form)) for form in forms)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--check", action="store_true", help="time nothing, as for compute-sanitizer")
    parser.add_argument("--small", action="store_true", help="take only the cases that are not timed")
    parser.add_argument("--launches", action="store_true", help="also show each launch's time and registers")
    options = parser.parse_args()
    if options.check:  # or a stray access would land in the allocator's own pool, where no sanitizer sees it
        os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = not options.check
    torch.manual_seed(0)
    if not options.check:
        source, target = (torch.randn(1 << 26, device="cuda") for _ in range(2))
        bandwidth = 2 * source.nbytes / device_seconds(lambda: torch.add(source, 0, out=target))
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, copy {bandwidth / 1e12:.2f} TB/s")

    rows, variants, wrong = defaultdict(list), set(), 0
    for name, plan in json.loads((options.folder / "plans.json").read_text()).items():
        case = CASES[name]
        if options.small and case.row:
            continue
        inputs = list(map(_made_up, case.inputs))
        replay = Replay(options.folder, plan, inputs)
        wrong += not is_right(case, replay, inputs, "cpu" if options.small else "cuda")
        variants |= {f"{each['variant']} ({each['kernel'].partition('.')[0]})" for each in plan["launches"]}
        if options.check or not case.row:
            continue
        ours, theirs = device_seconds(replay), _their_seconds(case, inputs)
        moved = sum(each.nbytes for each in inputs + replay.outputs())
        rows[case.row].append(moved / bandwidth / ours if "bandwidth" in case.row else theirs / ours)
        print(f"{name:42}{1e6 * ours:8.0f} us, PyTorch {1e6 * theirs:6.0f} us  {rows[case.row][-1]:5.2f}", end="")
        for launch, run in zip(plan["launches"], replay.launches, strict=True) if options.launches else ():
            kernel = _kernel(options.folder / launch["kernel"])
            sizes = (
                f"{launch['groups']}x{launch['items']}, {kernel.num_regs} registers, {kernel.local_size_bytes} spilled"
            )
            print(f" [{1e6 * device_seconds(run):.0f} us {sizes}]", end="")
        print(flush=True)
    for row, ratios in rows.items():
        print(f"{row:42}geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")
    print(f"{wrong} wrong. Ran {', '.join(sorted(variants))}")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
