"""What all optimizers share: state that belongs to a parameter's memory, and the two ways to take a step."""

import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dpnp

from dpprims.core import checks
from dpprims.core.apply import DeferredCall, apply
from dpprims.core.modes import current_mode
from dpprims.core.operands import Array, Packed, allocation_of, count_holders, identity_of, not_an_array, own_view
from dpprims.core.primitive import Call, Description, Primitive, primitive
from dpprims.kernels import elementwise
from dpprims.optimizers.updates import Gradients, Rule
from dpprims.runtime.stream import Action, Stream, run_atomically
from dpprims.runtime.streams import stream_of
from dpprims.selector import DType, Loop
from dpprims.selector.expression import lift


@dataclass
class State:
    identity: tuple[Any, ...]
    parameter: Array  # this view keeps the memory alive, so that no other array can reuse its address
    buffers: dict[str, Array]
    steps: int = 0
    may_be_replaced: bool = False  # a checkpoint has been loaded since its last step


@dataclass
class Progress:
    """What `train_step` counts. It is kept here so that it is saved with the optimizer."""

    steps: int = 0  # includes skipped steps, and seeds the dropout masks
    loss_scale: float | None = None  # the current scale, if loss scaling is in use
    steps_at_scale: int = 0


class Optimizer:
    def __init__(self) -> None:
        self.progress = Progress()
        self.states: dict[tuple[Any, ...], State] = {}

    def rule(self) -> Rule:
        """Check the hyperparameters, which may have changed since the last step, and return the update rule."""
        raise NotImplementedError

    def numbers(self, steps: int) -> tuple[float, ...]:
        """The first operands of the rule, for a parameter that has had `steps` steps."""
        raise NotImplementedError

    def buffers(self, state: State) -> tuple[Array | None, ...]:
        """The other operands of the rule."""
        raise NotImplementedError

    def state(self, param: Array) -> dict[str, Any]:
        """The buffers of one parameter, and its count of steps. Empty before its first step."""
        state = self.states.get(self.identity_of(param))
        return {} if state is None else {**state.buffers, "step": state.steps}

    def step(self, params: Any, grads: Any) -> None:
        """Update `params` in place: an array, or lists and dicts of them, with `grads` to match. None skips one."""
        pairs = self._pairs(params, grads, "params")
        self.update(_optimizer_step, (), [((parameter, gradient), [parameter]) for parameter, gradient in pairs])

    def update(
        self, primitive: Primitive, options: tuple[Any, ...], calls: Sequence[tuple[tuple[Any, ...], Sequence[Array]]]
    ) -> None:
        """Run `primitive` with the rule as its last option. Each call has its operands, and the parameters it updates.

        All the calls are checked before any is run, and Ctrl-C cannot come between them.
        """
        options = (*options, self.rule())
        if tracer := current_mode.get().tracer:
            for operands, parameters in calls:
                apply(primitive, sum((tracer.step(self, each) for each in parameters), operands), options)
            return
        states = iter(self.states_of([each for _, parameters in calls for each in parameters]))
        by_stream = defaultdict[Stream, list[tuple[DeferredCall, list[State]]]](list)
        for operands, parameters in calls:
            call_states = list(itertools.islice(states, len(parameters)))
            extras = ((*self.numbers(each.steps), *self.buffers(each)) for each in call_states)
            call = apply(primitive, sum(extras, operands), options, deferred=True)
            by_stream[call.stream].append((call, call_states))
        for stream, group in by_stream.items():
            with stream.lock:
                launching = [action for call, _ in group for action in call.actions()]
                run_atomically(
                    launching + [x for _, call_states in group for each in call_states for x in self.counting(each, 1)]
                )

    def counting(self, state: State, steps: int) -> list[Action]:
        """Return the actions that add `steps` to a parameter's count. A new state is stored only when they run."""
        changes = {"steps": state.steps + steps, "may_be_replaced": False}
        return [(vars(state).update, changes), (operator.setitem, self.states, state.identity, state)]

    def _pairs(self, params: Any, grads: Any, path: str) -> Iterator[tuple[Any, Any]]:
        if grads is None:
            return
        if isinstance(params, Mapping):
            if not isinstance(grads, Mapping) or params.keys() != grads.keys():
                got = list(grads) if isinstance(grads, Mapping) else type(grads).__name__
                raise ValueError(
                    f"{type(self).__name__}: grads must have the keys of {path}, {list(params)}, got {got}"
                )
            keys: Any = params
        elif isinstance(params, list | tuple):
            if not isinstance(grads, list | tuple) or len(params) != len(grads):
                got = len(grads) if isinstance(grads, list | tuple) else type(grads).__name__  # type: ignore[assignment]
                raise ValueError(f"{type(self).__name__}: grads must have the {len(params)} items of {path}, got {got}")
            keys = range(len(params))
        else:
            yield params, grads
            return
        for key in keys:
            yield from self._pairs(params[key], grads[key], f"{path}[{key!r}]")

    def identity_of(self, parameter: Any) -> tuple[Any, ...]:
        if isinstance(parameter, Packed):
            raise TypeError(
                f"{type(self).__name__}: packed weights are a snapshot for inference, and cannot be trained"
            )
        if not isinstance(parameter, dpnp.ndarray):
            raise TypeError(f"{type(self).__name__}: {not_an_array('a parameter', type(parameter))}")
        return identity_of(parameter)

    def states_of(self, parameters: Sequence[Array]) -> list[State]:
        """The state of each parameter, or a new one."""
        states: dict[tuple[Any, ...], State] = {}
        for parameter in parameters:
            if (identity := self.identity_of(parameter)) in states:
                raise ValueError(f"{type(self).__name__}: a parameter of shape {parameter.shape} is given twice")
            states[identity] = self.states.get(identity) or State(identity, own_view(parameter), {})
        if self.states and (new := [each for each in states.values() if not each.steps]):
            self._drop_abandoned_states(new)
        return list(states.values())

    def adopt_states(self, states: Mapping[tuple[Any, ...], State]) -> None:
        """Add a checkpoint's states. Its arrays usually replace the earlier parameters, so that must not raise."""
        self._drop_abandoned_states([])
        for state in self.states.values():
            state.may_be_replaced = True
        self.states.update(states)

    def _drop_abandoned_states(self, new: Sequence[State]) -> None:
        """Drop the states of parameters that only the optimizer still refers to.

        Raise if a `new` parameter has the shape of one: it probably replaces that, and would silently lose its state.
        """
        for queue in {each.parameter.sycl_queue for each in self.states.values()}:
            stream_of(queue).wait()  # queued launches hold their operands
        held_by_us = Counter(allocation_of(each.parameter) for each in self.states.values())
        abandoned = [
            x for x in self.states.values() if count_holders(x.parameter) <= held_by_us[allocation_of(x.parameter)]
        ]
        shapes = {each.parameter.shape for each in new}
        for state in abandoned:
            if state.buffers and not state.may_be_replaced and state.parameter.shape in shapes:
                raise ValueError(
                    f"{type(self).__name__}: a new array of shape {state.parameter.shape} has taken the place of a "
                    "parameter, whose state would be lost: update parameters in place, as in `w[...] = new` or with "
                    "`out=w`, or make a new optimizer to start afresh"
                )
        for state in abandoned:
            del self.states[state.identity]

    @staticmethod
    def _buffer(state: State, name: str) -> Array:
        if name not in state.buffers:
            dtype = DType(state.parameter.dtype.name).compute_type.value
            state.buffers[name] = dpnp.zeros_like(state.parameter, dtype=dtype, order="K")
        return state.buffers[name]


def apply_or_update(
    primitive: Primitive, operands: tuple[Any, ...], options: tuple[Any, ...], optimizer: Any, *parameters: Any
) -> Any:
    """Run a `*_grad_weights` primitive, whose last option is the rule and whose last operands are the optimizer's."""
    if optimizer is None:
        return apply(primitive, operands, (*options, None))
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"{primitive.name}: optimizer must be one such as dp.SGD, got {type(optimizer).__name__}")
    optimizer.update(primitive, options, [(operands, [each for each in parameters if each is not None])])


@primitive(elementwise.VARIANTS)
def _optimizer_step(call: Call, param: Description, grad: Description, *state: Description, rule: Rule) -> Loop:
    param = checks.floats("param", param)
    gradient = lift(checks.shaped("grad", grad, param.shape, param))
    return Loop(param.shape, Gradients(call, rule, state).stores(param, gradient, lambda tensor: tensor))
