"""What all optimizers share: state that belongs to a parameter's memory, and the two ways to take a step."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dpnp

from dpprims.kernels import elementwise
from dpprims.primitives import checks
from dpprims.primitives.apply import apply
from dpprims.primitives.operands import Array, Packed, not_an_array
from dpprims.primitives.record import Call, Description, Primitive, primitive
from dpprims.primitives.updates import Gradients, Rule
from dpprims.selector import Loop
from dpprims.selector.expression import lift


@dataclass
class State:
    memory: Any  # held, so that no other array can come to lie at this address
    buffers: dict[str, Array]
    steps: int = 0


class Optimizer:
    def __init__(self) -> None:
        self._states: dict[tuple[Any, ...], State] = {}

    def rule(self) -> Rule:
        """Checks the hyperparameters, which may have changed since the last step."""
        raise NotImplementedError

    def operands(self, parameter: Array, state: State) -> tuple[Any, ...]:
        """The numbers and buffers that the rule takes."""
        raise NotImplementedError

    def state(self, param: Array) -> dict[str, Any]:
        """The buffers of one parameter, and its count of steps. Empty before its first step."""
        state = self._states.get(self._identity(param))
        return {} if state is None else {**state.buffers, "step": state.steps}

    def step(self, params: Any, grads: Any) -> None:
        """Update `params` in place: an array, or lists and dicts of them, with `grads` to match. None skips one."""
        pairs, options = list(self._pairs(params, grads, "params")), (self.rule(),)
        states = self._states_of([parameter for parameter, _ in pairs])
        calls = [(*pair, *self.operands(pair[0], state)) for pair, state in zip(pairs, states.values(), strict=True)]
        # All are checked before any is run, so that a bad pair leaves the others alone.
        for run in [apply(_optimizer_step, operands, options, dry=True) for operands in calls]:
            run()
        self._count_step(states)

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
        view = parameter.get_array()
        return view._pointer, view.shape, view.strides

    def _states_of(self, parameters: Sequence[Array]) -> dict[tuple[Any, ...], State]:
        """A new state is kept only once its first step has gone through."""
        states = {}
        for parameter in parameters:
            identity = self._identity(parameter)
            if identity in states:
                raise ValueError(f"{type(self).__name__}: a parameter of shape {parameter.shape} is given twice")
            states[identity] = self._states.get(identity) or State(parameter.get_array().usm_data, {})
        return states

    def _count_step(self, states: dict[tuple[Any, ...], State]) -> None:
        for state in states.values():
            state.steps += 1
        self._states.update(states)

    @staticmethod
    def _buffer(parameter: Array, state: State, name: str) -> Array:
        if name not in state.buffers:
            dtype = "float64" if parameter.dtype == dpnp.float64 else "float32"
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
    present = [parameter for parameter in parameters if parameter is not None]
    rule, states = optimizer.rule(), optimizer._states_of(present)
    for parameter, state in zip(present, states.values(), strict=True):
        operands += optimizer.operands(parameter, state)
    apply(primitive, operands, (*options, rule))
    optimizer._count_step(states)


@primitive(elementwise.VARIANTS)
def _optimizer_step(call: Call, param: Description, grad: Description, *state: Description, rule: Rule) -> Loop:
    param = checks.floats("param", param)
    gradient = lift(checks.shaped("grad", grad, param.shape, param))
    return Loop(param.shape, Gradients(call, rule, state).stores(param, gradient, lambda tensor: tensor))
