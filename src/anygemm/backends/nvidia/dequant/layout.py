"""Quantized weights in the order of a tensor core's A operand. Every kernel reads this one copy.

A tile is 16 x 64. Lane 4g + t holds two fragments, of rows g and g + 8, with the pairs of
columns 2t + 8p. Word w of all 32 lanes is 128 bytes, which is what `ldmatrix` loads at once.

The two codes of a pair sit at the same places in the two halves of a word, and those are
chosen so that a shift and a mask leave them where a bfloat16 has its fields:

    bit     15  14  13  12  11  10   9   8   7   6   5   4   3   2   1   0
    bf16     s   .   .   .   .   .   .   e   e   m
    E2M1    3s  2e  2e  0s  2m  2s  1s  3e  3e  3m  0e  0e  0m  1e  1e  1m

Pair 2 takes what is left, and one multiply-add spreads it. The magnitudes lie in the order of an
FP8 word's bytes, which is what looking them up needs.

An integer is its own value in the low byte of a 16-bit float, so a byte holds as many whole codes
as fit, and the codes that are left take the spare bits. With 5 bits, the bytes of a half are:

    55500000  65511111  66622222  77633333  77744444
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from anygemm.formats.format import Plane
from anygemm.problem.layout import PANEL, Layout

TILE_K = 64
"""Columns in a tile."""

# A code's bits from the lowest to the sign, for each pair that a word holds whole.
_FP4 = ((3, 4, 5, 12), (0, 1, 2, 9), (11, 13, 14, 10), (6, 7, 8, 15))
_FP8 = (tuple(range(8, 16)), tuple(range(8)))
_E2M3 = ((4, 5, 6, 7, 8, 15), (9, 10, 11, 12, 13, 14))
_E3M2 = ((5, 6, 7, 8, 9, 15), (0, 1, 2, 3, 4, 10))


@dataclass(frozen=True)
class FragmentLayout(Layout):
    tile_k = TILE_K
    frags = 4
    frag_step = 2
    columns = tuple(8 * pair + half for pair in range(8) for half in range(2))

    @property
    def revision(self) -> int:
        return 2 if self.format.element.bits == 4 else 1

    def bit(self, slot: int, bit: int) -> int:
        pair, half = divmod(slot, 2)
        word, place = self._place(pair, bit)
        return 32 * word + 16 * half + place

    def word_offset(self, row: Any, frag: Any, word: Any) -> Any:
        own = self.words - self.shares_word
        line = 2 * own if self.shares_word and word == own else row // 8 * own + word
        return (line * 32 + row % 8 * 4 + frag) * 4

    def entry_index(self, plane: Plane, row: Any, block: Any) -> Any:
        """A lane's entries for one tile are together."""
        count = self.per_tile(plane)
        return (block // count * PANEL + row % 8 * 2 + row // 8) * count + block % count

    def _place(self, pair: int, bit: int) -> tuple[int, int]:
        element = self.format.element
        if self.format.is_integer:
            per_byte, bytes = 8 // element.bits, range(element.bits)
            taken = [8 * byte + i for byte in bytes for i in range(per_byte * element.bits)]
            left = sorted(set(range(8 * element.bits)).difference(taken))
            return divmod((taken + left)[pair * element.bits + bit], 16)
        fp6 = _E2M3 if element.mantissa_bits == 3 else _E3M2
        whole = {4: _FP4, 6: fp6, 8: _FP8}[element.bits]
        word, which = divmod(pair, len(whole))
        if word < self.words:
            return word, whole[which][bit]
        # FP6 leaves four bits in each half of three words: they make the last two pairs.
        spare = sorted(set(range(16)).difference(*whole))
        return (which, spare[bit]) if bit < 4 else (2, spare[2 * which + bit - 4])
