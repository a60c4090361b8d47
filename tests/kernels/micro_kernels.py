"""Runs the micro-kernels of any CPU on this one."""

import dataclasses

from dpprims.kernels.language import micro_kernel
from dpprims.runtime.streams import stream_on
from dpprims.selector import Capability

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


def depths_per_word(plan):
    """Those of the launches that multiply, which have both a tile and an epilogue."""
    constants = [vars(launch.arguments[0]) for launch in plan.launches]
    tiles = [each.get("tile") or each.get("register_tile") for each in constants if "epilogue" in each]
    return {tile.micro_kernel.depth_per_word for tile in tiles if tile}
