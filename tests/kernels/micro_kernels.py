"""Runs the micro-kernels of any CPU on this one."""

import dataclasses

from dpprims.kernels.language import micro_kernel
from dpprims.runtime.streams import stream_on
from dpprims.selector import Capability, Constants

OF_AVX2 = Capability.AVX2 | Capability.FAST_VPMADDWD | Capability.AVX_VNNI
OF_AVX512 = Capability.AVX512 | Capability.AVX512_VNNI | Capability.AVX512_BF16
CPUS = {  # the instruction sets and the lanes of each
    "avx2": (Capability.AVX2 | Capability.FAST_VPMADDWD, 8),
    "avx_vnni": (OF_AVX2, 8),
    "avx512_vnni": (OF_AVX2 | OF_AVX512, 16),
}


def emulated(patch, sets, lanes):
    """A CPU with these instruction sets. Those that this one lacks are replaced with ordinary arithmetic."""
    real = stream_on(None).device
    for kind, instructions in micro_kernel.INSTRUCTIONS.items():
        kept = [
            each if each.requires in real.capabilities and each.lanes <= real.lanes else each._replace(mnemonic="")
            for each in instructions
        ]
        patch.setitem(micro_kernel.INSTRUCTIONS, kind, kept)
    capabilities = real.capabilities & ~(OF_AVX2 | OF_AVX512) | sets
    return dataclasses.replace(real, capabilities=capabilities, lanes=lanes, passes_check=lambda _: True)


def micro_kernels_of(plan):
    constants = [vars(launch.arguments[0]) for launch in plan.launches if isinstance(launch.arguments[0], Constants)]
    return {each[name].micro_kernel for each in constants for name in ("tile", "register_tile") if name in each}


def depths_per_word(plan):
    return {each.depth_per_word for each in micro_kernels_of(plan)}
