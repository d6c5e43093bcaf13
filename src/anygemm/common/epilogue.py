"""Every kernel's epilogue: alpha, beta, C and the user's function, then one rounding to D."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anygemm.common.activations import evaluate
from anygemm.common.dense import DenseMatrix, Extents
from anygemm.common.numbers import PART_TYPES, convert, narrow, widen
from anygemm.formats import dtypes
from anygemm.formats.dtypes import DType
from anygemm.lang.control import when
from anygemm.lang.layouts import COLUMNS
from anygemm.lang.math import exponent_of, power_of_two
from anygemm.lang.memory import Pointer, argument, pointer_argument
from anygemm.lang.types import Type, f32, f64, i32, i64, u32
from anygemm.lang.values import Index, Value, as_value, clamp, constant, fma, shuffle, where
from anygemm.problem.gemm import ProblemKind

Complex = tuple[Value, Value]


def scalar(name: str, on_device: DType | None) -> Complex:
    """Loads alpha or beta, as the real and imaginary parts of a float64."""
    if on_device is None:
        return argument(name, f64), argument(f"{name}_imag", f64)
    parts = 1 + (on_device in dtypes.COMPLEX)
    type = PART_TYPES[on_device].unsigned
    held = widen(pointer_argument(name, type).load(parts, align=type.size), on_device, f64)
    return held[0], held[1] if parts == 2 else constant(0, f64)


def is_zero(number: Complex, kind: ProblemKind) -> Value:
    return (number[0] == 0) & (number[1] == 0) if kind.is_complex else number[0] == 0


def finishing_type(kind: ProblemKind) -> Type:
    if kind.output.d.dtype == dtypes.int32:
        return u32
    types = (kind.acc_dtype, kind.output.d.dtype, (kind.output.c or kind.output.d).dtype)
    return f64 if any(dtype in (*dtypes.DOUBLES, dtypes.int32) for dtype in types) else f32


@dataclass(frozen=True, eq=False)
class GroupRows:
    """The rows of one group. Those that no group has are zeros."""

    first: Value
    are_spare: Value


class Epilogue:
    """Turns accumulators into D. It applies `shift` and the tensor scales along with alpha."""

    def __init__(
        self,
        kind: ProblemKind,
        shape: Extents,
        batch: Sequence[Value],
        tensor_scales: Sequence[Value] = (),
        shift: Any = 0,
        group: GroupRows | None = None,
    ) -> None:
        self.kind, self.shape, self.group = kind, shape, group
        self.type = finishing_type(kind)
        held = (shape[0], shape[1] >> (kind.is_complex and not kind.split))
        self.d = DenseMatrix.declare("d", kind.output.d, held, batch)
        self.c = kind.output.c and DenseMatrix.declare("c", kind.output.c, held, batch)
        is_plain = kind.split and not kind.output.is_atomic
        self.alpha = (constant(1, f64),) * 2 if is_plain else scalar("alpha", kind.output.alpha)
        factor = self.alpha[0] * power_of_two(as_value(shift), f64)
        for tensor_scale in () if is_plain else tensor_scales:
            factor *= tensor_scale.to(f64)
        self.factors = self._as_factors(where(self.alpha[0] == 0, 0.0, factor))
        self.beta = scalar("beta", kind.output.beta) if kind.output.c else None

    @property
    def axis(self) -> int:
        """The best axis for `store`. Any product may be stored along its columns."""
        return COLUMNS if self.kind.is_complex or self.group else self.kind.output.d.axis

    def permute(self, axis: int, permutation: Pointer) -> None:
        """Says that the accumulators' rows or columns are in a permuted operand's stored order."""
        self.d = self.d.permuted(axis, permutation)
        self.c = self.c and self.c.permuted(axis, permutation)

    def store(self, row: Index, column: Index, acc: Value, axis: int) -> None:
        if self.kind.is_complex and not self.kind.split:
            column, axis = column >> 1, COLUMNS
            bits = self._complex(row, column, acc)
        else:
            bits = self.finished(acc, self.addend(row, column, len(acc), axis))
        if self.kind.output.is_atomic:
            self.d.add(row, column, bits.view(self.type), axis)
        elif self.group is None:
            self.d.store(row, column, bits, axis)
        else:
            with when(row >= self.group.first):
                self.d.store(row, column, where(self.group.are_spare, 0, bits), axis)

    def addend(self, row: Index, column: Index, count: int, axis: int) -> Value | None:
        if self.c is None:
            return None
        return widen(self.c.load(row, column, count, axis), self.c.kind.dtype, self.type)

    def finished(self, acc: Value, addend: Value | None) -> Value:
        """Gives the bits of D, from an accumulator and the same elements of C."""
        # A float64 accumulator may be outside float32's range until it is scaled.
        type = f64 if acc.type.element == f64 else self.type
        *first, last = self.factors if type == self.type else [self._whole_factor]
        x = acc.to(type)
        for factor in first:
            x *= factor
        if addend is None or self.beta is None:
            x *= last
        else:
            term = self._as_type(self.beta[0], type) * addend.to(type)
            x = fma(
                x,
                last,
                term if self.kind.output.beta is None else where(self.beta[0] == 0, 0, term),
            )
        if type == u32:
            x = x.view(i32)
        if self.kind.output.epilogue is not None:
            x = evaluate(self.kind.output.epilogue, x.to(f32) if self.type == f32 else x)
        return narrow(x, self.kind.output.d.dtype)

    def _as_factors(self, factor: Value) -> list[Value]:
        self._whole_factor = factor
        if self.type != f32:
            return [self._as_type(factor, self.type)]
        # Two float32s, since tensor scales that each fit one may not fit it together.
        exponent = exponent_of(abs(factor))
        excess = clamp(exponent - clamp(exponent, -100, 100), -126, 127)
        return [(factor * power_of_two(-excess, f64)).to(f32), power_of_two(excess, f32)]

    def _as_type(self, number: Value, type: Type) -> Value:
        return number.to(i64).to(u32) if type == u32 else number.to(type)

    def _complex(self, row: Index, column: Index, acc: Value) -> Value:
        x = _times(self.alpha, convert(acc, self.type))
        c = self.addend(row, column, len(acc) // 2, COLUMNS)
        if c is not None and self.beta is not None:
            if len(c) < len(x):
                c = shuffle(
                    c, constant(0, c.type), [i // 2 + i % 2 * len(c) for i in range(len(x))]
                )
            x += where(is_zero(self.beta, self.kind), 0.0, _times(self.beta, c))
        return narrow(x, self.kind.output.d.dtype)


def _times(number: Complex, pairs: Value) -> Value:
    real, imaginary = (part.to(pairs.type.element) for part in number)
    turned = pairs[[i ^ 1 for i in range(len(pairs))]]
    turned *= constant([-1, 1] * (len(pairs) // 2), pairs.type)
    return where(imaginary == 0, pairs * real, fma(turned, imaginary, pairs * real))
