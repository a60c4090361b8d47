"""The description of a multiply-accumulate instruction, on which every tiled product is built.

Its operands are 32-bit *words*. A word holds one, two or four neighbours along the depth, the first in its lowest bits,
so one register tile and one layout of panels serve every type.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from dpprims.kernels.language.functions import builder
from dpprims.kernels.language.integers import Integers
from dpprims.kernels.language.llvm import ir
from dpprims.kernels.language.values import I32, Value, constant, shuffle, to_stored, vector_type
from dpprims.kernels.language.views import Index, View, load, reinterpreted
from dpprims.selector import Capability, Device, DType
from dpprims.selector.dtype import Kind
from dpprims.selector.expression import fma

Sums = tuple[Value, ...]  # the accumulators of a tile, in row-major order
MAX_LANES = 16  # SPIR-V has no longer vectors


@dataclass(frozen=True)
class MicroKernel:
    """Each lane multiplies the members of a word of A by those of a word of B, and adds them to its accumulator.

    If `b_type` is the narrower, B's words are stored in that type and are widened as they are loaded.
    """

    a_type: DType
    b_type: DType
    accumulator: DType
    mnemonic: str = ""  # the x86 instruction; without one, ordinary arithmetic does the same on any device

    @property
    def depth_per_word(self) -> int:
        return 32 // self.a_type.bits

    @property
    def has_words(self) -> bool:
        """Whether a word holds several elements."""
        return self.depth_per_word > 1

    @property
    def adds_separately(self) -> bool:
        return self.mnemonic == "vpmaddwd"

    @property
    def b_word(self) -> DType:
        """The type that one word of B is stored as."""
        if not self.has_words:
            return self.b_type
        return DType.INT32 if self.b_type.bits == self.a_type.bits else DType.INT16

    def zeros(self, lanes: int, count: int) -> Sums:
        return (constant(0, self.accumulator, lanes),) * count

    def word_of_b(self, members: Sequence[Value]) -> Value:
        """Round `depth_per_word` vectors to `b_type`, and join them lane by lane into words."""
        widened = (builder().zext(to_stored(each, self.b_type), vector_type(I32, each.lanes)) for each in members)
        return functools.reduce(operator.or_, (Value(each) << n * self.b_type.bits for n, each in enumerate(widened)))

    def load_a(self, row: View, k: int) -> Value:
        """Load the word that starts at element `k` of `row`."""
        view, index = (reinterpreted(row, (k,), DType.INT32), ()) if self.has_words else (row, (k,))
        return load(view, index, ordered=True)  # type: ignore[no-any-return]

    def load_b(self, panel: View, index: Index, lanes: int, count: int | None) -> Value:
        if self.b_word is not DType.INT16:
            return load(panel, index, lanes, count, ordered=True)  # type: ignore[no-any-return]
        members, step = reinterpreted(panel, index, self.b_type), min(2 * lanes, MAX_LANES)
        parts = [as_int16_pairs(load(members, (n,), step, ordered=True)) for n in range(0, 2 * lanes, step)]
        return parts[0] if len(parts) == 1 else shuffle(parts[0], parts[1], range(lanes))

    def multiply_add(self, a: Value, b: Value, accumulator: Value) -> Value:
        if self.mnemonic:
            return self._by_instruction(a.splat(accumulator.lanes), b, accumulator)
        b_type = self.b_type if self.b_word is not DType.INT16 else DType.INT16
        # vdpbf16ps adds the later member first.
        for x, y in reversed(list(zip(_members(a, self.a_type), _members(b, b_type), strict=True))):
            accumulator = fma(x, y, accumulator) if accumulator.is_float else accumulator + x * y
        return accumulator

    def _by_instruction(self, a: Value, b: Value, accumulator: Value) -> Value:
        """Use inline assembly: LLVM's intrinsics take vectors too long for SPIR-V, and change between its versions.

        It is marked as having side effects, which keeps it in order with the loads, so that no register spills.
        """
        # Only AVX-512 can name the upper 16 registers.
        kind, spare = ("v", "zmm31") if accumulator.lanes == MAX_LANES else ("x", "ymm15")
        text, constraints = f"{self.mnemonic} $2, $1, $0", f"={kind},{kind},{kind},0"
        if self.adds_separately:
            text, constraints = (
                f"{self.mnemonic} $2, $1, %{spare}; vpaddd %{spare}, $0, $0",
                f"{constraints},~{{{spare}}}",
            )
        operands = [a.ir, b.ir, accumulator.ir]
        signature = ir.FunctionType(accumulator.ir.type, [each.type for each in operands])
        return Value(builder().asm(signature, text, constraints, operands, side_effect=True))


def as_int16_pairs(values: Value) -> Value:
    """Wrap integers to int16, and join each two neighbouring lanes into a word."""
    return Integers.of(values, DType.INT16).words


def _members(word: Value, dtype: DType) -> list[Value]:
    if dtype.bits == 32:
        return [word]
    at_top = [word << 32 - end for end in range(dtype.bits, 33, dtype.bits)]
    if dtype.is_float:
        return [(each & -0x10000).bits_as(DType.FLOAT32) for each in at_top]
    return [Value.apply("ashr" if dtype.kind is Kind.SIGNED else "lshr", each, 32 - dtype.bits) for each in at_top]


FLOAT32_FMA = MicroKernel(DType.FLOAT32, DType.FLOAT32, DType.FLOAT32)
INT32_MULTIPLY_ADD = MicroKernel(DType.INT32, DType.INT32, DType.INT32)
# No sum saturates. That rules out vpmaddubsw, so a CPU without VNNI multiplies bytes as pairs of int16.
BYTE_QUADS = MicroKernel(DType.UINT8, DType.INT8, DType.INT32)
INT16_PAIRS = MicroKernel(DType.INT16, DType.INT16, DType.INT32)
BFLOAT16_PAIRS = MicroKernel(DType.BFLOAT16, DType.BFLOAT16, DType.FLOAT32)


class Instruction(NamedTuple):
    mnemonic: str
    requires: Capability
    lanes: int


# The instructions that run each micro-kernel, the fastest first.
INSTRUCTIONS = {
    BYTE_QUADS: [
        Instruction("vpdpbusd", Capability.AVX512_VNNI, 16),
        Instruction("{vex} vpdpbusd", Capability.AVX_VNNI, 8),
    ],
    INT16_PAIRS: [
        Instruction("vpdpwssd", Capability.AVX512_VNNI, 16),
        Instruction("{vex} vpdpwssd", Capability.AVX_VNNI, 8),
        Instruction("vpmaddwd", Capability.AVX512, 16),
        Instruction("vpmaddwd", Capability.AVX2, 8),
    ],
    BFLOAT16_PAIRS: [Instruction("vdpbf16ps", Capability.AVX512_BF16, 16)],
}


def accelerated(micro_kernel: MicroKernel, device: Device) -> MicroKernel | None:
    """Return `micro_kernel` with the device's best instruction for it, or None if it has none that works."""
    for mnemonic, requires, lanes in INSTRUCTIONS[micro_kernel]:
        candidate = replace(micro_kernel, mnemonic=mnemonic)
        if requires in device.capabilities and lanes == device.lanes and device.passes_check(candidate):
            return candidate
    return None
