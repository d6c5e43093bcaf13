"""The cache-blocking loop, in BLIS's words, and the contract of the microkernels under it.

A task has at most NC columns. For each KC of K it packs B, and then A, MC rows at a time. That
block of A stays in L2, and streams past each KC x NR micropanel of B while that stays in L1.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby, product
from typing import Any, Generic, TypeVar

from anygemm.backends.cpu import tasks
from anygemm.backends.cpu.chip import Cpu
from anygemm.backends.cpu.pack import Pair
from anygemm.backends.cpu.tasks import PACKING_COST, Config, Microtile, Task, fast_dequants
from anygemm.common.loaders import Loader
from anygemm.common.scheduler import FALLBACK, Dequants, Gemm, count_tiles
from anygemm.lang import COLUMNS, Kernel, argument, ceil_div, i32, loop, when
from anygemm.lang.values import minimum, round_up, where
from anygemm.problem.gemm import Problem, ProblemKind
from anygemm.problem.operand import Packed
from anygemm.runtime.plan import KernelKey, Plan

MC = 96
"""Rows of A that are packed together. Every MR divides it, and so does a packed operand's tile."""
MAX_TASK_ROWS = 11 * MC

Panels = TypeVar("Panels")
Update = Callable[[Microtile], None]


@dataclass(frozen=True)
class Microkernel(Config, ABC, Generic[Panels]):
    """Multiplies MR x KC by KC x NR. `Panels` is its own packed form, opaque to the loop.

    The loop pads a block's rows to `m_multiple`, its columns to NR and its depth to `k_multiple`.
    Packing must make the padding along K add nothing. Padded rows and columns are never stored.
    """

    m_multiple: int
    k_multiple: int

    @abstractmethod
    def begin_task(self) -> tuple[Panels, Panels]:
        """Runs once, first in each task, and gives scratch for MC x KC of A and NC x KC of B."""

    @abstractmethod
    def pack_a(self, loader: Loader, origin: Pair, size: Pair, a: Panels, /) -> None:
        """Packs a block of A, whose `origin` and `size` are along M and K."""

    @abstractmethod
    def pack_b(self, loader: Loader, origin: Pair, size: Pair, b: Panels, /) -> None:
        """Packs a block of B, whose `origin` and `size` are along N and K."""

    @abstractmethod
    def run(self, a: Panels, b: Panels, at: Pair, size: Pair, update: Update) -> None:
        """Passes `update` the microtile `at` a row of `a` and a column of `b`, summed from zero.

        `size` is as it was for `pack_a`. The last microtile may have fewer than MR rows.
        """


def row_major(problem: Problem) -> Problem:
    """Swaps the operands if D is column-major, since a microtile's vectors lie along rows."""
    stays = problem.d.kind.axis == COLUMNS or (problem.split_length and problem.is_complex)
    return problem if stays else problem.transposed()


def blocked_plan(
    name: str, cpu: Cpu, problem: Problem, micro: Microkernel[Any], max_threads: int
) -> Plan:
    threads = tasks.useful_threads(problem, max_threads)
    shape = _task_shape(problem, micro.mr, threads)
    dequants = fast_dequants(problem) or FALLBACK
    key = KernelKey(blocked_gemm, (name, cpu, problem.kind, dequants, micro))
    summary = (
        f"{cpu.name}, {type(micro).__name__.lower()} microkernel of {micro.mr} x {micro.nr} in "
        f"{micro.vector.element}, tasks of {shape[0]} x {shape[1]}, {threads} threads"
    )
    return Plan(name, summary, (tasks.launch(key, problem, shape, threads),))


def _task_shape(problem: Problem, mr: int, threads: int) -> tuple[int, int]:
    """Picks the shape that finishes soonest, counting the packing that smaller tasks repeat."""

    def sides(extent: int, limit: int, multiple: int) -> list[int]:
        fewest = ceil_div(extent, limit)
        found = (round_up(ceil_div(extent, n), multiple) for n in range(fewest, fewest + threads))
        return [side for side, _ in groupby(found)]

    def time(shape: tuple[int, int]) -> tuple[int, int, int]:
        rounds = ceil_div(count_tiles(problem, *shape), threads)
        return rounds * (shape[0] * shape[1] + PACKING_COST * sum(shape)), *shape

    multiple = MC if isinstance(problem.a, Packed) or problem.sizes else mr
    heights = sides(problem.m, MAX_TASK_ROWS, multiple)
    return min(product(heights, sides(problem.n, tasks.max_columns(problem), 32)), key=time)


def blocked_gemm(
    name: str, cpu: Cpu, kind: ProblemKind, dequants: Dequants, micro: Microkernel[Any]
) -> Kernel:
    with Kernel(name, cpu.target) as kernel:
        a, b = micro.begin_task()
        shape = argument("task_rows", i32), argument("task_columns", i32)
        task = Task(Gemm(kind, dequants), shape, MAX_TASK_ROWS, micro)
        tile = task.tile
        with loop(tile.k_start, task.k_stop, micro.kc) as pc:
            kc = round_up(minimum(tile.k_stop - pc, micro.kc), micro.k_multiple)
            is_first, is_last = pc == tile.k_start, pc + micro.kc >= tile.k_stop
            for left, weights in task.passes:
                micro.pack_b(weights, (tile.column, pc), (round_up(task.columns, micro.nr), kc), b)
                with loop(0, task.rows, MC) as ic:
                    mc = round_up(minimum(task.rows - ic, MC), micro.m_multiple)
                    micro.pack_a(tile.a, (tile.row + ic, pc), (mc, kc), a)
                    # With one pass over one block of K, all blocks of A reuse the same cache lines.
                    held_at = where(is_first & is_last & (len(task.passes) == 1), 0, ic)
                    with loop(0, task.columns, micro.nr) as jr, loop(0, mc, micro.mr) as ir:
                        task.prefetch(held_at + ir, left + jr)
                        update = partial(task.update, held_at + ir, left + jr, is_first=is_first)
                        micro.run(a, b, (ir, jr), (mc, kc), update)
                    if weights is tile.weights[-1]:
                        with when(is_last), loop(0, mc, micro.mr) as ir:
                            task.store(ic + ir, held_at + ir)
    return kernel
