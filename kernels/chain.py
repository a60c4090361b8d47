"""Runs many launches of CPU kernels inside one. Between two, the cores then meet in memory and not in the driver.

Nothing promises that work-groups run at the same time, so none waits for another to arrive. Each takes its own item
of a launch, and after a moment any that no one has taken. It waits only for items that are running.
"""

import time

from dpprims.kernels.language import View, device_function, item_id, kernel, load
from dpprims.kernels.language.calls import atomic_add, atomic_max, call_at, pause

FUNCTION, TABLE, ITEMS, STAMP = range(4)  # in a row of `links`; all but the count of items are addresses
PATIENCE = 256  # pauses, which is a few microseconds
CLOCK = time.CLOCK_MONOTONIC


@device_function
def _run_if_free(links: View, progress: View, number: int, item: int, due: int, clock_gettime: int) -> None:
    if atomic_max(progress, (1 + item,), number + 1) <= number:
        call_at(load(links, (number, FUNCTION)), load(links, (number, TABLE)), item, load(links, (number, ITEMS)))
        if atomic_add(progress, (0,), 1) == due - 1:
            call_at(clock_gettime, CLOCK, load(links, (number, STAMP)))


@kernel
def run_chain(links: View, progress: View, clock_gettime: int, sched_yield: int) -> None:
    """`progress` starts as zeros. It counts all the items that are done, and then the launches begun of each item."""
    me, due = item_id(), 0
    for number in range(links.shape[0]):
        items, waited = load(links, (number, ITEMS)), 0
        due += items
        if me < items:
            _run_if_free(links, progress, number, me, due, clock_gettime)
        while load(progress, (0,), 1, None, True) < due:
            waited += 1
            pause()
            if waited == PATIENCE:
                for item in range(items):
                    _run_if_free(links, progress, number, (me + item) % items, due, clock_gettime)
            elif waited % (16 * PATIENCE) == 0:  # the thread that we wait for may want this core
                call_at(sched_yield)
