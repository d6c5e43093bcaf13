"""The general CPU product: packed panels around a register tile.

A task owns a block of D and shares nothing. For each block of K it packs its part of B,
and takes A a strip at a time. The strip stays in L2, and streams past each panel of B while
that stays in L1.
"""

from __future__ import annotations

from typing import NamedTuple

from anygemm.backends.cpu.chip import Cpu
from anygemm.backends.cpu.epilogue import CACHE_LINE, Sums
from anygemm.backends.cpu.instructions import prefetch
from anygemm.backends.cpu.pack import Buffer, pack
from anygemm.common.scheduler import Dequants, Gemm
from anygemm.formats import dtypes
from anygemm.lang.control import Variable, loop, when
from anygemm.lang.layouts import COLUMNS, ROWS
from anygemm.lang.memory import Pointer, argument, shared
from anygemm.lang.threads import block
from anygemm.lang.trace import Kernel
from anygemm.lang.types import Type, i32
from anygemm.lang.values import Value, fma, maximum, minimum, round_up, where
from anygemm.problem.gemm import ProblemKind

STRIP = 96
"""Rows of A that are packed together: a multiple of every register tile and stored tile."""
UNROLL = 4


class Blocking(NamedTuple):
    tile_rows: int
    tile_vectors: int
    depth: int
    max_rows: int
    max_columns: int


def blocking(cpu: Cpu) -> Blocking:
    # Two vectors of B and one broadcast of A leave the other registers for sums.
    rows = 12 if cpu.registers == 32 else 6
    # CPUs with AVX-512 have the L2 for deeper blocks, which gain 3% at 4096 cubed.
    return Blocking(rows, 2, 512 if cpu.vector_bytes == 64 else 384, 11 * STRIP, 1024)


def tiled(cpu: Cpu, kind: ProblemKind, dequants: Dequants, type: Type, sizes: Blocking) -> Kernel:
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
        acc = Sums(vector, kind.acc_dtype == dtypes.int32, sizes[:2], sizes[3:])

        task = argument("task_rows", i32), argument("task_columns", i32)
        tile = Gemm(kind, dequants).tile(block(), *task)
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
                held_at = where(is_first & is_last, 0, strip)
                with loop(0, columns, tile_columns) as j, loop(0, strip_rows, tile_rows) as i:
                    acc.prefetch(held_at + i, j)
                    # Each register tile fetches its share of the next panel of B.
                    ahead = b.at(j + tile_columns, i * sizes.depth // STRIP)
                    for some in (tile_rows, tile_rows * 2 // 3, tile_rows // 3):
                        with when(minimum(strip_rows - i, tile_rows) == some):
                            rows_of_a = [a.at(i, 0) + r * a_pitch for r in range(some)]
                            products = _multiply(rows_of_a, b.at(j, 0), ahead, depth, vector, sizes)
                            acc.add(held_at + i, j, products, is_first)
                with when(is_last), loop(0, strip_rows, tile_rows) as i:
                    acc.finish(
                        tile, held_at + i, strip + i, minimum(rows - strip - i, tile_rows), columns
                    )
    return kernel


def _multiply(
    a: list[Pointer], b: Pointer, ahead: Pointer, depth: Value, vector: Type, sizes: Blocking
) -> list[list[Value]]:
    count, lanes = sizes.tile_vectors, vector.length
    acc = [[Variable(0, vector) for _ in range(count)] for _ in a]
    with loop(0, depth, UNROLL) as k:
        prefetch(ahead.advance(k * (count * vector.size * sizes.tile_rows // STRIP)), level=2)
        b_now = b + k * (count * lanes)
        for step in range(UNROLL):
            columns = [(b_now + (step * count + v) * lanes).load(lanes) for v in range(count)]
            for row, line in zip(a, acc, strict=True):
                x = (row + k)[step].repeat(lanes)
                for total, column in zip(line, columns, strict=True):
                    total.value = fma(x, column, total.value)
    return [[total.value for total in line] for line in acc]
