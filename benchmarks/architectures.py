"""The image models of the benchmarks, in PyTorch, with their published layer sizes and random weights."""

from collections.abc import Callable

import torch
from torch import nn


def unit(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1, after: type | None = nn.ReLU
) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), *([after()] if after else []))


def head(features: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, classes)]


class Residual(nn.Module):
    def __init__(self, body: list[nn.Module], shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.shortcut = nn.Sequential(*body), shortcut or nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x) + self.shortcut(x)


class DenseBlock(nn.ModuleList):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        features = [x]
        for layer in self:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


def resnet(depths: tuple[int, ...], bottleneck: bool) -> nn.Module:
    layers, inputs = [unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        for block in range(depth):
            width, stride = 64 << stage, 2 if stage and not block else 1
            outputs = 4 * width if bottleneck else width
            if bottleneck:
                body = [unit(inputs, width, 1), unit(width, width, 3, stride), unit(width, outputs, 1, after=None)]
            else:
                body = [unit(inputs, width, 3, stride), unit(width, width, 3, after=None)]
            shortcut = unit(inputs, outputs, 1, stride, after=None) if inputs != outputs else None
            layers, inputs = [*layers, Residual(body, shortcut), nn.ReLU()], outputs
    return nn.Sequential(*layers, *head(inputs, 1000))


def vgg19() -> nn.Module:
    layers, inputs = [], 3
    for width, depth in ((64, 2), (128, 2), (256, 4), (512, 4), (512, 4)):
        for _ in range(depth):
            layers, inputs = [*layers, nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU()], width
        layers.append(nn.MaxPool2d(2))
    dense = nn.Linear(512 * 49, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 1000)
    return nn.Sequential(*layers, nn.Flatten(), *dense)


def mobilenet_v2() -> nn.Module:
    layers, inputs = [unit(3, 32, 3, 2, after=nn.ReLU6)], 32
    stages = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)
    for growth, outputs, depth, stride in stages:
        for block in range(depth):
            wide = inputs * growth
            body = [
                *([unit(inputs, wide, 1, after=nn.ReLU6)] if growth > 1 else []),
                unit(wide, wide, 3, 1 if block else stride, groups=wide, after=nn.ReLU6),
                unit(wide, outputs, 1, after=None),
            ]
            layers, inputs = [*layers, Residual(body) if block else nn.Sequential(*body)], outputs
    return nn.Sequential(*layers, unit(inputs, 1280, 1, after=nn.ReLU6), *head(1280, 1000))


def densenet121() -> nn.Module:
    def activated(features: int, *rest: nn.Module) -> nn.Module:
        return nn.Sequential(nn.BatchNorm2d(features), nn.ReLU(), *rest)

    layers, inputs = [unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for depth in (6, 12, 24, 16):
        sizes = range(inputs, inputs := inputs + 32 * depth, 32)
        layers.append(
            DenseBlock(activated(n, unit(n, 128, 1), nn.Conv2d(128, 32, 3, padding=1, bias=False)) for n in sizes)
        )
        if depth != 16:
            layers.append(activated(inputs, nn.Conv2d(inputs, inputs := inputs // 2, 1, bias=False), nn.AvgPool2d(2)))
    return nn.Sequential(*layers, activated(inputs), *head(inputs, 1000))


def small_vgg() -> nn.Module:
    """For 32 x 32 images."""
    stages = ((unit(a, b, 3), unit(b, b, 3), nn.MaxPool2d(2)) for a, b in ((3, 64), (64, 128), (128, 256)))
    return nn.Sequential(*(layer for stage in stages for layer in stage), nn.Flatten(), nn.Linear(256 * 16, 10))


class UNetLevel(nn.Module):
    """Two convolutions, the levels below at half the size, and two more on the concatenation of both."""

    def __init__(self, inputs: int, width: int, levels_below: int) -> None:
        super().__init__()
        self.down, self.below = nn.Sequential(unit(inputs, width, 3), unit(width, width, 3)), None
        if levels_below:
            inner = UNetLevel(width, 2 * width, levels_below - 1)
            self.below = nn.Sequential(nn.MaxPool2d(2), inner, nn.ConvTranspose2d(2 * width, width, 2, 2))
            self.up = nn.Sequential(unit(2 * width, width, 3), unit(width, width, 3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.down(x)
        return x if self.below is None else self.up(torch.cat([x, self.below(x)], 1))


def unet() -> nn.Module:
    """For sides that are multiples of 16."""
    return nn.Sequential(UNetLevel(3, 32, 4), nn.Conv2d(32, 2, 1))


IMAGE_MODELS: dict[str, Callable[[], nn.Module]] = {
    "VGG-19": vgg19,
    "ResNet-18": lambda: resnet((2, 2, 2, 2), bottleneck=False),
    "ResNet-50": lambda: resnet((3, 4, 6, 3), bottleneck=True),
    "MobileNetV2": mobilenet_v2,
    "DenseNet-121": densenet121,
}
