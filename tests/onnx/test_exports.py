"""Models as people export them, against ONNX Runtime."""

import re

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch import nn

from benchmarks.architectures import IMAGE_MODELS
from tests.onnx.models import assert_matches_onnx_runtime
from tests.support import random

pytestmark = pytest.mark.filterwarnings("ignore")
SMALL = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 64}


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, mask=None):
        return (self.model(x) if mask is None else self.model(x, attention_mask=mask))[0]


def export(model, example, free, folder, dynamo=False, opset=None):
    path, names = str(folder / "model.onnx"), list(example)
    axes = {"dynamic_shapes": [free] * len(names)} if dynamo else {"dynamic_axes": dict.fromkeys(names, free)}
    arguments = tuple(map(torch.tensor, example.values()))
    torch.onnx.export(model.eval(), arguments, path, input_names=names, dynamo=dynamo, opset_version=opset, **axes)
    return path


def tokens(batch, length):
    lengths = np.linspace(length, 2, batch)[:, None]
    ids = np.random.default_rng(0).integers(2, 100, (batch, length))
    return {"input_ids": ids, "attention_mask": (np.arange(length) < lengths).astype("int64")}


@pytest.mark.exhaustive
@pytest.mark.parametrize(("kind", "dynamo", "opset"), [("bert", True, None), ("roberta", False, 14)])
def test_text_encoders(kind, dynamo, opset, tmp_path):
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, vocab_size=100, **SMALL))
    path = export(FirstOutput(model), tokens(2, 9), {0: "batch", 1: "length"}, tmp_path, dynamo, opset)
    net = assert_matches_onnx_runtime(path, tokens(3, 17), tokens(2, 24))
    assert {"attention", "layer_norm"} <= {layer.primitive for layer in net.explain(tokens(3, 17)).layers}


def test_a_vision_transformer(tmp_path):
    model = transformers.ViTModel(transformers.ViTConfig(image_size=32, patch_size=8, **SMALL))
    path = export(FirstOutput(model), {"x": random(2, 3, 32, 32)}, {0: "batch"}, tmp_path, dynamo=True)
    assert_matches_onnx_runtime(path, {"x": random(3, 3, 32, 32)})


def test_free_image_sizes_at_an_old_opset(tmp_path):
    layers = nn.Conv2d(3, 16, 1), nn.PReLU(16), nn.Upsample(scale_factor=2), nn.ReflectionPad2d(1), nn.MaxPool2d(2)
    path = export(nn.Sequential(*layers), {"x": random(1, 3, 8, 8)}, {2: "height", 3: "width"}, tmp_path, opset=9)
    assert_matches_onnx_runtime(path, {"x": random(1, 3, 9, 12)}, {"x": random(1, 3, 6, 7)})


@pytest.mark.exhaustive
def test_minilm():
    inputs = tokens(2, 24) | {"token_type_ids": np.zeros((2, 24), "int64")}
    net = assert_matches_onnx_runtime(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), inputs)
    assert net.explain(inputs).launches < 50


@pytest.mark.exhaustive
def test_resnet_50(tmp_path):
    model, inputs = (
        transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50"),
        {"x": random(1, 3, 224, 224)},
    )
    net = assert_matches_onnx_runtime(export(FirstOutput(model), inputs, {0: "batch"}, tmp_path), inputs)
    assert len(net.explain(inputs).layers) == 56


@pytest.mark.exhaustive
def test_resnet_18(tmp_path):
    def ours(name):
        """From timm's names to those of the benchmarks' module."""
        name = re.sub(r"layer(\d)\.(\d)", lambda found: f"{4 * int(found[1]) + 2 * int(found[2]) - 2}.body", name)
        name = re.sub(r"(conv|bn)(\d)", lambda found: f"{int(found[2]) - 1}.{int(found[1] == 'bn')}", name)
        return name.replace("body.downsample", "shortcut").replace("fc", "20")

    model, inputs = IMAGE_MODELS["ResNet-18"](), {"x": random(1, 3, 224, 224)}
    weights = safetensors.torch.load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    model.load_state_dict({ours(name): tensor for name, tensor in weights.items()})
    assert_matches_onnx_runtime(export(model, inputs, {0: "batch"}, tmp_path, dynamo=True), inputs)
