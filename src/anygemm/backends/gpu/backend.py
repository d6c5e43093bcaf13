"""Plans for a GPU: the vendor's fast ones, then the general kernel."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from anygemm.backends import split_k
from anygemm.backends.base import Backend
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.contiguous import gathered
from anygemm.backends.gpu.driver import Driver
from anygemm.backends.gpu.generic import gemm_launch, tiled
from anygemm.backends.gpu.tiling import Tiling, operand_type, tilings
from anygemm.common.scheduler import count_tiles
from anygemm.formats import Format
from anygemm.lang import Kernel, argument, block, ceil_div, i64, loop, thread
from anygemm.problem.gemm import Problem
from anygemm.problem.layout import PANEL, Layout
from anygemm.problem.operand import Arguments, Dense
from anygemm.runtime.arguments import Launcher
from anygemm.runtime.plan import KernelKey, Launch, Plan

EACH_THREADS = 128
EACH_BLOCKS = 48
"""For a core, at most; each then takes several indices."""
SHORTEST_PIECE = 256
"""Of K, when it is split to give idle cores work."""
LONGEST_STEP = 1 << 22
"""In bytes, between rows, such that any tile lies within 2 GiB."""


class GpuBackend(Backend):
    def __init__(self, gpu: Gpu, driver: Driver) -> None:
        self.gpu, self.driver = gpu, driver

    def layout(self, format: Format) -> Layout:
        return self.gpu.layout(format)

    def solutions(self, problem: Problem) -> Iterator[Plan]:
        yield from self.fast_plans(problem)
        if plan := gathered(self, problem):
            yield plan
        way = problem.transposed() if problem.n < min(problem.m, 64) else problem
        best = self.best_tiling(way)
        wanted = self.splits_to_fill(way, best.shape)
        if wanted > 1:
            yield split_k.split_k(self, way, wanted, partial(self.tiled, tiling=best))
        yield self.tiled(way, best)
        yield from (
            self.tiled(way, other) for other in tilings(self.gpu, way.kind) if other != best
        )
        for splits in split_k.OFFERED_SPLITS:
            if splits != wanted and split_k.can_split(way, splits):
                yield split_k.split_k(self, way, splits, partial(self.tiled, tiling=best))
        yield from self.last_plans(way)

    @abstractmethod
    def fast_plans(self, problem: Problem) -> Iterator[Plan]:
        """Gives the plans of the vendor's kernels whose preconditions hold, best first."""

    def last_plans(self, problem: Problem) -> Iterator[Plan]:
        """Gives the plans that only `solution=` may choose."""
        return iter(())

    def each(
        self, count: int, work: Callable[..., None], settings: tuple[Any, ...], arguments: Arguments
    ) -> Launch:
        key = KernelKey(_each, (self.gpu, work, settings))
        blocks = min(ceil_div(count, EACH_THREADS), EACH_BLOCKS * self.gpu.sm_count)
        return Launch(key, blocks, arguments | {"count": count, "stride": blocks * EACH_THREADS})

    def launcher(self, launch: Launch) -> Launcher:
        return self.driver.launcher(launch)

    def splits_to_fill(self, problem: Problem, shape: tuple[int, int]) -> int:
        """Of K, to give idle cores work."""
        idle = self.gpu.sm_count // count_tiles(problem, *shape)
        wanted = min(2 * idle, problem.k // SHORTEST_PIECE, 64) if idle > 1 else 1
        return wanted if wanted > 1 and split_k.can_split(problem, wanted) else 1

    def can_rebase(self, problem: Problem) -> bool:
        steps = [
            step
            for x in (problem.a, problem.b, problem.d)
            for step in (
                x.strides[-2:] if isinstance(x, Dense) else [x.geometry.regions[0].panel // PANEL]
            )
        ]
        return (
            self.gpu.has_buffers
            and not problem.is_complex
            and all(0 <= s < LONGEST_STEP for s in steps)
        )

    def best_tiling(self, problem: Problem) -> Tiling:
        """The largest that nearly fills the chip and is not mostly padding."""
        *larger, smallest = tilings(self.gpu, problem.kind)
        wanted = 192 * self.gpu.sm_count // self.gpu.target.wave_size
        fills = (t for t in larger if count_tiles(problem, *t.shape) * math.prod(t.waves) >= wanted)
        return next((t for t in fills if 2 * problem.rows_together > t.shape[0]), smallest)

    def tiled(self, problem: Problem, tiling: Tiling) -> Plan:
        kind, (rows, columns) = problem.kind, tiling.shape
        tiling = tiling._replace(rebases=self.can_rebase(problem))
        key = KernelKey(tiled, (self.gpu, kind, operand_type(self.gpu, kind)[1], tiling))
        instruction = tiling.instruction(self.gpu, 1, 1).name
        summary = f"tiles of {rows} x {columns} x {tiling.depth} in {tiling.type}, on {instruction}"
        step = replace(gemm_launch(self.gpu, key, problem, tiling.shape), pdl=False)
        return Plan(f"tiled {rows}x{columns}", summary, (step,))


def _each(gpu: Gpu, work: Callable[..., None], settings: tuple[Any, ...]) -> Kernel:
    with Kernel(work.__name__, gpu.target, EACH_THREADS, blocks_per_sm=4) as kernel:
        gpu.begin()
        first = block().to(i64) * EACH_THREADS + thread()
        with loop(first, argument("count", i64), argument("stride", i64)) as index:
            work(index, *settings)
    return kernel
