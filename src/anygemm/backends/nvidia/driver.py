"""NVIDIA's driver library, through ctypes. It compiles our PTX, so no toolkit is needed."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from anygemm.backends.gpu.backend import GpuBackend
from anygemm.backends.gpu.driver import Driver
from anygemm.backends.nvidia.chip import Nvidia
from anygemm.backends.nvidia.hopper import TensorMap
from anygemm.backends.plan import Derived, Given, Launcher, Recipe, Signature, Step
from anygemm.lang import llvm

_OUT_OF_MEMORY = 2
_SM_COUNT, _MAJOR, _MINOR, _SHARED_LIMIT = 16, 75, 76, 97
_MAX_DYNAMIC_SHARED = 8
_CLUSTER_DIMENSION, _MAY_START_EARLY = 4, 6
_NO_TIMING = 2
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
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


class _Function(NamedTuple):
    handle: c_void_p
    signature: Signature
    threads: int
    shared_bytes: int


@cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise RuntimeError(
            "device 'cuda' needs NVIDIA's driver (libcuda.so.1); install it"
        ) from None


def _check(status: int, doing: str) -> None:
    if status:
        text = c_char_p()
        _library().cuGetErrorString(status, byref(text))
        kind = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"{doing} failed: {(text.value or b'').decode()} (CUDA error {status})")


def _call(name: str, *arguments: Any) -> None:
    _check(getattr(_library(), name)(*arguments), name)


def _result(name: str, type: Any, *arguments: Any) -> Any:
    result = type()
    _call(name, byref(result), *arguments)
    return result


def device_count() -> int:
    try:
        _call("cuInit", 0)
    except RuntimeError:
        return 0
    return int(_result("cuDeviceGetCount", c_int).value)


def open_gpu(which: str) -> GpuBackend:
    driver = CudaDriver(int(which))
    return GpuBackend(driver.gpu, driver)


class CudaDriver(Driver):
    def __init__(self, index: int) -> None:
        _call("cuInit", 0)
        if index >= device_count():
            raise ValueError(f"device is cuda:{index}, but there are {device_count()} NVIDIA GPUs")
        device = _result("cuDeviceGet", c_int, index)
        major, minor, cores, shared_limit = (
            _result("cuDeviceGetAttribute", c_int, attribute, device).value
            for attribute in (_MAJOR, _MINOR, _SM_COUNT, _SHARED_LIMIT)
        )
        self.gpu = Nvidia.of(10 * major + minor, cores, shared_limit)
        name = ctypes.create_string_buffer(256)
        _call("cuDeviceGetName", name, len(name), device)
        self.name = name.value.decode()
        # The primary context is the one that every array library uses.
        self._context = _result("cuDevicePrimaryCtxRetain", c_void_p, device)
        # Never unloaded: a captured graph may hold any of them.
        self._function = cache(self._load)
        self._encoded = lru_cache(maxsize=8192)(self._encode)

    def launcher(self, step: Step) -> Launcher:
        function = self._function(step.recipe)
        signature, configuration = function.signature, self._configuration(step, function)
        values = signature.bind({name: self._late(x) for name, x in step.arguments.items()})
        pack_into = struct.Struct(signature.format).pack_into
        block = ctypes.create_string_buffer(signature.size)
        places = [ctypes.addressof(block) + offset for offset in signature.offsets]
        arguments = byref(configuration), function.handle, (c_void_p * len(places))(*places), None
        start, find_context = _library().cuLaunchKernelEx, _library().cuCtxGetCurrent
        context, found, lock = self._context.value, c_void_p(), threading.Lock()
        into_found = byref(found)

        def launch(given: Given, stream: int) -> None:
            with lock:
                pack_into(block, 0, *values(given))
                configuration.stream = stream
                find_context(into_found)
                if found.value == context:
                    status = start(*arguments)
                else:
                    with self._current():
                        status = start(*arguments)
            if status:
                _check(status, "launching a kernel")

        return launch

    def allocate(self, size: int) -> int:
        with self._current():
            return int(_result("cuMemAlloc_v2", c_uint64, c_size_t(size)).value)

    def free(self, pointer: int) -> None:
        with self._current():
            _call("cuCtxSynchronize")
            _call("cuMemFree_v2", c_uint64(pointer))

    def upload(self, pointer: int, host: int, size: int, stream: int) -> None:
        self._copy("cuMemcpyHtoDAsync_v2", pointer, host, size, stream)

    def download(self, host: int, pointer: int, size: int, stream: int) -> None:
        self._copy("cuMemcpyDtoHAsync_v2", host, pointer, size, stream)

    def wait(self, stream: int) -> None:
        with self._current():
            _call("cuStreamSynchronize", c_void_p(stream))

    def order(self, first: int, then: int) -> None:
        if first != then:
            with self._current():
                event = _result("cuEventCreate", c_void_p, _NO_TIMING)
                _call("cuEventRecord", event, c_void_p(first))
                _call("cuStreamWaitEvent", c_void_p(then), event, 0)
                _call("cuEventDestroy_v2", event)

    @contextmanager
    def _current(self) -> Iterator[None]:
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            _result("cuCtxPopCurrent_v2", c_void_p)

    def _copy(self, name: str, target: int, source: int, size: int, stream: int) -> None:
        with self._current():
            _call(name, c_void_p(target), c_void_p(source), c_size_t(size), c_void_p(stream))
        self.wait(stream)

    def _load(self, recipe: Recipe) -> _Function:
        kernel = recipe.trace()
        with self._current():
            module = _result("cuModuleLoadData", c_void_p, llvm.assembly(kernel).encode())
            handle = _result("cuModuleGetFunction", c_void_p, module, kernel.name.encode())
            _call("cuFuncSetAttribute", handle, _MAX_DYNAMIC_SHARED, kernel.shared_bytes)
        return _Function(handle, Signature.of(kernel), kernel.threads, kernel.shared_bytes)

    def _configuration(self, step: Step, function: _Function) -> _Configuration:
        wanted = []
        if "sm_90" in self.gpu.target.features:
            wanted.append(_Attribute(_MAY_START_EARLY, (1,)))
        if step.cluster > 1:
            wanted.append(_Attribute(_CLUSTER_DIMENSION, (step.cluster, 1, 1)))
        sizes = (step.blocks, 1, 1), (function.threads, 1, 1), function.shared_bytes
        return _Configuration(*sizes, None, (_Attribute * len(wanted))(*wanted), len(wanted))

    def _late(self, value: Any) -> Any:
        if not isinstance(value, TensorMap):
            return value
        return Derived(value.slot, partial(self._encoded, value[1:]))

    def _encode(self, fields: tuple[Any, ...], pointer: int) -> bytes:
        offset, element_bytes, extents, strides, box, swizzled = fields
        rank, room = len(extents), ctypes.create_string_buffer(256)
        place = ctypes.addressof(room) // 128 * 128 + 128
        with self._current():
            _call(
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
