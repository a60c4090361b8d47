"""What can be shown without an Intel GPU: the right variants are chosen for one, and Intel's compiler builds them."""

import subprocess

import dpnp
import pytest

import dpprims as dp
from dpprims.kernels.language.arguments import Arguments
from dpprims.primitives.apply import Explained
from dpprims.primitives.modes import changed_mode
from dpprims.runtime import stream
from dpprims.selector.tuning import Choice
from dpprims.selector.variant import select
from tests.recorded_devices import ARC, IRIS_XE

CALLS = {
    "activation": ("gpu_vector", lambda x, v: dp.activation(x, "gelu")),
    "activation_grad": ("gpu_vector", lambda x, v: dp.activation_grad(x, x, "leaky_relu", v)),
    "batch_norm_train": ("gpu_group", lambda x, v: dp.batch_norm_train(x, v, v, activation="relu")),
    "batch_norm_grad": ("gpu_group", lambda x, v: dp.batch_norm_grad(x, x, v, v, v, v, activation="relu")),
    "scale_grad_weights": ("gpu_group", lambda x, v: dp.scale_grad_weights(x, x, v, optimizer=dp.SGD(0.1, 0.9))),
    "softmax_loss": ("gpu_group", lambda x, v: dp.softmax_loss(x[:, :, 0, 0], dpnp.zeros(8, dtype="int64"))),
    "fully_connected": ("gpu_group", lambda x, v: dp.fully_connected(x, x, activation=lambda x: x * 0.1 + 1)),
}


def plan_for(device, name, dtype):
    x, v = dpnp.empty((8, 64, 7, 7), dtype=dtype), dpnp.empty(64, dtype="float32")
    with pytest.raises(Explained) as stopped, changed_mode(lambda _: {"explaining": True}):
        CALLS[name][1](x, v)
    prepared = stopped.value.prepared
    variant = select([verdict.variant for verdict in prepared.verdicts], prepared.call.params, device)
    return prepared.call.plan(Choice(variant, {}), device)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("device", [ARC, IRIS_XE])
def test_a_gpu_gets_gpu_variants(name, device):
    assert {launch.variant for launch in plan_for(device, name, "float32").launches} == {CALLS[name][0]}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(("device", "target", "dtype"), [(ARC, "dg2", "float32"), (IRIS_XE, "tgllp", "float16")])
def test_intels_gpu_compiler_builds_them(name, device, target, dtype, require_tool, tmp_path):
    require_tool("ocloc")
    require_tool("spirv-val")
    for launch in plan_for(device, name, dtype).launches:
        (tmp_path / "k.spv").write_bytes(stream.spirv_for(Arguments(launch).signature))
        command = ["ocloc", "compile", "-file", "k.spv", "-spirv_input", "-device", target]
        said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
        assert "Build succeeded" in said
        assert "spilled" not in said
