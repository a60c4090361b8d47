import pytest

from tests.kernels.micro_kernels import CPUS, emulated


@pytest.fixture(params=["avx2", "avx_vnni", pytest.param("avx512_vnni", marks=pytest.mark.exhaustive)])
def cpu(request, monkeypatch):
    return emulated(monkeypatch, *CPUS[request.param])
