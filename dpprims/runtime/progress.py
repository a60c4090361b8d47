"""A progress bar for slow work, shown only on a terminal and only once it has taken a second."""

from collections.abc import Collection, Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def progress(items: Collection[T], doing: str, unit: str) -> Iterable[T]:
    return tqdm(items, f"dpprims: {doing}", unit=unit, delay=1, leave=False, disable=None) if items else ()
