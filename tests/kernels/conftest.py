import pytest

from dpprims.selector import Capability
from tests.kernels.micro_kernels import OF_AVX2, OF_AVX512, emulated

CPUS = [
    pytest.param((Capability.AVX2 | Capability.FAST_VPMADDWD, 8), id="avx2"),
    pytest.param((OF_AVX2, 8), id="avx_vnni"),
    pytest.param((OF_AVX2 | OF_AVX512, 16), id="avx512_vnni", marks=pytest.mark.exhaustive),
]


@pytest.fixture(params=CPUS)
def cpu(request, monkeypatch):
    return emulated(monkeypatch, *request.param)
