"""Pooling, softmax and the norms forward and backward; gemm, attention and Adam. The peer is eager PyTorch."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

import dpprims as dp
from benchmarks.data import label, pair
from benchmarks.harness import Case, Suite


def both_ways(
    name: str,
    theirs: Callable[..., Any],
    pairs: list[Any],
    ours: Callable[..., Any],
    our_gradients: Callable[..., Any],
    layout: str | None = None,
) -> Case:
    arrays, leaves = [array for array, _ in pairs], [tensor.requires_grad_() for _, tensor in pairs]
    dy, tdy = pair(*theirs(*leaves).shape, layout=layout)

    def peer() -> Any:
        y = theirs(*leaves)
        return y, torch.autograd.grad(y, leaves, tdy)

    nbytes = 3 * arrays[0].nbytes + 2 * dy.nbytes
    return Case(
        label(arrays[0].shape, layout, name),
        lambda: (ours(*arrays), our_gradients(dy, *arrays)),
        {"PyTorch": peer},
        nbytes,
    )


def _named(name: str, theirs: Callable[..., Any], pairs: list[Any], layout: str | None = None, **options: Any) -> Case:
    ours, gradients = (functools.partial(getattr(dp, each), **options) for each in (name, f"{name}_grad"))
    return both_ways(" ".join(map(str, options.values())), theirs, pairs, ours, gradients, layout)


def pooling() -> Iterator[Case]:
    for shape, mode, size, stride, padding in [
        ((8, 64, 112, 112), "max", 3, 2, 1), ((8, 128, 112, 112), "max", 2, 2, 0), ((32, 256, 27, 27), "max", 3, 2, 0),
        ((8, 512, 28, 28), "max", 2, 2, 0), ((7, 37, 61, 53), "max", 3, 2, 1), ((8, 128, 56, 56), "average", 2, 2, 0),
        ((8, 288, 35, 35), "average", 3, 1, 1), ((32, 2048, 7, 7), "average", 7, 7, 0),
    ]:  # fmt: skip
        theirs = (torch.nn.MaxPool2d if mode == "max" else torch.nn.AvgPool2d)(size, stride, padding)
        yield _named(
            "pooling",
            theirs,
            [pair(*shape, layout="byxf")],
            "byxf",
            mode=mode,
            size=size,
            stride=stride,
            padding=padding,
        )


ROWS = [(12288, 128), (6144, 512), (256, 1000), (64, 30522), (1024, 768), (4096, 1024), (1576, 384), (2311, 197)]


def softmax() -> Iterator[Case]:
    for shape in ROWS:
        yield _named("softmax", lambda x: x.softmax(-1), [pair(*shape)])


def layer_norm() -> Iterator[Case]:
    for shape in ROWS:
        yield _named(
            "layer_norm",
            lambda x, *affine: F.layer_norm(x, x.shape[1:], *affine),
            [pair(*shape), pair(shape[1]), pair(shape[1])],
        )


def group_norm() -> Iterator[Case]:
    for shape, groups in [
        ((2, 320, 64, 64), 32),
        ((8, 256, 56, 56), 32),
        ((8, 1024, 14, 14), 32),
        ((5, 39, 61, 53), 3),
    ]:
        for layout in ("bfyx", "byxf"):
            yield both_ways(
                f"{groups} groups",
                lambda x, *affine, groups=groups: F.group_norm(x, groups, *affine),
                [pair(*shape, layout=layout), pair(shape[1]), pair(shape[1])],
                lambda x, *affine, groups=groups: dp.group_norm(x, groups, *affine),
                lambda dy, x, *affine, groups=groups: dp.group_norm_grad(dy, x, groups, *affine),
                layout,
            )


def gemm() -> Iterator[Case]:
    for *batch, rows, depth, columns in [
        (1024, 1024, 1024), (128, 768, 3072), (2048, 512, 128), (96, 128, 64, 128), (96, 128, 128, 64),
        (12, 512, 64, 512), (333, 777, 555), (7, 45, 301, 99),
    ]:  # fmt: skip
        (a, ta), (b, tb) = pair(*batch, rows, depth), pair(*batch, depth, columns)
        peers = {"PyTorch": functools.partial(torch.matmul, ta, tb)}
        yield Case(
            label((*a.shape, columns)), functools.partial(dp.gemm, a, b), dict(peers), flops=2 * a.size * columns
        )


def attention() -> Iterator[Case]:
    for shape, causal in [
        ((8, 12, 128, 64), False), ((8, 12, 128, 32), False), ((8, 12, 197, 64), False), ((2, 12, 512, 64), False),
        ((1, 12, 1024, 64), True), ((1, 8, 2048, 64), False), ((1, 8, 2048, 128), True), ((3, 5, 333, 40), False),
    ]:  # fmt: skip
        ours, theirs = zip(*(pair(*shape) for _ in range(3)), strict=True)
        peers = {"PyTorch": functools.partial(F.scaled_dot_product_attention, *theirs, is_causal=causal)}
        flops = (2 if causal else 4) * math.prod(shape) * shape[2]
        yield Case(
            label(shape, "causal" * causal),
            functools.partial(dp.attention, *ours, causal=causal),
            dict(peers),
            flops=flops,
        )


def _adam(shapes: list[tuple[int, ...]]) -> Case:
    (params, tparams), (grads, tgrads) = (zip(*(pair(*shape) for shape in shapes), strict=True) for _ in range(2))
    for parameter, gradient in zip(tparams, tgrads, strict=True):
        parameter.grad = gradient
    ours, theirs = dp.Adam(1e-3), torch.optim.Adam(tparams, 1e-3, fused=True)
    name, nbytes = f"{len(shapes)} of up to {label(shapes[0])}", 7 * sum(each.nbytes for each in params)
    return Case(
        name, lambda: (ours.step(params, grads), params)[1], {"PyTorch": lambda: (theirs.step(), tparams)[1]}, nbytes
    )


def adam() -> Iterator[Case]:
    block = [(3072, 768), (768, 3072), (3072,), *[(768, 768)] * 4, *[(768,)] * 9]
    mlp = [(512, 784), (512,), (256, 512), (256,), (10, 256), (10,)]
    yield from map(
        _adam,
        [[(4096, 4096)], [(1000, 2048)], [(512, 512, 3, 3)], [(768, 768)], [(1234, 567)], [(30522, 384)], block, mlp],
    )


SUITES = [
    Suite("pooling, forward and backward", pooling),
    Suite("softmax, forward and backward", softmax),
    Suite("layer_norm, forward and backward", layer_norm),
    Suite("group_norm, forward and backward", group_norm),
    Suite("gemm", gemm),
    Suite("attention", attention),
    Suite("Adam step", adam),
]
