"""Moves the bits of codes, as `layout.py` has them, to where a float has its fields."""

from __future__ import annotations

from functools import reduce
from operator import or_

from anygemm.backends.nvidia.ptx.sm80 import lop3_select, prmt
from anygemm.formats import NumberType
from anygemm.lang import Type, Value, f16
from anygemm.problem.layout import Layout

Moves = dict[int, int]
"""For each bit of a result, the bit of a word that it comes from."""


def is_e2m1(element: NumberType) -> bool:
    """With any bias."""
    return (element.bits, element.exponent_bits, element.mantissa_bits) == (4, 2, 1)


def placed(words: list[Value], layout: Layout, pair: int, type: Type) -> Value:
    """Two codes of a fragment, with their fields where `type` has its own."""
    element = layout.format.element
    if is_e2m1(element) and pair % 4 == 2:
        return _spread(words[pair // 4], type)
    if is_e2m1(element) and type == f16 and pair % 4 != 1:
        # These two suit bfloat16. One step moves both magnitudes three bits up, to suit this:
        #     3s  .  .  0s  3e  3e  3m  0e  0e  0m  .  .  .  .  .  .
        both = lop3_select(0x0FC00FC0, words[pair // 4] << 3, words[pair // 4])
        return (both << 3 * (pair % 4 == 0) & 0x8E008E00).view(f16)
    moves: dict[int, Moves] = {}
    for side in range(2):
        for bit, place in enumerate(field_places(element, type)):
            index, old = divmod(layout.bit(2 * pair + side, bit), 32)
            moves.setdefault(index, {})[16 * side + place] = old
    return reduce(or_, (gather_bits(words[i], some) for i, some in moves.items())).view(type)


def _spread(word: Value, type: Type) -> Value:
    """Pair 2 of E2M1. For float16, and three bits lower for bfloat16:

    shifted down       .  .  .  .  e  e  .  m  s
    plus a copy        s  .  .  .  e  e  .  m  s
    plus 1, at m       s  .  .  .  e  e  m  ?  s
    """
    at = type.mantissa_bits - 2
    fields = (word >> (11 - at)) & (0b11011 << (at - 1)) * 0x10001
    spread = fields * (1 + (1 << (16 - at))) + (0x10001 << at)
    return (spread & (0x8000 | 0b111 << (at + 1)) * 0x10001).view(type)


def looked_up(word: Value, table: Value) -> list[Value]:
    """Eight E2M1 codes as two words of FP8, given a byte for each magnitude.

    bit      15  14  13  12  11  10   9   8   7   6   5   4   3   2   1   0
    picks     .  2e  2e  2m   .  3e  3e  3m   .  0e  0e  0m   .  1e  1e  1m
    signs     .   .   .   .   .   .   .   .  3s   .   .  0s   .  2s  1s   .
    """
    picks = word & 0x60076007 | word << 1 & 0x10701070 | word << 2 & 0x07000700
    signs, found = word >> 8 & 0x00960096, []
    # Each multiplier takes two signs to the tops of their bytes, and no carry reaches that far.
    for byte, multiplier in enumerate((1 << 11 | 1 << 6, 1 << 13 | 1)):
        sizes = prmt(table[0], table[1], prmt(picks, picks, (byte, byte + 2)))
        found.append(sizes | signs * multiplier & 0x80808080)
    return found


def field_places(element: NumberType, type: Type) -> list[int]:
    """Where a 16-bit float has each bit of a code, from the lowest to the sign."""
    lowest = type.mantissa_bits - element.mantissa_bits
    return [*range(lowest, lowest + element.magnitude_bits), 15]


def gather_bits(word: Value, moves: Moves) -> Value:
    """The cheaper of a shift and a mask for each distance, or one multiplication for all."""
    masks: dict[int, int] = {}
    for new, old in moves.items():
        masks[new - old] = masks.get(new - old, 0) | 1 << new
    down = max(0, -min(masks))
    sources = [old - down for old in moves.values()]
    copies = [bit + distance + down for bit in sources for distance in masks]
    never_carries = min(sources) >= 0 and len(set(copies)) == len(copies)
    if never_carries and 3 + (down > 0) < sum(1 + (distance != 0) for distance in masks):
        multiplier = sum(1 << (distance + down) for distance in masks)
        return (word >> down & sum(1 << bit for bit in sources)) * multiplier & sum(masks.values())
    fields = ((word << d if d >= 0 else word >> -d) & mask for d, mask in masks.items())
    return reduce(or_, fields)
