"""One product, as planners and kernels see it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from anygemm.arrays import Shape
from anygemm.formats import Format, dtypes
from anygemm.formats.dtypes import DType
from anygemm.problem.dynamic import Dynamic
from anygemm.problem.operand import (
    Arguments,
    Dense,
    Kind,
    Operand,
    Packed,
    PackedKind,
    batch_arguments,
)
from anygemm.problem.output import Output, OutputKind


class Grouping(Enum):
    """How a grouped product's tile finds its group and its rows."""

    SCANNED = "It scans the groups' sizes."
    SCHEDULED = "It looks them up in a table that a pre-pass wrote."
    BY_ROW = "Each row is a tile, and `sizes` holds each row's group instead."


class ProblemKind(NamedTuple):
    """What a kernel is compiled for: everything but sizes, strides and addresses."""

    a: Kind
    b: Kind
    output: OutputKind
    acc_dtype: DType
    is_complex: bool
    batch_rank: int
    sizes: DType | None
    split: bool
    gathers: bool = False
    grouping: Grouping = Grouping.SCANNED

    @property
    def weight_names(self) -> tuple[str, ...]:
        """The operands that A is multiplied by."""
        return ("b", "up") if self.output.is_gated else ("b",)

    @property
    def formats(self) -> list[Format]:
        """The formats of those operands that are quantized."""
        return [x.layout.format for x in (self.a, self.b) if isinstance(x, PackedKind)]

    @property
    def has_offsets(self) -> bool:
        return any(format.offset for format in self.formats)

    @property
    def has_two_integers(self) -> bool:
        return sum(format.is_integer for format in self.formats) == 2

    @property
    def is_permuted(self) -> bool:
        """Whether some dense operand is gathered, or D is scattered."""
        return self.gathers or any(format.permuted for format in self.formats)


@dataclass(frozen=True)
class Problem:
    """The product `a @ b.T` and its output, over a batch that they all share.

    A complex product is a real one with N and K doubled, and `m`, `n` and `k` count so.
    """

    a: Operand
    b: Operand
    output: Output
    acc_dtype: DType
    is_complex: bool = False
    sizes: Dense | None = None
    """The number of rows in each group. The one batch axis then counts the groups."""
    split_length: int = 0
    """With split-K, the first batch axis counts slices of K this long."""
    up: Operand | None = None
    """A gated product's second weights, of B's kind and shape. B is then the gate's."""
    a_rows: Dense | None = None
    """A row of int32s. Row i of the product is row `a_rows[i]` of A, which may have any number."""
    first_row: int = 0
    """The rows that the groups have before this problem's, if it is a part of a larger one."""
    grouping: Grouping = Grouping.SCANNED

    @property
    def d(self) -> Dense:
        return self.output.d

    @property
    def m(self) -> int:
        return self.a.shape[-2]

    @property
    def n(self) -> int:
        return self.b.shape[-2] << self.is_complex

    @property
    def k(self) -> int:
        return self.a.shape[-1] << self.is_complex

    @property
    def batch(self) -> Shape:
        return self.d.batch

    @property
    def is_empty(self) -> bool:
        return 0 in (self.m, self.n) or (0 in self.batch and self.sizes is None)

    @property
    def kind(self) -> ProblemKind:
        kinds = self.a.kind, self.b.kind, self.output.kind
        sizes = self.sizes.dtype if self.sizes else None
        rank, split = len(self.batch), self.split_length > 0
        return ProblemKind(
            *kinds,
            self.acc_dtype,
            self.is_complex,
            rank,
            sizes,
            split,
            self.a_rows is not None,
            self.grouping,
        )

    def arguments(self) -> Arguments:
        found = {"m": self.m, "n": self.n, "k": self.k, "split_length": self.split_length}
        found |= self.a.arguments("a") | self.b.arguments("b") | self.output.arguments()
        for name, x in {"sizes": self.sizes, "up": self.up, "a_rows": self.a_rows}.items():
            found |= x.arguments(name) if x else {}
        return (
            found
            | batch_arguments(self.batch)
            | {"first_row": self.first_row, "grouping": self.grouping}
        )

    def transposed(self) -> Problem:
        """The same work, seen as d.T = b @ a.T. Groups and gates have their axes, and stay."""
        if self.sizes or self.up:
            return self
        return replace(self, a=self.b, b=self.a, output=self.output.map(lambda x: x.mT))

    def rows(self, start: int, stop: int) -> Problem:
        if isinstance(self.m, Dynamic):
            raise TypeError("the number of parts differs from one M of a bucket to the next")
        output = self.output.map(lambda x: x.rows(start, stop))
        part = replace(
            self, a=self.a.rows(start, stop), output=output, first_row=self.first_row + start
        )
        if self.grouping is Grouping.SCHEDULED:  # The schedule is for all the rows.
            part = replace(part, grouping=Grouping.SCANNED)
        if self.a_rows is None:
            return part
        return replace(part, a=self.a.rows(0, part.m), a_rows=self.a_rows.columns(start, stop))

    def without_product(self) -> Problem:
        """Gives the same output with K = 0, which leaves only beta * C."""
        a, b = (unread(x, self.acc_dtype).broadcast((*x.shape[:-1], 0)) for x in (self.a, self.b))
        return replace(self, a=a, b=b, up=self.up and b, a_rows=None)

    @property
    def rows_together(self) -> int:
        """About how many rows of A meet the same B, at the bucket's bound."""
        return -(-int(self.m) // min(self.batch[0], int(self.m))) if self.sizes else int(self.m)

    def __str__(self) -> str:
        m, n, k = self.m, self.b.shape[-2], self.a.shape[-1]
        count = f"{math.prod(self.batch)} {'groups' if self.sizes else 'times'}, "
        types = f"{_type_name(self.a)} x {_type_name(self.b)} -> {self.d.dtype}"
        return f"{count if self.batch else ''}M={m} N={n} K={k}, {types}"


def unread(operand: Operand, acc_dtype: DType) -> Dense:
    dtype = dtypes.int8 if acc_dtype == dtypes.int32 else acc_dtype
    return Dense(operand.base, (operand.shape[-2], 0), (0, 0), 0, dtype, aligned=False)


def _type_name(operand: Operand) -> str:
    return str(operand.layout.format if isinstance(operand, Packed) else operand.dtype)
