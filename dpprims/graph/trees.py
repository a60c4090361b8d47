"""Arrays nested in lists, tuples and dicts."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import optree

# optree sorts the keys of a dict by default, but a function may depend on their order. The setting lasts while this
# context manager stays open, and applies only to our namespace.
_keeping_order = optree.dict_insertion_ordered(True, namespace="dpprims")
_keeping_order.__enter__()

flatten: Callable[[Any], tuple[list[Any], Any]] = functools.partial(optree.tree_flatten, namespace="dpprims")


@contextlib.contextmanager
def unchanged(caller: str, tree: Any) -> Iterator[None]:
    """A traced function gets copies of its caller's lists and dicts, so a change to those would be lost."""
    leaves, structure = flatten(tree)
    yield
    new_leaves, new_structure = flatten(tree)
    if new_structure != structure or not all(map(operator.is_, leaves, new_leaves)):
        raise TypeError(
            f"{caller}: the function changes a list or dict that it was given, which the caller would not see: "
            "update the arrays in place, as in `p['w'] -= step` or `p['w'][...] = new`, or change a copy"
        )
