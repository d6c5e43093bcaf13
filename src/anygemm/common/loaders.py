"""Operand loaders, which show A or B as rows of real numbers along K, whatever is in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anygemm.common.blocks import BlockEntries
from anygemm.common.dense import DenseMatrix, Extents
from anygemm.common.numbers import convert_exact, widen
from anygemm.common.packed import PackedMatrix
from anygemm.common.scaling import Dequant, ScaleMode, unshifted
from anygemm.formats.format import Plane
from anygemm.lang.layouts import COLUMNS, ROWS
from anygemm.lang.types import Type, f64, u32
from anygemm.lang.values import Index, Value, as_value, constant, minimum, shuffle, where
from anygemm.problem.layout import PANEL
from anygemm.problem.operand import DenseKind, Kind


@dataclass(frozen=True, eq=False)
class DenseLoader:
    matrix: DenseMatrix
    shape: Extents

    @property
    def axis(self) -> int:
        return self.matrix.kind.axis

    def fetch(self, row: Index, k: Index, count: int, axis: int, inside: bool = False) -> Value:
        """Loads raw bits. `values` converts them later, so that nothing waits for the load."""
        return (self.matrix.read if inside else self.matrix.load)(row, k, count, axis)

    def values(self, bits: Value, row: Index, k: Index, axis: int, type: Type) -> Value:
        return widen(bits, self.matrix.kind.dtype, type)

    def load(
        self, row: Index, k: Index, count: int, axis: int, type: Type, inside: bool = False
    ) -> Value:
        return self.values(self.fetch(row, k, count, axis, inside), row, k, axis, type)


@dataclass(frozen=True, eq=False)
class ComplexLoader(DenseLoader):
    """x + iy is the row [x, y] in A, and the rows [x, -y] and [y, x] in B.

    So the real product holds the real and imaginary parts in neighbouring columns.
    """

    is_b: bool

    def fetch(self, row: Index, k: Index, count: int, axis: int, inside: bool = False) -> Value:
        halved = self.is_b or axis == COLUMNS
        return super().fetch(row >> self.is_b, k >> 1, count >> halved, axis, inside)

    def values(self, bits: Value, row: Index, k: Index, axis: int, type: Type) -> Value:
        parts = super().values(bits, row, k, axis, type)
        if self.matrix.parts == 2:
            x, y = parts[::2], parts[1::2]
        else:
            x, y = parts, constant(0, parts.type)
        odd = as_value(k if axis == ROWS else row) & 1 == 1
        if not self.is_b:
            return where(odd, y, x) if axis == ROWS else _interleaved(x, y)
        if axis == ROWS:
            return _interleaved(where(odd, -y, x), where(odd, x, y))
        return _interleaved(where(odd, y, x), where(odd, x, -y))


@dataclass(frozen=True, eq=False)
class PackedLoader:
    matrix: PackedMatrix
    shape: Extents
    transposed: bool
    dequant: Dequant | None
    """It is None in the float64 fallback, which takes any scales at all."""
    shift: Any
    clears_padding: bool = False
    """Padding is code 0, which a zero point or offset gives a value. One operand's must be zero."""

    @property
    def axis(self) -> int:
        return ROWS if self.transposed else COLUMNS

    @property
    def scale_mode(self) -> ScaleMode:
        return self.dequant.mode if self.dequant else ScaleMode.FLOAT64

    @property
    def promotes(self) -> bool:
        return self.scale_mode is ScaleMode.ACCUMULATOR

    def stored(self, row: Any, k: Any) -> tuple[Any, Any]:
        """Swaps a pair between the product's axes and the stored ones, either way."""
        return (k, row) if self.transposed else (row, k)

    def values(self, words: Value, scales: Value) -> Value:
        """Dequantizes a fragment."""
        matrix, format = self.matrix, self.matrix.format
        if self.dequant is None:
            return matrix.exact_values(words, scales, f64)
        entries = matrix.slot_entries(scales, in_range=True)
        values = entries.elements(matrix.codes(words))
        if self.dequant.folds and format.offset:
            values = entries.scaled(values)
        elif self.dequant.folds:
            values *= matrix.per_slot(
                unshifted(BlockEntries.of(format, scales).scales(), self.shift)
            )
        return convert_exact(values, self.dequant.type)

    def with_scales_along_k(self, values: Value, row: Index, rows: int = 1) -> Value:
        """Applies the stored rows' own tensor scales if no epilogue can. Only the fallback does."""
        applies = self.transposed and self.matrix.format.scales_rows
        return values * self.matrix.tensor_scales(row, rows) if applies else values

    def without_padding(self, values: Value, k: Value) -> Value:
        """Gives zeros for the values whose k lies past the end, if this loader has to."""
        return where(k < self.shape[1], values, 0) if self.clears_padding else values

    def block(self, row: Index, k: Index) -> BlockEntries:
        """Gives the entries of an element's block, which must be in range."""
        return self.matrix.block_of(*self.stored(row, k))

    def block_in_panel(self, panel_row: Index, row: Value, k: Index) -> BlockEntries:
        """Does as `block` where each row has its own, working out only the panel's address."""
        matrix = self.matrix
        first = minimum(panel_row, matrix.shape[0] - 1) // PANEL * PANEL

        def load(plane: Plane) -> Value:
            assert plane.block is not None
            panel = matrix.entry_pointer(
                plane, first, minimum(k, self.shape[1] - 1) // plane.block[1]
            )
            return panel[matrix.layout.entry_index(plane, row, 0)].to(u32)

        return BlockEntries(matrix.format, load)


Loader = DenseLoader | PackedLoader


def declare_loader(
    name: str,
    kind: Kind,
    shape: Extents,
    batch: Sequence[Value],
    *,
    is_complex: bool = False,
    dequant: Dequant | None = None,
    shift: Any = 0,
    clears_padding: bool = False,
) -> Loader:
    if not isinstance(kind, DenseKind):
        stored = (shape[1], shape[0]) if kind.transposed else shape
        packed = PackedMatrix.declare(name, kind.layout, stored, batch)
        return PackedLoader(packed, shape, kind.transposed, dequant, shift, clears_padding)
    if not is_complex:
        return DenseLoader(DenseMatrix.declare(name, kind, shape, batch), shape)
    is_b = name == "b"
    matrix = DenseMatrix.declare(name, kind, (shape[0] >> is_b, shape[1] >> 1), batch)
    return ComplexLoader(matrix, shape, is_b)


def _interleaved(even: Value, odd: Value) -> Value:
    return shuffle(even, odd, [i // 2 + i % 2 * len(even) for i in range(2 * len(even))])
