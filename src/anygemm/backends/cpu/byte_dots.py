"""Narrow times narrow, on integer dot products.

E2M1 times 2 and E2M3 times 8 are small integers, so a block's sum is exact. It is then
scaled and added in float32. The instructions want one side unsigned: B's integers are raised
by their maximum, and each sum starts from the amount that takes this off again.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from anygemm.backends.cpu.chip import Cpu
from anygemm.backends.cpu.decode import StoredTile
from anygemm.backends.cpu.epilogue import CACHE_LINE, Sums
from anygemm.backends.cpu.instructions import ByteDots
from anygemm.backends.cpu.tiled import STRIP, Blocking
from anygemm.common.loaders import Loader, PackedLoader
from anygemm.common.scheduler import Dequants, Gemm
from anygemm.formats import Format
from anygemm.lang.control import Variable, loop, when
from anygemm.lang.memory import Pointer, argument, shared
from anygemm.lang.threads import block
from anygemm.lang.trace import Kernel
from anygemm.lang.types import f32, i32, u32
from anygemm.lang.values import Index, Value, fma, maximum, minimum, round_up, where
from anygemm.problem.gemm import ProblemKind
from anygemm.problem.layout import PANEL, Layout
from anygemm.problem.operand import PackedKind


def can_multiply(cpu: Cpu, kind: ProblemKind) -> bool:
    return bool(cpu.target.features & {"avx2", "dotprod"}) and all(
        isinstance(x, PackedKind)
        and not x.transposed
        and _largest(x.layout.format) < 64
        and x.layout.format.block_length % 16 == 0
        for x in (kind.a, kind.b)
    )


def blocking(cpu: Cpu) -> Blocking:
    return Blocking(6 if cpu.registers == 32 else 4, 2, 512, 11 * STRIP, 1024)


class _Panels(NamedTuple):
    """For each run of K under one scale: its bytes in fours, the scale, and where sums start."""

    start: Pointer
    width: int
    run: int
    depth: int

    @classmethod
    def allocate(cls, rows: int, width: int, run: int, depth: int) -> _Panels:
        words = rows * (depth // run) * (run // 4 + 2)
        return cls(shared(i32, words, align=CACHE_LINE), width, run, depth)

    def at(self, row: Index, k: Index) -> list[Pointer]:
        lines = self.run // 4 + 2
        runs = row // self.width * (self.depth // self.run) + k // self.run
        first = self.start + (runs * lines * self.width + row % self.width)
        return [first + line * self.width for line in range(lines)]


def byte_dots(cpu: Cpu, kind: ProblemKind, dequants: Dequants, sizes: Blocking) -> Kernel:
    lanes, formats = cpu.lanes(f32), [x.format for x in dequants if x]
    run = math.gcd(Layout.tile_k, *(format.block_length for format in formats))
    lift = _largest(formats[1])
    with Kernel("byte_dots", cpu.target) as kernel:
        a = _Panels.allocate(STRIP, STRIP, run, sizes.depth)
        b = _Panels.allocate(sizes.max_columns, sizes.tile_vectors * lanes, run, sizes.depth)
        acc = Sums(f32.x(lanes), False, sizes[:2], sizes[3:])

        task = argument("task_rows", i32), argument("task_columns", i32)
        tile = Gemm(kind, dequants).tile(block(), *task)
        rows = minimum(task[0], tile.stop_row - tile.row)
        columns = minimum(task[1], tile.b.shape[0] - tile.column)
        k_stop = where(rows > 0, maximum(tile.k_stop, tile.k_start + 1), 0)

        with loop(tile.k_start, k_stop, sizes.depth) as k:
            depth = minimum(tile.k_stop - k, sizes.depth)
            _pack(tile.b, (tile.column, k), (round_up(columns, b.width), depth), b, lanes, lift, 0)
            with loop(0, rows, STRIP) as strip:
                strip_rows = round_up(minimum(rows - strip, STRIP), acc.rows)
                _pack(tile.a, (tile.row + strip, k), (strip_rows, depth), a, lanes, 0, -lift)
                with loop(0, columns, b.width) as j, loop(0, strip_rows, acc.rows) as i:
                    acc.prefetch(strip + i, j)
                    products = _multiply(a, b, i, j, depth, acc, 2 * lift * _largest(formats[0]))
                    acc.add(strip + i, j, products, k == tile.k_start)
                with (
                    when(k + sizes.depth >= tile.k_stop),
                    loop(strip, strip + strip_rows, acc.rows) as i,
                ):
                    acc.finish(tile, i, i, minimum(rows - i, acc.rows), columns)
    return kernel


def _multiply(
    a: _Panels, b: _Panels, i: Value, j: Value, depth: Value, acc: Sums, largest: int
) -> list[list[Value]]:
    lanes, rows, vectors = acc.vector.length, range(acc.rows), range(acc.vectors)
    totals = [[Variable(0, acc.vector) for _ in vectors] for _ in rows]
    with loop(0, depth, a.run) as k:
        (*a_fours, a_scales, starts), (*b_fours, b_scales, _) = a.at(i, k), b.at(j, k)
        dots = [[ByteDots(starts[r].repeat(lanes), largest) for _ in vectors] for r in rows]
        for of_a, of_b in zip(a_fours, b_fours, strict=True):
            columns = [(of_b + v * lanes).load(lanes) for v in vectors]
            for r in rows:
                for v in vectors:
                    dots[r][v].add(columns[v], of_a[r].repeat(lanes))
        for r in rows:
            for v in vectors:
                scale = a_scales[r].view(f32) * (b_scales + v * lanes).load(lanes).view(f32)
                totals[r][v].value = fma(dots[r][v].total().to(f32), scale, totals[r][v].value)
    return [[total.value for total in line] for line in totals]


def _pack(
    factor: Loader,
    origin: tuple[Value, Value],
    size: tuple[Value, Value],
    panels: _Panels,
    lanes: int,
    lift: int,
    weight: int,
) -> None:
    """Each integer is raised by `lift`, and sums start from `weight` times their total."""
    assert isinstance(factor, PackedLoader)
    last = round_up(factor.shape[0], PANEL) - lanes
    with loop(0, size[0], lanes) as row, loop(0, size[1], Layout.tile_k) as k:
        tile = StoredTile(factor, minimum(origin[0] + row, last), origin[1] + k, lanes)
        for slot in range(0, Layout.tile_k, panels.run):
            *fours, scales, starts = panels.at(row, k + slot)
            numbers = [
                x for pair in range(panels.run // 2) for x in tile.whole_numbers(slot // 2 + pair)
            ]
            for i, place in enumerate(fours):
                bytes = [(x + lift).view(u32) & 0xFF for x in numbers[4 * i : 4 * i + 4]]
                place.store((bytes[0] | bytes[1] << 8 | bytes[2] << 16 | bytes[3] << 24).view(i32))
            scales.store(tile.scale_of_unit(slot).view(i32))
            starts.store(sum(numbers[1:], numbers[0]) * weight)


def _largest(format: Format) -> int:
    return int(format.element.max / format.element.min_positive)
