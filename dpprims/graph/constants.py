"""The constants of one function, which all its compiled graphs share."""

from collections import Counter
from typing import Any
from weakref import WeakValueDictionary

import dpnp
import numpy as np

from dpprims.core.modes import untraced
from dpprims.core.operands import allocation_of, count_holders, description_of, identity_of, own_view
from dpprims.core.transfers import uploaded
from dpprims.graph.graph import Node, TracedArray
from dpprims.primitives.reorder import reorder
from dpprims.runtime.stream import Stream


def constant_of(array: Any, name: str = "") -> TracedArray:
    """Wrap `array` as a constant of the graph. It must never change afterwards."""
    value = TracedArray(description_of("compile", name or "a constant", array), name=name)
    value.array, value.constant = array, True
    return value


class ConstantPool:
    """A constant that can be computed again lives only as long as some graph needs it."""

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
        """Return a copy of `array` from the first request. The original is kept, so its address stays unique."""
        key = identity_of(array), array.dtype
        if key not in self._snapshots:
            with untraced():
                self._snapshots[key] = own_view(array), constant_of(reorder(array))
        _, snapshot = self._snapshots[key]
        return snapshot

    def drop_unreachable_snapshots(self) -> None:
        """No later trace can capture an array that only this pool holds."""
        held_by_us = Counter(allocation_of(source) for source, _ in self._snapshots.values())
        for key, (source, _) in list(self._snapshots.items()):
            if count_holders(source) <= held_by_us[allocation_of(source)]:
                del self._snapshots[key]
