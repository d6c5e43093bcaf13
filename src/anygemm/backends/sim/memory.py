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
        self._blocks: dict[int, Array] = {}
        self._numbers = cycle(range(1, 1 << 48 - _SPACING))

    def allocate(self, size: int) -> int:
        unused = (n for n in islice(self._numbers, 1 << 48 - _SPACING) if n not in self._blocks)
        number = next(unused, None)
        if number is None:
            raise MemoryError("the simulator holds as many arrays as it can")
        self._blocks[number] = np.full(size, _POISON, np.uint8)
        return number << _SPACING

    def free(self, pointer: int) -> None:
        del self._blocks[pointer >> _SPACING]

    def span(self, pointer: int, size: int) -> Array:
        block, offsets = self.locate(np.array([pointer]), size)
        return block[offsets[0] :][:size]

    def read(self, addresses: Array, size: int) -> Array:
        """`size` bytes at each address."""
        if not addresses.size:
            return np.zeros((0, size), np.uint8)
        block, offsets = self.locate(addresses, size)
        return Places.at(offsets, size).get(block)

    def write(self, addresses: Array, data: Array) -> None:
        if addresses.size:
            block, offsets = self.locate(addresses, data.shape[-1])
            Places.at(offsets, data.shape[-1]).set(block, data)

    def locate(self, addresses: Array, size: int) -> tuple[Array, Array]:
        number = (int(addresses[0]) + (1 << _SPACING - 1)) >> _SPACING
        block, offsets = self._blocks.get(number), addresses - (number << _SPACING)
        if block is None:
            raise Fault(f"access at {int(addresses[0]):#x}, which is outside every operand")
        low, high = int(offsets.min()), int(offsets.max()) + size
        if low < 0 or high > block.size:
            raise Fault(f"access to bytes {low} to {high}, outside an operand of {block.size}")
        return block, offsets


class Places(NamedTuple):
    """Accesses of `size` bytes each, as rows of a memory that is cut into `unit`s."""

    rows: Array
    unit: int
    size: int

    @classmethod
    def at(cls, offsets: Array, size: int) -> Places:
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
    """Of several blocks. It knows which wave wrote each byte, and when each wave last read it.

    A wave's clock holds, for every wave, the latest time that a barrier has told it about.
    """

    def __init__(self, blocks: int, size: int, waves: int) -> None:
        self._size, self._pitch = size, size + -size % _WIDEST
        self._data = np.full(blocks * self._pitch, _POISON, np.uint8)
        self._writer = np.zeros(self._data.size, np.uint8)
        self._by_tma = np.zeros(self._data.size, bool)
        self._written_at = np.zeros(self._data.size, np.uint32)
        self._read_at = np.zeros((waves, self._data.size), np.uint32)
        self._last_read = [0] * waves

    def places(self, blocks: Array, addresses: Array, size: int) -> Places:
        if addresses.size and (addresses.min() < 0 or addresses.max() + size > self._size):
            raise Fault(f"access outside the {self._size} bytes of shared memory (LDS)")
        return Places.at(blocks * self._pitch + addresses, size)

    def read(self, places: Places, wave: int, clock: Array, at: int | None = None) -> Array:
        if not self._check_writes(places, clock, "read of").all():
            raise Fault("read of shared memory (LDS) that nothing has written")
        places.set(self._read_at[wave], at or clock[wave])
        self._last_read[wave] = max(self._last_read[wave], at or clock[wave])
        return places.get(self._data)

    def write(
        self, places: Places, data: Array, wave: int, clock: Array, at: int | None, by_tma: bool
    ) -> None:
        self._check_writes(places, clock, "write to")
        for reader, times in enumerate(self._read_at):
            if (
                self._last_read[reader] > clock[reader]
                and (places.get(times) > clock[reader]).any()
            ):
                raise Fault(
                    f"race: write to shared memory (LDS) that wave {reader} "
                    "may still be reading; a barrier is missing"
                )
        places.set(self._data, data)
        places.set(self._writer, wave)
        places.set(self._by_tma, by_tma)
        places.set(self._written_at, at or clock[wave])
        if (places.get(self._data) != data).any():
            raise Fault("race: lanes write different values to one place in shared memory (LDS)")

    def complete(self, places: Places, wave: int, clock: Array, is_write: bool) -> None:
        """An access that was in flight has been waited for."""
        places.set(self._written_at if is_write else self._read_at[wave], clock[wave])

    def check_proxy_fence(self, places: Places, fenced: Array) -> None:
        """The async proxy sees an ordinary write only if its wave has fenced since."""
        if not (by_tma := places.get(self._by_tma)).all():
            writers = places.get(self._writer)
            unfenced = writers[~by_tma & (places.get(self._written_at) > fenced.take(writers))]
            if unfenced.size:
                raise Fault(
                    f"the async proxy reads shared memory that wave {unfenced[0]} wrote; "
                    "a fence.proxy.async is missing after the write, before the barrier"
                )

    def _check_writes(self, places: Places, clock: Array, access: str) -> Array:
        times = places.get(self._written_at)
        if times.max(initial=0) > clock.min():
            writers = places.get(self._writer)
            unseen = times > clock.take(writers)
            if unseen.any():
                missing = "wait for its copy" if times[unseen][0] == IN_FLIGHT else "barrier"
                raise Fault(
                    f"race: {access} shared memory (LDS) that wave {writers[unseen][0]} "
                    f"may still be writing; a {missing} is missing"
                )
        return times
