"""A split reduction, for segments that are too few to fill a GPU, as in batch norm. Many work-groups share each.

A segment is the elements that reduce to one output. Each stage leaves partial results, which a small launch
combines. The per-element stores are one elementwise launch.
"""

from types import ModuleType

from dpprims.kernels.elementwise import gpu_vector
from dpprims.kernels.elementwise.gpu_shapes import VECTOR
from dpprims.kernels.reduction import gpu_columns, gpu_group
from dpprims.kernels.reduction.gpu_sweep import in_parts
from dpprims.kernels.reduction.stages import invariant_nodes, levels, split_stores
from dpprims.selector import BEST, FAIR, GOOD, Device, Loop, Params, Planner, Variant, round_up
from dpprims.selector.expression import REDUCTIONS, SAMPLE_FRACTION, Expr, frontier, lift, variable, walk
from dpprims.selector.loop import restride
from dpprims.selector.program import Store
from dpprims.selector.sizes import unguarded

ELEMENTS_PER_ITEM = 16  # the minimum, below which the partial results would cost more than the data
MIN_PARTS = 4  # with fewer, the extra launches cost more than the idle units
SAMPLE_COST = SAMPLE_FRACTION // 4  # A sampling pass is split as if it read 1 / SAMPLE_COST of the elements.
# The operations on totals that are worth doing once per segment, rather than once per element.
ARITHMETIC = frozenset({"add", "sub", "mul", "div", "fma", "sqrt", "max", "neg", "log", "log1p", "where"})


def _kernel_for(loop: Loop, device: Device) -> ModuleType:
    """Return the module whose kernel suits the layout of `loop`."""
    return gpu_group if unguarded(gpu_group.priority, Params("step", loop), device) == GOOD else gpu_columns


def _parts(loop: Loop, device: Device, fraction: int = 1) -> int:
    """Return the number of work-groups that should share each segment, when one in `fraction` elements is read."""
    dispatch = _kernel_for(loop, device).launch_shape(in_parts(loop), device).dispatch
    items = max(dispatch.groups * dispatch.group_size, 1)
    return int(max(min(device.busy_items, loop.size // (ELEMENTS_PER_ITEM * fraction)) // items, 1))


def priority(params: Params[Loop], device: Device) -> int:
    # FAIR + 1 ranks below gpu_group and gpu_columns, which are FAIR at worst, but above ref.
    return BEST if _parts(params.work.collapsed, device) >= MIN_PARTS else FAIR + 1


def _invariants_of_totals(loop: Loop, per_element: list[Store]) -> list[Expr]:
    """Return the outermost loop-invariant floats that the per-element stores compute from the totals."""
    invariant, found = invariant_nodes(loop), set[Expr]()
    for node in walk(value for _, value in per_element):
        is_hoistable = node.op in ARITHMETIC and node.dtype.is_float and node in invariant
        if node.op in REDUCTIONS or (is_hoistable and not found.isdisjoint(node.args)):
            found.add(node)
    return frontier((value for _, value in per_element), found)


def _reduce(loop: Loop, reductions: list[Expr], stores: list[Store], parts: int, planner: Planner) -> None:
    """Compute `reductions` in `parts`, and then combine the parts and do `stores`, which are made once per segment."""
    parts, rank = round_up(parts, VECTOR) if parts > VECTOR else max(parts, 2), len(loop.shape)
    partials = [planner.scratch((*loop.segment_shape, parts)) for _ in reductions]
    first_parts = [each.transpose(range(rank)) for each in partials]
    shared = in_parts(loop.with_stores(zip(first_parts, reductions, strict=True)), parts)
    targets = [each.transpose([rank, *range(rank)]) for each in partials]
    _kernel_for(loop, planner.device).launch(shared.with_stores(zip(targets, shared.values, strict=True)), planner)

    shape, names = (*loop.segment_shape, parts), {node: variable(str(number)) for number, node in enumerate(reductions)}
    named = Loop(loop.shape, tuple(stores)).replaced(names).stores
    finish = Loop(shape, restride(named, lambda tensor: tensor.view(shape, (*tensor.strides, 0))), (rank,))
    ops = ["reduce_sum" if node.op == "sample_mean" else node.op for node in reductions]
    combined = {names[node]: Expr.apply(op, each) for node, op, each in zip(reductions, ops, partials, strict=True)}
    planner.include(finish.replaced(combined), [gpu_group.VARIANT, gpu_columns.VARIANT])


def plan(params: Params[Loop], planner: Planner, parts: int = 0) -> None:
    loop = params.work.collapsed
    while passes := levels(loop):
        (per_element, per_segment), is_last = split_stores(loop), len(passes) == 1
        saved = _invariants_of_totals(loop, per_element) if is_last else passes[0]
        scratch = {node: planner.scratch(loop.segment_shape) for node in saved}
        stores = [(tensor, node) for node, tensor in scratch.items()] + (per_segment if is_last else [])
        fraction = SAMPLE_COST if passes[0][0].op == "sample_mean" else 1
        count = parts or unguarded(_parts, loop, planner.device, fraction)
        _reduce(loop, passes[0], stores, count, planner)
        loop = loop.with_stores(per_element) if is_last else loop
        loop = loop.replaced({node: lift(tensor) for node, tensor in scratch.items()})
    for stores, shape in zip(split_stores(loop), (loop.shape, loop.segment_shape), strict=True):
        if stores:
            views = restride(stores, lambda tensor: tensor.view(shape, tensor.strides))  # noqa: B023
            planner.include(Loop(shape, views), [gpu_vector.VARIANT])


VARIANT = Variant("gpu_split", gpu_group.KEY, plan, priority, gpu_group.validate, {"parts": (4, 16, 64)})
