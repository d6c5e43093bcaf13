"""Plans permutations of bits, while tracing, as shifts and masks of 32-bit words."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product, zip_longest

from anygemm.lang import Value, constant, u32
from anygemm.problem.layout import Layout

Bit = tuple[int, int]
"""The index of a word, and a bit in it."""
Move = tuple[Bit, Bit]
"""Where a bit comes from, and where it goes."""
Shifts = dict[int, int]
"""The mask to apply after each shift of one word. A negative distance is to the right."""


def packing_moves(layout: Layout) -> list[Move]:
    """Gives the moves from a fragment's codes, one in each word, to its packed words."""
    every = product(range(len(layout.columns)), range(layout.format.element.bits))
    return [(bit, divmod(layout.bit(*bit), 32)) for bit in every]


def plan_moves(moves: Iterable[Move], count: int) -> list[dict[int, Shifts]]:
    """Groups the bits that travel together. `plan[i][j]` takes source word j to word i."""
    plan: list[dict[int, Shifts]] = [{} for _ in range(count)]
    for (source, old), (target, new) in moves:
        shifts = plan[target].setdefault(source, {})
        shifts[new - old] = shifts.get(new - old, 0) | 1 << new
    return plan


def move_bits(words: Value, moves: Iterable[Move], count: int) -> Value:
    """Gives `count` words that hold the moved bits and zeros, by whole-vector operations."""
    plan = plan_moves(moves, count)
    terms = ([(i, *shift) for i in sources for shift in sources[i].items()] for sources in plan)
    result = constant(0, u32.x(count))
    for step in zip_longest(*terms, fillvalue=(0, 0, 0)):
        sources, distances, masks = zip(*step, strict=True)
        picked = words[sources]
        left, right = (constant([max(sign * d, 0) for d in distances], u32) for sign in (1, -1))
        result |= picked << left >> right & constant(masks, u32)
    return result
