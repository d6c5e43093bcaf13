"""Plans for a GPU: the vendor's fast ones, then the general kernel."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from anygemm.backends.base import Backend
from anygemm.backends.gpu import contiguous, generic
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.driver import Driver
from anygemm.formats import Format, dtypes
from anygemm.lang import Kernel, argument, block, ceil_div, i64, loop, round_up, thread
from anygemm.problem.gemm import Problem
from anygemm.problem.layout import Layout
from anygemm.problem.operand import Arguments
from anygemm.runtime.arguments import Launcher
from anygemm.runtime.plan import KernelKey, Launch, Plan

EACH_THREADS = 128
EACH_BLOCKS = 48
"""The most blocks of `each` for one SM. Beyond that, a thread takes several indices."""


class GpuBackend(Backend):
    def __init__(self, gpu: Gpu, driver: Driver) -> None:
        self.gpu, self.driver = gpu, driver

    def layout(self, format: Format) -> Layout:
        return self.gpu.layout(format)

    def solutions(self, problem: Problem) -> Iterator[Plan]:
        if problem.acc_dtype != dtypes.float64:
            yield from self.fast_plans(problem)
            yield from contiguous.gathered_plans(self, problem, self.fast_plans)
        yield from contiguous.plans(self, problem)
        # The general kernel's tiles can be narrower along M than along N.
        problem = problem.transposed() if problem.n < min(problem.m, 64) else problem
        yield from generic.plans(self, self.gpu, problem)
        yield from self.last_plans(problem)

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

    def blocks(
        self,
        count: int,
        threads: int,
        work: Callable[..., None],
        settings: tuple[Any, ...],
        arguments: Arguments,
    ) -> Launch:
        threads = round_up(threads, self.gpu.target.wave_size)
        return Launch(KernelKey(_block, (self.gpu, work, settings, threads)), count, arguments)

    def launcher(self, launch: Launch) -> Launcher:
        return self.driver.launcher(launch)


def _each(gpu: Gpu, work: Callable[..., None], settings: tuple[Any, ...]) -> Kernel:
    with Kernel(work.__name__, gpu.target, EACH_THREADS, blocks_per_sm=4) as kernel:
        gpu.begin()
        first = block().to(i64) * EACH_THREADS + thread()
        with loop(first, argument("count", i64), argument("stride", i64)) as index:
            work(index, *settings)
    return kernel


def _block(gpu: Gpu, work: Callable[..., None], settings: tuple[Any, ...], threads: int) -> Kernel:
    with Kernel(work.__name__, gpu.target, threads) as kernel:
        gpu.begin()
        work(*settings)
    return kernel
