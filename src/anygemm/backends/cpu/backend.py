"""Chooses a CPU schedule, deals its work out as tasks, and runs it."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from typing import Any

from anygemm.backends import split_k
from anygemm.backends.base import Backend
from anygemm.backends.cpu import byte_dots, few_rows, quantize, system, tiled
from anygemm.backends.cpu.chip import Cpu
from anygemm.backends.cpu.decode import PairLayout
from anygemm.backends.cpu.pool import MAX_THREADS, SCRATCH_BYTES, Pool
from anygemm.caching import cached_property
from anygemm.common.convert import ConversionKind
from anygemm.common.quantize import is_row_by_row
from anygemm.common.scaling import plain_dequant, scales_in_range
from anygemm.common.scheduler import FALLBACK, Dequants, count_tiles, tile_arguments
from anygemm.formats import Format, dtypes
from anygemm.lang import llvm
from anygemm.lang.control import loop
from anygemm.lang.layouts import COLUMNS
from anygemm.lang.memory import argument
from anygemm.lang.threads import block
from anygemm.lang.trace import Kernel
from anygemm.lang.types import f32, f64, i64
from anygemm.lang.values import ceil_div, minimum, round_up
from anygemm.problem.gemm import Problem
from anygemm.problem.layout import PANEL, Layout
from anygemm.problem.operand import Arguments, Packed
from anygemm.runtime.arguments import Bindings, Launcher, bind
from anygemm.runtime.compile import KernelCache
from anygemm.runtime.plan import KernelKey, Launch, Plan

INDICES_PER_TASK = 4096
WORTH_A_THREAD = 1 << 19
"""Multiply-adds. Handing over fewer takes longer than doing them."""
PACKING_COST = 12
"""Of one element, in multiply-adds."""


def default_threads() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return min(int(asked), MAX_THREADS)
    return min(system.usable_cpus(), MAX_THREADS)


class CpuBackend(Backend):
    def __init__(self, cpu: Cpu) -> None:
        self.cpu = cpu
        self.threads = default_threads()

    def layout(self, format: Format) -> Layout:
        return PairLayout(format)

    def solutions(self, problem: Problem) -> Iterator[Plan]:
        ways = (problem, problem.transposed())
        streaming = [way for way in ways if _can_stream(way)]
        streaming.sort(key=lambda way: way.m)
        prefers_streaming = bool(streaming) and streaming[0].rows_together <= few_rows.most_rows(
            self.cpu
        )
        # Only the shape decides, so that the number of threads never changes a bit.
        one_task = math.prod(problem.batch) * problem.m * problem.n <= 64 * 64
        if one_task and problem.k >= 1 << 16 and split_k.can_split(problem, 16):
            yield split_k.split_k(self, problem, 16, self._tiled)
        if prefers_streaming:
            yield self._few_rows(streaming[0])
        if _dequants(problem) and byte_dots.can_multiply(self.cpu, problem.kind):
            yield self._byte_dots(problem)
        yield self._tiled(problem)
        if streaming and not prefers_streaming:
            yield self._few_rows(streaming[0])
        for splits in split_k.OFFERED_SPLITS:
            if split_k.can_split(problem, splits):
                yield split_k.split_k(self, problem, splits, self._tiled)

    def each(
        self, count: int, work: Callable[..., None], settings: tuple[Any, ...], arguments: Arguments
    ) -> Launch:
        key = KernelKey(_each, (self.cpu, work, settings))
        return Launch(key, ceil_div(count, INDICES_PER_TASK), arguments | {"count": count})

    def quantizer(
        self, conversion: ConversionKind, rule: str | None, matrices: int, arguments: Arguments
    ) -> list[Launch]:
        if conversion.layout.format.tensor_scale or not is_row_by_row(conversion.layout, rule):
            return []
        panels = matrices * ceil_div(arguments["rows"], PANEL)
        pieces = panels * ceil_div(arguments["columns"], quantize.COLUMNS_PER_TASK)
        threads = min(self.threads, ceil_div(panels * PANEL * arguments["columns"], 1 << 16))
        key = KernelKey(quantize.quantize, (self.cpu, conversion, rule))
        return [Launch(key, pieces, arguments | {"threads": threads})]

    def launcher(self, launch: Launch) -> Launcher:
        function, signature = _kernels.get(launch.key)
        values, pack = bind(launch.arguments[x] for x in signature.codes), signature.packer.pack
        sizes, run = (
            bind([launch.blocks, launch.arguments.get("threads", self.threads)]),
            self._pool.run,
        )

        def start(given: Bindings, stream: int) -> None:
            tasks, threads = sizes(given)
            run(function.address, tasks, min(max(threads, 1), tasks), pack(*values(given)), stream)

        return start

    @cached_property
    def _pool(self) -> Pool:
        return Pool(self.cpu)

    def _threads_for(self, problem: Problem) -> int:
        matrices = 1 if problem.sizes else math.prod(problem.batch)
        depth = (problem.split_length or problem.k) + PACKING_COST
        work = matrices * (problem.m + PACKING_COST) * (problem.n + PACKING_COST) * depth
        return max(min(self.threads, work // WORTH_A_THREAD), 1)

    def _tiled(self, problem: Problem) -> Plan:
        if problem.d.kind.axis != COLUMNS and not (problem.split_length and problem.is_complex):
            problem = problem.transposed()
        dequants = _dequants(problem)
        type = f64 if dequants is None or problem.acc_dtype == dtypes.float64 else f32
        sizes, threads = tiled.blocking(self.cpu), self._threads_for(problem)
        rows, columns = _task_shape(problem, sizes, threads)
        key = KernelKey(tiled.tiled, (self.cpu, problem.kind, dequants or FALLBACK, type, sizes))
        summary = (
            f"{self.cpu.name}, {sizes.tile_rows} x {sizes.tile_vectors * self.cpu.lanes(type)} "
            f"sums in {type} registers, tasks of {rows} x {columns}, {threads} threads"
        )
        return Plan("tiled", summary, (_step(key, problem, rows, columns, threads),))

    def _byte_dots(self, problem: Problem) -> Plan:
        problem = problem if problem.d.kind.axis == COLUMNS else problem.transposed()
        sizes, threads = byte_dots.blocking(self.cpu), self._threads_for(problem)
        rows, columns = _task_shape(problem, sizes, threads)
        key = KernelKey(byte_dots.byte_dots, (self.cpu, problem.kind, _dequants(problem), sizes))
        summary = f"{self.cpu.name}, integer sums, tasks of {rows} x {columns}, {threads} threads"
        return Plan("byte_dots", summary, (_step(key, problem, rows, columns, threads),))

    def _few_rows(self, problem: Problem) -> Plan:
        registers = few_rows.register_tile(
            self.cpu, min(int(problem.rows_together), few_rows.MAX_ROWS)
        )
        threads = self._threads_for(problem)
        # Several tasks a thread even out their speeds; each converts the activations anew.
        columns = round_up(ceil_div(problem.n, 1 if threads == 1 else 4 * threads), 64)
        columns = min(columns, few_rows.MAX_COLUMNS)
        key = KernelKey(few_rows.few_rows, (self.cpu, problem.kind, _dequants(problem), registers))
        summary = (
            f"{self.cpu.name}, weights decoded in registers for {registers[0]} rows at a time, "
            f"{threads} threads"
        )
        step = _step(key, problem, few_rows.MAX_ROWS, columns, threads)
        return Plan("few_rows", summary, (step,))


def _dequants(problem: Problem) -> Dequants | None:
    """None if the operands' scales, or float64 sums, call for the careful way."""
    operands = problem.a, problem.b
    a, b = (plain_dequant(operand.kind, f32) for operand in operands)
    scales = [
        (d, x.exponents)
        for d, x in zip((a, b), operands, strict=True)
        if d and isinstance(x, Packed) and x.exponents
    ]
    return (a, b) if problem.acc_dtype != dtypes.float64 and scales_in_range(scales) else None


def _can_stream(problem: Problem) -> bool:
    along_k = [not x.transposed for x in (problem.a, problem.b) if isinstance(x, Packed)]
    return isinstance(problem.b, Packed) and all(along_k) and _dequants(problem) is not None


def _task_shape(problem: Problem, sizes: tiled.Blocking, threads: int) -> tuple[int, int]:
    """The one that ends soonest, counting the packing that smaller tasks repeat."""
    row_step = tiled.STRIP if isinstance(problem.a, Packed) or problem.sizes else sizes.tile_rows

    def sides(extent: int, limit: int, step: int) -> set[int]:
        fewest = ceil_div(extent, limit)
        return {round_up(ceil_div(extent, n), step) for n in range(fewest, fewest + threads)}

    def time(shape: tuple[int, int]) -> tuple[int, int, int]:
        rounds = ceil_div(count_tiles(problem, *shape), threads)
        return rounds * (shape[0] * shape[1] + PACKING_COST * sum(shape)), *shape

    heights, widths = (
        sides(problem.m, sizes.max_rows, row_step),
        sides(problem.n, sizes.max_columns, 32),
    )
    return min(((rows, columns) for rows in heights for columns in widths), key=time)


def _step(key: KernelKey, problem: Problem, rows: int, columns: int, threads: int) -> Launch:
    arguments = problem.arguments() | tile_arguments(problem, rows, columns)
    arguments |= {"task_rows": rows, "task_columns": columns, "threads": threads}
    return Launch(key, arguments["tiles"], arguments)


def _each(cpu: Cpu, work: Callable[..., None], settings: tuple[Any, ...]) -> Kernel:
    with Kernel(work.__name__, cpu.target) as kernel:
        first = block().to(i64) * INDICES_PER_TASK
        with loop(first, minimum(first + INDICES_PER_TASK, argument("count", i64))) as index:
            work(index, *settings)
    return kernel


def _load(kernel: Kernel) -> llvm.Function:
    assert kernel.shared_bytes <= SCRATCH_BYTES
    return llvm.Function(kernel)


_kernels = KernelCache(_load)
