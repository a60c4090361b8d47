"""Convolutions with a bias, and their gradients. oneDNN also has byxf and, going forward, packed weights."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import onnx
import torch
from onnx import helper, numpy_helper

import dpprims as dp
from benchmarks.data import label, pair
from benchmarks.harness import Case, Suite
from benchmarks.onnx_runtime_peer import session_of


class Layer(NamedTuple):
    batch: int
    inputs: int
    outputs: int
    side: int
    size: int = 3
    stride: int = 1
    groups: int = 1

    def __str__(self) -> str:
        x = label((self.batch, self.inputs, self.side, self.side))
        return f"{x} to {self.outputs}, {self.size}x{self.size}/{self.stride}"


# Inputs, outputs and side of the layers of ResNet and VGG, and two odd ones.
THREE_BY_THREE = [
    (64, 64, 56), (128, 128, 28), (256, 256, 14), (512, 512, 7), (128, 128, 112), (256, 256, 56), (512, 512, 28),
    (512, 512, 14), (37, 83, 45), (100, 70, 19),
]  # fmt: skip
OTHERS = [
    Layer(8, 64, 256, 56, 1), Layer(8, 256, 64, 56, 1), Layer(8, 512, 128, 28, 1), Layer(8, 256, 1024, 14, 1),
    Layer(8, 2048, 512, 7, 1), Layer(8, 256, 512, 56, 1, 2), Layer(8, 128, 128, 56, 3, 2), Layer(8, 3, 64, 224, 7, 2),
    Layer(8, 3, 32, 224, 3, 2), Layer(5, 37, 83, 45, 5, 2),
]  # fmt: skip
FIVE_BY_FIVE = [
    Layer(8, 96, 256, 27, 5), Layer(1, 48, 64, 35, 5), Layer(32, 32, 64, 14, 5), Layer(4, 192, 192, 64, 5),
    Layer(3, 41, 75, 23, 5),
]  # fmt: skip
DEPTHWISE = [
    Layer(8, features, features, side, 3, stride, features)
    for features, side, stride in [
        (32, 112, 1), (96, 112, 2), (144, 56, 1), (144, 56, 2), (192, 28, 1), (384, 14, 1), (576, 14, 2),
        (960, 7, 1), (77, 45, 1),
    ]
]  # fmt: skip


def _onnx_runtime(layer: Layer, x: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor) -> Callable[[], Any]:
    steps = {"strides": [layer.stride] * 2, "pads": [layer.size // 2] * 4, "group": layer.groups}
    graph = helper.make_graph(
        [helper.make_node("Conv", ["x", "w", "b"], ["y"], **steps)],
        "convolution",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(weights.contiguous().numpy(), "w"), numpy_helper.from_array(bias.numpy(), "b")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    session = session_of(model.SerializeToString())
    return functools.partial(session.run, None, {"x": x.contiguous().numpy()})


def cases(layer: Layer, forward: bool = True, backward: bool = False) -> Iterator[Case]:
    batch, inputs, outputs, side, size, stride, groups = layer
    y_side = (side - 1) // stride + 1
    (x, tx), (dy, tdy) = (
        pair(batch, inputs, side, side, layout="byxf"),
        pair(batch, outputs, y_side, y_side, layout="byxf"),
    )
    (weights, tweights), (bias, tbias) = pair(outputs, inputs // groups, size, size, layout="byxf"), pair(outputs)
    options: dict[str, Any] = {"stride": stride, "padding": size // 2, "groups": groups}
    padding, strides = [size // 2] * 2, [stride] * 2
    # Winograd does fewer than the direct method's operations, so its share of this limit may pass 100%.
    work = x.nbytes + dy.nbytes + weights.nbytes, 2 * dy.size * weights.size // outputs
    if forward:
        packed = dp.pack(weights)
        theirs = torch.ops.mkldnn._reorder_convolution_weight(
            tweights, padding, strides, [1, 1], groups, list(tx.shape)
        )
        arguments = tx, theirs, tbias, padding, strides, [1, 1], groups, "none", [], ""
        peers = {
            "oneDNN": lambda: torch.ops.mkldnn._convolution_pointwise(*arguments),
            "ONNX Runtime": _onnx_runtime(layer, tx, tweights, tbias),
        }
        yield Case(str(layer), lambda: dp.convolution(x, packed, bias, **options), peers, *work)

    def gradients(*wanted: bool) -> Any:
        results = torch.ops.aten.convolution_backward(
            tdy, tx, tweights, [outputs], strides, padding, [1, 1], False, [0, 0], groups, wanted
        )
        return list(itertools.compress(results, wanted))

    if backward:
        ours = functools.partial(dp.convolution_grad_input, dy, weights, x.shape, **options)
        yield Case(f"{layer} grad_input", ours, {"oneDNN": lambda: gradients(True, False, False)}, *work)
        ours = functools.partial(dp.convolution_grad_weights, dy, x, weights, bias, **options)
        yield Case(f"{layer} grad_weights", ours, {"oneDNN": lambda: gradients(False, True, True)}, *work)


def _suite(name: str, layers: list[Layer], backward: bool = False) -> Suite:
    rivals = {} if backward else {"best": ("oneDNN", "ONNX Runtime")}
    return Suite(name, lambda: (case for layer in layers for case in cases(layer, not backward, backward)), rivals)


SUITES = [
    _suite("convolution 3x3, batch 8", [Layer(8, *each) for each in THREE_BY_THREE]),
    _suite("convolution 3x3, batch 1", [Layer(1, *each) for each in THREE_BY_THREE]),
    _suite("convolution 3x3, gradients", [Layer(8, *each) for each in THREE_BY_THREE], backward=True),
    _suite("convolution 5x5", FIVE_BY_FIVE),
    _suite("convolution 1x1, strided and first-layer", OTHERS),
    _suite("convolution 1x1, strided and first-layer, gradients", OTHERS, backward=True),
    _suite("convolution, depthwise", DEPTHWISE),
    _suite("convolution, depthwise, gradients", DEPTHWISE, backward=True),
]
