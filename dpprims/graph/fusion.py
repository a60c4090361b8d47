"""Fuses steps, by substituting the expression that one step stores for another step's load of it.

It knows no primitive: a bias, a residual, an activation, its gradient and an optimizer's rule all fuse by one rule.
"""

from collections import Counter
from collections.abc import Callable

from dpprims.graph.steps import Lowered, Step
from dpprims.kernels.reduction.stages import levels, split_stores
from dpprims.selector import DType, Loop, Tensor
from dpprims.selector.expression import Expr, lift, substitute, walk
from dpprims.selector.loop import restride
from dpprims.selector.program import Store
from dpprims.selector.sizes import attempt
from dpprims.selector.tensor import NO_SLOT

MAX_NODES = 160  # in a fused step's expressions, beyond which registers spill and compiles get slow
MAX_DEQUANTISATION_NODES = 7  # those of (float(x) - float(zero point)) * scale
MAX_SLOTS = 16  # limits both the slots and the stores of a fused step, since each needs a pointer in a register


def _axes_by_stride(tensor: Tensor) -> list[int]:
    return sorted((axis for axis in range(tensor.rank) if tensor.strides[axis]), key=lambda a: -abs(tensor.strides[a]))


def _reindexed(loop: Loop, own_view: Tensor, other_view: Tensor) -> tuple[Store, ...] | None:
    """Express `loop`'s stores in another loop's index space, given each loop's view of the same elements.

    Return None if strides cannot express that, or if either loop is empty and so would not run the other's stores.
    """
    if not (loop.size and other_view.size and loop.size == own_view.distinct == other_view.distinct):
        return None
    own_axes, other_axes = _axes_by_stride(own_view), _axes_by_stride(other_view)
    shape, views = other_view.transpose(other_axes).shape, {}
    for tensor in loop.tensors:
        if (view := tensor.transpose(own_axes).reshaped(shape)) is None:
            return None
        views[tensor] = view.along(other_axes, other_view.rank).broadcast_to(other_view.shape)
    return restride(loop.stores, views.__getitem__) if views[own_view] == other_view else None


def _read_back(target: Tensor, value: Expr, rounds: bool) -> Expr:
    """Return what a load would give after `value` was stored. It rounds and overflows as in plain calls."""
    is_exact = target.dtype.is_float and (target.dtype.compute_type == target.dtype or not rounds)
    return value.to(DType.WEAK_FLOAT if is_exact else target.dtype)


def _forwarded(stores: tuple[Store, ...], earlier: tuple[Store, ...], consumer: Step) -> tuple[Store, ...] | None:
    """Replace the loads in `stores` with the values that `earlier` stores.

    Return None if `stores` also read those slots through another view, or at computed indices.
    """
    rounds = not consumer.nodes[0].is_post_op
    values = {lift(target): _read_back(target, value, rounds) for target, value in earlier}
    slots = {target.slot for target, _ in earlier}
    for node in walk(value for _, value in stores):
        if isinstance(node.leaf, Tensor) and node.leaf.slot in slots and node not in values:
            return None
    return tuple((target, substitute(value, values)) for target, value in stores)


def _fused(host: Step, guest: Step, stores: tuple[Store, ...]) -> Step | None:
    """Return `host` with `stores`, which include the work of `guest`, unless that is too much for one kernel."""
    step = host.with_stores(stores, guest)
    assert step.work.epilogue is not None
    is_small = (
        len(step.work.epilogue.nodes) <= MAX_NODES and max(len(step.reads | step.writes), len(stores)) <= MAX_SLOTS
    )
    return step if is_small else None


def _can_share_kernel(first: Loop, second: Loop) -> bool:
    """A kernel has one compute type, and only float32 kernels are tuned for speed."""
    return first.compute_type == second.compute_type == DType.FLOAT32


def _needs_transposing(epilogue: Loop, written: Tensor, size: int) -> bool:
    """Whether a tensor of `size` elements is strided along the fastest axis of `written`, where the vectors lie."""
    fastest = [axis for axis, stride in enumerate(written.strides) if stride == 1]
    full = [tensor for tensor in epilogue.tensors if tensor.distinct == size and tensor.slot != NO_SLOT]
    return any(tensor.strides[axis] != 1 for tensor in full for axis in fastest)


def _with_epilogue(producer: Step, consumer: Step, readers: Counter[int]) -> Step | None:
    """Return `producer` with `consumer` fused into its epilogue, or None if they cannot be fused."""
    first, second = producer.work.epilogue, consumer.work.epilogue
    if not first or not second or not _can_share_kernel(first, second):
        return None
    for loaded in second.sources:
        for written in (each for each in first.targets if each.slot == loaded.slot):
            moved = _reindexed(second, loaded, written)
            if moved and (stores := _forwarded(moved, first.stores, consumer)):
                # Only the elementwise family has transposing kernels, and those write one layout.
                can_transpose = producer.work.is_elementwise and len(first.stores) == readers[loaded.slot] == 1
                if not can_transpose and _needs_transposing(Loop(first.shape, moved), written, second.size):
                    return None
                return _fused(producer, consumer, first.stores + stores)
    return None


def _has_hazard(producer: Step, consumer: Step, concatenations: set[int]) -> bool:
    """Whether the result of the fused step could depend on the order of its loads and stores."""
    conflicts = consumer.writes & (producer.reads | producer.writes)
    if not producer.work.is_elementwise:
        # It may take several launches, so an update in place may be stored before the consumer reads the old value.
        conflicts |= consumer.reads & producer.reads & producer.writes
    return bool(conflicts - concatenations)


def fuse_epilogues(lowered: Lowered) -> None:
    """Fuse each elementwise step into the last step that it depends on. It can always be moved up that far."""
    steps, readers = list[Step](), lowered.readers()
    last_write: dict[int, int] = {}
    last_read: dict[int, int] = {}
    for step in lowered.steps:
        writers = [last_write.get(slot, -1) for slot in step.reads | step.writes]
        place = max(-1, *writers, *(last_read.get(slot, -1) for slot in step.writes))
        may_fuse = (
            step.work.is_elementwise and place >= 0 and not _has_hazard(steps[place], step, lowered.concatenations)
        )
        if may_fuse and (fused := attempt(_with_epilogue, steps[place], step, readers)):
            readers.subtract(step.reads & steps[place].writes)
            steps[place] = _without_dead_stores(fused, lambda slot: readers[slot] > 0) or fused
        else:
            place = len(steps)
            steps.append(step)
        last_write.update(dict.fromkeys(step.writes, place))
        last_read.update({slot: max(place, last_read.get(slot, -1)) for slot in step.reads})
    lowered.steps = steps


def _makes_one_pass(loop: Loop) -> bool:
    """Whether it reads its inputs once, so that an expression in place of a load is evaluated once."""
    return loop.is_elementwise or (len(levels(loop)) == 1 and not split_stores(loop).per_element)


def _only_widens(loop: Loop) -> bool:
    """Whether it only converts to the compute type. Kernels do that as they load, so it is free to repeat."""
    (target, value), *others = loop.stores
    if others or value.op != "operand" or not isinstance(source := value.leaf, Tensor):
        return False
    widens = source.dtype.is_float and source.dtype != target.dtype == source.dtype.compute_type
    return widens and source.strides == target.strides


def _dequantises(loop: Loop) -> bool:
    """Whether it only turns narrow integers into floats. Its readers had better repeat that than read the floats."""
    full = [each for each in loop.sources if each.distinct == loop.size]
    is_short = len(loop.stores) == 1 and len(loop.nodes) <= MAX_DEQUANTISATION_NODES and not loop.gathers
    return is_short and loop.targets[0].dtype.is_float and {each.dtype.is_narrow_integer for each in full} == {True}


def _with_prologue(producer: Step, consumer: Step, is_only_reader: bool) -> Step | None:
    """Return `consumer` with `producer` computed in place of its load, or None if that is impossible or too costly."""
    first, second = producer.work.epilogue, consumer.work.epilogue
    assert first and second
    is_cheap = (is_only_reader and _makes_one_pass(second)) or _only_widens(first) or _dequantises(first)
    if not is_cheap or not _can_share_kernel(first, second) or (first.gathers and second.reduces):
        return None
    written = first.targets[0]
    loaded = next(each for each in second.sources if each.slot == written.slot)
    moved = _reindexed(first, written, loaded) if loaded.distinct == second.size else None
    stores = moved and _forwarded(second.stores, moved, consumer)
    return _fused(consumer, producer, stores) if stores else None


def fuse_prologues(lowered: Lowered, may_move: Callable[[Loop], bool] = lambda loop: True) -> None:
    """Move each elementwise step whose result has one reader down into that reader. A widening moves into them all."""
    steps, readers = dict[int, Step](), lowered.readers()
    writers = Counter(slot for step in lowered.steps for slot in step.writes)
    last_write: dict[int, int] = {}
    for place, step in enumerate(lowered.steps):
        for slot in sorted(step.reads) if step.work.accepts_prologue else ():
            producer = steps.get(last_write.get(slot, -1))
            if not producer or not producer.work.is_elementwise or writers[slot] > 1:
                continue
            if producer.work.epilogue is None or not may_move(producer.work.epilogue):
                continue
            if producer.reads & step.writes or any(last_write.get(s, -1) >= last_write[slot] for s in producer.reads):
                continue  # its inputs have changed by then
            is_only_reader = len(producer.work.targets) == readers[slot] == 1
            if fused := attempt(_with_prologue, producer, step, is_only_reader):
                step = fused
                if is_only_reader:
                    del steps[last_write[slot]]
        steps[place] = step
        last_write.update(dict.fromkeys(step.writes, place))
    lowered.steps = list(steps.values())


def _without_dead_stores(step: Step, is_live: Callable[[int], bool]) -> Step | None:
    """Return `step` without its stores to dead slots, or None if it has no others."""
    if not any(map(is_live, step.writes)):
        return None
    if all(map(is_live, step.writes)) or (epilogue := step.work.epilogue) is None:
        return step
    return step.with_stores((target, value) for target, value in epilogue.stores if is_live(target.slot))


def remove_dead_stores(lowered: Lowered) -> None:
    """Remove the stores that nothing reads, such as a gradient that was not asked for."""
    live, steps = lowered.observed, []
    for step in reversed(lowered.steps):
        if kept := _without_dead_stores(step, live.__contains__):
            live |= kept.reads
            steps.append(kept)
    lowered.steps = steps[::-1]


def fuse(lowered: Lowered) -> None:
    remove_dead_stores(lowered)
    fuse_prologues(lowered, _dequantises)  # or they would join their producers, which would then store floats
    for improve in (remove_dead_stores, fuse_epilogues, fuse_prologues, remove_dead_stores):
        improve(lowered)
