"""The tile scheduler: a problem as a kernel sees it, and which tile of D each index stands for."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from operator import add
from typing import Any

from anygemm.common.dense import batch_digits, matrix_start
from anygemm.common.epilogue import Epilogue, GroupRows, is_zero, scalar
from anygemm.common.loaders import DenseLoader, Loader, PackedLoader, declare_loader
from anygemm.common.numbers import PART_TYPES
from anygemm.common.packed import exponents
from anygemm.common.scaling import Dequant, scales_in_range
from anygemm.lang.control import Variable, loop, when
from anygemm.lang.layouts import COLUMNS
from anygemm.lang.memory import argument
from anygemm.lang.threads import from_lane, lane, running_totals, uniform
from anygemm.lang.trace import current
from anygemm.lang.types import i32, i64
from anygemm.lang.values import Index, Value, ceil_div, clamp, constant, maximum, minimum, where
from anygemm.problem.dynamic import tiles_along
from anygemm.problem.gemm import Problem, ProblemKind
from anygemm.problem.layout import PANEL, Exponents
from anygemm.problem.operand import Arguments, DenseKind, Kind

Dequants = tuple[Dequant | None, Dequant | None]
FALLBACK: Dequants = (None, None)
"""The float64 fallback takes any scales, so it needs no `Dequant`."""

GROUP_M = 8
"""Tiles are rasterized down this many, then across, so that neighbours share operands in L2."""


def count_tiles(problem: Problem, rows: int, columns: int) -> int:
    return _tiles_down(problem, rows) * tiles_along(problem.n, columns) * _matrices(problem)


def tile_arguments(problem: Problem, rows: int, columns: int, name: str = "tiles") -> Arguments:
    """Gives the arguments that `Gemm.tile` needs, for tiles of this shape."""
    count = count_tiles(problem, rows, columns)
    if count >= 1 << 31:
        raise ValueError(f"the result has too many tiles ({count}); split the batch")
    down, across = _tiles_down(problem, rows), tiles_along(problem.n, columns)
    return {name: count, f"{name}_down": down, f"{name}_across": across}


def _matrices(problem: Problem) -> int:
    return 1 if problem.sizes else math.prod(problem.batch)


def _tiles_down(problem: Problem, rows: int) -> int:
    if not problem.sizes:
        return tiles_along(problem.m, rows)
    # Each group that has rows, and the spare rows, may end in a tile of their own.
    groups = min(problem.batch[0] + 1, problem.m)
    padded = problem.m + groups * (_row_alignment(problem.a.kind) - 1)
    return tiles_along(padded + (groups - 1) * (rows - 1), rows)


def _row_alignment(a: Kind) -> int:
    """A tile's first row is a multiple of this, even where a group's is not."""
    if isinstance(a, DenseKind):
        return 16 // a.dtype.itemsize if a.aligned and a.axis == 0 else 1
    return a.layout.tile_k if a.transposed else PANEL


@dataclass(frozen=True, eq=False)
class Tile:
    row: Value
    column: Value
    stop_row: Value
    """The end of the matrix, or of the group."""
    k_start: Value
    k_stop: Value
    batch: list[Value]
    a: Loader
    b: Loader
    _gemm: Gemm
    _group: GroupRows | None

    @property
    def is_grouped(self) -> bool:
        return self._group is not None

    def epilogue(self, extra_shift: int = 0) -> Epilogue:
        gemm = self._gemm
        scaled = [x.matrix for x in (self.a, self.b) if isinstance(x, PackedLoader)]
        tensor_scales = [x.tensor_scale().load() for x in scaled if x.format.tensor_scale]
        shape, shift = (self.stop_row, gemm.n), sum(gemm.shifts) + extra_shift
        epilogue = Epilogue(gemm.kind, shape, self.batch, tensor_scales, shift, self._group)
        for axis, x in enumerate((self.a, self.b)):
            is_permuted = isinstance(x, PackedLoader) and x.transposed and x.matrix.format.permuted
            if is_permuted and not gemm.kind.split:
                assert isinstance(x, PackedLoader)
                epilogue.permute(axis, x.matrix.permutation())
        return epilogue


class Gemm:
    """A kernel's view of its problem. It reads the headers, so it must follow the PDL wait."""

    def __init__(self, kind: ProblemKind, dequants: Dequants, tiles: str = "tiles") -> None:
        self.kind, self.dequants, self._tiles = kind, dequants, tiles
        self.m, self.n, self.k = (argument(name, i32) for name in "mnk")
        self._scales: list[tuple[Dequant, Exponents]] = []
        self.shifts: list[Any] = [0, 0]
        for i, dequant in enumerate(dequants):
            if dequant is not None:
                self._scales.append((dequant, exponents("ab"[i])))
                self.shifts[i] = dequant.shift(self._scales[-1][1])

    @property
    def tile_count(self) -> Value:
        return argument(self._tiles, i32)

    @property
    def scales_in_range(self) -> Value | None:
        """The result of the range check, or None if both operands are dense."""
        return scales_in_range(self._scales) if self._scales else None

    def tile(self, index: Value, rows: Index, columns: Index) -> Tile:
        kind = self.kind
        down, across = (argument(f"{self._tiles}_{side}", i32) for side in ("down", "across"))
        batch = batch_digits(index // (down * across), kind.batch_rank)
        if kind.batch_rank:
            index %= down * across
        first = index // (across * GROUP_M) * GROUP_M
        within, height = index - first * across, minimum(down - first, GROUP_M)
        tile_row, column = first + within % height, within // height * columns

        row, stop_row, group = tile_row * rows, self.m, None
        k_start, k_stop = constant(0, i32), self.k
        if kind.sizes is not None:
            batch[0], row, stop_row, group = self._find_group(tile_row, rows)
            k_stop = where(group.are_spare, 0, k_stop)
        if kind.split:
            length = argument("split_length", i32)
            k_start, k_stop = batch[0] * length, minimum(k_stop, (batch[0] + 1) * length)
        if kind.output.alpha is not None:
            k_stop = where(is_zero(scalar("alpha", kind.output.alpha), kind), k_start, k_stop)
        a, b = (self._loader(i, batch) for i in range(2))
        a, b = _in_order_of(b, a), _in_order_of(a, b)
        return Tile(row, column, stop_row, k_start, k_stop, batch, a, b, self, group)

    def _loader(self, which: int, batch: list[Value]) -> Loader:
        return declare_loader(
            "ab"[which],
            self.kind.b if which else self.kind.a,
            (self.n if which else self.m, self.k),
            batch,
            is_complex=self.kind.is_complex,
            dequant=self.dequants[which],
            shift=self.shifts[which],
            clears_padding=self.kind.has_two_integers,
        )

    def _find_group(self, tile_row: Value, rows: Index) -> tuple[Value, Value, Value, GroupRows]:
        """Each lane looks at a group of its own. Sizes that overrun A are cut short."""
        assert self.kind.sizes is not None
        sizes = matrix_start("sizes", []).cast(PART_TYPES[self.kind.sizes])
        groups, alignment = argument("batch0", i32), _row_alignment(self.kind.a)
        last_lane = current().target.wave_size - 1
        group, first, stop, skip = (Variable(0) for _ in range(4))
        start, tiles_before = Variable(0), Variable(0)

        def add_rows(a: Value, b: Value) -> Value:
            return minimum(a + b, self.m)

        with loop(0, groups, last_lane + 1) as base:
            size = sizes.advance(
                minimum(base + lane(), groups - 1) * argument("sizes_stride1", i64)
            ).load()
            count = where(base + lane() < groups, clamp(size, 0, self.m).to(i32), 0)
            end = add_rows(start.value, running_totals(count, add_rows))
            begin = where(lane() == 0, start.value, from_lane(end, maximum(lane() - 1, 0)))
            tiles = where(end > begin, ceil_div(end - begin // alignment * alignment, rows), 0)
            through = tiles_before.value + running_totals(tiles, add)
            owner = _of_lane(running_totals((through <= tile_row).to(i32), add), last_lane)
            with when((tiles_before.value <= tile_row) & (owner <= last_lane)):
                group.value, first.value, stop.value = (
                    base + owner,
                    _of_lane(begin, owner),
                    _of_lane(end, owner),
                )
                skip.value = tile_row - _of_lane(through - tiles, owner)
            start.value, tiles_before.value = _of_lane(end, last_lane), _of_lane(through, last_lane)
        are_spare = tile_row >= tiles_before.value
        with when(are_spare):
            first.value, stop.value = start.value, self.m
            skip.value = tile_row - tiles_before.value
        row = first.value // alignment * alignment + skip.value * rows
        return group.value, row, stop.value, GroupRows(first.value, are_spare)


def _in_order_of(other: Loader, x: Loader) -> Loader:
    """Makes a dense operand gather its K in the order in which the other one stores it."""
    if isinstance(other, PackedLoader) and other.matrix.format.permuted and not other.transposed:
        assert isinstance(x, DenseLoader)
        return replace(x, matrix=x.matrix.permuted(COLUMNS, other.matrix.permutation()))
    return x


def _of_lane(x: Value, source: Index) -> Value:
    return uniform(from_lane(x, source))
