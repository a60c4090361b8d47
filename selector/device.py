"""What the selector knows of a device. A description can be recorded, so plans can be made for an absent one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any

# Intel's GPUs have 128 registers. At the narrowest sub-group size, each holds one float for every work-item.
ITEM_REGISTERS = 128
SUB_GROUPS_PER_UNIT = 16  # A compute unit needs this many sub-groups in flight to hide memory latency.


class Capability(Flag):
    NONE = 0
    CPU = auto()  # x86 vectors, masks and cache hints
    SUB_GROUPS = auto()
    LOCAL_MEMORY = auto()
    FLOAT64 = auto()
    # Instruction sets, for the key of a variant that is written for one.
    AVX2 = auto()
    AVX512 = auto()  # with AVX512-BW
    AVX_VNNI = auto()
    AVX512_VNNI = auto()
    AVX512_BF16 = auto()
    FAST_VPMADDWD = auto()  # with its addition, it has the throughput of an FMA, as from AMD's Zen 3 on


def _trust(micro_kernel: object) -> bool:
    return True


@dataclass(frozen=True)
class Device:
    name: str
    capabilities: Capability
    compute_units: int
    max_work_group_size: int
    sub_group_sizes: tuple[int, ...]
    local_memory_bytes: int
    lanes: int  # float32 values in one vector register of a CPU
    cache_bytes: int  # on a CPU, the largest cache that a core has to itself
    item_registers: int = ITEM_REGISTERS  # floats that a GPU's work-item can hold without spilling
    withheld_units: int = 0  # cores that the driver reports besides, but that a quota or affinity mask withholds
    # Whether a micro-kernel's instruction gives a known answer. A CPU that is present runs it when first asked.
    passes_check: Callable[[Any], bool] = field(default=_trust, compare=False, repr=False)

    @property
    def prefers_wide_storage(self) -> bool:
        """Whether a model's float16 intermediates are best kept as float32, which saves converting them."""
        return Capability.CPU in self.capabilities

    @property
    def is_cpu(self) -> bool:
        return Capability.CPU in self.capabilities

    @property
    def busy_items(self) -> int:
        """The number of work-items that fills a GPU."""
        return self.compute_units * SUB_GROUPS_PER_UNIT * max(self.sub_group_sizes, default=1)

    @property
    def registers(self) -> int:
        """The number of a CPU's vector registers: 32 with AVX-512, and 16 with AVX2."""
        return 32 if self.lanes >= 16 else 16
