"""The description of a multiply-accumulate instruction, on which every tiled product is built."""

from dataclasses import dataclass

from dpprims.kernels.language.values import Value, constant
from dpprims.selector import DType

Sums = tuple[Value, ...]  # the accumulators of a tile, in row-major order


@dataclass(frozen=True)
class MicroKernel:
    """Each lane of the instruction multiplies one 32-bit word of A by one of B, and adds that to its accumulator."""

    a_type: DType
    b_type: DType
    accumulator: DType
    depth_per_word: int  # the consecutive elements along K that one word packs, and one instruction sums
    instruction: str  # the operation of `Value` that takes (a, b, accumulator)

    def zeros(self, lanes: int, count: int) -> Sums:
        return (constant(0, self.accumulator, lanes),) * count

    def multiply_add(self, a: Value, b: Value, accumulator: Value) -> Value:
        return Value.apply(self.instruction, a, b, accumulator) if a.is_float else accumulator + a * b


FLOAT32_FMA = MicroKernel(DType.FLOAT32, DType.FLOAT32, DType.FLOAT32, depth_per_word=1, instruction="fma")
INT32_MULTIPLY_ADD = MicroKernel(DType.INT32, DType.INT32, DType.INT32, depth_per_word=1, instruction="")
