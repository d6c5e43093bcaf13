"""A task is the block of D that one thread computes. Tasks share nothing."""

from __future__ import annotations

import math
from dataclasses import dataclass

from anygemm.backends.cpu.isa import CACHE_LINE, prefetch
from anygemm.common.scaling import plain_dequant, scales_in_range
from anygemm.common.scheduler import Dequants, Gemm, tile_arguments
from anygemm.formats import dtypes
from anygemm.lang import COLUMNS, Pointer, Type, block, f32, i32, loop, otherwise, shared, u32, when
from anygemm.lang.values import Index, Value, ceil_div, maximum, minimum, round_up, where
from anygemm.problem.gemm import Problem
from anygemm.problem.layout import Exponents
from anygemm.problem.operand import Packed
from anygemm.runtime.plan import KernelKey, Launch

NC = 1024
"""The most columns that a task has."""
UP_COLUMN = NC // 2
MIN_WORK_PER_THREAD = 1 << 19
"""Handing a thread fewer multiply-adds takes longer than doing them."""
PACKING_COST = 12
"""Packing one element takes as long as this many multiply-adds."""

Microtile = list[list[Value]]
"""MR x NR accumulators in registers, as a list of vectors for each row."""


@dataclass(frozen=True)
class Config:
    """A microtile has MR x NR accumulators, in registers of type `vector`. K goes KC at a time."""

    vector: Type
    mr: int
    nr: int
    kc: int


def fast_dequants(problem: Problem) -> Dequants | None:
    """Gives None if the range check fails or the accumulator is float64: the fallback runs."""
    a, b = (plain_dequant(x.kind, f32) for x in (problem.a, problem.b))
    scales = []
    for dequant, operands in ((a, [problem.a]), (b, [problem.b, problem.up])):
        ranges = [x.exponents for x in operands if isinstance(x, Packed) and x.exponents]
        if dequant and ranges:
            lows, highs = zip(*ranges, strict=True)
            scales.append((dequant, Exponents(min(lows), max(highs))))
    return (a, b) if problem.acc_dtype != dtypes.float64 and scales_in_range(scales) else None


def max_columns(problem: Problem) -> int:
    return UP_COLUMN if problem.up else NC


def useful_threads(problem: Problem, max_threads: int) -> int:
    matrices = 1 if problem.sizes else math.prod(problem.batch)
    sides = int(problem.m), int(problem.n), problem.split_length or problem.k
    work = matrices * math.prod(side + PACKING_COST for side in sides)
    return max(min(max_threads, work // MIN_WORK_PER_THREAD), 1)


def launch(key: KernelKey, problem: Problem, shape: tuple[int, int], threads: int) -> Launch:
    arguments = problem.arguments() | tile_arguments(problem, *shape)
    arguments |= {"task_rows": shape[0], "task_columns": shape[1], "threads": threads}
    return Launch(key, arguments["tiles"], arguments)


class Task:
    """The bounds of the running task, and the scratch where its microtiles wait between blocks.

    A gated product takes its weights in two passes. Up's microtiles lie `UP_COLUMN` to the right.
    """

    def __init__(self, gemm: Gemm, shape: tuple[Index, Index], max_rows: int, config: Config):
        self.tile = tile = gemm.tile(block(), *shape)
        self.passes = list(zip((0, UP_COLUMN), tile.weights, strict=False))
        self.rows = minimum(shape[0], tile.stop_row - tile.row)
        self.columns = minimum(shape[1], tile.b.shape[0] - tile.column)
        # An empty K still takes one pass, which gives the epilogue its zeros.
        self.k_stop = where(self.rows > 0, maximum(tile.k_stop, tile.k_start + 1), 0)
        # An integer product is exact in float32 over one block of K, and blocks add up in int32.
        self._config, self._is_integer = config, gemm.kind.acc_dtype == dtypes.int32
        self._band = config.mr * round_up(NC, config.nr)
        type = u32 if self._is_integer else config.vector.element
        self._acc = shared(type, self._band * ceil_div(max_rows, config.mr), align=CACHE_LINE)

    def prefetch(self, row: Index, column: Index) -> None:
        first = self._at(row, column)
        for offset in range(0, self._config.mr * self._config.nr * first.type.size, CACHE_LINE):
            prefetch(first.advance(offset), level=2)

    def update(self, row: Index, column: Index, acc: Microtile, is_first: Value) -> None:
        """Adds one block of K to a microtile. The first block overwrites it."""
        first, lanes = self._at(row, column), self._config.vector.length
        values = [x.to(i32).view(u32) if self._is_integer else x for line in acc for x in line]
        with when(is_first):
            for i, x in enumerate(values):
                first[i * lanes] = x
        with otherwise():
            for i, x in enumerate(values):
                first[i * lanes] = (first + i * lanes).load(lanes) + x

    def store(self, row: Value, held_at: Index) -> None:
        """Runs the epilogue on the MR rows from `row`, whose microtiles are `held_at` that row."""
        tile, lanes, nr = self.tile, self._config.vector.length, self._config.nr
        rows, epilogue = minimum(self.rows - row, self._config.mr), tile.epilogue()
        with loop(0, rows) as i, loop(0, self.columns, lanes) as j:
            starts = (self._at(held_at, left + j - j % nr) for left, _ in self.passes)
            halves = [(start + (i * nr + j % nr)).load(lanes) for start in starts]
            halves = [x.view(i32) if self._is_integer else x for x in halves]
            epilogue.store(tile.row + row + i, tile.column + j, halves, COLUMNS)

    def _at(self, row: Index, column: Index) -> Pointer:
        return self._acc + (row // self._config.mr * self._band + column * self._config.mr)
