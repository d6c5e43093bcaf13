"""Quantizing in one pass, with a row in each lane: no block is ever reduced across a vector."""

from __future__ import annotations

from functools import reduce
from operator import or_

from anygemm.backends.cpu.chip import Cpu
from anygemm.backends.cpu.isa import prefetch
from anygemm.common.convert import ConversionKind, digits, header_words, raise_header, shape
from anygemm.common.dense import DenseMatrix
from anygemm.common.quantize import encode_scaled, scale_for, widened
from anygemm.lang.control import Variable, loop
from anygemm.lang.layouts import COLUMNS
from anygemm.lang.memory import shared
from anygemm.lang.threads import block
from anygemm.lang.trace import Kernel
from anygemm.lang.types import f32, i32, u32
from anygemm.lang.values import Value, ceil_div, fold, maximum, minimum, transpose
from anygemm.problem.layout import PANEL, Layout

COLUMNS_PER_TASK = 4096
PREFETCH_COLUMNS = 128


def quantize(cpu: Cpu, conversion: ConversionKind, rule: str | None) -> Kernel:
    layout, format, lanes = conversion.layout, conversion.layout.format, cpu.lanes(f32)
    with Kernel("quantize", cpu.target) as kernel:
        rows, columns = shape()
        pieces = ceil_div(columns, COLUMNS_PER_TASK)
        piece, panel, matrix = digits(block(), pieces, ceil_div(rows, PANEL))
        (source, target), first = conversion.matrices(matrix), piece * COLUMNS_PER_TASK
        extremes = [Variable(0, i32.x(lanes)) for _ in range(2)]
        with loop(panel * PANEL, (panel + 1) * PANEL, lanes) as row:
            with loop(first, minimum(first + COLUMNS_PER_TASK, columns), layout.tile_k) as column:
                x, codes = _load_columns(source, row, column, lanes, conversion), list[Value]()
                for slots in layout.scale_groups:
                    sizes = [abs(x[slot]).view(x[slot].type.signed) for slot in slots]
                    scales = scale_for(reduce(maximum, sizes).view(x[0].type), format, rule).to(u32)
                    place = target.scale_pointer(row, (column + slots[0]) // format.block_length)
                    place.store(scales.to(place.type))
                    codes += [encode_scaled(x[slot], scales, format) for slot in slots]
                    words = header_words(reduce(or_, codes[slots[0] :]), scales, format)
                    for extreme, word in zip(extremes, words, strict=True):
                        extreme.value = maximum(extreme.value, word)
                places = target.word_pointers(row, column, 0)
                for place, word in zip(places, _words(codes, layout), strict=True):
                    place.store(word)
        raise_header(target, (fold(maximum, extreme.value) for extreme in extremes))
    return kernel


def _load_columns(
    source: DenseMatrix, row: Value, column: Value, lanes: int, conversion: ConversionKind
) -> list[Value]:
    span = conversion.layout.tile_k
    staged = shared(source.start.type, lanes * span, align=64)
    with loop(0, lanes) as i:
        for ahead in range(0, span, 64 // source.start.type.size):
            prefetch(source.at(row + i, column + (PREFETCH_COLUMNS + ahead)), level=2)
        staged[i * span] = source.load(row + i, column, span, COLUMNS)
    squares = (
        [widened((staged + (i * span + first)).load(lanes), conversion) for i in range(lanes)]
        for first in range(0, span, lanes)
    )
    return [values for square in squares for values in transpose(square)]


def _words(codes: list[Value], layout: Layout) -> list[Value]:
    fields: dict[tuple[int, int, int], int] = {}
    for slot in range(len(codes)):
        for bit in range(layout.format.element.bits):
            word, place = divmod(layout.bit(slot, bit), 32)
            fields[word, slot, place - bit] = fields.get((word, slot, place - bit), 0) | 1 << bit
    parts: list[list[Value]] = [[] for _ in range(layout.words)]
    for (word, slot, distance), mask in fields.items():
        parts[word].append((codes[slot] & mask) << max(distance, 0) >> max(-distance, 0))
    return [reduce(or_, of_word) for of_word in parts]
