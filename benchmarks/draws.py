"""For each public function, a problem of about a given size, drawn at random: ours and PyTorch's on the same arrays."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

import dpprims as dp
from dpprims.selector import Shape

ACTIVATIONS = ("relu", "gelu", "silu", "sigmoid", "tanh", "softplus", "hardswish", "mish", "elu")


@dataclass
class Problem:
    """The first array is the data, which takes each layout. The others are parameters, unless they match it."""

    detail: str
    shapes: list[Shape]
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    indices: int = 0  # if set, the last array holds integers below this
    differentiable: bool = True


def _size(draw: random.Random, low: int, high: int) -> int:
    """Evenly on a logarithmic scale, and half of the time a multiple of 16."""
    size = round(low * (high / low) ** draw.random())
    return max(size // 16 * 16, 16) if high >= 64 and draw.random() < 0.5 else size


def _images(draw: random.Random, elements: int) -> Shape:
    features, side = _size(draw, 16, 512), _size(draw, 7, min(63, max(round((elements / 200) ** 0.5), 8)))
    return max(elements // (features * side * side), 2), features, side, side + draw.randrange(3)


def _rows(draw: random.Random, elements: int) -> Shape:
    width = _size(draw, 48, 4096)
    return max(elements // width, 2), width


def _on_images(ours: Any, theirs: Any, vectors: int = 0, twins: int = 0, **more: Any) -> Callable[..., Problem]:
    def problem(draw: random.Random, elements: int) -> Problem:
        shape = _images(draw, elements)
        return Problem("", [shape] * (1 + twins) + [shape[1:2]] * vectors, ours, theirs, **more)

    return problem


def _on_rows(ours: Any, theirs: Any, vectors: int = 0, **more: Any) -> Callable[..., Problem]:
    def problem(draw: random.Random, elements: int) -> Problem:
        shape = _rows(draw, elements)
        return Problem("", [shape] + [shape[1:]] * vectors, ours, theirs, **more)

    return problem


def _activation(draw: random.Random, elements: int) -> Problem:
    name = draw.choice(ACTIVATIONS)
    return Problem(name, [_images(draw, elements)], functools.partial(dp.activation, function=name), getattr(F, name))


def _convolution(draw: random.Random, elements: int, transposed: bool = False) -> Problem:
    (batch, inputs, *sides), size, stride = (
        _images(draw, elements // 4),
        draw.choice((1, 3, 3, 5)),
        draw.choice((1, 1, 2)),
    )
    groups = 1 if transposed else draw.choice((1, 1, 1, inputs, 8 if inputs % 8 == 0 else 1))
    outputs = inputs if groups > 1 else _size(draw, 16, 256)
    options = {"stride": stride, "padding": size // 2, "groups": groups}
    filters = (inputs, outputs, size, size) if transposed else (outputs, inputs // groups, size, size)
    pair = (dp.deconvolution, F.conv_transpose2d) if transposed else (dp.convolution, F.conv2d)
    shapes = [(batch, inputs, *sides), filters, (outputs,)]
    return Problem(f"stride {stride}", shapes, *(functools.partial(each, **options) for each in pair))


def _pooling(draw: random.Random, elements: int) -> Problem:
    mode, size, stride = draw.choice(("max", "average")), draw.choice((2, 3, 5)), draw.choice((1, 2))
    options, theirs = {"stride": stride, "padding": (size - 1) // 2}, F.max_pool2d if mode == "max" else F.avg_pool2d
    pair = (lambda x: dp.pooling(x, mode, size, **options)), lambda x: theirs(x, size, **options)
    return Problem(f"{mode} {size}/{stride}", [_images(draw, elements)], *pair)


def _reduce(draw: random.Random, elements: int) -> Problem:
    (mode, theirs), axes = (
        draw.choice([("sum", torch.sum), ("mean", torch.mean), ("max", torch.amax)]),
        draw.choice([(0,), (1,), (2, 3), (0, 2, 3), (3,)]),
    )
    return Problem(
        f"{mode} {axes}", [_images(draw, elements)], lambda x: dp.reduce(x, mode, axes), lambda x: theirs(x, axes)
    )


def _group_norm(draw: random.Random, elements: int) -> Problem:
    shape = _images(draw, elements)
    groups = draw.choice([each for each in (1, 8, 32, shape[1]) if shape[1] % each == 0])
    pair = ((lambda x, g, b, norm=norm: norm(x, groups, g, b)) for norm in (dp.group_norm, F.group_norm))
    return Problem(f"{groups} groups", [shape, shape[1:2], shape[1:2]], *pair)


def _fully_connected(draw: random.Random, elements: int) -> Problem:
    inputs, outputs = _size(draw, 64, 4096), _size(draw, 10, 2048)
    batch = min(_size(draw, 1, 2048), max(200 * elements // (inputs * outputs), 1))
    return Problem("", [(batch, inputs), (outputs, inputs), (outputs,)], dp.fully_connected, F.linear)


def _gemm(draw: random.Random, elements: int) -> Problem:
    rows, depth, columns = (_size(draw, 16, 512) for _ in range(3))
    batch = max(elements // (rows * (depth + columns) + depth * columns), 1)
    return Problem("", [(batch, rows, depth), (batch, depth, columns)], dp.gemm, torch.matmul)


def _attention(draw: random.Random, elements: int) -> Problem:
    length, width, causal = _size(draw, 32, 700), draw.choice((32, 40, 64, 128)), draw.random() < 0.5
    pair = (
        functools.partial(dp.attention, causal=causal),
        functools.partial(F.scaled_dot_product_attention, is_causal=causal),
    )
    return Problem("causal" * causal, [(max(elements // (16 * length * width), 1), 4, length, width)] * 3, *pair)


def _embed(draw: random.Random, elements: int) -> Problem:
    (count, width), rows = _rows(draw, elements), _size(draw, 100, 4000)
    pair = (lambda table, at: dp.embed(at, table)), lambda table, at: F.embedding(at, table)
    return Problem("", [(rows, width), (count,)], *pair, indices=rows)


def _softmax_loss(draw: random.Random, elements: int) -> Problem:
    shape = _rows(draw, elements)
    return Problem("", [shape, shape[:1]], dp.softmax_loss, F.cross_entropy, indices=shape[1])


def _gather(draw: random.Random, elements: int) -> Problem:
    shape = _rows(draw, elements)
    return Problem("", [shape, shape], dp.gather, lambda x, at: x.gather(1, at), indices=shape[1])


def _upsample(draw: random.Random, elements: int) -> Problem:
    mode = draw.choice(("nearest", "bilinear"))
    pair = (lambda x: dp.upsample(x, 2, mode)), lambda x: F.interpolate(x, scale_factor=2.0, mode=mode)
    return Problem(mode, [_images(draw, elements // 4)], *pair)


def _reversed_axes(x: torch.Tensor) -> torch.Tensor:
    return x.permute(2, 3, 1, 0).contiguous().permute(3, 2, 0, 1)


PROBLEMS: dict[str, Callable[[random.Random, int], Problem]] = {
    "activation": _activation,
    "eltwise": _on_images(functools.partial(dp.eltwise, "mul"), torch.mul, twins=1),
    "where": _on_images(
        lambda a, b: dp.where(dp.eltwise("gt", a, b), a, 0),
        lambda a, b: torch.where(a > b, a, 0),
        twins=1,
        differentiable=False,
    ),
    "scale": _on_images(dp.scale, lambda x, s, b: torch.addcmul(b[:, None, None], x, s[:, None, None]), 2),
    "reorder": _on_images(lambda x: dp.reorder(x, "yxfb"), _reversed_axes),
    "batch_norm": _on_images(
        lambda x, m, v: dp.batch_norm(x, m, v, eps=9.0),
        lambda x, m, v: F.batch_norm(x, m, v, eps=9.0),
        2,
        differentiable=False,
    ),
    "batch_norm_train": _on_images(
        lambda *a: dp.batch_norm_train(*a).y, lambda x, g, b: F.batch_norm(x, None, None, g, b, True), 2
    ),
    "group_norm": _group_norm,
    "layer_norm": _on_rows(dp.layer_norm, lambda x, g, b: F.layer_norm(x, g.shape, g, b), 2),
    "lrn": _on_images(lambda x: dp.lrn(x, 5), lambda x: F.local_response_norm(x.float(), 5).to(x.dtype)),
    "normalize": _on_images(dp.normalize, F.normalize),
    "softmax": _on_rows(dp.softmax, lambda x: x.softmax(-1)),
    "log_softmax": _on_images(lambda x: dp.log_softmax(x, 1), lambda x: x.log_softmax(1)),
    "softmax_loss": _softmax_loss,
    "reduce": _reduce,
    "argmax": _on_rows(dp.argmax, lambda x: x.argmax(-1), differentiable=False),
    "cumsum": _on_rows(dp.cumsum, lambda x: x.cumsum(-1)),
    "dropout": _on_images(lambda x: dp.dropout(x, 1e-12, seed=0), lambda x: F.dropout(x, 1e-12)),
    "fully_connected": _fully_connected,
    "gemm": _gemm,
    "attention": _attention,
    "convolution": _convolution,
    "deconvolution": functools.partial(_convolution, transposed=True),
    "pooling": _pooling,
    "upsample": _upsample,
    "pad": _on_images(
        lambda x: dp.pad(x, [(0, 0), (0, 0), (1, 1), (2, 2)], "reflect"), lambda x: F.pad(x, (2, 2, 1, 1), "reflect")
    ),
    "concatenate": _on_images(lambda *a: dp.concatenate(a, 1), lambda *a: torch.cat(a, 1), twins=1),
    "embed": _embed,
    "gather": _gather,
}
