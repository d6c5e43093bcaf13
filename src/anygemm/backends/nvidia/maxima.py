"""Greatest magnitudes, for the quantizers."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

from anygemm.lang import Value, from_lane, lane, maximum, u16

MAGNITUDES = 0x7FFF7FFF
"""Of a pair of bfloat16s."""


def of_pairs(pairs: Iterable[Value]) -> Value:
    """For each half of the words. As integers, NaN is above infinity."""
    return reduce(maximum, ((pair & MAGNITUDES).view(u16) for pair in pairs))


def over_lanes(x: Value, step: int, count: int) -> Value:
    """Of every `step`th lane, in each run of `count`."""
    while step < count:
        x, step = maximum(x, from_lane(x, lane() ^ step)), 2 * step
    return x
