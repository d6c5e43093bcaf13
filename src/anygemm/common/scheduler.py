"""The tile scheduler: a problem as a kernel sees it, and which tile of D each index stands for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, TypeGuard

from anygemm.common import groups
from anygemm.common.dense import DenseMatrix, batch_digits
from anygemm.common.epilogue import Epilogue, GroupRows, is_zero, scalar
from anygemm.common.groups import Groups, GroupTile, row_alignment
from anygemm.common.loaders import DenseLoader, Loader, PackedLoader, declare_loader
from anygemm.common.packed import exponents
from anygemm.common.scaling import Dequant, scales_in_range
from anygemm.lang.layouts import COLUMNS
from anygemm.lang.memory import argument
from anygemm.lang.types import i32
from anygemm.lang.values import Index, Value, constant, maximum, minimum, where
from anygemm.problem.dynamic import tiles_along
from anygemm.problem.gemm import Grouping, Problem, ProblemKind
from anygemm.problem.layout import Exponents
from anygemm.problem.operand import Arguments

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
    return {name: count, f"{name}_down": down, f"{name}_across": across, f"{name}_rows": rows}


def _matrices(problem: Problem) -> int:
    return 1 if problem.sizes else math.prod(problem.batch)


def _tiles_down(problem: Problem, rows: int) -> int:
    if not problem.sizes:
        return tiles_along(problem.m, rows)
    if problem.grouping is Grouping.BY_ROW:
        return problem.m
    # Each group that has rows, and the spare rows, may end in a tile of their own.
    groups = min(problem.batch[0] + 1, problem.m)
    padded = problem.m + groups * (row_alignment(problem.a.kind) - 1)
    return tiles_along(padded + (groups - 1) * (rows - 1), rows)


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
    """The weights in hand: see `halves`."""
    weights: list[Loader]
    """B alone, or the gate's weights and up's. A tile has the same rows of each."""
    _gemm: Gemm
    _group: GroupRows | None

    @property
    def is_grouped(self) -> bool:
        return self._group is not None

    @property
    def halves(self) -> list[Tile]:
        """This tile with each of its weights as `b`."""
        return [replace(self, b=b) for b in self.weights]

    def half(self, is_up: Value) -> Tile:
        """Picks one of `halves` at run time, for looking up its quantized weights."""
        gate, up = self.weights[0], self.weights[-1]
        if gate is up or not (isinstance(gate, PackedLoader) and isinstance(up, PackedLoader)):
            return self
        return replace(self, b=replace(gate, matrix=gate.matrix.unless(is_up, up.matrix)))

    def epilogue(self, extra_shift: int = 0) -> Epilogue:
        gemm = self._gemm
        tensor_scales = [
            [(axis, x.matrix) for axis, x in enumerate((self.a, b)) if _is_scaled_last(x)]
            for b in self.weights
        ]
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
                self._scales.append((dequant, _exponents(kind.weight_names if i else "a")))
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
            number, row, first, stop_row = self._group_tile(tile_row, rows)
            batch[0], group = maximum(number, 0), GroupRows(first, number < 0)
            k_stop = where(group.are_spare, 0, k_stop)
        if kind.split:
            length = argument("split_length", i32)
            k_start, k_stop = batch[0] * length, minimum(k_stop, (batch[0] + 1) * length)
        if kind.output.alpha is not None:
            k_stop = where(is_zero(scalar("alpha", kind.output.alpha), kind), k_start, k_stop)
        a, *weights = (self._loader(name, batch) for name in ("a", *kind.weight_names))
        a, weights = _in_order_of(weights[0], a), [_in_order_of(a, x) for x in weights]
        if isinstance(a, DenseLoader):
            a = replace(a, matrix=self.gathered(a.matrix))
        return Tile(
            row, column, stop_row, k_start, k_stop, batch, a, weights[0], weights, self, group
        )

    def gathered(self, a: DenseMatrix) -> DenseMatrix:
        """Gives the matrix whose rows are those that the product takes from A."""
        return a.gathered("a_rows") if self.kind.gathers else a

    def _loader(self, name: str, batch: list[Value]) -> Loader:
        which = int(name != "a")
        return declare_loader(
            name,
            self.kind.b if which else self.kind.a,
            (self.n if which else self.m, self.k),
            batch,
            is_complex=self.kind.is_complex,
            dequant=self.dequants[which],
            shift=self.shifts[which],
            clears_padding=self.kind.has_two_integers,
        )

    def _group_tile(self, tile_row: Value, rows: Index) -> GroupTile:
        """A schedule is for the kernel's own tiles, and not for those of its fallback."""
        assert self.kind.sizes is not None
        if self.kind.grouping is Grouping.BY_ROW:
            return groups.of_row(Groups.declare(self.kind.sizes), tile_row)
        if self.kind.grouping is Grouping.SCHEDULED and self._tiles == "tiles":
            return groups.look_up(tile_row)
        return groups.find(
            Groups.declare(self.kind.sizes), tile_row, rows, row_alignment(self.kind.a)
        )


def _is_scaled_last(x: Loader) -> TypeGuard[PackedLoader]:
    """Whether an operand has tensor scales that the epilogue can apply."""
    if not isinstance(x, PackedLoader):
        return False
    return bool(x.matrix.format.tensor_scale) and not (x.transposed and x.matrix.format.scales_rows)


def _exponents(names: Sequence[str]) -> Exponents:
    """Gives the range that covers these operands' scales."""
    low, high = zip(*map(exponents, names), strict=True)
    return Exponents(reduce(minimum, low), reduce(maximum, high))


def _in_order_of(other: Loader, x: Loader) -> Loader:
    """Makes a dense operand gather its K in the order in which the other one stores it."""
    if isinstance(other, PackedLoader) and other.matrix.format.permuted and not other.transposed:
        assert isinstance(x, DenseLoader)
        return replace(x, matrix=x.matrix.permuted(COLUMNS, other.matrix.permutation()))
    return x
