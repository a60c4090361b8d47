"""The integers of a sequence of launches, in one block of words, so that a new shape is one write."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dpprims.kernels.chain import ITEMS, ROW_LENGTH
from dpprims.kernels.language.arguments import Arguments
from dpprims.selector import Launch
from dpprims.selector.sizes import is_size

WORD = 8  # bytes
Words = NDArray[np.int64]


class Tables:
    """First comes a row for each launch, as a chain reads it. Then each launch has its table, after one word for each
    of its real arguments, as `as_function` describes.
    """

    def __init__(self, launches: Sequence[Launch], arguments: Sequence[Arguments]) -> None:
        words = [0] * ROW_LENGTH * len(launches)
        words[ITEMS::ROW_LENGTH] = [launch.dispatch.groups for launch in launches]
        self.starts = list[int]()  # of each launch's table
        for each in arguments:
            words += [0] * len(each.sources)
            self.starts.append(len(words))
            words += each.table or [0]
        places = [place for place, word in enumerate(words) if is_size(word)]
        self.sizes, self._places = [words[place] for place in places], np.array(places, np.intp)
        self.words: Words = np.array([word.value if is_size(word) else word for word in words], np.int64)
        self.rows = self.words[: ROW_LENGTH * len(launches)].reshape(-1, ROW_LENGTH)

    def resize(self, values: Words) -> None:
        """Write the value of each of `sizes`."""
        self.words[self._places] = values

    @functools.cached_property
    def address(self) -> int:
        return self.words.ctypes.data
