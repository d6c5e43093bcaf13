"""What CUDA's and HIP's C interfaces have in common."""

from __future__ import annotations

import ctypes
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from ctypes import byref, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from anygemm.backends.gpu.driver import Driver
from anygemm.lang import Kernel
from anygemm.problem.operand import Arguments
from anygemm.runtime.arguments import Derived, Signature, bind, is_late
from anygemm.runtime.compile import KernelCache

_NO_TIMING = _OUT_OF_MEMORY = _RELAXED_CAPTURE = 2


class Runtime(NamedTuple):
    library: ctypes.CDLL
    describe: Callable[[int], bytes | None]

    def check(self, status: int, doing: str) -> None:
        if status:
            kind = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
            raise kind(
                f"{doing} failed: {(self.describe(status) or b'').decode()} (error {status})"
            )

    def call(self, name: str, *arguments: Any) -> None:
        self.check(getattr(self.library, name)(*arguments), name)

    def result(self, name: str, type: Any, *arguments: Any) -> Any:
        """Calls a function that fills in its first argument, and gives that."""
        result = type()
        self.call(name, ctypes.byref(result), *arguments)
        return result


@dataclass(eq=False)
class GpuKernel:
    """A loaded kernel. It is unloaded when the last launcher that holds it goes."""

    handle: c_void_p
    threads: int
    shared_bytes: int
    has_pdl_wait: bool = False
    is_captured: bool = False


class Parameters:
    """A launch's arguments, and a pointer to each. Hold the lock from `fill` to the launch."""

    def __init__(self, signature: Signature, arguments: Arguments, blocks: int) -> None:
        codes = signature.codes.items()
        late = Signature({name: code for name, code in codes if is_late(arguments[name])})
        fixed = Signature({name: code for name, code in codes if name not in late.codes})
        self._blocks = [ctypes.create_string_buffer(part.packer.size + 1) for part in (late, fixed)]
        fixed.packer.pack_into(self._blocks[1], 0, *(arguments[name] for name in fixed.codes))
        places = {
            name: ctypes.addressof(block) + offset
            for part, block in zip((late, fixed), self._blocks, strict=True)
            for name, offset in part.offsets.items()
        }
        self.pointers = (c_void_p * len(places))(*(places[name] for name in signature.codes))
        self.lock = threading.Lock()
        values = (arguments[name] for name in late.codes)
        self.fill = bind([blocks, Derived(late.packer.pack_into, (self._blocks[0], 0, *values))])
        """Packs one call's arguments. The first of its results is that call's grid."""


class VendorDriver(Driver):
    """Does what CUDA and HIP do alike. A function's name is the prefix and CUDA's own stem."""

    prefix: ClassVar[str]
    renamed: ClassVar[dict[str, str]]
    """The stems that this library spells in another way."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._kernels = runtime, KernelCache(self._load)
        self._captured: list[GpuKernel] = []

    @abstractmethod
    def _current(self) -> AbstractContextManager[None]:
        """Makes this device the thread's current one."""

    @abstractmethod
    def _load(self, kernel: Kernel) -> GpuKernel: ...

    def allocate(self, size: int) -> int:
        with self._owner():
            return int(self._result("MemAlloc", c_void_p, c_size_t(size)).value)

    def free(self, pointer: int) -> None:
        with self._current(), self._beside_any_capture():
            self._call("MemFree", c_void_p(pointer))

    def upload(self, pointer: int, host: int, size: int, stream: int) -> None:
        self._copy("MemcpyHtoDAsync", pointer, host, size, stream)

    def download(self, host: int, pointer: int, size: int, stream: int) -> None:
        self._copy("MemcpyDtoHAsync", host, pointer, size, stream)

    def wait(self, stream: int) -> None:
        with self._current():
            self._call("StreamSynchronize", c_void_p(stream))

    def order(self, first: int, then: int) -> None:
        if first != then:
            with self._current():
                event = self._result("EventCreate", c_void_p, _NO_TIMING)
                self._call("EventRecord", event, c_void_p(first))
                self._call("StreamWaitEvent", c_void_p(then), event, 0)
                self._call("EventDestroy", event)

    def _owner(self) -> AbstractContextManager[None]:
        """Enters the context that memory and modules belong to."""
        return self._current()

    def _load_module(self, kernel: Kernel, image: bytes) -> GpuKernel:
        with self._owner():
            module = self._result("ModuleLoadData", c_void_p, image)
            handle = self._result("ModuleGetFunction", c_void_p, module, kernel.name.encode())
        function = GpuKernel(handle, kernel.threads, kernel.shared_bytes)
        weakref.finalize(function, self._unload, module, image).atexit = False
        return function

    def _unload(self, module: c_void_p, image: bytes) -> None:
        """The image is kept until now, because HIP reads it late."""
        with self._owner(), self._beside_any_capture():
            self._call("ModuleUnload", module)

    def _keep_if_captured(self, function: GpuKernel, stream: int) -> None:
        """A graph may run its kernels at any later time, so those are never unloaded."""
        status = c_int()
        getattr(self._runtime.library, f"{self.prefix}StreamIsCapturing")(
            c_void_p(stream), byref(status)
        )
        if status.value:
            function.is_captured = True
            self._captured.append(function)

    @contextmanager
    def _beside_any_capture(self) -> Iterator[None]:
        """Allows calls that may come at any time, even while a graph is being captured."""
        mode = c_int(_RELAXED_CAPTURE)
        self._call("ThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
            self._call("ThreadExchangeStreamCaptureMode", byref(mode))

    def _copy(self, stem: str, target: int, source: int, size: int, stream: int) -> None:
        with self._current():
            self._call(stem, c_void_p(target), c_void_p(source), c_size_t(size), c_void_p(stream))
        self.wait(stream)

    def _call(self, stem: str, *arguments: Any) -> None:
        self._runtime.call(self.prefix + self.renamed.get(stem, stem), *arguments)

    def _result(self, stem: str, type: Any, *arguments: Any) -> Any:
        return self._runtime.result(self.prefix + self.renamed.get(stem, stem), type, *arguments)
