"""The dot-product instructions: which a CPU is said to have, their check, and the machine code for CPUs not here."""

import dataclasses
import re
import subprocess

import pytest

from dpprims.kernels.language import micro_kernel
from dpprims.kernels.language.arguments import Arguments
from dpprims.kernels.language.micro_kernel import INSTRUCTIONS, INT16_PAIRS, Instruction, accelerated
from dpprims.runtime.devices import instruction_sets
from dpprims.runtime.kernel_cache import spirv_of
from dpprims.runtime.known_answer import gives_known_answer
from dpprims.runtime.streams import stream_on
from dpprims.selector import Capability, DType
from dpprims.selector.expression import SUM
from tests.kernels.micro_kernels import OF_AVX2, OF_AVX512
from tests.kernels.problems import Buffers, Forward, Matmul
from tests.recorded_devices import AVX2, RYZEN_8
from tests.support import python

ZEN_5 = "avx2 vaes avx_vnni avx512bw avx512_vnni avx512_bf16"


@pytest.mark.parametrize(
    ("flags", "lanes", "expected"),
    [
        ("sse2", 4, Capability.NONE),
        ("avx2", 8, Capability.AVX2),
        ("avx2 vaes avx_vnni", 8, OF_AVX2),
        ("avx2 avx512bw", 16, Capability.AVX2 | Capability.AVX512),
        (ZEN_5, 16, OF_AVX2 | OF_AVX512),
        (ZEN_5, 8, OF_AVX2),  # the driver is held to AVX2
        (f"{ZEN_5} amx_bf16", 16, OF_AVX2 | OF_AVX512 & ~Capability.AVX512_BF16),
    ],
)
def test_instruction_sets_follow_the_flags(flags, lanes, expected):
    assert instruction_sets(flags.split(), lanes) == expected


@pytest.mark.parametrize("kind", INSTRUCTIONS, ids=lambda kind: kind.a_type)
def test_the_plain_lowering_and_every_instruction_here_give_the_known_answer(kind):
    stream = stream_on(None)
    usable = [each for each in INSTRUCTIONS[kind] if each.requires in stream.device.capabilities]
    for mnemonic in ["", *(each.mnemonic for each in usable if each.lanes == stream.device.lanes)]:
        assert gives_known_answer(dataclasses.replace(kind, mnemonic=mnemonic), stream)


def test_an_instruction_that_gives_a_wrong_answer_is_not_used(monkeypatch):
    device = stream_on(None).device
    best = accelerated(INT16_PAIRS, device)
    wrong = Instruction("vpaddd", Capability.CPU, device.lanes)
    monkeypatch.setitem(micro_kernel.INSTRUCTIONS, INT16_PAIRS, [wrong, *INSTRUCTIONS[INT16_PAIRS]])
    with pytest.warns(RuntimeWarning, match="vpaddd gave a wrong result"):
        assert accelerated(INT16_PAIRS, device) == best


def innermost_loops(listing):
    """The instructions of each loop that has no branch inside it."""
    lines = {int(at, 16): text for at, text in re.findall(r"^ *(\w+):\t(.*)$", listing, re.M)}
    jumps = [(int(found[1], 16), at) for at, text in lines.items() if (found := re.match(r"j\w+ +(\w+) <", text))]
    bodies = ([text for at, text in lines.items() if first <= at <= last] for first, last in jumps)
    return [body for body in bodies if sum(text.startswith("j") for text in body) == 1]


BYTES, FLOATS = ("uint8", "int8"), ("float32", "float32")
PRODUCT, FEW_ROWS = Matmul(96, 128, 512, packed=True), Matmul(48, 128, 512, packed=True)
LAYER = Forward(64, 64, size=(56, 56), packed=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("target", "sets", "problem", "name", "dtypes", "mnemonic"),
    [
        ("core-avx2", Capability.NONE, PRODUCT, "cpu_tile", BYTES, "vpmaddwd"),
        ("core-avx2", OF_AVX2, PRODUCT, "cpu_tile", BYTES, "{vex} vpdpbusd"),
        ("core-avx2", OF_AVX2, PRODUCT, "cpu_tile", FLOATS, "{vex} vpdpwssd"),
        ("skx", Capability.AVX512, FEW_ROWS, "cpu_tile", BYTES, "vpmaddwd"),
        ("skx", OF_AVX512, PRODUCT, "cpu_tile", BYTES, "vpdpbusd"),
        ("skx", OF_AVX512, PRODUCT, "cpu_tile", FLOATS, "vdpbf16ps"),
        ("skx", OF_AVX512, LAYER, "cpu_winograd_4x4", BYTES, "vpdpwssd"),
        ("skx", OF_AVX512, LAYER, "cpu_winograd_4x4", FLOATS, "vpdpwssd"),
    ],
)
def test_the_inner_loop_has_the_instruction_and_no_spill(
    target, sets, problem, name, dtypes, mnemonic, tmp_path, require_tool
):
    require_tool("objdump")
    lanes, register = (16, "%zmm") if target == "skx" else (8, "%ymm")
    device, buffers = dataclasses.replace(RYZEN_8, capabilities=AVX2 | sets, lanes=lanes, compute_units=2), Buffers()
    work = problem.work(problem.factors(buffers, dtypes), [(buffers.empty(problem.shape, order=problem.order), SUM)])
    launch = buffers.plan(problem.variant(name), work, device, DType.BFLOAT16).launches[-1]
    ((_, spirv),) = spirv_of([dataclasses.replace(Arguments(launch).key, is_function=True)])
    (file := tmp_path / "kernel").write_bytes(spirv)
    python(
        f"""
        import pathlib
        from dpprims.runtime.streams import stream_on
        file = pathlib.Path({str(file)!r})
        container = stream_on("cpu")._loader._build_binary(file.read_bytes())
        file.write_bytes(container[container.rindex(b"\\x7fELF") :])
        """,
        CL_CONFIG_CPU_TARGET_ARCH=target,
    )
    listing = subprocess.run(["objdump", "-d", "--no-show-raw-insn", file], capture_output=True, text=True).stdout
    loops = [body for body in innermost_loops(listing) if any(text.startswith(mnemonic) for text in body)]
    assert loops
    for body in loops:
        assert sum(text.startswith(mnemonic) and register in text for text in body) % (24 if lanes == 16 else 12) == 0
        assert not [text for text in body if register in text and "(%rsp)" in text]
