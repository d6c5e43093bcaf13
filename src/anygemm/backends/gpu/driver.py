"""What a GPU's runtime must do, and arrays in its memory for libraries that have none there."""

from __future__ import annotations

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from anygemm.arrays import VECTOR_BYTES, Library, Shape, View, packed_strides, spec_of
from anygemm.formats.dtypes import DType
from anygemm.runtime.arguments import Launcher
from anygemm.runtime.plan import Launch


class Driver(ABC):
    """One device's memory, streams and launches."""

    name: str

    @abstractmethod
    def launcher(self, launch: Launch) -> Launcher: ...

    @abstractmethod
    def allocate(self, size: int) -> int: ...

    @abstractmethod
    def free(self, pointer: int) -> None:
        """Frees the memory once all work on the device is done."""

    @abstractmethod
    def upload(self, pointer: int, host: int, size: int, stream: int) -> None:
        """Copies in the stream's order, and returns when that is done."""

    @abstractmethod
    def download(self, host: int, pointer: int, size: int, stream: int) -> None:
        """Copies in the stream's order, and returns when that is done."""

    @abstractmethod
    def wait(self, stream: int) -> None: ...

    @abstractmethod
    def order(self, first: int, then: int) -> None:
        """Later work on one stream waits for what the other has been given so far."""


class DeviceMemory(Library):
    """An array library over a driver's own allocator, whose arrays are `View`s."""

    name = "anygemm"
    waits = True

    def __init__(self, driver: Driver, device: str) -> None:
        self._driver, self._device = driver, device

    def view(self, array: Any) -> View:
        assert isinstance(array, View)
        return array

    def allocator(self, shape: Shape, dtype: DType, device: str) -> Callable[[], View]:
        spec = spec_of(dtype, shape, packed_strides(shape, dtype.itemsize), device, self)

        def allocate() -> View:
            block = _Block(self._driver, math.prod(shape) * dtype.itemsize)
            return View(spec, block.pointer, block)

        return allocate

    def reaches(self, device: str) -> bool:
        return device == self._device

    def part(self, whole: View, offset: int, dtype: DType, shape: Shape, strides: Shape) -> View:
        """Another view of the same memory, in bytes."""
        pointer = whole.pointer + offset
        spec = spec_of(dtype, shape, strides, self._device, self, not pointer % VECTOR_BYTES)
        return View(spec, pointer, whole.owner)


class _Block:
    def __init__(self, driver: Driver, size: int) -> None:
        self.pointer = driver.allocate(max(size, 1))
        weakref.finalize(self, driver.free, self.pointer).atexit = False
