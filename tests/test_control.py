import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import dpnp
import numpy as np
import pytest

import dpprims as dp
from dpprims.core.prepared import prepare
from dpprims.core.primitive import PRIMITIVES
from dpprims.kernels.elementwise import cpu_vector
from dpprims.selector import BEST, Loop, Params
from tests.support import assert_close, device, python, random


@pytest.mark.parametrize("name", PRIMITIVES)
def test_every_primitive_has_a_reference(name):
    assert "ref" in dp.variants(name)


def test_explain_runs_nothing_and_gives_each_variants_fate():
    x, weights, optimizer = device(random(50, 3, 4, 5), "byxf"), dpnp.ones((70, 60), dtype="float32"), dp.SGD(1, 0.9)
    with dp.profile() as profile:
        explanation = dp.explain(
            dp.fully_connected_grad_weights, device(random(50, 70)), x, weights, optimizer=optimizer
        )
    assert (explanation.chosen, profile.records, optimizer.state(weights)) == ("cpu_tile", [], {})
    assert (weights.asnumpy() == 1).all()
    for text in (
        "* cpu_tile",
        "cpu_dot needs the second matrix",
        "ref suitable at priority 100",
        "reorders a",
    ):
        assert text in re.sub(" +", " ", str(explanation))


def test_forcing_is_for_one_thread_and_overrides_cached_plans():
    x = device(random(4, 5))

    def kernel():
        with dp.profile() as profile:
            dp.activation(x, "relu")
        return profile.records[0].kernel

    assert kernel() == "cpu_vector"
    with dp.force_kernel("activation", "ref"), ThreadPoolExecutor(1) as pool:
        with dp.force_kernel("activation", "gpu_vector"):
            assert kernel() == dp.explain("activation", x, "relu").chosen == "gpu_vector"
        assert (kernel(), pool.submit(kernel).result()) == ("ref", "cpu_vector")
    assert kernel() == "cpu_vector"


def test_forcing_what_cannot_be():
    with pytest.raises(ValueError, match="has no variant 'fast'"):
        dp.force_kernel("activation", "fast")
    with pytest.raises(ValueError, match="there is no primitive 'relu'"):
        dp.force_kernel("relu", "ref")
    with dp.force_kernel("activation", "cpu_vector"), pytest.raises(dp.NoKernelError, match="does not take float64"):
        dp.activation(device(np.ones(3)), "relu")


def test_a_profile_prints_a_table():
    with dp.profile() as profile:
        dp.activation(device(random(9)), "relu")
    (record,) = profile.records
    assert (record.primitive, record.seconds > 0) == ("activation", True)
    assert str(profile).splitlines()[1].split()[:3] == ["activation", "cpu_vector", "1"]


def test_autotune_changes_the_users_arrays_once_and_is_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("DPPRIMS_CACHE_DIR", str(tmp_path))
    x, scale, optimizer = random(11, 6, 13), device(np.zeros(6, "float32"), "reversed"), dp.SGD(1, 0.9)
    with dp.autotune():
        dp.scale_grad_weights(device(x), device(x), scale, optimizer=optimizer)
    assert_close(scale, -(x.astype("d") ** 2).sum((0, 2)))
    assert_close(optimizer.state(scale)["momentum"], -scale.asnumpy())
    (file,) = (tmp_path / "tuning").iterdir()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"variant": "gpu_group", "tuning": {}}))
    done = python("""
        import dpnp, dpprims as dp
        x, scale = dpnp.ones((11, 6, 13), dtype="float32"), dpnp.ones(6, dtype="float32")[::-1]
        print(dp.explain("scale_grad_weights", x, x, scale, optimizer=dp.SGD(1, 0.9)).chosen)
    """)
    assert done.stdout == "gpu_group\n"


def test_autotune_rejects_a_variant_that_is_wrong(tmp_path, monkeypatch):
    def negated(params, planner):
        ((target, value),) = params.work.stores
        cpu_vector.plan(Params("", Loop(params.work.shape, ((target, -value),))), planner)

    monkeypatch.setenv("DPPRIMS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(PRIMITIVES["activation"], "variants", list(PRIMITIVES["activation"].variants))
    dp.register_variant(
        "activation", replace(cpu_vector.VARIANT, name="wrong", plan=negated, priority=BEST, tunables={})
    )
    x = random(1237)
    assert dp.explain("activation", device(x), "abs").chosen == "wrong"
    with dp.autotune():
        assert_close(dp.activation(device(x), "abs"), abs(x))
    prepare.cache_clear()
