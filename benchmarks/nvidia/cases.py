"""What is run. Each case has its inputs, our function of `dp` and those, and the same in PyTorch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

LAST = (0, 2, 3, 1)


class Input(NamedTuple):
    shape: tuple[int, ...]
    order: tuple[int, ...] | None = None  # the axes from slowest to fastest
    dtype: str = "float32"
    packed: bool = False
    below: int = 0  # for integers


@dataclass
class Case:
    """`row` is the line of the summary that it counts towards. A case without one is only checked."""

    name: str
    inputs: list[Input]
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    row: str = ""
    forced: dict[str, str] = field(default_factory=dict)


def _streaming() -> Iterator[Case]:
    row, maps, vector = "of copy bandwidth", Input((64, 256, 56, 56)), Input((256,))
    last = maps._replace(order=LAST)
    for name in ("relu", "gelu"):
        yield Case(name, [maps], lambda dp, x, name=name: dp.activation(x, name), getattr(F, name), row)
    yield Case(
        "silu, float16", [Input((100_000_003,), dtype="float16")], lambda dp, x: dp.activation(x, "silu"), F.silu, row
    )
    yield Case("eltwise", [maps, maps], lambda dp, a, b: a + b, torch.add, row)
    for layout, x in (("bfyx", maps), ("byxf", last)):
        theirs = lambda x, s, b: torch.addcmul(b[:, None, None], x, s[:, None, None]).relu()  # noqa: E731
        yield Case(f"scale, {layout}", [x, vector, vector], lambda dp, *a: dp.scale(*a, activation="relu"), theirs, row)
    yield Case(
        "reorder to byxf",
        [maps],
        lambda dp, x: dp.reorder(x, "byxf"),
        lambda x: x.contiguous(memory_format=torch.channels_last),
        row,
    )
    yield Case("reorder to bfyx", [last], lambda dp, x: dp.reorder(x, "bfyx"), lambda x: x.contiguous(), row)
    for rows, width in ((200_000, 256), (65536, 768), (50_000, 1000), (16384, 4096)):
        x, vector = Input((rows, width)), Input((width,))
        yield Case(f"softmax {rows}x{width}", [x], lambda dp, x: dp.softmax(x), lambda x: x.softmax(-1), row)
        theirs = lambda x, g, b: F.layer_norm(x, g.shape, g, b)  # noqa: E731
        yield Case(f"layer norm {rows}x{width}", [x, vector, vector], lambda dp, *a: dp.layer_norm(*a), theirs, row)


def _with_gradients(function: Callable[..., Any]) -> Callable[..., Any]:
    """The last input is the gradient of the result."""

    def both(*inputs: torch.Tensor) -> Any:
        leaves = [each.detach().requires_grad_(each.is_floating_point()) for each in inputs[:-1]]
        y = function(*leaves)
        return y, *torch.autograd.grad(y, [each for each in leaves if each.requires_grad], inputs[-1])

    return both


def _batch_norm(dp: Any, x: Any, gamma: Any, beta: Any, dy: Any) -> Any:
    y, mean, inv_std = dp.batch_norm_train(x, gamma, beta, activation="relu")
    return y, *dp.batch_norm_grad(dy, x, mean, inv_std, gamma, beta, activation="relu")


def _scale_step(dp: Any, dy: Any, x: Any, scale: Any, bias: Any) -> Any:
    dp.scale_grad_weights(dy, x, scale, bias, optimizer=dp.SGD(0.01, momentum=0.9))
    return scale, bias


def _their_scale_step(dy: Any, x: Any, scale: Any, bias: Any) -> Any:
    gradients, velocities = (
        [(dy * x).sum((0, 2, 3)), dy.sum((0, 2, 3))],
        [torch.zeros_like(scale), torch.zeros_like(bias)],
    )
    torch._foreach_mul_(velocities, 0.9)
    torch._foreach_add_(velocities, gradients)
    return torch._foreach_add([scale, bias], velocities, alpha=-0.01)


def _training() -> Iterator[Case]:
    theirs = _with_gradients(lambda x, g, b: F.batch_norm(x, None, None, g, b, True).relu())
    for shape in ((64, 64, 112, 112), (64, 256, 56, 56), (128, 512, 28, 28), (128, 1024, 14, 14)):
        for layout, order in (("bfyx", None), ("byxf", LAST)):
            x, vector, name = Input(shape, order), Input(shape[1:2]), f"{'x'.join(map(str, shape))} {layout}"
            yield Case(f"batch norm {name}", [x, vector, vector, x], _batch_norm, theirs, "batch norm + ReLU")
            yield Case(
                f"scale step {name}", [x, x, vector, vector], _scale_step, _their_scale_step, "scale_grad_weights"
            )


def _products() -> Iterator[Case]:
    row = "fully_connected and gemm"
    for m, k, n in ((4096, 4096, 4096), (8192, 1024, 3072), (1024, 4096, 1000), (3000, 1500, 2500)):
        inputs = [Input((m, k)), Input((n, k)), Input((n,))]
        yield Case(f"fully_connected {m}x{k}x{n}", inputs, lambda dp, *a: dp.fully_connected(*a), F.linear, row)
    for a, b in (((4096, 4096), (4096, 4096)), ((32, 1024, 512), (32, 512, 1024))):
        yield Case(f"gemm {a} {b}", [Input(a), Input(b)], lambda dp, a, b: a @ b, torch.matmul, row)


def _resnet_50() -> Iterator[Case]:
    layers = {(3, 64, 7, 2, 224): None, (64, 64, 1, 1, 56): None}
    for stage in range(4):
        width, size = 64 << stage, 56 >> stage
        if stage:
            first = (
                (2 * width, width, 1, 1, 2 * size),
                (width, width, 3, 2, 2 * size),
                (2 * width, 4 * width, 1, 2, 2 * size),
            )
            layers |= dict.fromkeys(first)
        layers |= dict.fromkeys(
            [(width, width, 3, 1, size), (width, 4 * width, 1, 1, size), (4 * width, width, 1, 1, size)]
        )
    for inputs, outputs, taps, stride, size in layers:
        options = {"stride": stride, "padding": taps // 2}
        yield Case(
            f"convolution {inputs}->{outputs} {taps}x{taps}/{stride} at {size}",
            [
                Input((32, inputs, size, size), LAST),
                Input((outputs, inputs, taps, taps), packed=True),
                Input((outputs,)),
            ],
            lambda dp, *a, options=options: dp.convolution(*a, activation="relu", **options),
            lambda *a, options=options: F.conv2d(*a, **options).relu_(),
            "ResNet-50's convolutions",
        )


def _differentiated(name: str, inputs: list[Input], ours: Callable[..., Any], theirs: Callable[..., Any]) -> Case:
    """Through our automatic gradients. The last input is the gradient of the result."""

    def both(dp: Any, *arrays: Any) -> Any:
        function = dp.value_and_grad(lambda params: (((y := ours(dp, *params)) * arrays[-1]).sum(), y), has_aux=True)
        (_, y), gradients = function(arrays[:-1])
        return y, *(each for each in gradients if each is not None)

    return Case(name, inputs, both, _with_gradients(theirs))


def _awkward() -> Iterator[Case]:
    """Every variant, on ragged sizes in both types."""
    for dtype, order, more in (("float32", LAST, 0), ("float16", LAST, 4), ("float16", None, 1)):

        def array(*shape: int, dtype: str = dtype, order: Any = order) -> Input:
            return Input(shape, order if len(shape) == 4 else None, dtype)

        features = 36 + more
        x, vector = array(5, features, 19, 22), array(features)
        for name, filters, y, options in (
            ("convolution", (44, features, 3, 3), (44, 10, 11), {"stride": 2, "padding": 1}),
            ("depthwise", (features, 1, 3, 3), (features, 19, 22), {"groups": features, "padding": 1}),
            ("wide depthwise", (features, 1, 5, 5), (features, 8, 9), {"groups": features, "stride": 2}),
        ):
            yield _differentiated(
                f"{name}, {dtype}, {features} features",
                [x, array(*filters, order=None), array(y[0]), array(5, *y)],
                lambda dp, *a, options=options: dp.convolution(*a, **options),
                lambda *a, options=options: F.conv2d(*a, **options),
            )
        pairs = {
            "pooling": (
                [x, array(5, features, 10, 11)],
                lambda dp, x: dp.pooling(x, "max", 3, stride=2, padding=1),
                lambda x: F.max_pool2d(x, 3, 2, 1),
            ),
            "batch norm": (
                [x, vector, vector, x],
                lambda dp, *a: dp.batch_norm_train(*a).y,
                lambda x, g, b: F.batch_norm(x, None, None, g, b, True),
            ),
            "group norm": (
                [x, vector, vector, x],
                lambda dp, x, g, b: dp.group_norm(x, 1, g, b),
                lambda x, g, b: F.group_norm(x, 1, g, b),
            ),
            "layer norm": (
                [array(70, 300 + more), array(300 + more), array(300 + more), array(70, 300 + more)],
                lambda dp, *a: dp.layer_norm(*a),
                lambda x, g, b: F.layer_norm(x, g.shape, g, b),
            ),
            "softmax": ([x, x], lambda dp, x: dp.softmax(x, 1), lambda x: x.softmax(1)),
            "transposition": (
                [array(3, 70 + more, 100), array(3, 100, 70 + more)],
                lambda dp, x: x.mT.reshape(3, -1).reshape(3, 100, -1),
                lambda x: x.mT,
            ),
            "product": (
                [array(3, 70 + more, 2000 + more), array(2000 + more, 132), array(3, 70 + more, 132)],
                lambda dp, a, b: a @ b,
                torch.matmul,
            ),
            "matrix by vector": (
                [array(300, 500 + more), array(500 + more), array(300)],
                lambda dp, a, b: a @ b,
                torch.matmul,
            ),
            "attention": (
                [array(2, 3, 50 + more, 24, order=None)] * 4,
                lambda dp, *a: dp.attention(*a, causal=True),
                lambda *a: F.scaled_dot_product_attention(*a, is_causal=True),
            ),
            "embedding": (
                [Input((4, 90), dtype="int64", below=50), array(50, features), array(4, 90, features)],
                lambda dp, *a: dp.embed(*a),
                F.embedding,
            ),
        }
        for name, parts in pairs.items():
            yield _differentiated(f"{name}, {dtype}, {features} features", *parts)
    inputs, forced = [Input((2, 5, 9, 9)), Input((7, 5, 3, 3))], {"convolution": "gpu_group"}
    yield Case("convolution by its definition", inputs, lambda dp, *a: dp.convolution(*a), F.conv2d, forced=forced)


CASES = {case.name: case for cases in (_streaming, _training, _products, _resnet_50, _awkward) for case in cases()}
