"""NVIDIA's driver library, through ctypes. It compiles our PTX, so no toolkit is needed."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache, lru_cache, partial
from typing import Any

from anygemm.backends.gpu.backend import GpuBackend
from anygemm.backends.gpu.driver import Driver
from anygemm.backends.gpu.vendor import NO_TIMING, Function, Parameters, Runtime
from anygemm.backends.nvidia.backend import NvidiaBackend
from anygemm.backends.nvidia.chip import Nvidia
from anygemm.backends.nvidia.ptx import pdl
from anygemm.backends.nvidia.ptx.tma import TensorMap
from anygemm.lang import llvm
from anygemm.runtime.plan import Derived, Given, KernelKey, Launch, Launcher, Signature

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_OLDEST_DRIVER = 12000
"""CUDA 12.0, or R525: the first that takes PTX 8.0."""
_SM_COUNT, _MAJOR, _MINOR, _SHARED_LIMIT = 16, 75, 76, 97
_MAX_DYNAMIC_SHARED = 8
_CLUSTER_DIMENSION, _MAY_START_EARLY = 4, 6
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
_KEPT_MAPS = 512
"""For each argument of a plan: layers of one shape share it."""
_SWIZZLE_128, _PROMOTE_TO_256 = 3, 3


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_uint * 16))


class _Configuration(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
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


class CudaDriver(Driver):
    def __init__(self, index: int) -> None:
        self._cuda = _runtime()
        if index >= device_count():
            raise ValueError(f"device is cuda:{index}, but there are {device_count()} NVIDIA GPUs")
        if (version := self._cuda.result("cuDriverGetVersion", c_int).value) < _OLDEST_DRIVER:
            raise RuntimeError(
                f"this NVIDIA driver is for CUDA {version // 1000}.{version % 1000 // 10}, and "
                "anygemm needs R525 (CUDA 12.0) or newer; upgrade the driver"
            )
        self._device = device = self._cuda.result("cuDeviceGet", c_int, index)
        major, minor, sm_count, smem_capacity = (
            self._cuda.result("cuDeviceGetAttribute", c_int, attribute, device).value
            for attribute in (_MAJOR, _MINOR, _SM_COUNT, _SHARED_LIMIT)
        )
        self.gpu = Nvidia.of(10 * major + minor, sm_count, smem_capacity)
        name = ctypes.create_string_buffer(256)
        self._cuda.call("cuDeviceGetName", name, len(name), device)
        self.name = name.value.decode()
        # The primary context is the one that every array library uses.
        self._context = self._cuda.result("cuDevicePrimaryCtxRetain", c_void_p, device)
        # Never unloaded: a captured graph may hold any of them.
        self._function = cache(self._load)

    def launcher(self, step: Launch) -> Launcher:
        function, library = self._function(step.key), self._cuda.library
        late = {name: self._late(value) for name, value in step.arguments.items()}
        parameters, configuration = (
            Parameters(function.signature, late),
            self._configuration(step, function),
        )
        arguments = byref(configuration), function.handle, parameters.pointers, None
        start, find_context = library.cuLaunchKernelEx, library.cuCtxGetCurrent
        context, found = self._context.value, c_void_p()
        into_found = byref(found)

        def launch(given: Given, stream: int) -> None:
            with parameters.lock:
                parameters.fill(given)
                configuration.stream = stream
                find_context(into_found)
                if found.value == context or (found.value and self._is_in_green_context()):
                    status = start(*arguments)
                else:
                    with self._current():
                        status = start(*arguments)
            if status:
                self._cuda.check(status, "launching a kernel")

        return launch

    def allocate(self, size: int) -> int:
        with self._inside(self._context):
            return int(self._cuda.result("cuMemAlloc_v2", c_uint64, c_size_t(size)).value)

    def free(self, pointer: int) -> None:
        with self._current(), self._cuda.beside_any_capture("cuThreadExchangeStreamCaptureMode"):
            self._cuda.call("cuMemFree_v2", c_uint64(pointer))

    def upload(self, pointer: int, host: int, size: int, stream: int) -> None:
        self._copy("cuMemcpyHtoDAsync_v2", pointer, host, size, stream)

    def download(self, host: int, pointer: int, size: int, stream: int) -> None:
        self._copy("cuMemcpyDtoHAsync_v2", host, pointer, size, stream)

    def wait(self, stream: int) -> None:
        with self._current():
            self._cuda.call("cuStreamSynchronize", c_void_p(stream))

    def order(self, first: int, then: int) -> None:
        if first != then:
            with self._current():
                event = self._cuda.result("cuEventCreate", c_void_p, NO_TIMING)
                self._cuda.call("cuEventRecord", event, c_void_p(first))
                self._cuda.call("cuStreamWaitEvent", c_void_p(then), event, 0)
                self._cuda.call("cuEventDestroy_v2", event)

    def _is_in_green_context(self) -> bool:
        """A green context is the primary one with fewer SMs, and kernels must keep to those."""
        find, green = getattr(self._cuda.library, "cuStreamGetGreenCtx", None), c_void_p()
        if not find or find(None, byref(green)) or not green.value:
            return False
        return bool(self._cuda.result("cuCtxGetDevice", c_int).value == self._device.value)

    def _current(self) -> AbstractContextManager[None]:
        """The null stream differs between contexts, so a green one stays current."""
        return nullcontext() if self._is_in_green_context() else self._inside(self._context)

    @contextmanager
    def _inside(self, context: c_void_p) -> Iterator[None]:
        self._cuda.call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            self._cuda.result("cuCtxPopCurrent_v2", c_void_p)

    def _copy(self, name: str, target: int, source: int, size: int, stream: int) -> None:
        with self._current():
            self._cuda.call(
                name, c_void_p(target), c_void_p(source), c_size_t(size), c_void_p(stream)
            )
        self.wait(stream)

    def _load(self, key: KernelKey) -> Function:
        kernel = key.trace()
        with self._inside(self._context):
            module = self._cuda.result("cuModuleLoadData", c_void_p, llvm.assembly(kernel).encode())
            handle = self._cuda.result(
                "cuModuleGetFunction", c_void_p, module, kernel.name.encode()
            )
            self._cuda.call("cuFuncSetAttribute", handle, _MAX_DYNAMIC_SHARED, kernel.shared_bytes)
        waits = any(op.detail is pdl.WAIT for op in kernel.walk())
        sizes = kernel.threads, kernel.shared_bytes
        return Function(handle, Signature.of(kernel), *sizes, waits_for_earlier_kernels=waits)

    def _configuration(self, step: Launch, function: Function) -> _Configuration:
        wanted = []
        if step.pdl and function.waits_for_earlier_kernels:
            wanted.append(_Attribute(_MAY_START_EARLY, (1,)))
        if step.cluster > 1:
            wanted.append(_Attribute(_CLUSTER_DIMENSION, (step.cluster, 1, 1)))
        sizes = (step.blocks, 1, 1), (function.threads, 1, 1), function.shared_bytes
        return _Configuration(*sizes, None, (_Attribute * len(wanted))(*wanted), len(wanted))

    def _late(self, value: Any) -> Any:
        if not isinstance(value, TensorMap):
            return value
        return Derived(value.slot, lru_cache(_KEPT_MAPS)(partial(self._encode, value[1:])))

    def _encode(self, fields: tuple[Any, ...], pointer: int) -> bytes:
        offset, element_bytes, extents, strides, box, swizzled = fields
        rank, room = len(extents), ctypes.create_string_buffer(256)
        place = ctypes.addressof(room) // 128 * 128 + 128
        with self._current():
            self._cuda.call(
                "cuTensorMapEncodeTiled",
                c_void_p(place),
                _UNSIGNED_TYPES[element_bytes],
                rank,
                c_void_p(pointer + offset),
                (c_uint64 * rank)(*extents),
                (c_uint64 * rank)(*strides),
                (c_uint * rank)(*box),
                (c_uint * rank)(*[1] * rank),
                0,
                _SWIZZLE_128 * swizzled,
                _PROMOTE_TO_256,
                0,
            )
        return ctypes.string_at(place, 128)
