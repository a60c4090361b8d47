"""Convolution and pooling."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeAlias

from dpprims.core.operands import Array
from dpprims.core.windows import MAX_STEP
from dpprims.frontend.reductions import extreme, p_norm
from dpprims.frontend.shapes import pad
from dpprims.graph.graph import TracedArray
from dpprims.onnx.model import Operation
from dpprims.onnx.operators.registry import Ints, attributes_of, operator
from dpprims.primitives.convolution import Geometry, convolution, deconvolution
from dpprims.primitives.pooling import pooling
from dpprims.selector import ceil_div
from dpprims.selector.window import WindowAxis

AutoPad: TypeAlias = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]
MAX_SPATIAL_AXES = 2


def unsupported_window(operation: Operation) -> Iterator[str]:
    attributes = operation.attributes
    spatial_ranks = [
        *(len(attributes.get(name, ())) for name in ("kernel_shape", "strides", "dilations", "output_padding")),
        len(attributes.get("pads", ())) // 2,
        *(edge.rank - 2 for edge in operation.inputs if edge and edge.rank),
    ]
    if max(spatial_ranks) > MAX_SPATIAL_AXES:
        yield "over three or more axes"
    for name, least in (("kernel_shape", 1), ("strides", 1), ("dilations", 1), ("pads", 0), ("output_padding", 0)):
        if not all(least <= each <= MAX_STEP for each in attributes.get(name, ())):
            yield f"with {name}={attributes[name]}"


def unsupported_pooling(pool: Operation) -> Iterator[str]:
    yield from unsupported_window(pool)
    if any(each != 1 for each in pool.attributes.get("dilations", ())):
        yield "with dilations"
    elif any(
        p >= k
        for p, k in zip(pool.attributes.get("pads", ()), pool.attributes.get("kernel_shape", []) * 2, strict=False)
    ):
        yield "with padding as large as its window"
    if len(pool.outputs) > 1:
        yield "with indices"


def _window_axes(window: Sequence[int], strides: Ints | None, dilations: Ints | None) -> list[WindowAxis]:
    ones = [1] * len(window)
    return [WindowAxis(*each) for each in zip(window, strides or ones, dilations or ones, strict=True)]


def _split_padding(total: int, auto_pad: AutoPad) -> tuple[int, int]:
    """(before, after). SAME_UPPER puts an odd element after, and every other mode puts it before."""
    smaller, larger = total // 2, total - total // 2
    return (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)


def _padding(x: TracedArray, axes: list[WindowAxis], pads: Ints | None, auto_pad: AutoPad) -> list[tuple[int, int]]:
    if auto_pad.startswith("SAME"):
        totals = (axis.reach(ceil_div(size, axis.stride)) - size for axis, size in zip(axes, x.shape[2:], strict=True))
        return [_split_padding(max(total, 0), auto_pad) for total in totals]
    if not pads or auto_pad == "VALID":
        return [(0, 0)] * len(axes)
    return list(zip(pads[: len(axes)], pads[len(axes) :], strict=True))


def convolution_geometry(
    x: TracedArray,
    weights: TracedArray,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Geometry:
    padding = _padding(x, _window_axes(weights.shape[2:], strides, dilations), pads, auto_pad)
    return Geometry(strides or 1, padding, dilations or 1, group)


@operator("Conv", refuses=unsupported_window)
@attributes_of(convolution_geometry)
def _convolution(x: TracedArray, weights: TracedArray, bias: TracedArray | None = None, **attributes: Any) -> Array:
    return convolution(x, weights, bias, **convolution_geometry(x, weights, **attributes)._asdict())


@operator("ConvTranspose", refuses=unsupported_window)
def _deconvolution(
    x: TracedArray,
    weights: TracedArray,
    bias: TracedArray | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    axes = _window_axes(weights.shape[2:], strides, dilations)
    padding = _padding(x, axes, pads, "VALID" if auto_pad == "VALID" else "NOTSET")
    extras = list(output_padding or [0] * len(axes))
    if output_shape or auto_pad.startswith("SAME"):
        for number, (axis, size) in enumerate(zip(axes, x.shape[2:], strict=True)):
            wanted = output_shape[number - len(axes)] if output_shape else size * axis.stride
            excess = axis.reach(size) + extras[number] - wanted
            padding[number] = _split_padding(max(excess, 0), auto_pad)
            extras[number] -= min(excess, 0)
    stride, dilation = strides or 1, dilations or 1
    if all(extra < max(axis.stride, axis.dilation) for extra, axis in zip(extras, axes, strict=True)):
        return deconvolution(
            x, weights, bias, stride=stride, padding=padding, output_padding=extras, dilation=dilation, groups=group
        )
    # The primitive takes no output padding this large, so its full result is cropped and padded instead.
    full = deconvolution(x, weights, stride=stride, dilation=dilation, groups=group)
    widths = [(-before, extra - after) for (before, after), extra in zip(padding, extras, strict=True)]
    y = pad(full, [(0, 0), (0, 0), *widths], "constant")
    return y if bias is None else y + bias.reshape(bias.size, *(1,) * len(axes))


def _register_pooling(name: str, mode: str) -> None:
    @operator(name, refuses=unsupported_pooling)
    def pool(
        x: TracedArray,
        *,
        kernel_shape: Ints,
        auto_pad: AutoPad = "NOTSET",
        ceil_mode: int = 0,
        count_include_pad: int = 0,
        dilations: Ints | None = None,
        pads: Ints | None = None,
        storage_order: int = 0,
        strides: Ints | None = None,
    ) -> Array:
        """ONNX gives each `auto_pad` mode one output size, whatever `ceil_mode` is."""
        return pooling(
            x,
            mode,
            kernel_shape,
            stride=strides or 1,
            padding=_padding(x, _window_axes(kernel_shape, strides, None), pads, auto_pad),
            ceil_mode=bool(ceil_mode) and auto_pad in ("NOTSET", ""),
            count_include_pad=bool(count_include_pad),
        )


_register_pooling("MaxPool", "max")
_register_pooling("AveragePool", "average")


@operator("GlobalAveragePool")
def _global_average(x: TracedArray) -> Array:
    return x.mean(tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalMaxPool")
def _global_maximum(x: TracedArray) -> Array:
    return extreme(x, "max", tuple(range(2, x.ndim)))


@operator("GlobalLpPool")
def _global_norm(x: TracedArray, *, p: int = 2) -> Array:
    return p_norm(x, tuple(range(2, x.ndim)), p).astype(x.dtype, copy=False)
