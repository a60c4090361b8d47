"""Loads the kernels that a CPU's chains call by address, and keeps their machine code on disk.

The driver takes thirty times as long to build SPIR-V as to load what it built before. dpctl takes only SPIR-V, so this
calls OpenCL directly. An address is valid in the whole process, whichever context it came from.
"""

import ctypes
import functools
import hashlib
import os
from ctypes import byref, c_int32, c_size_t, c_uint64, c_void_p
from typing import Any

from dpprims.kernels.language.arguments import KERNEL_NAME
from dpprims.runtime import disk
from dpprims.runtime.devices import cpu_flags

DEVICE_TYPE_CPU, MEM_READ_WRITE = c_uint64(2), c_uint64(1)
DRIVER_VERSION, PROGRAM_BINARY_SIZES, PROGRAM_BINARIES = 0x102D, 0x1165, 0x1166
WORD = c_size_t(8)
MAX_PLATFORMS = 64
FOLDER = "machine-code"


@functools.cache
def _opencl() -> ctypes.CDLL:
    return ctypes.CDLL("libOpenCL.so.1")  # the one that SYCL has loaded


def _check(name: str, status: int) -> None:
    if status:
        raise RuntimeError(f"the CPU driver failed in {name} with OpenCL error {status}")


def _call(name: str, *arguments: Any) -> None:
    _check(name, _opencl()[name](*arguments))


def _create(name: str, *arguments: Any) -> c_void_p:
    function, status = _opencl()[name], c_int32()
    function.restype = c_void_p
    handle = function(*arguments, byref(status))
    _check(name, status.value)
    return c_void_p(handle)


def _cpu_of(driver_version: str) -> c_void_p:
    platforms, device, version = (c_void_p * MAX_PLATFORMS)(), c_void_p(), ctypes.create_string_buffer(256)
    _call("clGetPlatformIDs", MAX_PLATFORMS, platforms, None)
    for platform in filter(None, platforms):
        if _opencl().clGetDeviceIDs(c_void_p(platform), DEVICE_TYPE_CPU, 1, byref(device), None) == 0:
            _call("clGetDeviceInfo", device, DRIVER_VERSION, c_size_t(len(version)), version, None)
            if version.value.decode() == driver_version:
                return device
    raise RuntimeError(f"OpenCL lists no CPU driver of version {driver_version}, which SYCL is using")


class Loader:
    def __init__(self, driver_version: str) -> None:
        self._device = _cpu_of(driver_version)
        self._context = _create("clCreateContext", None, 1, byref(self._device), None, None)
        self._queue = _create("clCreateCommandQueueWithProperties", self._context, self._device, None)
        self._address_buffer = _create("clCreateBuffer", self._context, MEM_READ_WRITE, WORD, None)
        # Machines may share a cache, and the driver's variables change the code that it makes.
        settings = sorted(pair for pair in os.environ.items() if pair[0].startswith("CL_CONFIG_"))
        self._target = f"{driver_version} {cpu_flags()} {settings}"

    def address(self, spirv: bytes) -> int:
        """Load a module that `as_function` made, for the life of the process, and return its function's address."""
        key = f"{self._target} {hashlib.sha256(spirv).hexdigest()}"
        code = disk.load_code(FOLDER, key) or disk.store_code(FOLDER, key, self._build_binary(spirv))
        binary = byref(c_size_t(len(code))), byref(ctypes.c_char_p(code))
        program = _create("clCreateProgramWithBinary", self._context, 1, byref(self._device), *binary, None)
        _call("clBuildProgram", program, 0, None, None, None, None)
        # The module's kernel does nothing but store the address of its function.
        kernel, address = _create("clCreateKernel", program, KERNEL_NAME.encode()), c_uint64()
        _call("clSetKernelArg", kernel, 0, WORD, byref(self._address_buffer))
        _call("clEnqueueNDRangeKernel", self._queue, kernel, 1, None, byref(c_size_t(1)), None, 0, None, None)
        _call(
            "clEnqueueReadBuffer",
            self._queue,
            self._address_buffer,
            True,
            c_size_t(0),
            WORD,
            byref(address),
            0,
            None,
            None,
        )
        return address.value

    def _build_binary(self, spirv: bytes) -> bytes:
        program, size = _create("clCreateProgramWithIL", self._context, spirv, c_size_t(len(spirv))), c_size_t()
        _call("clBuildProgram", program, 0, None, None, None, None)
        _call("clGetProgramInfo", program, PROGRAM_BINARY_SIZES, WORD, byref(size), None)
        code = ctypes.create_string_buffer(size.value)
        _call("clGetProgramInfo", program, PROGRAM_BINARIES, WORD, byref(ctypes.pointer(code)), None)
        _call("clReleaseProgram", program)
        return code.raw
