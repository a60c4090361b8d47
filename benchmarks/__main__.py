import argparse

import dpnp
import torch

from benchmarks import (
    bfloat16,
    changing_sizes,
    convolutions,
    generation,
    harness,
    language_model,
    layers,
    layouts,
    memory_bound,
    narrow_layers,
    networks,
    products,
    quantised,
    training,
)
from benchmarks.limits import Limits

GROUPS = (
    memory_bound,
    products,
    layouts,
    convolutions,
    layers,
    narrow_layers,
    networks,
    changing_sizes,
    quantised,
    generation,
    training,
    bfloat16,
    language_model,
)
SUITES = [suite for group in GROUPS for suite in group.SUITES]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time dpprims beside its peers.")
parser.add_argument("suites", nargs="*", help="words from the names of: " + "; ".join(suite.name for suite in SUITES))
parser.add_argument("--only", default="", help="run the cases whose names hold this text")
arguments = parser.parse_args()

device, limits = dpnp.empty(0).sycl_device, Limits()
torch.set_num_threads(device.max_compute_units)
print(f"{device.name}, {device.max_compute_units} threads, PyTorch {torch.__version__}")
print(f"FMA peak {limits.flops / 1e9:.0f} GFLOP/s, copy of 128 MB {limits.bandwidth(256 << 20) / 1e9:.1f} GB/s")
for suite in SUITES:
    if not arguments.suites or any(word in suite.name for word in arguments.suites):
        harness.run(suite, limits, arguments.only)
