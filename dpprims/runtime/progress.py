"""A progress bar for slow work, shown only on a terminal and only once it has taken a second."""

import operator
import sys
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def progress(items: Iterable[T], doing: str, unit: str, count: int = 0) -> Iterable[T]:
    """`count` is the number of items, if they have no length."""
    if not (total := operator.length_hint(items, count)) or not (sys.stderr and sys.stderr.isatty()):
        return items
    from tqdm import tqdm  # slow to import

    return tqdm(items, f"dpprims: {doing}", total, unit=unit, delay=1, leave=False)  # type: ignore[no-any-return]
