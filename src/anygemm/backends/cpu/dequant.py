"""The CPU's layout for quantized weights, and their dequantization.

A vector load gives each lane a word of its own row. The word's low half belongs to the even
columns and its high half to the odd ones, so one 16-bit operation treats a pair of columns.
Four-bit codes are looked up. A longer one, with its fields put where a float16 has its own,
converts to its value over a fixed power of two, which the scale then takes on.
Integers are masked into a float32's mantissa, and one subtraction takes off its leading one and
the zero point together.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import product

from anygemm.backends.cpu.isa import look_up_bytes, look_up_floats
from anygemm.common.blocks import BlockEntries
from anygemm.common.loaders import PackedLoader
from anygemm.common.numbers import decode, decode_finite
from anygemm.common.scaling import bias_correction
from anygemm.formats.format import Plane
from anygemm.lang.trace import current
from anygemm.lang.types import f16, f32, f64, i16, i32, u8, u16, u32
from anygemm.lang.values import (
    Index,
    Value,
    as_value,
    constant,
    fma,
    iota,
    minimum,
    pin,
    shuffle,
    vector,
)
from anygemm.problem.layout import PANEL, Layout


@dataclass(frozen=True)
class PairLayout(Layout):
    def bit(self, slot: int, bit: int) -> int:
        word, place = divmod(self.start(slot // 2) + bit, 16)
        return 32 * word + 16 * (slot % 2) + place

    def start(self, pair: int) -> int:
        """Gives a pair's first bit among the halves. Low nibbles, looked up together, go first."""
        bits = self.format.element.bits
        return pair // 4 * 16 + (0, 8, 4, 12)[pair % 4] if bits == 4 else pair * bits


def _leading_one(place: int) -> float:
    """Gives the power of two in whose float32 mantissa that bit is worth 1."""
    return 2.0 ** (f32.mantissa_bits - place)


class StoredTile:
    """Dequantizes `lanes` rows of one tile of a packed operand, in registers."""

    def __init__(
        self,
        loader: PackedLoader,
        row: Index,
        column: Index,
        lanes: int,
        entries: BlockEntries | None = None,
    ) -> None:
        """`entries` are given if they are loaded already, and serve the whole tile."""
        self._given = entries
        self._matrix, self._row, self._column, self._lanes = loader.matrix, row, column, lanes
        self._element, self._is_fallback = loader.matrix.format.element, loader.dequant is None
        self._words = loader.matrix.word_pointers(row, column, 0)
        features = frozenset() if self._is_fallback else current().target.features
        self._decode, self._correction, self._order = self._by_arithmetic, 0, list(range(lanes))
        if loader.matrix.format.is_integer:
            self._order.sort(key=lambda row: row & 2)
            self._decode = self._in_mantissas
        elif self._element.bits == 4 and "avx512f" in features:
            self._decode = self._by_float_table
        elif self._element.bits == 4 and features & {"avx2", "neon"}:
            # Bytes interleave within 128 bits, which leaves two of those four rows in each vector.
            self._order.sort(key=lambda row: row & 2)
            self._decode = self._by_byte_tables
        elif "f16" in features and (bias := bias_correction(self._element, f16)) is not None:
            self._decode, self._correction = self._as_float16, bias
        self._unit = self._element.min_positive / 2.0**self._correction
        self._loader, self._entries = loader, cache(self._load_entries)
        self._windows = cache(self._load_windows)

    def pairs(self, pair: int) -> list[Value]:
        """Gives two columns' unscaled elements, as two vectors in which a row has two lanes."""
        assert isinstance(self._matrix.layout, PairLayout)
        word, place = divmod(self._matrix.layout.start(pair), 16)
        elements = self._decode(word, place)
        if not self._matrix.format.is_integer:
            return elements
        zeros = self._paired(pair, lambda slot: self._block(slot).zero_points().view(i32).to(f32))
        terms, type = zip(elements, zeros, strict=True), f64 if self._is_fallback else f32
        return [(x - (zero + _leading_one(place))).to(type) for x, zero in terms]

    def first_entries(self) -> BlockEntries:
        """Loads now the entries of the first column's blocks."""
        entries = self._block(0)
        for plane in self._matrix.format.block_planes:
            entries.load(plane)
        return entries

    def scales(self, slot: int) -> Value:
        """Gives a column's scales, with a row in each lane."""
        scales = self._block(slot).scales()
        scales = scales.to(f64) if self._is_fallback else scales * 2.0**self._correction
        return scales.repeat(self._lanes)

    def offsets(self, slot: int) -> Value:
        return self._block(slot).offsets().to(f64 if self._is_fallback else f32)

    def scaled_pairs(self, pair: int) -> list[Value]:
        scales = self._paired(pair, self.scales)
        if self._matrix.format.offset:
            return list(map(fma, self.pairs(pair), scales, self._paired(pair, self.offsets)))
        return [x * scale for x, scale in zip(self.pairs(pair), scales, strict=True)]

    def integers(self, pair: int) -> list[Value]:
        """Gives two columns' elements in units of the least one, with a row in each lane."""
        return [(x * (1 / self._unit)).to(i32) for x in self.by_rows(*self.pairs(pair))]

    def integer_scales(self, slot: int) -> Value:
        return self.scales(slot) * self._unit

    def columns(self, pair: int) -> list[Value]:
        """Gives two columns' values, with a row in each lane."""
        elements = self.by_rows(*self.pairs(pair))
        rows, columns = self._row + iota(self._lanes), []
        for slot, x in enumerate(elements, 2 * pair):
            scales = self.scales(slot)
            values = (
                fma(x, scales, self.offsets(slot)) if self._matrix.format.offset else x * scales
            )
            k = self._loader.stored(rows, as_value(self._column + slot))[1]
            columns.append(self._loader.without_padding(values, k))
        return columns

    def by_rows(self, first: Value, second: Value) -> list[Value]:
        """Sorts two vectors in the order of `pairs` into the even and the odd column."""
        lanes = [2 * self._order.index(row) for row in range(self._lanes)]
        return [shuffle(first, second, [lane + side for lane in lanes]) for side in range(2)]

    def _paired(self, pair: int, of_column: Callable[[int], Value]) -> list[Value]:
        """Puts what the blocks of two columns have for each row in the order of `pairs`."""
        even, odd = (of_column(2 * pair + side).repeat(self._lanes) for side in range(2))
        order = [row + side * self._lanes for row in self._order for side in range(2)]
        return shuffle(even, odd, order).split(self._lanes)

    def _in_mantissas(self, word: int, place: int) -> list[Value]:
        """Gives codes plus `_leading_one`. One AND keeps a code where it is and picks an exponent.

        window   ? 11111111 nnnnnnn ......cccc......    n is the next half, if codes go on there
        mask     0 eeeeeeee 0000000 0000001111000000
        """
        exponent = f32.bias + f32.mantissa_bits - place
        mask = exponent << f32.mantissa_bits | self._element.max_code << place
        return [(x & mask).view(f32) for x in self._windows(word)]

    def _load_windows(self, word: int) -> list[Value]:
        """Widens a word's halves to 32 bits each, with ones where a float32 has its exponent."""
        low = self._halves(word)
        goes_on = 16 * (word + 1) % self._element.bits
        high = (self._halves(word + 1) if goes_on else constant(0, low.type)) | 0x7F80
        places = product(self._order, range(2), (0, len(low)))
        both = shuffle(low, high, [2 * row + half + side for row, half, side in places])
        # LLVM would otherwise apply the ones anew after each mask.
        return [x if self._is_fallback else pin(x) for x in both.view(u32).split(self._lanes)]

    def _by_float_table(self, word: int, place: int) -> list[Value]:
        table = self._element.values[:16].tolist()
        return [look_up_floats(table, x >> place) for x in self._halves(word).to(u32).split(16)]

    def _by_byte_tables(self, word: int, place: int) -> list[Value]:
        """A value is two bytes over two of zeros. Each look-up serves two pairs of columns."""
        table = self._element.values[:16].astype("<f4").tobytes()
        codes = (self._halves(word) >> place % 8).view(u8) & 15
        low, high = (look_up_bytes(table[byte::4], codes) for byte in (2, 3))
        places = product(self._order, range(4), (0, len(low)))
        picks = [4 * row + byte + side for row, byte, side in places]
        both = shuffle(low, high, picks).view(u32).split(self._lanes)
        return [(x & 0xFFFF0000 if place // 8 else x << 16).view(f32) for x in both]

    def _as_float16(self, word: int, place: int) -> list[Value]:
        element = self._element
        # The sign, shifted down, fills the exponent bits that the element lacks.
        placed = self._at_top(word, place).view(i16) >> (5 - element.exponent_bits)
        placed &= 0x8000 | element.magnitude_mask << (f16.mantissa_bits - element.mantissa_bits)
        return [x.to(f32) for x in placed.view(f16).split(self._lanes)]

    def _by_arithmetic(self, word: int, place: int) -> list[Value]:
        element = self._element
        codes = (self._at_top(word, place) >> (16 - element.bits)).to(u32).split(self._lanes)
        if self._is_fallback:
            return [decode(x, element).to(f64) for x in codes]
        return [decode_finite(x, element) for x in codes]

    def _at_top(self, word: int, place: int) -> Value:
        """Moves codes to the top bits of their halves. One may go on in the next word."""
        spare = 16 - place - self._element.bits
        if spare < 0:
            return self._halves(word) >> -spare | self._halves(word + 1) << (16 + spare)
        return self._halves(word) << spare

    def _halves(self, word: int) -> Value:
        return self._words[word].load(self._lanes).view(u16)

    def _block(self, slot: int) -> BlockEntries:
        """Gives the entries of a column's blocks, with a row in each lane."""
        first = next(group[0] for group in self._matrix.layout.scale_groups if slot in group)
        load = partial(self._entries, first)
        return self._given or BlockEntries(
            self._matrix.format, load, in_range=not self._is_fallback
        )

    def _load_entries(self, slot: int, plane: Plane) -> Value:
        assert plane.block is not None
        matrix, column, (height, length) = self._matrix, self._column + slot, plane.block
        if height == 1:
            if matrix.layout.tile_k % length:
                column = minimum(column, matrix.shape[1] - 1)
            first = matrix.entry_pointer(plane, self._row, column // length)
            return first.load(self._lanes).to(u32)
        distinct = 1 if height % PANEL == 0 else self._lanes
        return vector([matrix.entry_of(plane, self._row + i, column) for i in range(distinct)])
