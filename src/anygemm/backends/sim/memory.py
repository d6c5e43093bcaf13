"""The simulator's memories, which check every access."""

from __future__ import annotations

from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_SPACING = 35
"""Allocations are this many bits apart, so that a stray address seldom lands in another."""
_POISON = 0xFF
_WIDEST = 16
IN_FLIGHT = np.iinfo(np.uint32).max
"""The time of an access that has started and not been waited for."""


class Fault(Exception):
    """Something that a kernel must not do."""


class GlobalMemory:
    def __init__(self) -> None:
        self._allocations: dict[int, Array] = {}
        self._numbers = cycle(range(1, 1 << 48 - _SPACING))

    def allocate(self, size: int) -> int:
        candidates = islice(self._numbers, 1 << 48 - _SPACING)
        number = next((n for n in candidates if n not in self._allocations), None)
        if number is None:
            raise MemoryError("the simulator holds as many arrays as it can")
        self._allocations[number] = np.full(size, _POISON, np.uint8)
        return number << _SPACING

    def free(self, pointer: int) -> None:
        del self._allocations[pointer >> _SPACING]

    def span(self, pointer: int, size: int) -> Array:
        array, offsets = self.locate(np.array([pointer]), size)
        return array[offsets[0] :][:size]

    def read(self, addresses: Array, size: int) -> Array:
        """Gives `size` bytes at each address."""
        found, numbers = np.empty((*addresses.shape, size), np.uint8), _allocation_of(addresses)
        if numbers.size and numbers.min() == numbers.max():
            array, offsets = self.locate(addresses, size)
            return Region.at(offsets, size).get(array)
        # Lanes may read different operands, such as a gate's weights and up's.
        for number in np.unique(numbers):
            array, offsets = self.locate(addresses[numbers == number], size)
            found[numbers == number] = Region.at(offsets, size).get(array)
        return found

    def write(self, addresses: Array, data: Array) -> None:
        if addresses.size:
            array, offsets = self.locate(addresses, data.shape[-1])
            Region.at(offsets, data.shape[-1]).set(array, data)

    def locate(self, addresses: Array, size: int) -> tuple[Array, Array]:
        number = _allocation_of(int(addresses[0]))
        array, offsets = self._allocations.get(number), addresses - (number << _SPACING)
        if array is None:
            raise Fault(f"access at {int(addresses[0]):#x}, which is outside every operand")
        low, high = int(offsets.min()), int(offsets.max()) + size
        if low < 0 or high > array.size:
            raise Fault(f"access to bytes {low} to {high}, outside an operand of {array.size}")
        return array, offsets


def _allocation_of(address: Any) -> Any:
    return (address + (1 << _SPACING - 1)) >> _SPACING


class Region(NamedTuple):
    """The bytes of accesses of `size` each, as rows of a memory that is cut into `unit`s."""

    rows: Array
    unit: int
    size: int

    @classmethod
    def at(cls, offsets: Array, size: int) -> Region:
        common = int(np.bitwise_or.reduce(offsets, axis=None, initial=size | _WIDEST))
        unit = common & -common
        rows = offsets // unit
        return cls(rows if unit == size else rows[..., None] + np.arange(size // unit), unit, size)

    def get(self, memory: Array) -> Array:
        found = self._cut(memory).take(self.rows, axis=0)
        return found if self.unit == self.size else found.reshape(*self.rows.shape[:-1], self.size)

    def set(self, memory: Array, data: Any) -> None:
        if self.unit != self.size and np.ndim(data):
            data = data.reshape(*data.shape[:-1], self.size // self.unit, self.unit)
        self._cut(memory)[self.rows] = data

    def _cut(self, memory: Array) -> Array:
        return memory[: memory.size - memory.size % self.unit].reshape(-1, self.unit)


class SharedMemory:
    """The smem of several blocks, with each byte's writer and when each wave last read it.

    A wave's clock holds, for every wave, the latest time that a barrier has told it about.
    An access happens at its wave's own time, unless `at` is `IN_FLIGHT`.
    """

    def __init__(self, blocks: int, size: int, waves: int) -> None:
        self._size, self._pitch = size, size + -size % _WIDEST
        self._data = np.full(blocks * self._pitch, _POISON, np.uint8)
        self._writer = np.zeros(self._data.size, np.uint8)
        self._by_tma = np.zeros(self._data.size, bool)
        self._written_at = np.zeros(self._data.size, np.uint32)
        self._read_at = np.zeros((waves, self._data.size), np.uint32)
        self._last_read = [0] * waves

    def region(self, blocks: Array, addresses: Array, size: int) -> Region:
        if addresses.size and (addresses.min() < 0 or addresses.max() + size > self._size):
            raise Fault(f"access outside the {self._size} bytes of shared memory (LDS)")
        return Region.at(blocks * self._pitch + addresses, size)

    def read(self, region: Region, wave: int, clock: Array, at: int) -> Array:
        if not self._check_writes(region, clock, "read of").all():
            raise Fault("read of shared memory (LDS) that nothing has written")
        region.set(self._read_at[wave], at or clock[wave])
        self._last_read[wave] = max(self._last_read[wave], at or clock[wave])
        return region.get(self._data)

    def write(
        self, region: Region, data: Array, wave: int, clock: Array, at: int, by_tma: bool
    ) -> None:
        self._check_writes(region, clock, "write to")
        for reader, times in enumerate(self._read_at):
            seen = clock[reader]
            if self._last_read[reader] > seen and (region.get(times) > seen).any():
                raise Fault(
                    f"race: write to shared memory (LDS) that wave {reader} "
                    "may still be reading; a barrier is missing"
                )
        region.set(self._data, data)
        region.set(self._writer, wave)
        region.set(self._by_tma, by_tma)
        region.set(self._written_at, at or clock[wave])
        if (region.get(self._data) != data).any():
            raise Fault("race: lanes write different values to one place in shared memory (LDS)")

    def atomic_add(self, blocks: Array, addresses: Array, terms: Array, clock: Array) -> Array:
        """Gives the bytes that each lane found. Atomics may race with one another."""
        region = self.region(blocks, addresses, terms.itemsize)
        if not self._check_writes(region, clock, "atomic add to").all():
            raise Fault("atomic add to shared memory (LDS) that nothing has written")
        held, found = self._data.view(terms.dtype), np.empty_like(terms)
        for i, at in enumerate((blocks * self._pitch + addresses) // terms.itemsize):
            found[i] = held[at]
            held[at] += terms[i]
        return found[:, None].view(np.uint8)

    def complete(self, region: Region, wave: int, clock: Array, is_write: bool) -> None:
        """Ends an access that was in flight, now that its wave has waited for it."""
        region.set(self._written_at if is_write else self._read_at[wave], clock[wave])

    def check_proxy_fence(self, region: Region, fenced: Array) -> None:
        """The async proxy sees a generic write only if the wave that made it has fenced since."""
        if not (by_tma := region.get(self._by_tma)).all():
            writers = region.get(self._writer)
            unfenced = writers[~by_tma & (region.get(self._written_at) > fenced.take(writers))]
            if unfenced.size:
                raise Fault(
                    f"the async proxy reads shared memory that wave {unfenced[0]} wrote; "
                    "a fence.proxy.async is missing after the write, before the barrier"
                )

    def _check_writes(self, region: Region, clock: Array, access: str) -> Array:
        times = region.get(self._written_at)
        if times.max(initial=0) > clock.min():
            writers = region.get(self._writer)
            unseen = times > clock.take(writers)
            if unseen.any():
                missing = "wait for its copy" if times[unseen][0] == IN_FLIGHT else "barrier"
                raise Fault(
                    f"race: {access} shared memory (LDS) that wave {writers[unseen][0]} "
                    f"may still be writing; a {missing} is missing"
                )
        return times
