"""The constants of one function, which the programs for all its shapes share."""

from typing import Any
from weakref import WeakValueDictionary

import dpnp
import numpy as np

from dpprims.core.modes import untraced
from dpprims.core.operands import description_of, identity_of
from dpprims.core.transfers import uploaded
from dpprims.graph.graph import Node
from dpprims.graph.traced_array import TracedArray
from dpprims.primitives.reorder import reorder
from dpprims.runtime.stream import Stream


def constant_of(array: Any, name: str = "") -> TracedArray:
    """Nothing else may hold `array`."""
    value = TracedArray(description_of("compile", name or "a constant", array), name=name)
    value.array, value.constant = array, True
    return value


class ConstantPool:
    """What can be made again lives only as long as some program needs it."""

    def __init__(self) -> None:
        self._nodes: WeakValueDictionary[Any, Node] = WeakValueDictionary()
        self._hosts: WeakValueDictionary[Any, TracedArray] = WeakValueDictionary()
        self._snapshots: dict[Any, tuple[dpnp.ndarray, TracedArray]] = {}

    def shared(self, node: Node) -> Node:
        """The first node that computed the same from the same constants."""
        return self._nodes.setdefault(node.key, node)

    def of_host(self, host: np.ndarray[Any, Any], stream: Stream) -> TracedArray:
        key = host.shape, host.dtype, host.tobytes()
        if (value := self._hosts.get(key)) is None:
            value = self._hosts[key] = constant_of(uploaded(host, stream))
        return value

    def snapshot(self, array: dpnp.ndarray) -> TracedArray:
        """As it was when it was first asked for. The array is held, so that no other can take its address."""
        key = identity_of(array), array.dtype
        if key not in self._snapshots:
            with untraced():
                self._snapshots[key] = array, constant_of(reorder(array))
        return self._snapshots[key][1]
