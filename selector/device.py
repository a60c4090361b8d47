"""What the selector knows of a device. A description can be recorded, so plans can be made for an absent one."""

from dataclasses import dataclass
from enum import Flag, auto


class Capability(Flag):
    NONE = 0
    CPU = auto()  # x86 vectors, masks and cache hints
    SUB_GROUPS = auto()
    LOCAL_MEMORY = auto()
    FLOAT64 = auto()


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
    item_registers: int = (
        128  # floats that a GPU's work-item holds; on Intel's, 128 registers at the narrowest sub-group
    )

    @property
    def is_cpu(self) -> bool:
        return Capability.CPU in self.capabilities

    @property
    def busy_items(self) -> int:
        """Work-items that fill a GPU and hide the latency of its memory: sixteen sub-groups to each unit."""
        return self.compute_units * 16 * max(self.sub_group_sizes, default=1)

    @property
    def registers(self) -> int:
        return 32 if self.lanes >= 16 else 16
