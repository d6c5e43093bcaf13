"""One product, as planners and kernels see it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from anygemm.arrays import Shape
from anygemm.formats import dtypes
from anygemm.formats.dtypes import DType
from anygemm.problem.epilogue import Expression
from anygemm.problem.operand import (
    Arguments,
    Dense,
    DenseKind,
    Kind,
    Operand,
    Packed,
    Slot,
    batch_arguments,
)


class ProblemKind(NamedTuple):
    """What a kernel is compiled for: everything but sizes, strides and addresses."""

    a: Kind
    b: Kind
    c: DenseKind | None
    d: DenseKind
    acc_dtype: DType
    is_complex: bool
    batch_rank: int
    sizes: DType | None
    alpha: DType | None
    beta: DType | None
    epilogue: Expression | None
    split: bool
    adds_to_d: bool


@dataclass(frozen=True)
class Problem:
    """d = epilogue(alpha * a @ b.T + beta * c), over a batch that all four share.

    A complex product is a real one with N and K doubled, and `m`, `n` and `k` count so.
    """

    a: Operand
    b: Operand
    c: Dense | None
    d: Dense
    acc_dtype: DType
    """The type of the running sums."""
    is_complex: bool = False
    sizes: Dense | None = None
    """Rows in each group. The one batch axis then counts the groups."""
    alpha: DType | None = None
    """Its type, if it is on the device."""
    beta: DType | None = None
    epilogue: Expression | None = None
    split_length: int = 0
    """If not 0, the first batch axis counts pieces of K this long, and d takes plain sums."""
    adds_to_d: bool = False
    """Instead, the pieces are scaled and added to d atomically."""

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
        return ProblemKind(
            self.a.kind,
            self.b.kind,
            self.c.kind if self.c else None,
            self.d.kind,
            self.acc_dtype,
            self.is_complex,
            len(self.batch),
            self.sizes.dtype if self.sizes else None,
            self.alpha,
            self.beta,
            self.epilogue,
            self.split_length > 0,
            self.adds_to_d,
        )

    def arguments(self) -> Arguments:
        found: Arguments = {"m": self.m, "n": self.n, "k": self.k}
        found |= batch_arguments(self.batch) | {"split_length": self.split_length}
        for name in ("a", "b", "c", "d", "sizes"):
            if operand := getattr(self, name):
                found |= operand.arguments(name)
        return found | {name.lower(): Slot[name] for name in _SCALAR_SLOTS}

    def transposed(self) -> Problem:
        """The same work, seen as d.T = b @ a.T. Groups are rows, so they stay as they are."""
        if self.sizes:
            return self
        return replace(self, a=self.b, b=self.a, c=self.c and self.c.mT, d=self.d.mT)

    def rows(self, start: int, stop: int) -> Problem:
        a, d = self.a.rows(start, stop), self.d.rows(start, stop)
        return replace(self, a=a, c=self.c and self.c.rows(start, stop), d=d)

    def without_product(self) -> Problem:
        """With K = 0."""
        a, b = (unread(x, self.acc_dtype).broadcast((*x.shape[:-1], 0)) for x in (self.a, self.b))
        return replace(self, a=a, b=b)

    @property
    def rows_together(self) -> int:
        """About how many rows of a meet the same b."""
        return -(-self.m // min(self.batch[0], self.m)) if self.sizes else self.m

    def __str__(self) -> str:
        m, n, k = self.m, self.b.shape[-2], self.a.shape[-1]
        count = f"{math.prod(self.batch)} {'groups' if self.sizes else 'times'}, "
        types = f"{_type_name(self.a)} x {_type_name(self.b)} -> {self.d.dtype}"
        return f"{count if self.batch else ''}M={m} N={n} K={k}, {types}"


_SCALAR_SLOTS = ("ALPHA", "ALPHA_IMAG", "BETA", "BETA_IMAG")


def unread(operand: Operand, acc_dtype: DType) -> Dense:
    dtype = dtypes.int8 if acc_dtype == dtypes.int32 else acc_dtype
    return Dense(operand.slot, (operand.shape[-2], 0), (0, 0), 0, dtype, aligned=False)


def _type_name(operand: Operand) -> str:
    return str(operand.layout.format if isinstance(operand, Packed) else operand.dtype)
