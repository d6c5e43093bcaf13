"""Moves bits between the elements of u32 vectors, by a plan worked out while tracing."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import zip_longest

from anygemm.lang import Value, constant, u32

Bit = tuple[int, int]
"""An element, and a bit in it."""


def move_bits(source: Value, moves: Iterable[tuple[Bit, Bit]], count: int) -> Value:
    """A vector of `count`, with each (from, to) bit copied and the rest zero."""
    # Bits that come from one element and go the same distance travel together.
    fields: list[dict[tuple[int, int], int]] = [{} for _ in range(count)]
    for (origin, old), (target, new) in moves:
        key = origin, new - old
        fields[target][key] = fields[target].get(key, 0) | 1 << new
    result = constant(0, u32.x(count))
    for step in zip_longest(*(field.items() for field in fields), fillvalue=((0, 0), 0)):
        picked = source[[origin for (origin, _), _ in step]]
        left = constant([max(distance, 0) for (_, distance), _ in step], u32)
        right = constant([max(-distance, 0) for (_, distance), _ in step], u32)
        result |= picked << left >> right & constant([mask for _, mask in step], u32)
    return result
