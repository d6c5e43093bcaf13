"""HIP's runtime library, through ctypes. It is the one that ROCm's PyTorch has loaded, if any."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import c_char_p, c_int, c_void_p
from functools import cache
from itertools import product
from pathlib import Path
from typing import ClassVar

import numpy as np

from anygemm.backends.amd.backend import AmdBackend
from anygemm.backends.amd.chip import Amd
from anygemm.backends.amd.code_object import code_object
from anygemm.backends.amd.isa.matrix import Matrix
from anygemm.backends.amd.probe import NAMES, Probe, one_wave
from anygemm.backends.gpu.backend import GpuBackend
from anygemm.backends.gpu.vendor import GpuKernel, Parameters, Runtime, VendorDriver
from anygemm.lang import Kernel
from anygemm.runtime.arguments import Bindings, Launcher, Signature
from anygemm.runtime.plan import KernelKey, Launch

# hipDeviceProp_t as it has stood since ROCm 6: the name, the CU count and the target.
_PROPERTIES = struct.Struct("<256s132xi768x256s56x")
_NON_BLOCKING = 1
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


class HipDriver(VendorDriver):
    prefix = "hip"
    renamed: ClassVar = {
        "MemAlloc": "Malloc",
        "MemFree": "Free",
        "EventCreate": "EventCreateWithFlags",
    }

    def __init__(self, index: int) -> None:
        super().__init__(_runtime())
        self._index = index
        if index >= device_count():
            raise ValueError(f"device is hip:{index}, but there are {device_count()} AMD GPUs")
        properties = self._result(
            "GetDevicePropertiesR0600", ctypes.c_uint64 * (_PROPERTIES.size // 8), index
        )
        name, sm_count, architecture = _PROPERTIES.unpack(properties)
        # Settings follow the name, as in "gfx942:sramecc+:xnack-". Our code suits any.
        self.gpu = Amd.of(_text(architecture).partition(":")[0], sm_count)
        self.name = f"{_text(name)} ({self.gpu.target.name})"
        self._check = cache(self._probe)
        self._probe_memory = cache(self.allocate)
        self._probes: list[GpuKernel] = []
        self._loading = threading.Lock()

    def launcher(self, launch: Launch) -> Launcher:
        return self._launcher(*self._kernels.get(launch.key), launch)

    @contextmanager
    def _current(self) -> Iterator[None]:
        before = self._result("GetDevice", c_int).value
        if before == self._index:
            yield
            return
        self._call("SetDevice", self._index)
        try:
            yield
        finally:
            self._call("SetDevice", before)

    def _launcher(self, function: GpuKernel, signature: Signature, launch: Launch) -> Launcher:
        if launch.blocks * function.threads >= 1 << 32:
            raise ValueError("HIP launches fewer than 2**32 threads at once; split the operands")
        # LDS is declared in the code object, so none is asked for here.
        sizes = 1, 1, function.threads, 1, 1, 0
        parameters = Parameters(signature, launch.arguments, launch.blocks)

        def start(given: Bindings, stream: int) -> None:
            with parameters.lock, self._current():
                blocks = parameters.fill(given)[0]
                arguments = blocks, *sizes, c_void_p(stream), parameters.pointers, None
                self._call("ModuleLaunchKernel", function.handle, *arguments)
                if stream and not function.is_captured:
                    self._keep_if_captured(function, stream)

        return start

    def _load(self, kernel: Kernel) -> GpuKernel:
        settings = (op.detail.settings for op in kernel.walk() if op.name == "instruction")
        with self._beside_any_capture(), self._loading:
            for mma in {x[0] for x in settings if x and isinstance(x[0], Matrix)}:
                self._check(mma)
            return self._load_module(kernel, code_object(kernel))

    def _probe(self, mma: Matrix) -> None:
        probe, memory = Probe.of(mma), self._probe_memory(len(NAMES) * _PROBE_BYTES)
        places = {name: memory + i * _PROBE_BYTES for i, name in enumerate(NAMES)}
        key, result = KernelKey(one_wave, (self.gpu.target, mma)), np.empty_like(probe.inputs[2])
        with self._current():
            stream = self._result("StreamCreateWithFlags", c_void_p, _NON_BLOCKING)
            for place, registers in zip(places.values(), probe.inputs, strict=False):
                self.upload(place, registers.ctypes.data, registers.nbytes, stream.value)
            kernel = key.trace()
            self._probes.append(self._load_module(kernel, code_object(kernel)))
            start = self._launcher(self._probes[-1], Signature.of(kernel), Launch(key, 1, places))
            start({}, stream.value)
            self.download(result.ctypes.data, places["c"], result.nbytes, stream.value)
            self._call("StreamDestroy", stream)
        if not probe.accepts(result):
            raise RuntimeError(
                f"{mma.name} on {mma.elements} gave a wrong result on {self.name}, so anygemm will "
                "not use it; please report this with the output of `anygemm check`"
            )
