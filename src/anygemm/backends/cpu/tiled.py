"""The general CPU product: packed panels around a register tile.

A task owns a block of D and shares nothing. For each block of K it packs its part of B,
which then stays in L2, and takes A a strip at a time; a few rows of that stay in L1 while
B streams past them.
"""

from __future__ import annotations

from typing import NamedTuple

from anygemm.backends.cpu.chip import Cpu
from anygemm.backends.cpu.pack import Buffer, pack
from anygemm.backends.cpu.sums import CACHE_LINE, Accumulators, Sums
from anygemm.formats import dtypes
from anygemm.lang import (
    COLUMNS,
    ROWS,
    Kernel,
    Pointer,
    Type,
    Value,
    argument,
    block,
    fma,
    i32,
    loop,
    maximum,
    minimum,
    round_up,
    shared,
    when,
    where,
)
from anygemm.parts.product import Decodings, Product
from anygemm.problem import ProblemKind

STRIP = 96
"""Rows of A that are packed together: a multiple of every register tile and stored tile."""
UNROLL = 4


class Blocking(NamedTuple):
    tile_rows: int
    tile_vectors: int
    depth: int
    max_rows: int
    max_columns: int


def blocking(cpu: Cpu, type: Type) -> Blocking:
    # Two vectors of B and one broadcast of A leave the other registers for sums.
    return Blocking(12 if cpu.registers == 32 else 6, 2, 256, 16 * STRIP, 2048 // type.size)


def tiled(cpu: Cpu, kind: ProblemKind, decodings: Decodings, type: Type, sizes: Blocking) -> Kernel:
    vector = type.x(cpu.lanes(type))
    tile_rows, tile_columns = sizes.tile_rows, sizes.tile_vectors * vector.length
    with Kernel("tiled", cpu.target) as kernel:
        # The padding keeps lines that are used together out of one cache set.
        a_pitch = sizes.depth + CACHE_LINE // type.size
        b_pitch = sizes.depth * tile_columns + CACHE_LINE // type.size
        a_strip = shared(type, STRIP * a_pitch, align=CACHE_LINE)
        b_panels = shared(type, sizes.max_columns // tile_columns * b_pitch, align=CACHE_LINE)
        a = Buffer(lambda row, k: a_strip + (row * a_pitch + k), COLUMNS, vector)
        b = Buffer(
            lambda n, k: (
                b_panels + (n // tile_columns * b_pitch + n % tile_columns) + k * tile_columns
            ),
            ROWS,
            vector,
        )
        sums = Sums(vector, kind.sums == dtypes.int32, sizes[:2], sizes[3:])

        task = argument("task_rows", i32), argument("task_columns", i32)
        tile = Product(kind, decodings).tile(block(), *task)
        rows = minimum(task[0], tile.stop_row - tile.row)
        columns = minimum(task[1], tile.b.shape[0] - tile.column)
        k_stop = where(rows > 0, maximum(tile.k_stop, tile.k_start + 1), 0)

        with loop(tile.k_start, k_stop, sizes.depth) as k:
            depth = round_up(minimum(tile.k_stop - k, sizes.depth), UNROLL)
            is_first, is_last = k == tile.k_start, k + sizes.depth >= tile.k_stop
            pack(tile.b, (tile.column, k), (round_up(columns, tile_columns), depth), b)
            with loop(0, rows, STRIP) as strip:
                strip_rows = round_up(minimum(rows - strip, STRIP), tile_rows // 3)
                pack(tile.a, (tile.row + strip, k), (strip_rows, depth), a)
                with loop(0, strip_rows, tile_rows) as i:
                    held_at = where(is_first & is_last, 0, strip + i)
                    height = minimum(strip_rows - i, tile_rows)
                    for some in (tile_rows, tile_rows * 2 // 3, tile_rows // 3):
                        with when(height == some), loop(0, columns, tile_columns) as j:
                            sums.prefetch(held_at, j)
                            accumulators = sums.accumulators(some)
                            _multiply(accumulators, a.at(i, 0), a_pitch, b.at(j, 0), depth)
                            sums.add(held_at, j, accumulators, is_first)
                    with when(is_last):
                        sums.finish(tile, held_at, strip + i, height, columns)
    return kernel


def _multiply(
    accumulators: Accumulators, a: Pointer, a_pitch: int, b: Pointer, depth: Value
) -> None:
    vectors, lanes = len(accumulators[0]), accumulators[0][0].type.length
    with loop(0, depth, UNROLL) as k:
        a_now, b_now = a + k, b + k * (vectors * lanes)
        for step in range(UNROLL):
            columns = [(b_now + (step * vectors + v) * lanes).load(lanes) for v in range(vectors)]
            for i, row in enumerate(accumulators):
                x = a_now[i * a_pitch + step].repeat(lanes)
                for accumulator, column in zip(row, columns, strict=True):
                    accumulator.value = fma(x, column, accumulator.value)
