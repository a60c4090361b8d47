"""Classifies a photograph with ResNet-18, whose weights come from the Hugging Face hub. Give it a path, or none."""

import json
import sys
from pathlib import Path

import dpnp
import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image

import dpprims as dp

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])  # of ImageNet's pixels


def pretrained():
    return dp.load(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def features(weights, x):
    def unit(x, convolution, norm, stride=1):
        filters = weights[f"{convolution}.weight"]
        x = dp.convolution(x, filters, stride=stride, padding=filters.shape[-1] // 2)
        return dp.batch_norm(
            x, *(weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        )

    x = dp.pooling(dp.activation(unit(x, "conv1", "bn1", 2), "relu"), "max", 3, stride=2, padding=1)
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = dp.activation(unit(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1), "relu")
        shortcut = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
        x = dp.activation(unit(y, f"{block}.conv2", f"{block}.bn2") + shortcut, "relu")
    return x.mean((2, 3))


def as_batch(images, size=224):
    pixels = np.float32([ImageOps.fit(ImageOps.exif_transpose(each).convert("RGB"), (size, size)) for each in images])
    return dpnp.asarray(((pixels / 255 - MEAN) / DEVIATION).transpose(0, 3, 1, 2), order="C")


def main(path=None):
    weights = pretrained()
    labels = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_text())["id2label"]

    def classify(x):
        return dp.softmax(dp.fully_connected(features(weights, x), weights["fc.weight"], weights["fc.bias"]))

    photograph = Image.open(path) if path else Image.fromarray(load_sample_image("china.jpg"))
    chances = dp.compile(classify, freeze=True)(as_batch([photograph])).asnumpy()[0]
    for index in chances.argsort()[:-6:-1]:
        print(f"{chances[index]:6.1%}  {labels[str(index)]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
