"""A target's instructions, as named and typed objects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from anygemm.lang.layouts import LaneLayout
from anygemm.lang.memory import Pointer
from anygemm.lang.trace import current
from anygemm.lang.types import Type
from anygemm.lang.values import Value, ValueLike, as_value


@dataclass(frozen=True)
class Intrinsic:
    """An instruction's spelling as a call to an LLVM intrinsic."""

    name: str
    fills_shared: bool = False
    """Whether it writes shared memory asynchronously, so that the kernel must wait for that."""


@dataclass(frozen=True)
class Assembly:
    """An instruction's inline PTX. `%n` is the registers of value n: results, then operands."""

    text: str
    in_place: bool = False
    """Whether the results share their registers with the first operands."""


@dataclass(frozen=True)
class IndirectCall:
    """An instruction's spelling as a call to the C function that its first operand points to."""


@dataclass(frozen=True)
class Instruction:
    name: str
    results: tuple[Type, ...]
    operands: tuple[Type, ...]
    spelling: Intrinsic | Assembly | IndirectCall
    needs: str | None = None
    """The target feature without which LLVM would abort the process."""
    pure: bool = False
    """Whether it depends only on this lane's operands, so that LLVM may move or delete it."""
    settings: tuple[Any, ...] = ()
    """The parameters that set it apart from others of its name: a shape, a count, a type."""
    model: str = ""
    """The name of its model in the simulator, if that differs from `name`."""

    def __call__(self, *operands: ValueLike | Pointer) -> Value:
        """Records an instruction that has one result."""
        (result,) = self.issue(*operands)
        return result

    def issue(self, *operands: ValueLike | Pointer) -> list[Value]:
        kernel = current()
        if self.needs is not None and self.needs not in kernel.target.features:
            raise ValueError(f"{kernel.target.name} has no {self.name}: it lacks {self.needs}")
        if len(operands) != len(self.operands):
            raise TypeError(f"{self.name} takes {len(self.operands)} operands")
        values = [
            operand.address if isinstance(operand, Pointer) else as_value(operand, type)
            for operand, type in zip(operands, self.operands, strict=True)
        ]
        given = tuple(value.type for value in values)
        if given != self.operands:
            raise TypeError(f"{self.name} takes {self.operands}, not {given}")
        registers = tuple(value.register for value in values)
        return [Value(r) for r in kernel.record("instruction", self.results, registers, self)]


@dataclass(frozen=True)
class MatrixInstruction:
    """One wave's `c += a @ b.T`, with `a` as [m, k], `b` as [n, k] and `c` as [m, n]."""

    name: str
    operand: Type
    accumulator: Type
    a: LaneLayout
    b: LaneLayout
    c: LaneLayout
    apply: Callable[..., Value]

    def __call__(self, a: Value, b: Value, c: Value, *scales: Value) -> Value:
        return self.apply(a, b, c, *scales)

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.c.shape, self.a.shape[1])


def intrinsic(
    name: str,
    llvm_name: str,
    results: Sequence[Type] = (),
    operands: Sequence[Type] = (),
    *,
    needs: str | None = None,
    settings: tuple[Any, ...] = (),
    model: str = "",
) -> Instruction:
    spelling = Intrinsic(llvm_name)
    return Instruction(
        name, tuple(results), tuple(operands), spelling, needs, False, settings, model
    )
