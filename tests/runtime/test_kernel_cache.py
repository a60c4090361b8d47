import dpnp
import pytest

import dpprims as dp
from dpprims.kernels.language.arguments import Arguments
from tests.support import python

RELU = """
    import sys, dpnp, dpprims as dp
    assert dp.activation(dpnp.asarray([-1, 2], dtype="float32"), "relu").asnumpy().tolist() == [0, 2]
    print("dpprims.runtime.workers" in sys.modules)
"""
DAMAGES = (lambda good: good[: len(good) // 2], lambda good: good[:200] + bytes([good[200] ^ 1]) + good[201:])


def compiles(folder):
    done = python(RELU, DPPRIMS_CACHE_DIR=folder, DPPRIMS_VERBOSE=1)
    assert "selected cpu_vector for activation" in done.stderr
    assert ("compiled" in done.stderr) == (done.stdout == "True\n")
    return "compiled" in done.stderr


def test_a_second_process_compiles_nothing_unless_the_file_is_damaged(tmp_path):
    assert compiles(tmp_path)
    assert not compiles(tmp_path)
    for damage in DAMAGES:
        for file in (tmp_path / "kernels").iterdir():
            file.write_bytes(damage(file.read_bytes()))
        assert compiles(tmp_path)
    assert not compiles(tmp_path)


def test_machine_code_is_kept_for_each_setting_of_the_driver_and_built_again_if_damaged(tmp_path):
    python(RELU, DPPRIMS_CACHE_DIR=tmp_path)
    (file,) = (tmp_path / "machine-code").iterdir()
    written = file.stat().st_mtime_ns
    python(RELU, DPPRIMS_CACHE_DIR=tmp_path)
    assert file.stat().st_mtime_ns == written
    for damage in DAMAGES:
        file.write_bytes(damaged := damage(file.read_bytes()))
        python(RELU, DPPRIMS_CACHE_DIR=tmp_path)
        assert file.read_bytes() != damaged
    python(RELU, DPPRIMS_CACHE_DIR=tmp_path, CL_CONFIG_CPU_TARGET_ARCH="core-avx2")
    assert len(list(file.parent.iterdir())) == 2


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    assert compiles(tmp_path / "file" / "cache")


WEIGHTS, FEATURE = dpnp.ones((100, 40, 3, 3), dtype="float32"), dpnp.ones(40, dtype="float32")
CALLS = {
    "activation": lambda x, y, n: (x, "leaky_relu", n / 100),
    "scale": lambda x, y, n: (x, FEATURE, FEATURE),
    "scale_grad_weights": lambda x, y, n: (x, x, FEATURE, FEATURE.copy()),
    "batch_norm_train": lambda x, y, n: (x, FEATURE, FEATURE),
    "batch_norm_grad": lambda x, y, n: (x, x, FEATURE, FEATURE),
    "fully_connected": lambda x, y, n: (x, WEIGHTS),
    "fully_connected_grad_input": lambda x, y, n: (y, WEIGHTS),
    "fully_connected_grad_weights": lambda x, y, n: (y, x, WEIGHTS, y[0].copy()),
    "softmax_loss": lambda x, y, n: (y, dpnp.empty(n, dtype="int64")),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_200_batch_sizes_need_at_most_10_kernels(name, axes):
    keys = set()
    for batch in range(1, 201):
        x = dpnp.empty([(batch, 40, 3, 3)[axis] for axis in axes], dtype="float32").transpose(
            [axes.index(a) for a in range(4)]
        )
        options = {"optimizer": dp.SGD(batch / 1000, 0.9)} if name.endswith("weights") else {}
        plan = dp.explain(name, *CALLS[name](x, dpnp.empty((batch, 100), dtype="float32"), batch), **options).plan
        keys |= {Arguments(launch).key for launch in plan.launches}
    assert 1 <= len(keys) <= 10
