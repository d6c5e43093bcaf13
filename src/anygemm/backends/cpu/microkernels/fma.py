"""The general microkernel, `tiled`, which takes every problem and is also the fallback.

Packing converts both operands to the accumulator's type and applies their scales. For each k,
two vectors of B and one broadcast element of each row of A go through fused multiply-adds.
"""

from __future__ import annotations

from anygemm.backends.cpu.chip import Cpu
from anygemm.backends.cpu.isa import CACHE_LINE, prefetch
from anygemm.backends.cpu.loop import MC, Microkernel, Update, blocked_plan, row_major
from anygemm.backends.cpu.pack import Pair, Scratch, pack
from anygemm.backends.cpu.tasks import NC, fast_dequants
from anygemm.lang import COLUMNS, ROWS, Variable, f32, f64, fma, loop, minimum, shared, when
from anygemm.problem.gemm import Problem
from anygemm.runtime.plan import Plan

UNROLL = 4


def plan(cpu: Cpu, problem: Problem, max_threads: int) -> Plan:
    type = f32 if fast_dequants(problem) else f64
    lanes = cpu.lanes(type)
    # Two vectors of B and one broadcast of A leave the other registers for accumulators.
    mr = 12 if cpu.registers == 32 else 6
    # CPUs with AVX-512 have the L2 for deeper blocks, which gain 3% at 4096 cubed.
    kc = 512 if cpu.vector_bytes == 64 else 384
    micro = Fma(type.x(lanes), mr, 2 * lanes, kc, m_multiple=mr // 3, k_multiple=UNROLL)
    return blocked_plan("tiled", cpu, row_major(problem), micro, max_threads)


class Fma(Microkernel[Scratch]):
    pack_a = pack_b = staticmethod(pack)

    def begin_task(self) -> tuple[Scratch, Scratch]:
        nr, a_pitch, b_pitch = self.nr, self._padded(self.kc), self._padded(self.kc * self.nr)
        a = shared(self.vector.element, MC * a_pitch, align=CACHE_LINE)
        b = shared(self.vector.element, NC // nr * b_pitch, align=CACHE_LINE)
        return (
            Scratch(lambda m, k: a + (m * a_pitch + k), COLUMNS, self.vector),
            Scratch(lambda n, k: b + (n // nr * b_pitch + n % nr) + k * nr, ROWS, self.vector),
        )

    def run(self, a: Scratch, b: Scratch, at: Pair, size: Pair, update: Update) -> None:
        (i, j), (mc, kc), lanes = at, size, self.vector.length
        # Each microtile prefetches its share of the next micropanel of B.
        ahead = b.at(j + self.nr, i * self.kc // MC)
        bytes_per_k = self.nr * self.vector.element.size * self.mr // MC
        for height in range(self.mr, 0, -self.m_multiple):
            with when(minimum(mc - i, self.mr) == height):
                rows = [a.at(i, 0) + r * self._padded(self.kc) for r in range(height)]
                panel, vectors = b.at(j, 0), range(0, self.nr, lanes)
                acc = [[Variable(0, self.vector) for _ in vectors] for _ in rows]
                with loop(0, kc, UNROLL) as k:
                    prefetch(ahead.advance(k * bytes_per_k), level=2)
                    first = panel + k * self.nr
                    for step in range(UNROLL):
                        columns = [(first + (step * self.nr + v)).load(lanes) for v in vectors]
                        for row, line in zip(rows, acc, strict=True):
                            x = (row + k)[step].repeat(lanes)
                            for total, column in zip(line, columns, strict=True):
                                total.value = fma(x, column, total.value)
                update([[total.value for total in line] for line in acc])

    def _padded(self, length: int) -> int:
        """The padding keeps lines that are used together out of one cache set."""
        return length + CACHE_LINE // self.vector.element.size
