"""The simulator's memories, which check every access."""

from __future__ import annotations

from itertools import cycle, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_SPACING = 35
"""Allocations are this many bits apart, so that a stray address seldom lands in another."""
_POISON = 0xFF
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
        return block[offsets[:, None] + np.arange(size)]

    def write(self, addresses: Array, data: Array) -> None:
        if addresses.size:
            block, offsets = self.locate(addresses, data.shape[-1])
            block[offsets[:, None] + np.arange(data.shape[-1])] = data

    def locate(self, addresses: Array, size: int) -> tuple[Array, Array]:
        number = (int(addresses[0]) + (1 << _SPACING - 1)) >> _SPACING
        block, offsets = self._blocks.get(number), addresses - (number << _SPACING)
        if block is None:
            raise Fault(f"access at {int(addresses[0]):#x}, which is outside every operand")
        low, high = int(offsets.min()), int(offsets.max()) + size
        if low < 0 or high > block.size:
            raise Fault(f"access to bytes {low} to {high}, outside an operand of {block.size}")
        return block, offsets


class SharedMemory:
    """Of several blocks. It knows which wave wrote each byte, and when each wave last read it.

    A wave's clock holds, for every wave, the latest time that a barrier has told it about.
    """

    def __init__(self, blocks: int, size: int, waves: int) -> None:
        self.size = size
        self.data = np.full(blocks * size, _POISON, np.uint8)
        self.writer = np.zeros(blocks * size, np.uint8)
        self.written_at = np.zeros(blocks * size, np.uint32)
        self.read_at = np.zeros((waves, blocks * size), np.uint32)

    def places(self, blocks: Array, addresses: Array, size: int) -> Array:
        if addresses.size and (addresses.min() < 0 or addresses.max() + size > self.size):
            raise Fault(f"access outside the {self.size} bytes of shared memory (LDS)")
        return np.asarray((blocks * self.size + addresses)[..., None] + np.arange(size))

    def read(self, places: Array, wave: int, clock: Array, at: int | None = None) -> Array:
        if not self.written_at[places].all():
            raise Fault("read of shared memory (LDS) that nothing has written")
        self._check_writes(places, clock, "read of")
        self.read_at[wave][places] = at or clock[wave]
        return np.asarray(self.data[places])

    def write(
        self, places: Array, data: Array, wave: int, clock: Array, at: int | None = None
    ) -> None:
        self._check_writes(places, clock, "write to")
        for reader, times in enumerate(self.read_at):
            if places.size and times[places].max() > clock[reader]:
                raise Fault(
                    f"race: write to shared memory (LDS) that wave {reader} "
                    "may still be reading; a barrier is missing"
                )
        self.data[places], self.writer[places], self.written_at[places] = (
            data,
            wave,
            at or clock[wave],
        )
        if (self.data[places] != data).any():
            raise Fault("race: lanes write different values to one place in shared memory (LDS)")

    def _check_writes(self, places: Array, clock: Array, access: str) -> None:
        writers, times = self.writer[places], self.written_at[places]
        unseen = times > clock[writers]
        if unseen.any():
            missing = "wait for its copy" if times[unseen][0] == IN_FLIGHT else "barrier"
            raise Fault(
                f"race: {access} shared memory (LDS) that wave {writers[unseen][0]} "
                f"may still be writing; a {missing} is missing"
            )
