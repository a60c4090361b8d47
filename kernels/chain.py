"""Runs a sequence of CPU launches on a team of threads, with a barrier between launches.

Each thread runs the work-item of its own number, so it finds its share of the previous layer in its cache. A thread
that has waited briefly then steals the work-items that nobody has started. So a thread that is slow to wake, or that
shares its core, delays the others only while it is running a work-item.
"""

from typing import NamedTuple

from dpprims.kernels.language import View, device_function, kernel, load
from dpprims.kernels.language.calls import address_at, atomic_add, atomic_load, atomic_max, call_at, pause, store_fence

# Each launch is a row of words: the address of its function, that of its argument table, and its work-item count.
FUNCTION, TABLE, ITEMS, ROW_LENGTH = range(4)
# The counters are the work-items finished in all launches so far, the sleeping threads, and then one claim for each
# work-item. A thread claims a work-item of launch n by raising that counter to n + 1.
FINISHED, SLEEPERS, FIRST_CLAIM = range(3)
COUNTER_STRIDE = 8  # words, so that each counter has its own cache line

# A waiting thread counts `pause` instructions, each of which takes 20 to 40 nanoseconds.
STEAL_AFTER = 1 << 8
YIELD_EVERY = 1 << 12  # The thread that is being waited for may need this core.
SLEEP_AFTER = 1 << 16
SYS_FUTEX, FUTEX_WAIT_PRIVATE, FUTEX_WAKE_PRIVATE, ALL_WAITERS = 202, 128, 129, (1 << 31) - 1


class Runtime(NamedTuple):
    """The addresses of functions of OpenMP and the C library."""

    omp_get_thread_num: int
    sched_yield: int
    syscall: int


@device_function
def _run_if_unclaimed(launches: View, counters: View, runtime: Runtime, launch: int, item: int, goal: int) -> None:
    """Run a work-item unless another thread has claimed it. Wake the sleepers once `goal` work-items have finished."""
    claim, row = (FIRST_CLAIM + item,), launch * ROW_LENGTH
    if atomic_load(counters, claim) <= launch and atomic_max(counters, claim, launch + 1) <= launch:
        call_at(load(launches, (row + FUNCTION,)), load(launches, (row + TABLE,)), item, load(launches, (row + ITEMS,)))
        store_fence()
        if atomic_add(counters, (FINISHED,), 1) == goal - 1 and atomic_load(counters, (SLEEPERS,)) > 0:
            call_at(runtime.syscall, SYS_FUTEX, address_at(counters, (FINISHED,)), FUTEX_WAKE_PRIVATE, ALL_WAITERS, 0)


@device_function
def _sleep(counters: View, runtime: Runtime, goal: int) -> None:
    """Sleep on a futex, unless `goal` work-items have already finished."""
    atomic_add(counters, (SLEEPERS,), 1)
    finished = atomic_load(counters, (FINISHED,))
    if finished < goal:
        call_at(runtime.syscall, SYS_FUTEX, address_at(counters, (FINISHED,)), FUTEX_WAIT_PRIVATE, finished, 0)
    atomic_add(counters, (SLEEPERS,), -1)


@kernel
def run_chain(launches: View, counters: View, tickets: View, runtime: Runtime) -> None:
    """Run all the launches. Every thread calls this, and `counters` and `tickets` must start as zeros.

    A launch's ticket is the next work-item to try to steal, so all the threads together try each only once.
    """
    thread, goal = call_at(runtime.omp_get_thread_num), 0
    for launch in range(launches.shape[0] // ROW_LENGTH):
        items, waited = load(launches, (launch * ROW_LENGTH + ITEMS,)), 0
        goal += items
        if thread < items:
            _run_if_unclaimed(launches, counters, runtime, launch, thread, goal)
        while atomic_load(counters, (FINISHED,)) < goal:
            waited += 1
            pause()
            if waited == STEAL_AFTER:
                item = atomic_add(tickets, (launch,), 1)
                while item < items:
                    _run_if_unclaimed(launches, counters, runtime, launch, item, goal)
                    item = atomic_add(tickets, (launch,), 1)
            elif waited >= SLEEP_AFTER:
                _sleep(counters, runtime, goal)
            elif waited % YIELD_EVERY == 0:
                call_at(runtime.sched_yield)
