"""A simulated GPU behind the same interface as a real one."""

from __future__ import annotations

import ctypes
from functools import lru_cache
from typing import Any

from anygemm.backends.amd import TARGETS
from anygemm.backends.amd.backend import AmdBackend
from anygemm.backends.amd.chip import Amd
from anygemm.backends.gpu.backend import GpuBackend
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.driver import Driver
from anygemm.backends.nvidia import chip as nvidia_chips
from anygemm.backends.nvidia.backend import NvidiaBackend
from anygemm.backends.nvidia.ptx.tma import TensorMap
from anygemm.backends.sim import amd, nvidia
from anygemm.backends.sim.machine import simulate
from anygemm.backends.sim.memory import GlobalMemory
from anygemm.runtime.arguments import Bindings, Launcher, bind
from anygemm.runtime.plan import KernelKey, Launch

MODELS = amd.MODELS | nvidia.MODELS

_traced = lru_cache(maxsize=32)(KernelKey.trace)


def open_gpu(which: str) -> GpuBackend:
    if not which.startswith("gfx") and which not in nvidia_chips.KNOWN:
        known = ", ".join((*TARGETS, *nvidia_chips.KNOWN))
        raise ValueError(f"device is sim:{which}, but the simulator knows {known}")
    gpu = nvidia_chips.KNOWN.get(which) or Amd.of(which)
    backend = AmdBackend if isinstance(gpu, Amd) else NvidiaBackend
    return backend(gpu, Simulator(which, gpu))


class Simulator(Driver):
    def __init__(self, which: str, gpu: Gpu) -> None:
        self.name, self._gpu = f"simulated {which}", gpu
        self._memory = GlobalMemory()

    def launcher(self, launch: Launch) -> Launcher:
        def start(given: Bindings, stream: int) -> None:
            kernel = _traced(launch.key)
            if kernel.shared_bytes > self._gpu.smem_capacity:
                raise ValueError(
                    f"{kernel.name} takes {kernel.shared_bytes} bytes of shared memory, "
                    f"and the chip has {self._gpu.smem_capacity}"
                )
            arguments = {name: _bound(launch.arguments[name], given) for name in kernel.arguments}
            blocks = _bound(launch.blocks, given)
            simulate(kernel, blocks, arguments, self._memory, MODELS, launch.cluster)

        return start

    def allocate(self, size: int) -> int:
        return self._memory.allocate(size)

    def free(self, pointer: int) -> None:
        self._memory.free(pointer)

    def upload(self, pointer: int, host: int, size: int, stream: int) -> None:
        ctypes.memmove(self._memory.span(pointer, size).ctypes.data, host, size)

    def download(self, host: int, pointer: int, size: int, stream: int) -> None:
        ctypes.memmove(host, self._memory.span(pointer, size).ctypes.data, size)

    def wait(self, stream: int) -> None:
        """A launch has ended when it returns."""

    def order(self, first: int, then: int) -> None:
        """There is only one stream."""


def _bound(value: Any, given: Bindings) -> Any:
    if not isinstance(value, TensorMap):
        return bind([value])(given)[0]
    extents, strides = bind(value.extents)(given), bind(value.strides)(given)
    map = value._replace(offset=_bound(value.offset, given), extents=extents, strides=strides)
    return map, given[value.base]
