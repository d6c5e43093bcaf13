"""Every kernel's epilogue: alpha, beta, C and the user's function, then one rounding to D."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from anygemm.common.activations import evaluate
from anygemm.common.dense import DenseMatrix, Extents
from anygemm.common.numbers import PART_TYPES, convert, narrow, widen
from anygemm.common.packed import PackedMatrix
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


class Terms(NamedTuple):
    """What finishes a vector of one accumulator: `accumulator * factor + beta * addend`."""

    factor: Value
    """It is a float64."""
    parts: list[Value]
    """The same factor, as a product of numbers of the finishing type."""
    addend: Value | None


class Epilogue:
    """Turns accumulators into D. It applies `shift` and the tensor scales along with alpha.

    Methods take a list of accumulators: one, or for a gated product the gate's and then up's.
    """

    def __init__(
        self,
        kind: ProblemKind,
        shape: Extents,
        batch: Sequence[Value],
        tensor_scales: Sequence[Sequence[tuple[int, PackedMatrix]]],
        shift: Any = 0,
        group: GroupRows | None = None,
    ) -> None:
        """`tensor_scales` has each accumulator's operands that have them, with their axes of D."""
        self.kind, self.shape, self.group, self.halves = kind, shape, group, len(tensor_scales)
        self.type = finishing_type(kind)
        held, c = (shape[0], shape[1] >> (kind.is_complex and not kind.split)), kind.output.c
        self.d = DenseMatrix.declare("d", kind.output.d, held, batch)
        self.c = [DenseMatrix.declare(x, c, held, batch) for x in ("c", "up_c")[: self.halves] if c]
        is_plain = kind.split and not kind.output.is_atomic
        self.alpha = (constant(1, f64),) * 2 if is_plain else scalar("alpha", kind.output.alpha)
        factor = self.alpha[0] * power_of_two(as_value(shift), f64)
        self._by_line, self._terms = [], []
        for scaled in [()] * self.halves if is_plain else tensor_scales:
            self._by_line.append([(axis, x) for axis, x in scaled if x.format.scales_rows])
            whole = (x.tensor_scales(0) for _, x in scaled if not x.format.scales_rows)
            self._terms.append(self._with_factor(math.prod(whole, start=factor)))
        self.beta = scalar("beta", kind.output.beta) if kind.output.c else None

    @property
    def axis(self) -> int:
        """The best axis for `store`. Any product may be stored along its columns."""
        by_rows = self.kind.is_complex or self.group or self.halves > 1
        return COLUMNS if by_rows else self.kind.output.d.axis

    def permute(self, axis: int, permutation: Pointer) -> None:
        """Says that the accumulators' rows or columns are in a permuted operand's stored order."""
        self.d = self.d.permuted(axis, permutation)
        self.c = [c.permuted(axis, permutation) for c in self.c]

    def store(self, row: Index, column: Index, acc: Sequence[Value], axis: int) -> None:
        if self.kind.is_complex and not self.kind.split:
            column, axis = column >> 1, COLUMNS
            bits = self._complex(row, column, acc[0])
        else:
            bits = self.finished(acc, self.terms(row, column, len(acc[0]), axis))
        self.store_finished(row, column, bits, axis)

    def store_finished(self, row: Index, column: Index, bits: Value, axis: int) -> None:
        if self.kind.output.is_atomic:
            self.d.add(row, column, bits.view(self.type), axis)
        elif self.group is None:
            self.d.store(row, column, bits, axis)
        else:
            with when(row >= self.group.first):
                self.d.store(row, column, where(self.group.are_spare, 0, bits), axis)

    def terms(self, row: Index, column: Index, count: int, axis: int) -> list[Terms]:
        """Loads each accumulator's elements of C, and any tensor scales that its lines have."""
        found = []
        for half, (terms, by_line) in enumerate(zip(self._terms, self._by_line, strict=True)):
            if by_line:
                scales = (
                    x.tensor_scales((row, column)[of], count if of == axis else 1)
                    for of, x in by_line
                )
                terms = self._with_factor(math.prod(scales, start=terms.factor))
            if self.c:
                c = self.c[half]
                terms = terms._replace(
                    addend=widen(c.load(row, column, count, axis), c.kind.dtype, self.type)
                )
            found.append(terms)
        return found

    def finished(self, acc: Sequence[Value], terms: Sequence[Terms]) -> Value:
        """Gives the bits of D."""
        halves = [self._scaled(*pair) for pair in zip(acc, terms, strict=True)]
        if self.kind.output.epilogue is None:
            return narrow(halves[0], self.kind.output.d.dtype)
        halves = [x.to(f32) if self.type == f32 else x for x in halves]
        return narrow(evaluate(self.kind.output.epilogue, *halves), self.kind.output.d.dtype)

    def _scaled(self, acc: Value, terms: Terms) -> Value:
        # A float64 accumulator may be outside float32's range until it is scaled.
        type = f64 if acc.type.element == f64 else self.type
        *first, last = terms.parts if type == self.type else [terms.factor]
        x = math.prod(first, start=acc.to(type))
        if terms.addend is None or self.beta is None:
            x *= last
        else:
            term = self._as_type(self.beta[0], type) * terms.addend.to(type)
            x = fma(
                x,
                last,
                term if self.kind.output.beta is None else where(self.beta[0] == 0, 0, term),
            )
        return x.view(i32) if type == u32 else x

    def _with_factor(self, factor: Value) -> Terms:
        factor = where(self.alpha[0] == 0, 0.0, factor)
        return Terms(factor, self._as_factors(factor), None)

    def _as_factors(self, factor: Value) -> list[Value]:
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
        c = self.terms(row, column, len(acc) // 2, COLUMNS)[0].addend
        if self.beta is not None and c is not None:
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
