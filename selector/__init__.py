"""Descriptions of problems and devices, and the choice among variants. Plain data: no device, no compiler."""

from dpprims.selector.device import Capability, Device
from dpprims.selector.dispatch import ceil_div, core_each, group_each, item_each, round_up
from dpprims.selector.dtype import DType
from dpprims.selector.key import ALL_TYPES, EVERYTHING, FLOATS_ON_CPU, FOR_GPU, ON_CPU, ParamsKey
from dpprims.selector.loop import Loop, Product
from dpprims.selector.params import Feature, Params
from dpprims.selector.plan import Constants, Dispatch, Launch, LocalMemory, Plan
from dpprims.selector.program import Operands, Program
from dpprims.selector.tensor import Number, Shape, Tensor
from dpprims.selector.variant import BEST, FAIR, FALLBACK, GOOD, ON_REQUEST, NoKernelError, Planner, Variant
from dpprims.selector.work import Work

__all__ = [
    "ALL_TYPES",
    "BEST",
    "EVERYTHING",
    "FAIR",
    "FALLBACK",
    "FLOATS_ON_CPU",
    "FOR_GPU",
    "GOOD",
    "ON_CPU",
    "ON_REQUEST",
    "Capability",
    "Constants",
    "DType",
    "Device",
    "Dispatch",
    "Feature",
    "Launch",
    "LocalMemory",
    "Loop",
    "NoKernelError",
    "Number",
    "Operands",
    "Params",
    "ParamsKey",
    "Plan",
    "Planner",
    "Product",
    "Program",
    "Shape",
    "Tensor",
    "Variant",
    "Work",
    "ceil_div",
    "core_each",
    "group_each",
    "item_each",
    "round_up",
]
