"""Decodes a quantized tile a column at a time, with one row in each lane."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from anygemm.backends.cpu.instructions import look_up, look_up_bits
from anygemm.formats import Format, NumberType
from anygemm.lang import Index, Value, current, f16, f32, f64, i16, minimum, u32, vector
from anygemm.layout import PANEL, Layout
from anygemm.parts.decoding import placing_error
from anygemm.parts.factors import PackedFactor
from anygemm.parts.numbers import decode, decode_finite, decode_ordinary_scale, decode_scale
from anygemm.parts.packed import PackedMatrix


def layout(format: Format) -> Layout:
    """A vector load gives each lane a word of its own row."""
    return Layout(format, word_bytes=1 if format.element.bits == 8 else 4)


def tile_columns(factor: PackedFactor, row: Index, column: Index, lanes: int) -> Iterator[Value]:
    """The values of each column in turn, at a stored row and column."""
    matrix, format = factor.matrix, factor.matrix.format
    element, careful = format.element, factor.decoding is None
    words = matrix.word_pointers(row, column, 0)
    correction = None if careful else _correction_through_f16(element)
    for slots in matrix.layout.scale_groups:
        codes = _scale_codes(matrix, row, column + slots[0], lanes)
        if careful:
            scales = decode_scale(codes, format.scale).to(f64)
        else:
            scales = decode_ordinary_scale(codes, format.scale) * (correction or 1.0)
        for slot in slots:
            word, bit = divmod(matrix.layout.bit(slot, 0), words[0].type.bits)
            raw = words[word].load(lanes)
            if correction:
                yield _through_f16(raw, element) * scales
                continue
            codes = raw.to(u32) >> bit
            if bit + element.bits > 32:
                codes |= words[word + 1].load(lanes) << (32 - bit)
            yield (decode(codes, element).to(f64) if careful else _values(codes, element)) * scales


def _scale_codes(matrix: PackedMatrix, row: Index, column: Index, lanes: int) -> Value:
    format = matrix.format
    if format.block_rows == 1:
        block = (
            column
            if matrix.layout.span % format.block_length == 0
            else minimum(column, matrix.shape[1] - 1)
        )
        return matrix.scale_pointer(row, block // format.block_length).load(lanes).to(u32)
    distinct = 1 if format.block_rows % PANEL == 0 else lanes
    return vector([matrix.scale_of(row + i, column).load() for i in range(distinct)]).to(u32)


def _values(codes: Value, element: NumberType) -> Value:
    """Bits above the code are ignored."""
    bits = element.values.astype(np.float32).view(np.uint32).tolist()
    room = look_up_bits(len(codes))
    if element.bits <= room:
        return look_up(bits[: 1 << element.bits], codes).view(f32)
    if element.magnitude_bits > room:
        return decode_finite(codes, element)
    # Shifting the sign into place brings the magnitude along, so the table cancels that.
    up = 32 - element.bits
    table = [bits[code] ^ code << up for code in range(1 << element.magnitude_bits)]
    return (look_up(table, codes) ^ codes << up).view(f32)


def _correction_through_f16(element: NumberType) -> float | None:
    error = placing_error(element, f16)
    usable = element.bits == 8 and error is not None and "f16" in current().target.features
    return 2.0 ** (error or 0) if usable else None


def _through_f16(codes: Value, element: NumberType) -> Value:
    """Sign extension fills the exponent bits that the element lacks; the mask clears them."""
    up = f16.mantissa_bits - element.mantissa_bits
    placed = codes.view(codes.type.signed).to(i16) << up & (0x8000 | element.magnitude_mask << up)
    return placed.view(f16).to(f32)
