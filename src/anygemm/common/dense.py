"""A dense matrix inside a kernel: vectors from it and to it, at any strides and at its edges."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from anygemm.common.numbers import PART_TYPES
from anygemm.formats import dtypes
from anygemm.lang.control import Variable, loop, otherwise, when
from anygemm.lang.layouts import ROWS
from anygemm.lang.memory import Pointer, argument, pointer_argument
from anygemm.lang.trace import current
from anygemm.lang.types import i32, i64
from anygemm.lang.values import Index, Value, as_value, constant, iota, vector, where
from anygemm.problem.operand import DenseKind

Extents = tuple[Value, Value]


def batch_digits(index: Value, rank: int) -> list[Value]:
    """Splits an index into a position along each batch axis. The last varies fastest."""
    digits: list[Value] = []
    for axis in range(rank - 1, 0, -1):
        extent = argument(f"batch{axis}", i32)
        digits.insert(0, (index % extent).to(i32))
        index //= extent
    return [index.to(i32), *digits][:rank]


def matrix_start(name: str, batch: Sequence[Value]) -> Pointer:
    offset = argument(f"{name}_offset", i64)
    for axis, digit in enumerate(batch):
        offset += digit * argument(f"{name}_batch_stride{axis}", i64)
    return pointer_argument(name).advance(offset)


@dataclass(frozen=True, eq=False)
class DenseMatrix:
    """Elements come and go as their bits; a complex one is two. Vectors lie along `axis`.

    If the kind is aligned, a vector along its axis must start at a multiple of its length.
    """

    kind: DenseKind
    start: Pointer
    shape: Extents
    strides: Extents
    permutations: dict[int, Pointer] = field(default_factory=dict)
    """Along these axes, index i stands for the one that entry i of the array has."""

    @classmethod
    def declare(
        cls, name: str, kind: DenseKind, shape: Extents, batch: Sequence[Value]
    ) -> DenseMatrix:
        strides = [argument(f"{name}_stride{axis}", i64) for axis in (0, 1)]
        if kind.contiguous:
            strides[kind.axis] = constant(kind.dtype.itemsize, i64)
        start = matrix_start(name, batch).cast(PART_TYPES[kind.dtype].unsigned)
        return cls(kind, start, shape, (strides[0], strides[1]))

    @property
    def parts(self) -> int:
        return 1 + (self.kind.dtype in dtypes.COMPLEX)

    def at(self, row: Index, column: Index) -> Pointer:
        row, column = (
            self.permutations[axis][i] if axis in self.permutations else i
            for axis, i in enumerate((row, column))
        )
        return self.start.advance(row * self.strides[0] + column * self.strides[1])

    def permuted(self, axis: int, permutation: Pointer) -> DenseMatrix:
        """Gives a matrix that gathers what it loads and scatters what it stores."""
        kind = (
            self.kind._replace(contiguous=False, aligned=False)
            if axis == self.kind.axis
            else self.kind
        )
        return replace(self, kind=kind, permutations=self.permutations | {axis: permutation})

    def gathered(self, rows: str) -> DenseMatrix:
        """Gives the matrix of those rows that the int32 array of this name lists."""
        return self.permuted(ROWS, matrix_start(rows, []).cast(i32))

    def rebased(
        self, rebase: Callable[[Pointer], Pointer], row: Index, column: Index
    ) -> DenseMatrix:
        """Gives a matrix that reaches elements near this one through another kind of pointer."""
        offset = row * self.strides[0] + column * self.strides[1]
        return replace(self, start=rebase(self.at(row, column)).advance(-offset))

    def read(self, row: Index, column: Index, count: int, axis: int) -> Value:
        """Loads a vector that the caller knows to be inside the matrix."""
        first = self.at(row, column)
        if self._is_contiguous(axis):
            return first.load(count * self.parts, align=self._alignment(count))
        each = self._elements(row, column, count, axis)
        return vector([p.load(self.parts, align=self._alignment(1)) for p in each])

    def write(self, row: Index, column: Index, bits: Value, axis: int) -> None:
        first = self.at(row, column)
        if self._is_contiguous(axis):
            first.store(bits, align=self._alignment(len(bits) // self.parts))
            return
        places = self._elements(row, column, len(bits) // self.parts, axis)
        for place, element in zip(places, bits.split(self.parts), strict=True):
            place.store(element, align=self._alignment(1))

    def load(self, row: Index, column: Index, count: int, axis: int) -> Value:
        """Loads a vector, with zeros for what is outside the matrix."""
        result = Variable(0, self.start.type.x(count * self.parts))
        inside = self._count_inside(row, column, axis)
        with when(inside >= count):
            result.value = self.read(row, column, count, axis)
        if self._may_straddle(count, axis):
            with otherwise(), loop(0, inside) as i:
                element = self.read(*_along(row, column, i, axis), 1, axis)
                here = iota(count * self.parts) // self.parts == i
                result.value = where(here, vector([element] * count), result.value)
        return result.value

    def store(self, row: Index, column: Index, bits: Value, axis: int) -> None:
        """Stores a vector. What falls outside the matrix is dropped."""
        count = len(bits) // self.parts
        inside = self._count_inside(row, column, axis)
        with when(inside >= count):
            self.write(row, column, bits, axis)
        if self._may_straddle(count, axis):
            with otherwise():
                rest = Variable(bits)
                with loop(0, inside) as i:
                    self.write(*_along(row, column, i, axis), rest.value[: self.parts], axis)
                    rest.value = rest.value[[*range(self.parts, len(bits)), *range(self.parts)]]

    def add(self, row: Index, column: Index, values: Value, axis: int) -> None:
        """Adds a vector atomically. What falls outside the matrix is dropped."""
        inside = self._count_inside(row, column, axis)
        for i, value in enumerate(values):
            with when(inside > i):
                self.at(*_along(row, column, i, axis)).cast(value.type).atomic("add", value)

    def _elements(self, row: Index, column: Index, count: int, axis: int) -> list[Pointer]:
        if axis in self.permutations:
            return [self.at(*_along(row, column, i, axis)) for i in range(count)]
        first = self.at(row, column)
        return [first.advance(i * self.strides[axis]) for i in range(count)]

    def _count_inside(self, row: Index, column: Index, axis: int) -> Value:
        left = [extent - as_value(at) for extent, at in zip(self.shape, (row, column), strict=True)]
        return where(left[1 - axis] > 0, left[axis], 0)

    def _is_contiguous(self, axis: int) -> bool:
        return self.kind.contiguous and axis == self.kind.axis

    def _may_straddle(self, count: int, axis: int) -> bool:
        whole = self.kind.aligned and axis == self.kind.axis
        return count > 1 and not (whole and 16 % (count * self.kind.dtype.itemsize) == 0)

    def _alignment(self, count: int) -> int:
        if not current().target.is_gpu:
            return 1
        size = count * self.kind.dtype.itemsize
        return min(size & -size, 16) if self.kind.aligned else self.start.type.size


def _along(row: Index, column: Index, steps: Index, axis: int) -> tuple[Index, Index]:
    return (row + steps, column) if axis == ROWS else (row, column + steps)
