"""Moves the bits of codes, as `layout.py` has them, to where a float has its fields."""

from __future__ import annotations

from functools import cache, reduce
from operator import or_

from anygemm.backends.nvidia.ptx.sm80 import lop3_select, prmt
from anygemm.common.bits import Move, Shifts, packing_moves, plan_moves
from anygemm.formats import NumberType
from anygemm.lang import Type, Value, f16
from anygemm.problem.layout import Layout


def is_e2m1(element: NumberType) -> bool:
    """Tells whether the element has E2M1's fields, whatever its bias."""
    return (element.bits, element.exponent_bits, element.mantissa_bits) == (4, 2, 1)


def placed(words: list[Value], layout: Layout, pair: int, type: Type) -> Value:
    """Gives two codes of a fragment, with their fields where `type` has its own."""
    element = layout.format.element
    if is_e2m1(element) and pair % 4 == 2:
        return _spread(words[pair // 4], type)
    if is_e2m1(element) and type == f16 and pair % 4 != 1:
        # These two suit bfloat16. One step moves both magnitudes three bits up, to suit this:
        #     3s  .  .  0s  3e  3e  3m  0e  0e  0m  .  .  .  .  .  .
        both = lop3_select(0x0FC00FC0, words[pair // 4] << 3, words[pair // 4])
        return (both << 3 * (pair % 4 == 0) & 0x8E008E00).view(f16)
    moves = ((new, old) for old, new in _pair_moves(layout, type))
    return _gather(words, plan_moves(moves, len(layout.columns) // 2)[pair]).view(type)


def placed_integers(words: list[Value], layout: Layout, pair: int, type: Type) -> tuple[Value, int]:
    """Gives two codes in the low bytes of two floats, and the bit at which they start there.

    A code that lies whole in a byte keeps its place, so that it needs only a mask.
    """
    bits = range(layout.format.element.bits)
    first, last = (layout.bit(2 * pair, bit) for bit in (bits[0], bits[-1]))
    place = first % 8 if last - first == bits[-1] and first // 8 == last // 8 else 0
    moves = [
        (divmod(layout.bit(2 * pair + half, bit), 32), (0, 16 * half + place + bit))
        for half in range(2)
        for bit in bits
    ]
    return _gather(words, plan_moves(moves, 1)[0]).view(type), place


def packed_words(pairs: list[Value], layout: Layout, type: Type) -> list[Value]:
    """Packs all the pairs of a fragment: the inverse of `placed`."""
    return [_gather(pairs, word) for word in plan_moves(_pair_moves(layout, type), layout.words)]


def _spread(word: Value, type: Type) -> Value:
    """Places pair 2 of E2M1. The picture is for float16; bfloat16 is three bits lower.

    shifted down       .  .  .  .  e  e  .  m  s
    plus a copy        s  .  .  .  e  e  .  m  s
    plus 1, at m       s  .  .  .  e  e  m  ?  s
    """
    at = type.mantissa_bits - 2
    fields = (word >> (11 - at)) & (0b11011 << (at - 1)) * 0x10001
    spread = fields * (1 + (1 << (16 - at))) + (0x10001 << at)
    return (spread & (0x8000 | 0b111 << (at + 1)) * 0x10001).view(type)


def looked_up(word: Value, table: Value) -> list[Value]:
    """Gives eight E2M1 codes as two words of FP8, given a byte for each magnitude.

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


@cache
def _pair_moves(layout: Layout, type: Type) -> list[Move]:
    """Gives the moves from the fields of pairs of 16-bit floats to a fragment's packed words."""
    element = layout.format.element
    lowest = type.mantissa_bits - element.mantissa_bits
    places = [*range(lowest, lowest + element.magnitude_bits), 15]
    moves = packing_moves(layout)
    return [((slot // 2, 16 * (slot % 2) + places[bit]), new) for (slot, bit), new in moves]


def _gather(words: list[Value], sources: dict[int, Shifts]) -> Value:
    return reduce(or_, (_shifted(words[i], shifts) for i, shifts in sources.items()))


def _shifted(word: Value, shifts: Shifts) -> Value:
    """Takes the cheaper of a shift and a mask for each distance, or one multiplication for all."""
    down = max(0, -min(shifts))
    sources = [i - d - down for d, mask in shifts.items() for i in range(32) if mask >> i & 1]
    copies = [bit + distance + down for bit in sources for distance in shifts]
    never_carries = min(sources) >= 0 and len(set(copies)) == len(copies)
    if never_carries and 3 + (down > 0) < sum(1 + (distance != 0) for distance in shifts):
        multiplier = sum(1 << (distance + down) for distance in shifts)
        return (word >> down & sum(1 << bit for bit in sources)) * multiplier & sum(shifts.values())
    return reduce(or_, ((word << d if d >= 0 else word >> -d) & m for d, m in shifts.items()))
