"""What CUDA's and HIP's C interfaces have in common."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from anygemm.problem.operand import Arguments, Slot
from anygemm.runtime.plan import Derived, Given, Signature

NO_TIMING = 2
"""The flag for an event that only orders work."""
_OUT_OF_MEMORY = _RELAXED_CAPTURE = 2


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

    @contextmanager
    def beside_any_capture(self, exchange_mode: str) -> Iterator[None]:
        """For what may come at any time, even while a stream is being captured into a graph."""
        mode = ctypes.c_int(_RELAXED_CAPTURE)
        self.call(exchange_mode, ctypes.byref(mode))
        try:
            yield
        finally:
            self.call(exchange_mode, ctypes.byref(mode))

    def result(self, name: str, type: Any, *arguments: Any) -> Any:
        """Of a function that fills in its first argument."""
        result = type()
        self.call(name, ctypes.byref(result), *arguments)
        return result


class Function(NamedTuple):
    handle: ctypes.c_void_p
    signature: Signature
    threads: int
    shared_bytes: int
    image: bytes = b""
    """Kept for a runtime that reads it late."""
    waits_for_earlier_kernels: bool = False
    """Only a kernel that does so may be launched with PDL."""


class Parameters:
    """A step's arguments, and a pointer to each. Hold the lock from `fill` to the launch."""

    def __init__(self, signature: Signature, arguments: Arguments) -> None:
        changing = [name for name in signature.codes if isinstance(arguments[name], Slot | Derived)]
        late = Signature({name: signature.codes[name] for name in changing})
        fixed = Signature({k: code for k, code in signature.codes.items() if k not in changing})
        self._blocks = [ctypes.create_string_buffer(part.packer.size + 1) for part in (late, fixed)]
        fixed.packer.pack_into(self._blocks[1], 0, *(arguments[name] for name in fixed.codes))
        places = {
            name: ctypes.addressof(block) + offset
            for part, block in zip((late, fixed), self._blocks, strict=True)
            for name, offset in part.offsets.items()
        }
        self.pointers = (ctypes.c_void_p * len(places))(*(places[name] for name in signature.codes))
        self.lock = threading.Lock()
        values, pack_into, block = late.bind(arguments), late.packer.pack_into, self._blocks[0]
        self.fill: Callable[[Given], None] = lambda given: pack_into(block, 0, *values(given))
