"""Writes accumulators to D through shared memory, so that any fragment gives whole vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import NamedTuple

from anygemm.backends.gpu.smem import SmemTile, tile_bytes
from anygemm.common.epilogue import Epilogue
from anygemm.lang.control import loop, when
from anygemm.lang.layouts import LaneLayout
from anygemm.lang.memory import Pointer
from anygemm.lang.threads import barrier, thread, wave
from anygemm.lang.trace import current
from anygemm.lang.types import f32
from anygemm.lang.values import Index, Value

VECTOR = 4
Fragment = tuple[Index, Index, Value]
"""An accumulator fragment's row, column and values."""


class Team(NamedTuple):
    """The threads that share some work."""

    size: int
    member: Value


def finish(
    epilogue: Epilogue,
    acc: SmemTile,
    origin: tuple[Index, Index],
    team: Team,
    read: Callable[[Pointer], Value] = lambda place: place.load(VECTOR),
) -> None:
    """Runs the epilogue on a tile, a vector at a time. `read` may add up partial accumulators.

    A gated product's tile has the gate's columns, and then up's.
    """
    width = acc.shape[1] // epilogue.halves
    with loop(team.member, acc.shape[0] * width // VECTOR, team.size) as index:
        row, column = replace(acc, shape=(acc.shape[0], width)).vector_origin(index, VECTOR)
        halves = [read(acc.at(row, column + i * width)) for i in range(epilogue.halves)]
        epilogue.store(origin[0] + row, origin[1] + column, halves, acc.axis)


def finish_in_bands(
    epilogue: Epilogue,
    layout: LaneLayout,
    bands: Sequence[Sequence[Fragment]],
    origin: tuple[Index, Index],
    shape: tuple[int, int],
    holds_sums: Value | None = None,
) -> None:
    """The whole block writes one band of rows of this shape after another."""
    staged = SmemTile.allocate(bands[0][0][2].type.element, shape, epilogue.axis)
    with loop(0, len(bands)) as band:
        for i, fragments in enumerate(bands):
            with when(band == i if holds_sums is None else (band == i) & holds_sums):
                for fragment in fragments:
                    staged.store(layout, *fragment)
        barrier()
        corner = origin[0] + band * shape[0], origin[1]
        finish(epilogue, staged, corner, Team(current().threads, thread()))
        barrier()


def sum_over_waves(
    epilogue: Epilogue, layout: LaneLayout, acc: list[list[Value]], origin: tuple[Index, Index]
) -> None:
    """Adds in order the grids of fragments that the waves hold for their parts of K, and stores."""
    (height, width), threads = layout.shape, current().threads
    shape, waves = (height * len(acc), width * len(acc[0])), threads // current().target.wave_size
    parts = SmemTile.allocate(f32, shape, epilogue.axis, copies=waves)
    barrier()
    for i, line in enumerate(acc):
        for j, fragment in enumerate(line):
            parts.copy(wave()).store(layout, i * height, j * width, fragment)
    barrier()

    def total_at(place: Pointer) -> Value:
        size = tile_bytes(f32, shape, epilogue.axis)
        return reduce(add, (place.advance(each * size).load(VECTOR) for each in range(waves)))

    finish(epilogue, parts, origin, Team(threads, thread()), total_at)
