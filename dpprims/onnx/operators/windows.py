"""Convolution and pooling."""

from collections.abc import Mapping, Sequence
from typing import Any

from dpprims.graph.traced_array import TracedArray
from dpprims.onnx.errors import UnsupportedModelError
from dpprims.onnx.operators.reductions import norm
from dpprims.onnx.operators.registry import operator
from dpprims.primitives.convolution import convolution, deconvolution
from dpprims.primitives.pooling import pooling
from dpprims.selector import ceil_div
from dpprims.selector.window import WindowAxis


def _too_deep(attributes: Mapping[str, Any], outputs: int) -> str | None:
    deep = any(len(attributes.get(name, ())) > 2 for name in ("kernel_shape", "strides", "dilations"))
    return "over three or more axes" if deep else None


def _beyond_pooling(attributes: Mapping[str, Any], outputs: int) -> str | None:
    if any(each != 1 for each in attributes.get("dilations", ())):
        return "with dilations"
    return "with indices" if outputs > 1 else _too_deep(attributes, outputs)


def _slides(window: Sequence[int], strides: Any, dilations: Any) -> list[WindowAxis]:
    if len(window) > 2:
        raise UnsupportedModelError("a window may have at most two axes")
    ones = [1] * len(window)
    return [WindowAxis(*each) for each in zip(window, strides or ones, dilations or ones, strict=True)]


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    return (total // 2, total - total // 2)[:: 1 if auto_pad == "SAME_UPPER" else -1]  # type: ignore[return-value]


def _padding(x: TracedArray, window_axes: list[WindowAxis], pads: Any, auto_pad: str) -> list[tuple[int, int]]:
    if auto_pad.startswith("SAME"):
        totals = (s.reach(ceil_div(size, s.stride)) - size for s, size in zip(window_axes, x.shape[2:], strict=True))
        return [_halves(max(total, 0), auto_pad) for total in totals]
    return (
        list(zip(pads[: len(window_axes)], pads[len(window_axes) :], strict=True))
        if pads
        else [(0, 0)] * len(window_axes)
    )


@operator("Conv", refuses=_too_deep)
def _convolution(
    x: TracedArray,
    weights: TracedArray,
    bias: TracedArray | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    padding = _padding(x, _slides(weights.shape[2:], strides, dilations), pads, auto_pad)
    return convolution(x, weights, bias, stride=strides or 1, padding=padding, dilation=dilations or 1, groups=group)


@operator("ConvTranspose", refuses=_too_deep)
def _deconvolution(
    x: TracedArray,
    weights: TracedArray,
    bias: TracedArray | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    window_axes = _slides(weights.shape[2:], strides, dilations)
    padding, extras = _padding(x, window_axes, pads, "NOTSET"), list(output_padding or [0] * len(window_axes))
    if output_shape or auto_pad.startswith("SAME"):
        for axis, (window_axis, size) in enumerate(zip(window_axes, x.shape[2:], strict=True)):
            wanted = output_shape[axis - len(window_axes)] if output_shape else size * window_axis.stride
            total = window_axis.reach(size) + extras[axis] - wanted
            padding[axis], extras[axis] = _halves(max(total, 0), auto_pad), extras[axis] - min(total, 0)
    steps: dict[str, Any] = {"stride": strides or 1, "dilation": dilations or 1}
    return deconvolution(x, weights, bias, padding=padding, output_padding=extras, groups=group, **steps)


def _pooling(mode: str) -> Any:
    def pool(
        x: TracedArray,
        *,
        kernel_shape: Any,
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        count_include_pad: int = 0,
        dilations: Any = None,
        pads: Any = None,
        storage_order: int = 0,
        strides: Any = None,
    ) -> Any:
        padding = _padding(x, _slides(kernel_shape, strides, None), pads, auto_pad)
        flags = {"ceil_mode": bool(ceil_mode), "count_include_pad": bool(count_include_pad)}
        return pooling(x, mode, kernel_shape, stride=strides or 1, padding=padding, **flags)

    return pool


operator("MaxPool", refuses=_beyond_pooling)(_pooling("max"))
operator("AveragePool", refuses=_beyond_pooling)(_pooling("average"))


@operator("GlobalAveragePool")
def _global_average(x: TracedArray) -> Any:
    return x.mean(tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalMaxPool")
def _global_maximum(x: TracedArray) -> Any:
    return x.max(tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalLpPool")
def _global_norm(x: TracedArray, *, p: int = 2) -> Any:
    return norm(x, tuple(range(2, x.ndim)), p).astype(x.dtype)
