"""The GPU variants, as far as they can be tested without an Intel GPU.

The selector chooses them for a GPU's description, their plans give right results on the CPU device, and Intel's
offline compiler builds them without spilling registers.
"""

import dataclasses
import shutil
import subprocess
import sys
from pathlib import Path

import dpnp
import numpy as np
import onnx
import optree
import pytest
import torch
from huggingface_hub import hf_hub_download

import dpprims as dp
from benchmarks import training, translation
from benchmarks.architectures import IMAGE_MODELS
from benchmarks.nvidia.cases import CASES
from dpprims.core.primitive import PRIMITIVES
from dpprims.graph.planning import plan_steps
from dpprims.kernels.language.arguments import Arguments
from dpprims.kernels.version import COMPILER_PYTHON
from dpprims.runtime import kernel_cache
from dpprims.runtime.streams import stream_on
from dpprims.selector import LocalMemory
from tests.kernels.lowering import lowered_by
from tests.recorded_devices import ARC, IRIS_XE, MAX
from tests.support import described_as, device, random

# The cases that test irregular shapes, as opposed to those that fill a row of the benchmark's table.
IRREGULAR_CASES = [name for name, case in CASES.items() if not case.row and "40 features" not in name]


def resnet_50(dtype):
    if dtype == "float32":
        return dp.load_onnx(Path(onnx.__file__).parent / "backend/test/data/light/light_resnet50.onnx").prepare()
    model = IMAGE_MODELS["ResNet-50"]().eval()
    params = {name: each.astype(dtype) for name, each in translation.parameters_of(model).items()}
    return dp.compile(lambda x: translation.forward(model, params, x), freeze=True)(
        dpnp.empty((32, 3, 224, 224), dtype=dtype)
    )


def minilm(dtype):
    net = dp.load_onnx(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    net.prepare({port.name: (8, 128) for port in net.inputs})


def train(name, dtype):
    make, shape, (kind, options) = training.NETWORKS[name]
    model, labels = make(), dpnp.zeros(shape[0], dtype="int64")
    params = translation.parameters_of(model)
    if is_text := len(shape) == 2:
        params = optree.tree_map(lambda each: each.astype(dtype), params)
    step = dp.train_step(
        lambda p, x: dp.softmax_loss(translation.forward(model, p, x), labels), params, getattr(dp, kind)(**options)
    )
    step(dpnp.zeros(shape, dtype="int64" if is_text else dtype))


def decoder_layer(dtype):
    x, weights, tables, keys, values = (
        dpnp.empty(shape, dtype=dtype) for shape in [(4, 576), (960, 576), (4, 1, 32), *[(4, 3, 512, 64)] * 2]
    )

    def step(x, position):
        heads = dp.fully_connected(dp.rms_norm(x), weights).reshape(4, 15, 1, 64)
        dp.update_cache(keys, dp.rotary(heads[:, 9:12], tables, tables), position)
        dp.update_cache(values, heads[:, 12:], position)
        return dp.attention(heads[:, :9], keys, values, causal="end", key_length=position + 1)

    dp.compile(step)(x, dpnp.zeros(4, dtype="int32"))


WORKLOADS = {
    "a decoder's layer": decoder_layer,
    "ResNet-50": resnet_50,
    "MiniLM": minilm,
    "training ResNet-18": lambda dtype: train("ResNet-18, 16x3x128x128", dtype),
    "training an encoder": lambda dtype: train("4-layer encoder, 16x128 tokens", dtype),
}


def launches_on(gpu, lowered):
    plans = [each.plan for each in plan_steps(lowered, gpu, {})]
    return [
        launch for plan in plans for part in (plan, *(each.plan for each in plan.reorders)) for launch in part.launches
    ]


def assert_built_without_spills(launches, folder):
    for key, spirv in kernel_cache.spirv_of({Arguments(launch).key for launch in launches}):
        (folder / "k.spv").write_bytes(spirv)
        for target in ("tgllp", "dg2"):
            files = "-file", folder / "k.spv", "-out_dir", folder
            command = [shutil.which("ocloc"), "compile", *files, "-spirv_input", "-device", target]
            output = subprocess.run(command, capture_output=True, text=True, close_fds=False).stdout
            assert "Build succeeded" in output, key
            assert "spilled" not in output, key


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "dtype"), [(n, t) for n in WORKLOADS for t in ("float32", "float16")[: 1 if n == "MiniLM" else 2]]
)
def test_networks_get_gpu_variants_that_intels_compiler_builds(name, dtype, require_tool, tmp_path):
    require_tool("ocloc")
    lowered = lowered_by(lambda: WORKLOADS[name](dtype))
    for gpu in (IRIS_XE, MAX, ARC):
        launches = launches_on(gpu, lowered)
        for launch in launches:
            assert launch.variant.startswith("gpu_")
            assert ".cpu_" not in launch.kernel.__module__
            assert not launch.kernel.__module__.endswith(".ref")
            assert launch.dispatch.group_size <= gpu.max_work_group_size
            assert sum(x.nbytes for x in launch.arguments if isinstance(x, LocalMemory)) <= gpu.local_memory_bytes
    assert_built_without_spills(launches, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", IRREGULAR_CASES)
def test_a_gpus_plans_give_right_results_on_the_cpu(name, require_tool, tmp_path):
    require_tool("ocloc")
    case = CASES[name]
    hosts = [
        np.random.default_rng(0).integers(each.below, size=each.shape)
        if each.below
        else random(*each.shape, dtype=each.dtype, seed=seed)
        for seed, each in enumerate(case.inputs)
    ]
    expected = case.theirs(*(torch.tensor(host.astype("f8") if host.dtype.kind == "f" else host) for host in hosts))
    arrays = [device(host, "byxf" if each.order else None) for host, each in zip(hosts, case.inputs, strict=True)]
    function = dp.compile(lambda *arrays: case.ours(dp, *arrays))
    lowered = lowered_by(lambda: function(*arrays))
    gpu = dataclasses.replace(ARC, sub_group_sizes=stream_on(None).device.sub_group_sizes[:4])
    with described_as(lambda cpu: gpu), dp.profile() as profile:
        results = function(*arrays)
    assert all(record.kernel.startswith("gpu_") for record in profile.records)
    for got, exact in zip(optree.tree_leaves(results), optree.tree_leaves(expected), strict=True):
        error = np.linalg.norm(got.asnumpy() - exact.detach().numpy()) / exact.norm().item()
        assert error < (1e-3 if got.dtype == "float16" else 2e-6)
    assert_built_without_spills(launches_on(gpu, lowered), tmp_path)


def test_every_primitive_has_a_gpu_variant():
    assert [name for name in PRIMITIVES if not any(each.startswith("gpu_") for each in dp.variants(name))] == []


@pytest.mark.skipif(sys.version_info[:2] != COMPILER_PYTHON, reason="the tool makes PTX with the compiler's llvmlite")
def test_the_nvidia_tool_exports_a_plan(tmp_path):
    from benchmarks.nvidia.export import Bundle

    plan = Bundle(tmp_path).case(CASES["layer norm 65536x768"])
    (launch,) = plan["launches"]
    assert all(word in (tmp_path / launch["kernel"]).read_text() for word in ("ld.global.v4", "shfl.sync", "bar.sync"))


def test_a_split_batch_norm_takes_its_root_once_for_each_feature():
    x = dpnp.empty((64, 8, 56, 56), dtype="float32")
    with described_as(lambda _: ARC):
        explanation = dp.explain("batch_norm_train", x)
    assert explanation.chosen == "gpu_split"
    per_element = explanation.plan.launches[-1].arguments[0].program
    assert {"sqrt", "div"}.isdisjoint(each.op for each in per_element.instructions)
