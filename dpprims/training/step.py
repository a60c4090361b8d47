"""`train_step`: forward, backward and update as one graph.

With loss scaling or several ranks there are two graphs, because the update must wait for a check or an exchange.
"""

import gc
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import dpnp
import optree

from dpprims.core import checks
from dpprims.core.modes import at_precision, checked_precision, current_mode
from dpprims.core.operands import Array, identity_of
from dpprims.core.transfers import downloaded
from dpprims.graph import trees
from dpprims.graph.compiled import Compiled
from dpprims.graph.explanation import GraphExplanation
from dpprims.graph.feeds import CommitFeed
from dpprims.graph.graph import TracedArray
from dpprims.graph.tracer import Tracer
from dpprims.optimizers.optimizer import Optimizer
from dpprims.primitives.concatenate import concatenate
from dpprims.primitives.reorder import reorder
from dpprims.runtime.stream import Action, run_atomically
from dpprims.selector import DType
from dpprims.training.backward import backward
from dpprims.training.gradients import check_parameters, is_learnable
from dpprims.training.ranks import Ranks

FIRST_SCALE, MAX_SCALE, MIN_SCALE = 2.0**16, 2.0**24, 2.0**-14
STEPS_TO_GROW = 2000  # without an overflow, after which the scale doubles
# What the flat array between the two graphs holds for a parameter: its gradient, its new value, or nothing.
GRADIENT, STATE, UNTOUCHED = "g", "s", "-"


class TrainStep:
    """Made by `train_step`. `skipped` says whether the last call met an overflow."""

    def __init__(
        self,
        fn: Callable[..., Any],
        params: Any,
        optimizer: Optimizer,
        scale: float | None,
        comm: Any,
        precision: DType | None,
    ) -> None:
        self._precision = precision
        self._fn, self._params, self._optimizer, self._first_scale = fn, params, optimizer, scale
        self._ranks = None if comm is None else Ranks(comm)
        self._local_samples = self._total_samples = 1.0  # this rank's samples, and all ranks'
        self.skipped = False
        self._adopt(*trees.flatten(params))
        if self._ranks:
            self._ranks.start_alike(self._arrays)

    def _adopt(self, leaves: list[Any], structure: Any) -> None:
        check_parameters("train_step", leaves)
        self._leaves, self._structure = leaves, structure
        by_key = optree.tree_leaves(self._params)  # in sorted order, which is the same on every rank
        self._arrays = list({identity_of(each): each for each in by_key if isinstance(each, dpnp.ndarray)}.values())
        if not self._arrays:
            raise ValueError("train_step: params holds no dpnp array")
        used = {getattr(self._fn, "__name__", "fn"): self._fn, "params": tuple(leaves)}
        self._whole_step, self._gradients, self._update = (
            Compiled(function, new_tracer=self._new_tracer, reads=reads)
            for function, reads in (
                (self._trace_whole_step, used),
                (self._trace_gradients, used),
                (self._trace_update, {}),
            )
        )

    def _new_tracer(self) -> Tracer:
        return Tracer("train_step", self._arrays[0].sycl_queue, self._rng_counter)

    def _rng_counter(self) -> tuple[int, int]:
        return self._optimizer.progress.steps, self._ranks.rank if self._ranks else 0

    @property
    def loss_scale(self) -> float | None:
        """The loss scale that the next step will use, or None without loss scaling."""
        return self._first_scale and (self._optimizer.progress.loss_scale or self._first_scale)

    def _differentiate(
        self, traced: list[TracedArray], args: Any, kwargs: Any, seed: Any = 1.0
    ) -> tuple[Any, dict[TracedArray, Any]]:
        """Trace the function and its backward pass. Return the loss, and the gradients by parameter.

        `traced` holds the traced value of each of `self._arrays`.
        """
        by_identity = dict(zip(map(identity_of, self._arrays), traced, strict=True))
        leaves = (by_identity[identity_of(each)] if isinstance(each, dpnp.ndarray) else each for each in self._leaves)
        with trees.unchanged("train_step", params := self._structure.unflatten(leaves)), at_precision(self._precision):
            loss = self._fn(params, *args, **kwargs)
        learned = list(filter(is_learnable, traced))
        found = zip(learned, backward(current_mode.get().tracer, loss, learned, seed), strict=True)
        if not (gradients := {value: gradient for value, gradient in found if gradient is not None}):
            raise ValueError("train_step: the loss depends on none of the parameters")
        return loss, gradients

    def _trace_whole_step(self, *args: Any, **kwargs: Any) -> Any:
        loss, gradients = self._differentiate(list(map(current_mode.get().tracer.value_of, self._arrays)), args, kwargs)
        self._optimizer.step(list(gradients), list(gradients.values()))
        current_mode.get().tracer.feeds.append(CommitFeed(self._progress_actions))
        return loss

    def _trace_gradients(self, *args: Any, **kwargs: Any) -> Any:
        """Return one flat array of the loss, the gradients and the new state, weighted by this rank's sample count.

        With it comes a string of GRADIENT, STATE or UNTOUCHED for each array. The parameters are not written.
        """
        tracer = current_mode.get().tracer
        scale, share, gradient_weight = tracer.numbers(
            lambda: (self.loss_scale or 1.0, self._local_samples, self._local_samples / (self.loss_scale or 1.0))
        )
        traced = [tracer.value_of(array).copy() for array in self._arrays]  # the copies that are not written fold away
        loss, gradients = self._differentiate(traced, args, kwargs, scale)
        part_kinds = "".join(GRADIENT if x in gradients else STATE if x.volatile else UNTOUCHED for x in traced)
        changed = [x for x in traced if x in gradients or x.volatile]
        parts = [(loss, share), *((gradients[x], gradient_weight) if x in gradients else (x, share) for x in changed)]
        dtype = DType.FLOAT64 if any(part.dtype == DType.FLOAT64 for part, _ in parts) else DType.FLOAT32
        return concatenate([part.reshape(-1).astype(dtype, copy=False) * weight for part, weight in parts]), part_kinds

    def _trace_update(self, flat: TracedArray, part_kinds: str) -> Any:
        """Divide `flat` by the total sample count, apply it to the parameters, and return the mean loss."""
        (weight,) = current_mode.get().tracer.numbers(lambda: (1 / self._total_samples,))
        changed = [(array, kind) for array, kind in zip(self._arrays, part_kinds, strict=True) if kind != UNTOUCHED]
        starts = itertools.accumulate((array.size for array, _ in changed), initial=1)  # the loss comes first
        for (array, kind), start in zip(changed, starts, strict=False):
            mean = flat[start : start + array.size].reshape(array.shape) * weight
            if kind == GRADIENT:
                self._optimizer.step(array, mean.astype(DType(array.dtype.name).compute_type, copy=False))
            else:
                reorder(mean, out=array)
        current_mode.get().tracer.feeds.append(CommitFeed(self._progress_actions))
        return flat[0] * weight

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        if current_mode.get().tracer:
            raise TypeError("train_step: a step is compiled already, and cannot be called during a trace")
        leaves, structure = trees.flatten(self._params)
        if structure != self._structure or not all(map(operator.is_, leaves, self._leaves)):
            self._adopt(leaves, structure)
            gc.collect()  # the old graphs hold the old arrays, which would hide from the optimizer that they are gone
        if self._ranks or self._first_scale:
            return self._run_two_graphs(args, kwargs)
        return self._whole_step(*args, **kwargs)

    def _progress_actions(self) -> list[Action]:
        """Return the actions that count a step and adjust the loss scale. They run atomically with the update."""
        progress = self._optimizer.progress
        changes: dict[str, Any] = {"steps": progress.steps + 1}
        if scale := self.loss_scale:
            streak = 0 if self.skipped else (progress.steps_at_scale + 1) % STEPS_TO_GROW
            factor = 0.5 if self.skipped else 1 if streak else 2
            changes |= {
                "steps_at_scale": streak,
                "loss_scale": min(max(scale * factor, MIN_SCALE), max(scale, MAX_SCALE)),
            }
        return [(vars(progress).update, changes)]

    def _run_two_graphs(self, args: Any, kwargs: Any) -> Array:
        if self._ranks:
            self._local_samples = float(_batch_size(args, kwargs))
            flat, part_kinds, self._total_samples = self._ranks.summed(
                self._local_samples, lambda: self._gradients(*args, **kwargs), self._arrays[0].sycl_queue
            )
        else:
            flat, part_kinds = self._gradients(*args, **kwargs)
        self.skipped = bool(self.loss_scale) and math.isnan(downloaded(_zero_if_finite(flat)))
        if not self.skipped:
            return self._update(flat, part_kinds)
        run_atomically(self._progress_actions())
        return flat[0] / self._total_samples

    def explain(self, *args: Any, **kwargs: Any) -> GraphExplanation:
        """The kernels and fusions of a step; under `comm` or loss scaling, of all but its update. Runs nothing."""
        return (self._gradients if self._ranks or self._first_scale else self._whole_step).explain(*args, **kwargs)


_zero_if_finite = Compiled(lambda flat: (flat * 0).sum())


def _batch_size(args: Any, kwargs: Any) -> int:
    """Return the length of the first argument that has an axis, or 1 if there is none."""
    arrays = (each for each in optree.tree_leaves((args, kwargs)) if getattr(each, "ndim", 0))
    return next((len(each) for each in arrays), 1)


def train_step(
    fn: Callable[..., Any],
    params: Any,
    optimizer: Optimizer,
    *,
    loss_scale: float | str | None = None,
    comm: Any = None,
    precision: str | None = None,
) -> TrainStep:
    """`step(*args)` returns `fn(params, *args)`, and moves the arrays of `params` in place down its gradient.

    An entry that `fn` writes to is state, and one that the loss does not depend on is left alone. `loss_scale` is the
    scale to start from, or "dynamic" for 2**16; a step that overflows changes nothing and halves it. `comm` is an
    mpi4py communicator, over which the gradients are averaged by the length of each rank's first array.
    `precision` is as `dp.precision` around `fn`.
    """
    if not callable(fn):
        raise TypeError(f"train_step: fn must be a function, got {type(fn).__name__}")
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"train_step: optimizer must be one such as dp.SGD, got {type(optimizer).__name__}")
    if isinstance(loss_scale, str) and loss_scale != "dynamic":
        raise ValueError(f'train_step: loss_scale must be a number or "dynamic", got {loss_scale!r}')
    scale = FIRST_SCALE if loss_scale == "dynamic" or loss_scale is True else loss_scale
    if scale is not None:
        scale = checks.number("train_step", "loss_scale", scale, low=MIN_SCALE)
    return TrainStep(fn, params, optimizer, scale, comm, checked_precision("train_step", precision))
