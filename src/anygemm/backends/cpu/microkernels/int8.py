"""The microkernel for narrow times narrow, `byte_dots`, on 8-bit integer dot products.

E2M1 times 2 and E2M3 times 8 are small integers, so a block's sum is exact. It is then promoted
to float32 with the block's scales. The instructions want one side unsigned: B's integers are
raised by their maximum, and each sum starts from the amount that takes this off again.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from anygemm.backends.cpu.chip import Cpu
from anygemm.backends.cpu.dequant import StoredTile
from anygemm.backends.cpu.isa import CACHE_LINE, ByteDots
from anygemm.backends.cpu.loop import MC, Microkernel, Update, blocked_plan, row_major
from anygemm.backends.cpu.pack import Pair
from anygemm.backends.cpu.tasks import NC, fast_dequants
from anygemm.common.loaders import Loader, PackedLoader
from anygemm.common.scaling import Accumulator
from anygemm.formats import Format
from anygemm.lang import Pointer, f32, i32, loop, shared, u32
from anygemm.lang.values import Index, minimum, round_up
from anygemm.problem.gemm import Problem
from anygemm.problem.layout import PANEL, Layout
from anygemm.problem.operand import PackedKind
from anygemm.runtime.plan import Plan


def supports(cpu: Cpu, problem: Problem) -> bool:
    formats = _formats(problem)
    fit = all(_max_integer(format) < 64 and format.block_length % 16 == 0 for format in formats)
    fit &= not any(format.is_integer for format in formats)
    has_dots = bool(cpu.target.features & {"avx2", "dotprod"})
    return has_dots and len(formats) == 2 and fit and fast_dequants(problem) is not None


def plan(cpu: Cpu, problem: Problem, max_threads: int) -> Plan:
    problem, lanes, mr = row_major(problem), cpu.lanes(f32), 6 if cpu.registers == 32 else 4
    a, b = _formats(problem)
    interval = math.gcd(Layout.tile_k, a.block_length, b.block_length)
    scaling = {"interval": interval, "a_max": _max_integer(a), "b_max": _max_integer(b)}
    micro = Int8(f32.x(lanes), mr, 2 * lanes, kc=512, m_multiple=mr, k_multiple=1, **scaling)
    return blocked_plan("byte_dots", cpu, problem, micro, max_threads)


def _formats(problem: Problem) -> list[Format]:
    """Gives the formats of those operands that are quantized along K."""
    kinds = problem.a.kind, problem.b.kind
    return [x.layout.format for x in kinds if isinstance(x, PackedKind) and not x.transposed]


def _max_integer(format: Format) -> int:
    return int(format.element.max / format.element.min_positive)


_Panels = Callable[[Index, Index], list[Pointer]]
"""Gives the words of a row's interval at k: its bytes in fours, its scale, and a sum's start."""


@dataclass(frozen=True)
class Int8(Microkernel[_Panels]):
    interval: int
    """The promotion interval: neither operand's scale changes within this much of K."""
    a_max: int
    b_max: int

    def begin_task(self) -> tuple[_Panels, _Panels]:
        return self._allocate(MC, width=MC), self._allocate(NC, width=self.nr)

    def pack_a(self, loader: Loader, origin: Pair, size: Pair, a: _Panels) -> None:
        self._pack(loader, origin, size, a, offset=0, weight=-self.b_max)

    def pack_b(self, loader: Loader, origin: Pair, size: Pair, b: _Panels) -> None:
        self._pack(loader, origin, size, b, offset=self.b_max, weight=0)

    def run(self, a: _Panels, b: _Panels, at: Pair, size: Pair, update: Update) -> None:
        lanes, max_product = self.vector.length, 2 * self.b_max * self.a_max
        rows, vectors = range(self.mr), range(self.nr // lanes)
        acc = [[Accumulator(self.vector) for _ in vectors] for _ in rows]
        with loop(0, size[1], self.interval) as k:
            (*a_fours, a_scales, starts), (*b_fours, b_scales, _) = a(at[0], k), b(at[1], k)
            dots = [[ByteDots(starts[r].repeat(lanes), max_product) for _ in vectors] for r in rows]
            for of_a, of_b in zip(a_fours, b_fours, strict=True):
                columns = [(of_b + v * lanes).load(lanes) for v in vectors]
                for r, v in product(rows, vectors):
                    dots[r][v].add(columns[v], of_a[r].repeat(lanes))
            for r, v in product(rows, vectors):
                scales = a_scales[r].view(f32) * (b_scales + v * lanes).load(lanes).view(f32)
                acc[r][v].promote(dots[r][v].total().to(f32), scales)
        update([[total.value for total in line] for line in acc])

    def _allocate(self, rows: int, width: int) -> _Panels:
        """A panel interleaves the words of `width` rows."""
        words, intervals = self.interval // 4 + 2, self.kc // self.interval
        start = shared(i32, rows * intervals * words, align=CACHE_LINE)

        def at(row: Index, k: Index) -> list[Pointer]:
            index = row // width * intervals + k // self.interval
            first = start + (index * words * width + row % width)
            return [first + word * width for word in range(words)]

        return at

    def _pack(
        self, loader: Loader, origin: Pair, size: Pair, panels: _Panels, offset: int, weight: int
    ) -> None:
        """Raises each integer by `offset`, and starts each sum from `weight` times their total."""
        assert isinstance(loader, PackedLoader)
        lanes = self.vector.length
        last = round_up(loader.shape[0], PANEL) - lanes
        with loop(0, size[0], lanes) as row, loop(0, size[1], Layout.tile_k) as k:
            tile = StoredTile(loader, minimum(origin[0] + row, last), origin[1] + k, lanes)
            for slot in range(0, Layout.tile_k, self.interval):
                *fours, scales, starts = panels(row, k + slot)
                pairs = range(slot // 2, (slot + self.interval) // 2)
                integers = [x for pair in pairs for x in tile.integers(pair)]
                for i, place in enumerate(fours):
                    b = [(x + offset).view(u32) & 0xFF for x in integers[4 * i : 4 * i + 4]]
                    place.store((b[0] | b[1] << 8 | b[2] << 16 | b[3] << 24).view(i32))
                scales.store(tile.integer_scales(slot).view(i32))
                starts.store(sum(integers[1:], integers[0]) * weight)
