"""All use of dpctl's and dpnp's private interfaces. pyproject.toml pins the versions that this was written for."""

import gc
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeAlias

import dpctl
import dpctl.utils
import dpnp
import numpy as np
from dpctl import _sycl_queue_manager
from dpctl.memory import as_usm_memory
from dpctl.utils._order_manager import _SequentialOrderManager
from dpnp.tensor import _ctors, usm_ndarray

Memory: TypeAlias = Any  # one of dpctl's MemoryUSM classes
OrderManager = _SequentialOrderManager
ARRAY_FROM_NUMPY = _ctors, ["_asarray_from_numpy_ndarray"]  # the module and function behind `dpnp.asarray` of host data

# Returns the address of a block of memory, or of a usm_ndarray's first element.
address_of: Callable[[Any], int] = operator.attrgetter("_pointer")
# Returns a usm_ndarray's offset, in elements, from the start of the allocation that it is a view of.
element_offset: Callable[[usm_ndarray], int] = operator.attrgetter("_element_offset")
_new_object, _Array, _NO_OPTIONS = object.__new__, dpnp.ndarray, dict[str, Any]()


def new_array(shape: tuple[int, ...], typecode: str, strides: tuple[int, ...], memory: Memory, offset: int = 0) -> Any:
    """A dpnp array on existing memory, at a tenth of the cost of dpnp's constructor. Strides count elements."""
    array = _new_object(_Array)
    # The arguments are positional because parsing keywords is slow.
    array._array_obj = usm_ndarray(shape, typecode, strides, memory, offset, "C", _NO_OPTIONS, dpnp)
    return array


def memory_slice(memory: Memory, offset: int, nbytes: int) -> Memory:
    """A range of bytes, which keeps the whole allocation alive."""
    interface = memory.__sycl_usm_array_interface__ | {"offset": offset, "shape": (max(nbytes, 1),)}
    return as_usm_memory(SimpleNamespace(__sycl_usm_array_interface__=interface, memory=memory))


def numpy_view(array: usm_ndarray) -> np.ndarray[Any, Any]:
    """A NumPy array at the same addresses. Its elements may be accessed only if the device is a CPU."""
    strides = tuple(stride * array.itemsize for stride in array.strides)
    interface = {"shape": array.shape, "strides": strides, "typestr": array.dtype.str, "data": (array._pointer, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, array=array))


class BorrowedBuffer:
    """A NumPy array in the role of device memory, for CPU kernels to read in place."""

    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self._array, self._pointer = array, array.ctypes.data


class QueueOrder:
    """dpnp's record of a queue's unfinished work, which all threads share.

    `unfinished` and `add` are dpctl's C functions, unwrapped: an `Action` such as `add` must run no Python code, or
    Ctrl-C could interrupt it.
    """

    def __init__(self, queue: dpctl.SyclQueue) -> None:
        state = dpctl.utils.SequentialOrderManager[queue]._state
        self.unfinished: Callable[[], list[dpctl.SyclEvent]] = state.get_submitted_events
        self.add: Callable[[list[dpctl.SyclEvent], list[dpctl.SyclEvent]], None] = state.add_vector_to_both_events


def submit_empty_host_task(queue: dpctl.SyclQueue) -> dpctl.SyclEvent:
    return queue._submit_keep_args_alive((queue,), [])


def wrap_default_queue(device: dpctl.SyclDevice, subclass: type[dpctl.SyclQueue]) -> None:
    """Make dpnp's default queue for `device` an instance of `subclass`. It remains the same SYCL queue."""
    queue = _sycl_queue_manager.get_device_cached_queue(device)
    (cache,) = gc.get_referents(_sycl_queue_manager._global_device_queue_cache.get())  # the cache has no setter
    cache.update({key: subclass(queue._get_capsule()) for key, cached in cache.items() if cached is queue})
