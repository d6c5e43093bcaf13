"""D, and how the accumulator becomes it: `d = epilogue(alpha * accumulator + beta * c)`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from anygemm.formats.dtypes import DType
from anygemm.problem.epilogue import Expression
from anygemm.problem.operand import Arguments, Dense, DenseKind, Given


class OutputKind(NamedTuple):
    """What a kernel's epilogue is compiled for. The fields are those of `Output`."""

    d: DenseKind
    c: DenseKind | None
    alpha: DType | None
    beta: DType | None
    epilogue: Expression | None
    is_atomic: bool

    @property
    def is_gated(self) -> bool:
        return self.epilogue is not None and self.epilogue.is_gated


@dataclass(frozen=True)
class Output:
    d: Dense
    c: Dense | None = None
    alpha: DType | None = None
    """The type of an alpha that is on the device. One that the host holds is an argument."""
    beta: DType | None = None
    epilogue: Expression | None = None
    is_atomic: bool = False
    """The results are added to D, rather than stored."""
    up_c: Dense | None = None
    """Once a gated product is split, this is C's second half, and `c` is its first."""
    is_scaled: bool = True
    """Whether the call gives alpha and beta. If not, they are 1."""

    @property
    def kind(self) -> OutputKind:
        c = self.c.kind if self.c else None
        return OutputKind(self.d.kind, c, self.alpha, self.beta, self.epilogue, self.is_atomic)

    def map(self, change: Callable[[Dense], Dense]) -> Output:
        """Applies one change of shape to each of its matrices."""
        return replace(
            self,
            d=change(self.d),
            c=self.c and change(self.c),
            up_c=self.up_c and change(self.up_c),
        )

    def arguments(self) -> Arguments:
        ones = {"alpha": 1.0, "alpha_imag": 0.0, "beta": 1.0, "beta_imag": 0.0}
        found: Arguments = {name: Given(name) if self.is_scaled else x for name, x in ones.items()}
        for name, matrix in {"d": self.d, "c": self.c, "up_c": self.up_c}.items():
            found |= matrix.arguments(name) if matrix else {}
        return found
