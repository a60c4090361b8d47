"""Tunes a graph's heavy layers, each as a plain call on random data. Its records then serve the graph."""

from dataclasses import replace

import numpy as np

from dpprims.core.apply import apply
from dpprims.core.modes import at_precision
from dpprims.core.operands import Array, Packed, array_on
from dpprims.core.primitive import Primitive
from dpprims.core.transfers import uploaded
from dpprims.graph.planning import selection_for
from dpprims.graph.steps import Lowered, Step
from dpprims.runtime.progress import progress
from dpprims.runtime.stream import Stream
from dpprims.selector import Tensor


def _random_array(tensor: Tensor, stream: Stream) -> Array | Packed:
    reaches = [max(size - 1, 0) * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True)]
    host = np.random.default_rng(0).uniform(0.5, 1, 1 + sum(map(abs, reaches))).astype(tensor.dtype)
    start = -sum(reach for reach in reaches if reach < 0)
    array = array_on(uploaded(host, stream).get_array().usm_data, replace(tensor, start=start))
    return Packed(array) if tensor.packed else array


def tune(lowered: Lowered, stream: Stream) -> None:
    """Tune each layer that is worth it and has no record yet. This must be called under `autotune`."""
    untuned: dict[str, Step] = {}
    for step in lowered.steps:
        selection = selection_for(step, stream.device, {})
        if selection and not selection.tuned and step.work.is_worth_tuning:
            untuned[selection.problem] = step
    for step in progress(untuned.values(), "tuning", "layer"):
        node, params = step.nodes[0], step.params
        assert params is not None and isinstance(node.op, Primitive)
        given = [
            params.operands.get(node.op.operand_name(slot, len(node.operands))) for slot in range(len(node.operands))
        ]
        # Numbers get an arbitrary value, and absent operands stay None.
        operands = tuple(_random_array(each, stream) if isinstance(each, Tensor) else each and 0.5 for each in given)
        out = params.results[0] if len(params.results) == 1 else None
        with at_precision(params.precision):
            apply(node.op, operands, node.options, out and _random_array(out, stream))
