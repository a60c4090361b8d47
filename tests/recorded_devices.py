"""Descriptions of devices that the test machine does not have, from Intel's published figures for them."""

from dpprims.selector import Capability, Device

GPU = Capability.SUB_GROUPS | Capability.LOCAL_MEMORY
ARC = Device("Intel Arc A770", GPU, 512, 1024, (8, 16, 32), 64 << 10, 1, 16 << 20)
IRIS_XE = Device("Intel Iris Xe", GPU, 96, 512, (8, 16, 32), 64 << 10, 1, 1 << 20)
MAX = Device("Intel Data Center GPU Max 1100", GPU | Capability.FLOAT64, 448, 1024, (16, 32), 128 << 10, 1, 108 << 20)
