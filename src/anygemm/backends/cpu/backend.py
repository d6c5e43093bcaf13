"""Lists the CPU's kernels in order of preference, and runs their tasks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from anygemm.backends import split_k
from anygemm.backends.base import Backend
from anygemm.backends.cpu import gather, quantize, small_m
from anygemm.backends.cpu.chip import Cpu
from anygemm.backends.cpu.dequant import PairLayout
from anygemm.backends.cpu.microkernels import fma, int8
from anygemm.backends.cpu.threads.pool import SCRATCH_BYTES, Pool, default_threads
from anygemm.caching import cached_property
from anygemm.common.convert import ConversionKind
from anygemm.common.quantize import is_row_by_row
from anygemm.formats import Format
from anygemm.lang import Kernel, argument, block, ceil_div, i64, llvm, loop, minimum
from anygemm.problem.gemm import Problem
from anygemm.problem.layout import PANEL, Layout
from anygemm.problem.operand import Arguments
from anygemm.runtime.arguments import Bindings, Derived, Launcher, bind
from anygemm.runtime.compile import KernelCache
from anygemm.runtime.plan import KernelKey, Launch, Plan

INDICES_PER_TASK = 4096


class CpuBackend(Backend):
    def __init__(self, cpu: Cpu) -> None:
        self.cpu = cpu
        self.threads = default_threads()

    def layout(self, format: Format) -> Layout:
        return PairLayout(format)

    def solutions(self, problem: Problem) -> Iterator[Plan]:
        cpu, threads = self.cpu, self.threads
        tiled = partial(fma.plan, cpu, max_threads=threads)
        # Only the shape decides, so that the number of threads never changes a bit.
        one_task = math.prod(problem.batch) * problem.m * problem.n <= 64 * 64
        if one_task and problem.k >= 1 << 16 and split_k.can_split(problem, 16):
            yield split_k.split_k(self, problem, 16, tiled)
        if gather.supports(problem):
            yield gather.plan(cpu, problem, threads, self.solutions)
        if prefers_small_m := small_m.is_preferred(cpu, problem):
            yield small_m.plan(cpu, problem, threads)
        if int8.supports(cpu, problem):
            yield int8.plan(cpu, problem, threads)
        yield tiled(problem)
        if not prefers_small_m and small_m.supports(problem):
            yield small_m.plan(cpu, problem, threads)
        for splits in split_k.OFFERED_SPLITS:
            if split_k.can_split(problem, splits):
                yield split_k.split_k(self, problem, splits, tiled)

    def each(
        self, count: int, work: Callable[..., None], settings: tuple[Any, ...], arguments: Arguments
    ) -> Launch:
        key = KernelKey(_each, (self.cpu, work, settings))
        return Launch(key, ceil_div(count, INDICES_PER_TASK), arguments | {"count": count})

    def blocks(
        self,
        count: int,
        threads: int,
        work: Callable[..., None],
        settings: tuple[Any, ...],
        arguments: Arguments,
    ) -> Launch:
        return Launch(KernelKey(_block, (self.cpu, work, settings)), count, arguments)

    def quantizer(
        self, conversion: ConversionKind, rule: str | None, matrices: int, arguments: Arguments
    ) -> list[Launch]:
        if conversion.layout.format.tensor_scale or not is_row_by_row(conversion.layout, rule):
            return []
        panels = matrices * ceil_div(arguments["rows"], PANEL)
        tasks = panels * ceil_div(arguments["columns"], quantize.COLUMNS_PER_TASK)
        threads = min(self.threads, ceil_div(panels * PANEL * arguments["columns"], 1 << 16))
        key = KernelKey(quantize.quantize, (self.cpu, conversion, rule))
        return [Launch(key, tasks, arguments | {"threads": threads})]

    def launcher(self, launch: Launch) -> Launcher:
        function, signature = _kernels.get(launch.key)
        packed = Derived(signature.packer.pack, tuple(launch.arguments[x] for x in signature.codes))
        late = bind([launch.blocks, launch.arguments.get("threads", self.threads), packed])
        run = self._pool.run

        def start(given: Bindings, stream: int) -> None:
            tasks, threads, arguments = late(given)
            run(
                function.address,
                tasks,
                tasks if tasks < threads else threads or 1,
                arguments,
                stream,
            )

        return start

    @cached_property
    def _pool(self) -> Pool:
        return Pool(self.cpu)


def _each(cpu: Cpu, work: Callable[..., None], settings: tuple[Any, ...]) -> Kernel:
    with Kernel(work.__name__, cpu.target) as kernel:
        first = block().to(i64) * INDICES_PER_TASK
        with loop(first, minimum(first + INDICES_PER_TASK, argument("count", i64))) as index:
            work(index, *settings)
    return kernel


def _block(cpu: Cpu, work: Callable[..., None], settings: tuple[Any, ...]) -> Kernel:
    with Kernel(work.__name__, cpu.target) as kernel:
        work(*settings)
    return kernel


def _load(kernel: Kernel) -> llvm.Function:
    assert kernel.shared_bytes <= SCRATCH_BYTES
    return llvm.Function(kernel)


_kernels = KernelCache(_load)
