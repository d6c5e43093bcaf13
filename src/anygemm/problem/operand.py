"""Plain records of a kernel's matrices. They hold no addresses, so plans can be kept."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, Self

from anygemm.arrays import VECTOR_BYTES, Library, Shape, Spec, packed_strides
from anygemm.formats import MAX_EXTENT, dtypes
from anygemm.formats.dtypes import DType
from anygemm.problem.dynamic import is_multiple
from anygemm.problem.layout import HEADER_BYTES, PANEL, Exponents, Geometry, Layout


class Given(NamedTuple):
    """A kernel argument that each call supplies under this name, such as an operand's address."""

    name: str


Arguments = dict[str, Any]


class DenseKind(NamedTuple):
    """What a kernel is compiled for: all that it may assume of a dense operand."""

    dtype: DType
    axis: int
    """The axis with the shorter stride."""
    contiguous: bool
    aligned: bool
    """Along that axis, it is made of whole, aligned 16-byte vectors."""


class PackedKind(NamedTuple):
    layout: Layout
    transposed: bool

    @property
    def permutes_k(self) -> bool:
        return self.layout.format.permuted and not self.transposed


Kind = DenseKind | PackedKind


@dataclass(frozen=True)
class _Matrices:
    base: str
    """The name under which a call gives the address that `offset` counts from."""
    shape: Shape
    """[..., rows, columns]"""
    strides: Shape
    offset: int

    @property
    def batch(self) -> Shape:
        return self.shape[:-2]

    @property
    def mT(self) -> Self:
        return replace(self, shape=_swapped(self.shape), strides=_swapped(self.strides))

    def with_batch(self, batch: Sequence[int], strides: Sequence[int]) -> Self:
        return replace(
            self, shape=(*batch, *self.shape[-2:]), strides=(*strides, *self.strides[-2:])
        )

    @property
    def without_repeats(self) -> Self:
        """The same matrices, with each broadcast batch axis cut to one."""
        steps = self.strides[:-2]
        return self.with_batch(
            [n if step else 1 for n, step in zip(self.batch, steps, strict=True)], steps
        )

    def with_axis(self, axis: int) -> Self:
        """Adds an axis of extent 1, at a negative position in the result."""
        at = len(self.shape) + 1 + axis
        shape, strides = self.shape, self.strides
        return replace(
            self, shape=(*shape[:at], 1, *shape[at:]), strides=(*strides[:at], 0, *strides[at:])
        )

    def broadcast(self, shape: Shape) -> Self:
        new = len(shape) - len(self.shape)
        kept = (0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(0,) * new + tuple(kept))

    def arguments(self, name: str) -> Arguments:
        strides = {f"{name}_batch_stride{i}": s for i, s in enumerate(self.strides[:-2])}
        return {name: Given(self.base), f"{name}_offset": self.offset, **strides}


@dataclass(frozen=True)
class Dense(_Matrices):
    dtype: DType
    aligned: bool
    """Whether its base address is aligned for 16-byte vectors. On the CPU that is never asked."""

    @classmethod
    def of(cls, spec: Spec, base: str) -> Dense:
        aligned = spec.aligned and spec.device != "cpu"
        return cls(base, spec.shape, spec.strides, 0, spec.dtype, aligned).broadcast(spec.shape)

    @classmethod
    def in_workspace(
        cls, shape: Shape, dtype: DType, offset: int = 0, by_rows: bool = True
    ) -> Dense:
        if not by_rows:
            return cls.in_workspace(_swapped(shape), dtype, offset).mT
        strides = packed_strides(shape, dtype.itemsize)
        return cls("workspace", shape, strides, offset, dtype, aligned=True)

    def rows(self, start: int, stop: int) -> Dense:
        shape = (*self.batch, min(stop, self.shape[-2]) - start, self.shape[-1])
        return replace(self, shape=shape, offset=self.offset + start * self.strides[-2])

    def columns(self, start: int, stop: int) -> Dense:
        return self.mT.rows(start, stop).mT

    @property
    def kind(self) -> DenseKind:
        down, across = (abs(stride) or float("inf") for stride in self.strides[-2:])
        size, is_column = self.dtype.itemsize, self.shape[-1] == 1
        axis = 0 if down < across and not (is_column and self.strides[-2] != size) else 1
        contiguous = self.strides[axis - 2] == size or (is_column and axis == 1)
        line = self.shape[axis - 2] * size
        starts = (line, self.offset, *self.strides[:-2], self.strides[-1 - axis])
        aligned = self.aligned and contiguous and all(is_multiple(n, VECTOR_BYTES) for n in starts)
        return DenseKind(self.dtype, axis, contiguous, aligned)

    def arguments(self, name: str) -> Arguments:
        strides = {f"{name}_stride{axis}": self.strides[axis - 2] for axis in (0, 1)}
        return super().arguments(name) | strides


@dataclass(frozen=True)
class Packed(_Matrices):
    """Quantized matrices. The base address is their header's, and only batch strides count."""

    layout: Layout
    transposed: bool = False
    """The rows that are stored are its columns."""
    exponents: Exponents | None = None
    """The range of its scales, if the host can read the header."""
    cut_from: Geometry | None = None
    """Where the planes lie, if these are only some rows of a larger matrix."""
    row_origin: int = 0
    """A plane whose blocks span rows may then start this many rows early, as its panel does."""

    @classmethod
    def new(cls, layout: Layout, shape: Shape, base: str) -> Packed:
        strides = shape[:-2] and packed_strides(shape[:-2], layout.geometry(*shape[-2:]).matrix)
        return cls(base, shape, (*strides, 0, 0), HEADER_BYTES, layout)

    @property
    def mT(self) -> Self:
        return replace(super().mT, transposed=not self.transposed)

    @property
    def stored(self) -> Self:
        return self.mT if self.transposed else self

    @property
    def geometry(self) -> Geometry:
        return self.cut_from or self.layout.geometry(*self.stored.shape[-2:])

    @property
    def row_multiple(self) -> int:
        """A panel of codes, and a block, begins at each multiple of this many stored rows."""
        return math.lcm(PANEL, self.layout.format.block_rows % MAX_EXTENT or 1)

    def rows(self, start: int, stop: int) -> Packed:
        """Takes some stored rows, from a `row_multiple` on."""
        whole = self.geometry
        heights = [(x.plane.block or (1, 1))[0] for x in whole.regions]
        panels = [(start + self.row_origin * (n > 1)) // (n * PANEL) for n in heights]
        skips = [n * x.panel for n, x in zip(panels, whole.regions, strict=True)]
        origin = (start + self.row_origin) % (self.layout.format.block_rows * PANEL)
        moved = zip(whole.regions, skips, strict=True)
        regions = tuple(x._replace(start=x.start + skip - skips[0]) for x, skip in moved)
        parts = Geometry(regions, whole.matrix)
        shape = (*self.batch, min(stop, self.shape[-2]) - start, self.shape[-1])
        return replace(
            self, shape=shape, offset=self.offset + skips[0], cut_from=parts, row_origin=origin
        )

    @property
    def nbytes(self) -> int:
        return HEADER_BYTES + math.prod(self.batch) * self.geometry.matrix

    @property
    def kind(self) -> PackedKind:
        return PackedKind(self.layout, self.transposed)

    def arguments(self, name: str) -> Arguments:
        found = super().arguments(name) | {f"{name}_row_origin": self.row_origin}
        for plane, start, panel in self.geometry.regions:
            found |= {f"{name}_{plane.name}_start": start, f"{name}_{plane.name}_panel": panel}
        return found


Operand = Dense | Packed


@lru_cache(maxsize=8192)
def packed_spec(matrices: Packed, ndim: int, device: str, library: Library) -> Spec:
    """Gives a quantized tensor's spec. One that has a single axis is stored as a row."""
    return Spec(dtypes.uint8, matrices.shape[-ndim:], (), device, library, packed=matrices)


RowsKey = tuple[Any, ...]
"""The fields of a matrix's spec, but for the number of its rows."""


def as_rows(spec: Spec) -> RowsKey | None:
    """Sees every axis but the last as one run of evenly spaced rows, if they are that."""
    shape, strides, packed = spec.shape, spec.strides, spec.packed
    if packed:
        if len(shape) > 2 or packed.transposed:
            return None
        packed = Packed(
            packed.base, (0, 0), (0, 0), packed.offset, packed.layout, False, packed.exponents
        )
    else:
        step = reach = 0
        for extent, stride in zip(shape[-2::-1], strides[-2::-1], strict=True):
            if extent > 1:
                if stride <= 0 or (step and stride != reach):
                    return None
                step, reach = step or stride, stride * extent
        if step < abs(strides[-1]) * shape[-1]:
            return None
        strides = step, strides[-1]
    flags = spec.aligned, spec.needs_gradient
    return spec.dtype, shape[-1], strides, spec.device, spec.library, *flags, packed


def with_rows(rows: RowsKey, m: int) -> Spec:
    """The inverse of `as_rows`, for any number of rows."""
    dtype, columns, *others, packed = rows
    fields: tuple[Any, ...] = *others, packed and replace(packed, shape=(m, columns))
    return Spec(dtype, (m, columns), *fields)


def merged_batches(operands: Sequence[Any]) -> list[Any]:
    """Gives operands of one batch shape again, with as few batch axes as their strides allow."""
    axes: list[tuple[int, list[int]]] = []
    for axis, extent in enumerate(operands[0].batch):
        strides = [operand.strides[axis] for operand in operands]
        if axes and axes[-1][1] == [stride * extent for stride in strides]:
            axes[-1] = (axes[-1][0] * extent, strides)
        elif extent != 1:
            axes.append((extent, strides))
    batch = [extent for extent, _ in axes]
    return [
        operand.with_batch(batch, [strides[i] for _, strides in axes])
        for i, operand in enumerate(operands)
    ]


def batch_arguments(batch: Shape) -> Arguments:
    return {f"batch{i}": extent for i, extent in enumerate(batch)}


def _swapped(pair_last: Shape) -> Shape:
    return (*pair_last[:-2], pair_last[-1], pair_last[-2])
