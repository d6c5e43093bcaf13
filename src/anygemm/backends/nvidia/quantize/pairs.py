"""What the quantizers share. They take bfloat16s two to a word.

A piece is eight pairs: 16 columns of a row.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

from anygemm.common.dense import DenseMatrix
from anygemm.lang import COLUMNS, Value, f32, from_lane, lane, maximum, u16, u32, vector

PIECE = 16
MAGNITUDES = 0x7FFF7FFF


def load_piece(source: DenseMatrix, row: Value, column: Value) -> Value:
    return vector([source.load(row, column + at, 8, COLUMNS).view(u32) for at in (0, 8)])


def as_floats(pairs: Value) -> Value:
    return vector([half for pair in pairs for half in (pair << 16, pair & 0xFFFF0000)]).view(f32)


def greatest_halves(pairs: Iterable[Value]) -> Value:
    """The magnitude, for each half of the words. As integers, NaN is above infinity."""
    return reduce(maximum, ((pair & MAGNITUDES).view(u16) for pair in pairs))


def greatest_of(pairs: Value) -> Value:
    """The magnitude, as a float32's bits."""
    return maximum(*as_floats(greatest_halves(pairs).view(u32)).view(u32))


def greatest_over_lanes(x: Value, step: int, count: int) -> Value:
    """Of every `step`th lane, in each run of `count`."""
    while step < count:
        x, step = maximum(x, from_lane(x, lane() ^ step)), 2 * step
    return x
