"""What all optimizers share: state that belongs to a parameter's memory, and the two ways to take a step."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import dpnp

from dpprims.core import checks
from dpprims.core.apply import apply
from dpprims.core.modes import current_mode
from dpprims.core.operands import Array, Packed, identity_of, not_an_array
from dpprims.core.primitive import Call, Description, Primitive, primitive
from dpprims.kernels import elementwise
from dpprims.optimizers.updates import Gradients, Rule
from dpprims.selector import DType, Loop
from dpprims.selector.expression import lift


@dataclass
class State:
    identity: tuple[Any, ...]
    memory: Any  # held, so that no other array can come to lie at this address
    buffers: dict[str, Array]
    steps: int = 0


@dataclass
class Progress:
    """What `train_step` counts. It is kept here so that it is saved with the optimizer."""

    steps: int = 0  # skipped ones too; seeds the dropout masks
    loss_scale: float | None = None  # while it is dynamic
    steps_at_scale: int = 0


class Optimizer:
    def __init__(self) -> None:
        self.progress = Progress()
        self.states: dict[tuple[Any, ...], State] = {}

    def rule(self) -> Rule:
        """Checks the hyperparameters, which may have changed since the last step."""
        raise NotImplementedError

    def operands(self, parameter: Array, state: State) -> tuple[Any, ...]:
        """The numbers and buffers that the rule takes."""
        raise NotImplementedError

    def state(self, param: Array) -> dict[str, Any]:
        """The buffers of one parameter, and its count of steps. Empty before its first step."""
        state = self.states.get(self._identity(param))
        return {} if state is None else {**state.buffers, "step": state.steps}

    def step(self, params: Any, grads: Any) -> None:
        """Update `params` in place: an array, or lists and dicts of them, with `grads` to match. None skips one."""
        pairs, options = list(self._pairs(params, grads, "params")), (self.rule(),)
        with self._stepping([parameter for parameter, _ in pairs]) as extras:
            calls = [(*pair, *extra) for pair, extra in zip(pairs, extras, strict=True)]
            # All are checked before any is run, so that a bad pair leaves the others alone.
            for run in [apply(_optimizer_step, operands, options, dry=True) for operands in calls]:
                run()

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

    def _identity(self, parameter: Any) -> tuple[Any, ...]:
        if isinstance(parameter, Packed):
            raise TypeError(
                f"{type(self).__name__}: packed weights are a snapshot for inference, and cannot be trained"
            )
        if not isinstance(parameter, dpnp.ndarray):
            raise TypeError(f"{type(self).__name__}: {not_an_array('a parameter', type(parameter))}")
        return identity_of(parameter)

    def state_of(self, parameter: Array) -> State:
        """A new state is kept only once its first step has gone through."""
        identity = self._identity(parameter)
        return self.states.get(identity) or State(identity, parameter.get_array().usm_data, {})

    @contextmanager
    def _stepping(self, parameters: Sequence[Array]) -> Iterator[list[tuple[Any, ...]]]:
        """The rule's operands for each parameter. The step counts if the block ends well."""
        if tracer := current_mode.get().tracer:
            yield [tracer.step(self, parameter) for parameter in parameters]
            return
        states: dict[tuple[Any, ...], State] = {}
        for parameter in parameters:
            state = self.state_of(parameter)
            if state.identity in states:
                raise ValueError(f"{type(self).__name__}: a parameter of shape {parameter.shape} is given twice")
            states[state.identity] = state
        yield list(map(self.operands, parameters, states.values()))
        for state in states.values():
            state.steps += 1
        self.states.update(states)

    @staticmethod
    def _buffer(parameter: Array, state: State, name: str) -> Array:
        if name not in state.buffers:
            dtype = DType(parameter.dtype.name).compute_type.value
            state.buffers[name] = dpnp.zeros_like(parameter, dtype=dtype, order="K")
        return state.buffers[name]


def apply_or_update(
    primitive: Primitive, operands: tuple[Any, ...], options: tuple[Any, ...], optimizer: Any, *parameters: Any
) -> Any:
    """Run a `*_grad_weights` primitive, whose last option is the rule and whose last operands are the optimizer's."""
    if optimizer is None:
        return apply(primitive, operands, (*options, None))
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"{primitive.name}: optimizer must be one such as dp.SGD, got {type(optimizer).__name__}")
    rule = optimizer.rule()
    with optimizer._stepping([parameter for parameter in parameters if parameter is not None]) as extras:
        apply(primitive, sum(extras, operands), (*options, rule))


@primitive(elementwise.VARIANTS)
def _optimizer_step(call: Call, param: Description, grad: Description, *state: Description, rule: Rule) -> Loop:
    param = checks.floats("param", param)
    gradient = lift(checks.shaped("grad", grad, param.shape, param))
    return Loop(param.shape, Gradients(call, rule, state).stores(param, gradient, lambda tensor: tensor))
