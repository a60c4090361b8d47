"""The variant for windows and resampling in bfyx (NCHW), where each vector lane would gather from an index of its own.

Planes are interleaved into a blocked layout on the way in, and separated on the way out. In between, the lanes of a
vector lie across planes, so they share one index and a gather is a plain load.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

from dpprims.kernels.elementwise import cpu_transpose, cpu_vector
from dpprims.selector import BEST, ON_CPU, Device, DType, Loop, Params, Planner, Tensor, Variant
from dpprims.selector.expression import Expr, lift, runtime_scalar, steps_of_take, tensors_in
from dpprims.selector.sizes import always_equal, hint

COPIES = (cpu_transpose.VARIANT, cpu_vector.VARIANT)
# The block sizes, best first. The first that divides the number of planes is used.
PLANES_PER_BLOCK = (64, 32, 48, *range(128, 5, -1))
MIN_ELEMENTS = 1 << 12  # below this, the copies cost more than they save


def _takes(loop: Loop) -> list[Expr]:
    return [node for node in loop.nodes if node.op == "take"]


def _span(take: Expr) -> int:
    """Return the number of elements from the first that a gather can read to the last."""
    return 1 + sum(stride * (size - 1) for stride, size in steps_of_take(take))


def _lies_in_planes(take: Expr) -> bool:
    """Whether a gather's source is a stack of planes along the first axis, and each read stays in its own plane."""
    plane_stride, *others = take.leaf.strides
    return not any(others) and all(stride >= 0 for stride, _ in steps_of_take(take)) and _span(take) <= plane_stride


def _per_plane(loop: Loop) -> list[Tensor]:
    """Return the tensors that vary from plane to plane, except those that are gathered from."""
    read = (node.leaf for node in loop.nodes if node.op == "operand" and isinstance(node.leaf, Tensor))
    return [tensor for tensor in dict.fromkeys([*loop.targets, *read]) if tensor.strides[0]]


def validate(params: Params[Loop], device: Device) -> str | None:
    """Return the reason to refuse, if any. The first axis of the collapsed loop counts the planes."""
    loop = params.work.collapsed
    takes = _takes(loop)
    indices = tensors_in([take.args[0] for take in takes])
    if not any(each.strides[loop.kept[-1]] for each in indices) or any(each.strides[0] for each in indices):
        return "needs computed indices that vary along the fastest axis, and not along the slowest"
    if hint(loop.shape[0]) < PLANES_PER_BLOCK[-1] or hint(loop.size) < MIN_ELEMENTS:
        return f"needs {PLANES_PER_BLOCK[-1]} planes and {MIN_ELEMENTS} elements"
    per_plane = _per_plane(loop)
    if any(each.dtype.compute_type != DType.FLOAT32 for each in (*per_plane, *(take.leaf for take in takes))):
        return "takes planes of float16 and float32"
    if max(hint(_span(take)) for take in takes) * hint(loop.shape[0]) > len(takes) * hint(loop.size):
        return "would copy more of each plane than is read"
    windowed = any(each.strides[axis] for each in per_plane for axis in loop.reduced)
    return None if all(map(_lies_in_planes, takes)) and not windowed else "needs planes that lie one after another"


def plan(inner: Sequence[Variant], params: Params[Loop], planner: Planner) -> None:
    loop = params.work.collapsed
    block = next((count for count in PLANES_PER_BLOCK if always_equal(loop.shape[0] % count, 0)), loop.shape[0])
    reduced = [axis + 1 for axis in loop.reduced]
    loop = loop.viewed(lambda tensor: tensor.split(0, (loop.shape[0] // block, block)), reduced)

    @functools.cache
    def interleaved(tensor: Tensor, is_read: bool) -> Tensor:
        """Return scratch for `tensor` with a block's planes as the fastest axis. If `is_read`, copy it there."""
        shape = tuple(size if stride else 1 for size, stride in zip(tensor.shape, tensor.strides, strict=True))
        blocked = planner.scratch(shape, order=(0, *range(2, tensor.rank), 1))
        if is_read:
            planner.include(Loop(shape, ((blocked, lift(tensor.view(shape, tensor.strides))),)), COPIES)
        return blocked

    def taken(take: Expr) -> Expr:
        planes = take.leaf.view((*loop.shape[:2], _span(take)), (*take.leaf.strides[:2], 1))
        origin = interleaved(planes, True).narrow(2, 0, 1).along(range(3), len(loop.shape))
        return Expr("take", (take.args[0] * runtime_scalar(block),), origin)

    per_plane = _per_plane(loop)
    read = {lift(each): lift(interleaved(each, True)) for each in loop.sources if each in per_plane}
    values = loop.replaced(read | {take: taken(take) for take in _takes(loop)}).values
    results = [interleaved(target, False) for target in loop.targets]
    planner.include(Loop(loop.shape, tuple(zip(results, values, strict=True)), loop.reduced), inner, windowed=True)
    for target, blocked in zip(loop.targets, results, strict=True):
        planner.include(Loop(blocked.shape, ((target.view(blocked.shape, target.strides), lift(blocked)),)), COPIES)


def around(inner: Sequence[Variant]) -> Variant:
    """Return the variant that runs the interleaved loop on the best of `inner`."""
    return Variant("cpu_interleaved", replace(ON_CPU, windowed=True), functools.partial(plan, inner), BEST, validate)
