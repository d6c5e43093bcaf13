"""Writes a block's sums to D through shared memory, so that any fragment gives whole vectors."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from anygemm.backends.gpu.shared_tile import SharedTile
from anygemm.lang import ROWS, Index, Pointer, Value, loop
from anygemm.parts.output import Output

VECTOR = 4


class Team(NamedTuple):
    """The threads that share some work."""

    size: int
    member: Value


def finish(
    output: Output,
    sums: SharedTile,
    origin: tuple[Index, Index],
    team: Team,
    read: Callable[[Pointer], Value] = lambda place: place.load(VECTOR),
) -> None:
    """`read` may add up several partial sums."""
    axis = sums.axis
    per_line = sums.shape[axis] // VECTOR
    with loop(team.member, per_line * sums.shape[1 - axis], team.size) as piece:
        along, across = piece % per_line * VECTOR, piece // per_line
        row, column = (along, across) if axis == ROWS else (across, along)
        output.store(origin[0] + row, origin[1] + column, read(sums.at(row, column)), axis)
