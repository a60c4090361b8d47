"""Descriptions of devices that the test machine does not have, from their makers' published figures for them."""

from dpprims.selector import Capability, Device

GPU = Capability.SUB_GROUPS | Capability.LOCAL_MEMORY
ARC = Device("Intel Arc A770", GPU, 512, 1024, (8, 16, 32), 64 << 10, 1, 16 << 20)
IRIS_XE = Device("Intel Iris Xe", GPU, 96, 512, (8, 16, 32), 64 << 10, 1, 1 << 20)
MAX = Device("Intel Data Center GPU Max 1100", GPU | Capability.FLOAT64, 448, 1024, (16, 32), 128 << 10, 1, 108 << 20)

AVX2 = GPU | Capability.CPU | Capability.FLOAT64 | Capability.AVX2
AVX512 = AVX2 | Capability.AVX512
RYZEN_8 = Device("AMD Ryzen 7 5800X", AVX2, 8, 8192, (4, 8, 16, 32, 64), 32 << 10, 8, 512 << 10)
XEON_32 = Device("Intel Xeon Gold 6430", AVX512, 32, 8192, (4, 8, 16, 32, 64), 32 << 10, 16, 2 << 20)
EPYC_96 = Device("AMD EPYC 9654", AVX512, 96, 8192, (4, 8, 16, 32, 64), 32 << 10, 16, 1 << 20)
