"""Joins steps, by putting the expression that one stores in the place of another's load.

It knows no primitive. A bias, a residual, an activation, its gradient and an optimizer's rule all fuse by one rule.
"""

from collections import Counter
from collections.abc import Callable

from dpprims.graph.steps import Lowered, Step
from dpprims.kernels.reduction.stages import levels, split_stores
from dpprims.selector import DType, Loop, Tensor
from dpprims.selector.expression import Expr, lift, substitute, walk
from dpprims.selector.loop import restride
from dpprims.selector.program import Store
from dpprims.selector.tensor import NO_SLOT

MAX_NODES = 160  # of a fused expression, beyond which registers spill and compiles get slow
MAX_SLOTS = 16


def _by_stride(tensor: Tensor) -> list[int]:
    return sorted((axis for axis in range(tensor.rank) if tensor.strides[axis]), key=lambda a: -abs(tensor.strides[a]))


def _moved(loop: Loop, mine: Tensor, theirs: Tensor) -> tuple[Store, ...] | None:
    """`loop`'s stores over another loop's indices, given how each sees the same elements. None if no strides do it."""
    source, target = _by_stride(mine), _by_stride(theirs)
    shape, views = theirs.transpose(target).shape, {}
    if not 0 < loop.size == mine.distinct == theirs.distinct:
        return None
    for tensor in loop.tensors:
        if (view := tensor.transpose(source).reshaped(shape)) is None:
            return None
        views[tensor] = view.along(target, theirs.rank).broadcast_to(theirs.shape)
    return restride(loop.stores, views.__getitem__) if views[mine] == theirs else None


def _loaded(target: Tensor, value: Expr) -> Expr:
    """What would be read back. float16 stays unrounded."""
    return value.to(DType.WEAK_FLOAT if target.dtype.is_float else target.dtype)


def _joined(stores: tuple[Store, ...], earlier: tuple[Store, ...]) -> tuple[Store, ...] | None:
    """`stores` with the values of `earlier` in place of their loads. None if they read those slots in another way."""
    values = {lift(target): _loaded(target, value) for target, value in earlier}
    slots = {target.slot for target, _ in earlier}
    for node in walk(value for _, value in stores):
        if isinstance(node.leaf, Tensor) and node.leaf.slot in slots and node not in values:
            return None
    return tuple((target, substitute(value, values)) for target, value in stores)


def _rounds_on_purpose(step: Step) -> bool:
    """A conversion to float16 must not be lost by fusing."""
    work = step.work
    return any(each.dtype == DType.FLOAT16 for each in work.targets) and all(
        t.dtype != DType.FLOAT16 for t in work.sources
    )


def _is_sound(fused: Step, *parts: Step) -> bool:
    """A loop's tensors decide the type that it computes in, and that must not change as stores go."""
    assert fused.loop is not None
    if any(part.loop and part.loop.compute_type != DType.FLOAT32 for part in parts):
        return False
    if not fused.is_elementwise and not any(tensor.dtype.is_float for tensor in fused.work.sources):
        return False
    return len(walk(fused.loop.values)) <= MAX_NODES and len(fused.reads | fused.writes) <= MAX_SLOTS


def _with_epilogue(producer: Step, consumer: Step, readers: Counter[int]) -> Step | None:
    first, second = producer.loop, consumer.loop
    if not first or not second or _rounds_on_purpose(producer):
        return None
    for seen in second.sources:
        for written in (each for each in first.targets if each.slot == seen.slot):
            if (moved := _moved(second, seen, written)) and (stores := _joined(moved, first.stores)):
                # A kernel's vectors run along the fastest axis of its result.
                along = [axis for axis, stride in enumerate(written.strides) if stride == 1]
                full = [t for t in Loop(first.shape, moved).tensors if t.distinct == second.size and t.slot != NO_SLOT]
                crosses = any(tensor.strides[axis] != 1 for tensor in full for axis in along)
                if crosses and not (producer.is_elementwise and len(first.stores) == readers[seen.slot] == 1):
                    return None
                fused = producer.storing(first.stores + stores, consumer)
                return fused if _is_sound(fused, producer, consumer) else None
    return None


def fuse_epilogues(lowered: Lowered) -> None:
    """An elementwise step joins the last step that it has to wait for, as it can always move up to there."""
    steps, readers = list[Step](), lowered.readers()
    last_write: dict[int, int] = {}
    last_read: dict[int, int] = {}
    for step in lowered.steps:
        waits = [last_write.get(slot, -1) for slot in step.reads | step.writes]
        place = max(-1, *waits, *(last_read.get(slot, -1) for slot in step.writes))
        apart = place >= 0 and (step.writes - lowered.joined).isdisjoint(steps[place].reads | steps[place].writes)
        if step.is_elementwise and apart and (fused := _with_epilogue(steps[place], step, readers)):
            readers.subtract(step.reads & steps[place].writes)
            steps[place] = _without_dead_stores(fused, lambda slot: readers[slot] > 0) or fused
        else:
            place = len(steps)
            steps.append(step)
        last_write.update(dict.fromkeys(step.writes, place))
        last_read.update({slot: max(place, last_read.get(slot, -1)) for slot in step.reads})
    lowered.steps = steps


def _reads_once(step: Step) -> bool:
    """Whether it makes one pass over its inputs, so that a formula in place of a load is worked out once."""
    assert step.loop is not None
    return step.is_elementwise or (len(levels(step.loop)) == 1 and not split_stores(step.loop)[0])


def _with_prologue(producer: Step, consumer: Step) -> Step | None:
    first, second = producer.loop, consumer.loop
    assert first and second
    written = first.targets[0]
    seen = next(each for each in second.sources if each.slot == written.slot)
    moved = _moved(first, written, seen) if seen.distinct == second.size else None
    stores = moved and not (first.gathers and second.reduces) and _joined(second.stores, moved)
    fused = consumer.storing(stores, producer) if stores else None
    return fused if fused and _is_sound(fused, producer, consumer) else None


def _only_widens(step: Step) -> bool:
    """A kernel converts float16 as it loads it, so this costs nothing however often its result is read."""
    assert step.loop is not None
    (target, value), *others = step.loop.stores
    if others or value.op != "operand" or not isinstance(value.leaf, Tensor):
        return False
    return (value.leaf.dtype, target.dtype, value.leaf.strides) == (DType.FLOAT16, DType.FLOAT32, target.strides)


def fuse_prologues(lowered: Lowered) -> None:
    """An elementwise step whose result has one reader moves down into that reader. A widening moves into all."""
    steps, readers = dict[int, Step](), lowered.readers()
    writers = Counter(slot for step in lowered.steps for slot in step.writes)
    last_write: dict[int, int] = {}
    for place, step in enumerate(lowered.steps):
        for slot in sorted(step.reads & last_write.keys()) if type(step.work) is Loop else ():
            producer = steps.get(last_write[slot])
            if not producer or not producer.is_elementwise or _rounds_on_purpose(producer) or writers[slot] > 1:
                continue
            alone = len(producer.work.targets) == readers[slot] == 1
            is_cheap = (alone and _reads_once(step)) or _only_widens(producer)
            unchanged = all(last_write.get(each, -1) < last_write[slot] for each in producer.reads)
            if (
                is_cheap
                and unchanged
                and not producer.reads & step.writes
                and (fused := _with_prologue(producer, step))
            ):
                step = fused
                if alone:
                    del steps[last_write[slot]]
        steps[place] = step
        last_write.update(dict.fromkeys(step.writes, place))
    lowered.steps = list(steps.values())


def _without_dead_stores(step: Step, is_live: Callable[[int], bool]) -> Step | None:
    if not any(map(is_live, step.writes)):
        return None
    if step.loop is None or all(map(is_live, step.writes)):
        return step
    return step.storing([store for store in step.loop.stores if is_live(store[0].slot)])


def remove_dead_stores(lowered: Lowered) -> None:
    """Such as a gradient that nobody asked for."""
    live, steps = lowered.observed, []
    for step in reversed(lowered.steps):
        if kept := _without_dead_stores(step, live.__contains__):
            live |= kept.reads
            steps.append(kept)
    lowered.steps = steps[::-1]


def fuse(lowered: Lowered) -> None:
    for improve in (remove_dead_stores, fuse_epilogues, fuse_prologues, remove_dead_stores):
        improve(lowered)
