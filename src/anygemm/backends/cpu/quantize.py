"""Quantizes in one pass, with a row in each lane: no block is ever reduced across a vector."""

from __future__ import annotations

from functools import reduce
from operator import or_

from anygemm.backends.cpu.chip import Cpu
from anygemm.backends.cpu.isa import prefetch
from anygemm.common.bits import packing_moves, plan_moves
from anygemm.common.convert import ConversionKind, digits, shape
from anygemm.common.dense import DenseMatrix
from anygemm.common.header import HeaderStatistics
from anygemm.common.quantize import quantize_tile, widened
from anygemm.lang.control import loop
from anygemm.lang.layouts import COLUMNS
from anygemm.lang.memory import shared
from anygemm.lang.threads import block
from anygemm.lang.trace import Kernel
from anygemm.lang.types import f32
from anygemm.lang.values import Value, ceil_div, minimum, transpose
from anygemm.problem.layout import PANEL, Layout

COLUMNS_PER_TASK = 4096
PREFETCH_COLUMNS = 128


def quantize(cpu: Cpu, conversion: ConversionKind, rule: str | None) -> Kernel:
    layout, format, lanes = conversion.layout, conversion.layout.format, cpu.lanes(f32)
    with Kernel("quantize", cpu.target) as kernel:
        rows, columns = shape()
        sizes = ceil_div(columns, COLUMNS_PER_TASK), ceil_div(rows, PANEL)
        chunk, panel, matrix = digits(block(), *sizes)
        (source, target), first = conversion.matrices(matrix), chunk * COLUMNS_PER_TASK
        statistics = HeaderStatistics(target, lanes)
        with loop(panel * PANEL, (panel + 1) * PANEL, lanes) as row:
            with loop(first, minimum(first + COLUMNS_PER_TASK, columns), layout.tile_k) as column:
                x, codes = _load_columns(source, row, column, lanes, conversion), list[Value]()
                for slots in layout.scale_groups:
                    encoded, scales = quantize_tile([x[slot] for slot in slots], 1, format, rule)
                    pointer = target.scale_pointer(row, (column + slots[0]) // format.block_length)
                    pointer.store(scales.to(pointer.type))
                    codes += encoded
                    statistics.add(reduce(or_, codes[slots[0] :]), scales)
                pointers = target.word_pointers(row, column, 0)
                for pointer, word in zip(pointers, _words(codes, layout), strict=True):
                    pointer.store(word)
        statistics.store()
    return kernel


def _load_columns(
    source: DenseMatrix, row: Value, column: Value, lanes: int, conversion: ConversionKind
) -> list[Value]:
    """Gives the columns of `lanes` rows of a tile, each as a vector."""
    tile_k = conversion.layout.tile_k
    staged = shared(source.start.type, lanes * tile_k, align=64)
    with loop(0, lanes) as i:
        for ahead in range(0, tile_k, 64 // source.start.type.size):
            prefetch(source.at(row + i, column + (PREFETCH_COLUMNS + ahead)), level=2)
        staged[i * tile_k] = source.load(row + i, column, tile_k, COLUMNS)
    squares = (
        [widened((staged + (i * tile_k + first)).load(lanes), conversion) for i in range(lanes)]
        for first in range(0, tile_k, lanes)
    )
    return [values for square in squares for values in transpose(square)]


def _words(codes: list[Value], layout: Layout) -> list[Value]:
    """Packs the codes. A mask comes before its shift, so that few constants are needed."""

    def field(slot: int, distance: int, mask: int) -> Value:
        left, right = max(distance, 0), max(-distance, 0)
        return (codes[slot] & (mask >> left << right)) << left >> right

    plan = plan_moves(packing_moves(layout), layout.words)
    words = [[field(i, *shift) for i in slots for shift in slots[i].items()] for slots in plan]
    return [reduce(or_, fields) for fields in words]
