"""HIP's runtime library, through ctypes. It is the one that ROCm's PyTorch has loaded, if any."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np

from anygemm.backends.amd.backend import AmdBackend
from anygemm.backends.amd.chip import Amd
from anygemm.backends.amd.code_object import code_object
from anygemm.backends.amd.isa.matrix import Matrix
from anygemm.backends.amd.probe import NAMES, Probe, one_wave
from anygemm.backends.gpu.backend import GpuBackend
from anygemm.backends.gpu.driver import Driver
from anygemm.backends.gpu.vendor import NO_TIMING, Function, Parameters, Runtime
from anygemm.lang import Kernel
from anygemm.problem.operand import Slot
from anygemm.runtime.plan import Given, KernelKey, Launch, Launcher, Signature

# hipDeviceProp_t as it has stood since ROCm 6: the name, the CU count and the target.
_PROPERTIES = struct.Struct("<256s132xi768x256s56x")
_EXCHANGE_MODE, _NON_BLOCKING = "hipThreadExchangeStreamCaptureMode", 1
_PROBE_BYTES = 1 << 13


def _load_library() -> ctypes.CDLL:
    """A copy that is loaded already comes first: the caller's streams belong to it."""
    torch, names = sys.modules.get("torch"), [f"libamdhip64.so{v}" for v in (".7", ".6", "")]
    folders = [Path(torch.__path__[0], "lib")] if torch else []
    folders += [Path(), Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")]
    places = [str(folder / name) for folder in folders for name in names]
    for mode, place in product((os.RTLD_NOLOAD, os.RTLD_LOCAL), places):
        with suppress(OSError):
            return ctypes.CDLL(place, mode)
    raise RuntimeError(
        "device 'hip' needs ROCm 6 or newer (libamdhip64.so); install it, or set ROCM_PATH"
    )


@cache
def _runtime() -> Runtime:
    library = _load_library()
    library.hipGetErrorString.restype = c_char_p
    return Runtime(library, library.hipGetErrorString)


def device_count() -> int:
    try:
        return int(_runtime().result("hipGetDeviceCount", c_int).value)
    except RuntimeError:
        return 0


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode()


def open_gpu(which: str) -> GpuBackend:
    driver = HipDriver(int(which))
    return AmdBackend(driver.gpu, driver)


class HipDriver(Driver):
    def __init__(self, index: int) -> None:
        self._hip, self._index = _runtime(), index
        if index >= device_count():
            raise ValueError(f"device is hip:{index}, but there are {device_count()} AMD GPUs")
        properties = self._hip.result(
            "hipGetDevicePropertiesR0600", ctypes.c_uint64 * (_PROPERTIES.size // 8), index
        )
        name, sm_count, architecture = _PROPERTIES.unpack(properties)
        # Settings follow the name, as in "gfx942:sramecc+:xnack-". Our code suits any.
        self.gpu = Amd.of(_text(architecture).partition(":")[0], sm_count)
        self.name = f"{_text(name)} ({self.gpu.target.name})"
        # Never unloaded: a captured graph may hold any of them.
        self._function = cache(self._load_checked)
        self._check = cache(self._probe)
        self._probe_memory = cache(self.allocate)
        self._probes: list[Function] = []
        self._loading = threading.Lock()

    def launcher(self, step: Launch) -> Launcher:
        return self._launcher(self._function(step.key), step)

    def allocate(self, size: int) -> int:
        with self._current():
            return int(self._hip.result("hipMalloc", c_void_p, c_size_t(size)).value)

    def free(self, pointer: int) -> None:
        with self._current(), self._hip.beside_any_capture(_EXCHANGE_MODE):
            self._hip.call("hipFree", c_void_p(pointer))

    def upload(self, pointer: int, host: int, size: int, stream: int) -> None:
        self._copy("hipMemcpyHtoDAsync", pointer, host, size, stream)

    def download(self, host: int, pointer: int, size: int, stream: int) -> None:
        self._copy("hipMemcpyDtoHAsync", host, pointer, size, stream)

    def wait(self, stream: int) -> None:
        with self._current():
            self._hip.call("hipStreamSynchronize", c_void_p(stream))

    def order(self, first: int, then: int) -> None:
        if first != then:
            with self._current():
                event = self._hip.result("hipEventCreateWithFlags", c_void_p, NO_TIMING)
                self._hip.call("hipEventRecord", event, c_void_p(first))
                self._hip.call("hipStreamWaitEvent", c_void_p(then), event, 0)
                self._hip.call("hipEventDestroy", event)

    @contextmanager
    def _current(self) -> Iterator[None]:
        before = self._hip.result("hipGetDevice", c_int).value
        if before == self._index:
            yield
            return
        self._hip.call("hipSetDevice", self._index)
        try:
            yield
        finally:
            self._hip.call("hipSetDevice", before)

    def _copy(self, name: str, target: int, source: int, size: int, stream: int) -> None:
        with self._current():
            self._hip.call(
                name, c_void_p(target), c_void_p(source), c_size_t(size), c_void_p(stream)
            )
        self.wait(stream)

    def _launcher(self, function: Function, step: Launch) -> Launcher:
        if step.blocks * function.threads >= 1 << 32:
            raise ValueError("HIP launches fewer than 2**32 threads at once; split the operands")
        parameters = Parameters(function.signature, step.arguments)
        # LDS is declared in the code object, so none is asked for here.
        sizes = step.blocks, 1, 1, function.threads, 1, 1, 0

        def launch(given: Given, stream: int) -> None:
            with parameters.lock, self._current():
                parameters.fill(given)
                arguments = function.handle, *sizes, c_void_p(stream), parameters.pointers, None
                self._hip.call("hipModuleLaunchKernel", *arguments)

        return launch

    def _load(self, kernel: Kernel) -> Function:
        image = code_object(kernel)
        with self._current():
            module = self._hip.result("hipModuleLoadData", c_void_p, image)
            handle = self._hip.result(
                "hipModuleGetFunction", c_void_p, module, kernel.name.encode()
            )
        return Function(handle, Signature.of(kernel), kernel.threads, kernel.shared_bytes, image)

    def _load_checked(self, key: KernelKey) -> Function:
        kernel = key.trace()
        settings = (op.detail.settings for op in kernel.walk() if op.name == "instruction")
        with self._hip.beside_any_capture(_EXCHANGE_MODE), self._loading:
            for mma in {x[0] for x in settings if x and isinstance(x[0], Matrix)}:
                self._check(mma)
            return self._load(kernel)

    def _probe(self, mma: Matrix) -> None:
        probe, memory = Probe.of(mma), self._probe_memory(len(NAMES) * _PROBE_BYTES)
        places = {name: memory + i * _PROBE_BYTES for i, name in enumerate(NAMES)}
        key, result = KernelKey(one_wave, (self.gpu.target, mma)), np.empty_like(probe.inputs[2])
        with self._current():
            stream = self._hip.result("hipStreamCreateWithFlags", c_void_p, _NON_BLOCKING)
            for place, registers in zip(places.values(), probe.inputs, strict=False):
                self.upload(place, registers.ctypes.data, registers.nbytes, stream.value)
            self._probes.append(self._load(key.trace()))
            self._launcher(self._probes[-1], Launch(key, 1, places))((0,) * len(Slot), stream.value)
            self.download(result.ctypes.data, places["c"], result.nbytes, stream.value)
            self._hip.call("hipStreamDestroy", stream)
        if not probe.accepts(result):
            raise RuntimeError(
                f"{mma.name} on {mma.elements} gave a wrong result on {self.name}, so anygemm will "
                "not use it; please report this with the output of `anygemm check`"
            )
