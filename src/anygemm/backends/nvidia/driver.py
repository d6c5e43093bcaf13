"""NVIDIA's driver library, through ctypes. It compiles our PTX, so no toolkit is needed."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from ctypes import byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from functools import cache, lru_cache
from typing import ClassVar

from anygemm.backends.gpu.backend import GpuBackend
from anygemm.backends.gpu.vendor import GpuKernel, Parameters, Runtime, VendorDriver
from anygemm.backends.nvidia.backend import NvidiaBackend
from anygemm.backends.nvidia.chip import Nvidia
from anygemm.backends.nvidia.ptx import pdl
from anygemm.backends.nvidia.ptx.tma import TensorMap
from anygemm.lang import Kernel, llvm
from anygemm.problem.operand import Given
from anygemm.runtime.arguments import Bindings, Derived, Launcher, bind, is_late
from anygemm.runtime.plan import Launch

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_OLDEST_DRIVER = 12000
"""CUDA 12.0, or R525: the first that takes PTX 8.0."""
_SM_COUNT, _MAJOR, _MINOR, _SHARED_LIMIT = 16, 75, 76, 97
_MAX_DYNAMIC_SHARED = 8
_CLUSTER_DIMENSION, _PROGRAMMATIC_SERIALIZATION = 4, 6
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
_KEPT_MAPS = 512
"""The most for one argument of a plan, which all layers of one shape share."""
_SWIZZLE_128, _PROMOTE_TO_256 = 3, 3


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_uint * 16))


class _Configuration(ctypes.Structure):
    _fields_ = (
        ("blocks", c_uint),
        ("grid_y_z", c_uint * 2),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


@cache
def _runtime() -> Runtime:
    try:
        library = ctypes.CDLL(_LIBRARY)
    except OSError:
        raise RuntimeError(
            f"device 'cuda' needs NVIDIA's driver ({_LIBRARY}); install it"
        ) from None

    def describe(status: int) -> bytes | None:
        text = c_char_p()
        library.cuGetErrorString(status, byref(text))
        return text.value

    runtime = Runtime(library, describe)
    runtime.call("cuInit", 0)
    return runtime


def device_count() -> int:
    try:
        return int(_runtime().result("cuDeviceGetCount", c_int).value)
    except RuntimeError:
        return 0


def open_gpu(which: str) -> GpuBackend:
    driver = CudaDriver(int(which))
    return NvidiaBackend(driver.gpu, driver)


class CudaDriver(VendorDriver):
    prefix = "cu"
    renamed: ClassVar = {
        stem: f"{stem}_v2"
        for stem in ("MemAlloc", "MemFree", "MemcpyHtoDAsync", "MemcpyDtoHAsync", "EventDestroy")
    }

    def __init__(self, index: int) -> None:
        super().__init__(_runtime())
        if index >= device_count():
            raise ValueError(f"device is cuda:{index}, but there are {device_count()} NVIDIA GPUs")
        if (version := self._result("DriverGetVersion", c_int).value) < _OLDEST_DRIVER:
            raise RuntimeError(
                f"this NVIDIA driver is for CUDA {version // 1000}.{version % 1000 // 10}, and "
                "anygemm needs R525 (CUDA 12.0) or newer; upgrade the driver"
            )
        self._device = device = self._result("DeviceGet", c_int, index)
        major, minor, sm_count, smem_capacity = (
            self._result("DeviceGetAttribute", c_int, attribute, device).value
            for attribute in (_MAJOR, _MINOR, _SM_COUNT, _SHARED_LIMIT)
        )
        self.gpu = Nvidia.of(10 * major + minor, sm_count, smem_capacity)
        name = ctypes.create_string_buffer(256)
        self._call("DeviceGetName", name, len(name), device)
        self.name = name.value.decode()
        # The primary context is the one that every array library uses.
        self._context = self._result("DevicePrimaryCtxRetain", c_void_p, device)

    def launcher(self, launch: Launch) -> Launcher:
        (function, signature), library = self._kernels.get(launch.key), self._runtime.library
        maps = {
            k: self._encoder(x) for k, x in launch.arguments.items() if isinstance(x, TensorMap)
        }
        parameters = Parameters(signature, launch.arguments | maps, launch.blocks)
        configuration = _configuration(launch, function)
        arguments = byref(configuration), function.handle, parameters.pointers, None
        launch_kernel, find_context = library.cuLaunchKernelEx, library.cuCtxGetCurrent
        context, found = self._context.value, c_void_p()
        into_found = byref(found)

        def start(given: Bindings, stream: int) -> None:
            with parameters.lock:
                find_context(into_found)
                is_current = found.value == context or self._is_in_green_context()
                if is_current:
                    configuration.blocks = parameters.fill(given)[0]
                    configuration.stream = stream
                    if status := launch_kernel(*arguments):
                        self._runtime.check(status, "launching a kernel")
            if not is_current:
                with self._owner():
                    start(given, stream)
            elif stream and not function.is_captured:
                self._keep_if_captured(function, stream)

        return start

    def _is_in_green_context(self) -> bool:
        """A green context is the primary one with fewer SMs, and kernels must keep to those."""
        find, green = getattr(self._runtime.library, "cuStreamGetGreenCtx", None), c_void_p()
        # Asking without a context is an error, which compute-sanitizer would report.
        has_context = self._result("CtxGetCurrent", c_void_p).value
        if not find or not has_context or find(None, byref(green)) or not green.value:
            return False
        return bool(self._result("CtxGetDevice", c_int).value == self._device.value)

    def _current(self) -> AbstractContextManager[None]:
        """The null stream differs between contexts, so a green one stays current."""
        return nullcontext() if self._is_in_green_context() else self._owner()

    @contextmanager
    def _owner(self) -> Iterator[None]:
        self._call("CtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._result("CtxPopCurrent_v2", c_void_p)

    def _load(self, kernel: Kernel) -> GpuKernel:
        function = self._load_module(kernel, llvm.assembly(kernel).encode())
        with self._owner():
            self._call(
                "FuncSetAttribute", function.handle, _MAX_DYNAMIC_SHARED, kernel.shared_bytes
            )
        function.has_pdl_wait = any(op.detail is pdl.WAIT for op in kernel.walk())
        return function

    def _encoder(self, map: TensorMap) -> Derived:
        """A tensor map holds its array's address and extents, so each pair has its own."""
        numbers, rank = (map.offset, *map.extents, *map.strides), len(map.extents)
        late, sizes, address = bind(numbers), (c_uint64 * len(numbers))(), c_void_p()
        room = ctypes.create_string_buffer(256)
        start = -ctypes.addressof(room) % 128
        arrays = byref(sizes, 8), byref(sizes, 8 + 8 * rank), (c_uint * rank)(*map.box)
        options = (c_uint * rank)(*[1] * rank), 0, _SWIZZLE_128 * map.swizzled, _PROMOTE_TO_256, 0
        kind = byref(room, start), _UNSIGNED_TYPES[map.element_bytes], rank
        arguments = *kind, address, *arrays, *options

        @lru_cache(_KEPT_MAPS)
        def encode(pointer: int, m: int = 0) -> bytes:
            sizes[:] = list(late({"m": m}))
            address.value = pointer + sizes[0]
            self._call("TensorMapEncodeTiled", *arguments)
            return room.raw[start : start + 128]

        return Derived(encode, (Given(map.base), *[Given("m")] * any(is_late(x) for x in numbers)))


def _configuration(launch: Launch, function: GpuKernel) -> _Configuration:
    wanted = []
    # A kernel that does not wait for the one before it would race with it.
    if launch.pdl and function.has_pdl_wait:
        wanted.append(_Attribute(_PROGRAMMATIC_SERIALIZATION, (1,)))
    if launch.cluster > 1:
        wanted.append(_Attribute(_CLUSTER_DIMENSION, (launch.cluster, 1, 1)))
    sizes = launch.blocks, (1, 1), (function.threads, 1, 1), function.shared_bytes
    return _Configuration(*sizes, None, (_Attribute * len(wanted))(*wanted), len(wanted))
