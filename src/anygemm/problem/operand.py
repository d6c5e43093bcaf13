"""Plain records of a kernel's matrices. They hold no addresses, so plans can be kept."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple, Self

from anygemm.arrays import VECTOR_BYTES, Library, Shape, Spec, packed_strides
from anygemm.formats.dtypes import DType
from anygemm.problem.layout import HEADER_BYTES, PANEL, Exponents, Geometry, Layout


class Slot(Enum):
    """The addresses and numbers that each call supplies afresh, in their order."""

    A, B, C, D, SIZES, ALPHA, ALPHA_IMAG, BETA, BETA_IMAG, WORKSPACE = range(10)


Arguments = dict[str, Any]


class DenseKind(NamedTuple):
    """What a kernel is compiled for."""

    dtype: DType
    axis: int
    """The one with the shorter steps."""
    contiguous: bool
    aligned: bool
    """Along that axis, it is made of whole, aligned 16-byte vectors."""


class PackedKind(NamedTuple):
    layout: Layout
    transposed: bool


Kind = DenseKind | PackedKind


@dataclass(frozen=True)
class _Matrices:
    slot: Slot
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
        """A batch axis that is broadcast has one matrix."""
        steps = self.strides[:-2]
        return self.with_batch(
            [n if step else 1 for n, step in zip(self.batch, steps, strict=True)], steps
        )

    def with_axis(self, axis: int) -> Self:
        """A new axis of extent 1, at a negative position in the result."""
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
        return {name: self.slot, f"{name}_offset": self.offset, **strides}


@dataclass(frozen=True)
class Dense(_Matrices):
    dtype: DType
    aligned: bool
    """Its slot's address is, and the device cares."""

    @classmethod
    def of(cls, spec: Spec, slot: Slot) -> Dense:
        aligned = spec.aligned and spec.device != "cpu"
        return cls(slot, spec.shape, spec.strides, 0, spec.dtype, aligned).broadcast(spec.shape)

    @classmethod
    def in_workspace(
        cls, shape: Shape, dtype: DType, offset: int = 0, by_rows: bool = True
    ) -> Dense:
        if not by_rows:
            return cls.in_workspace(_swapped(shape), dtype, offset).mT
        strides = packed_strides(shape, dtype.itemsize)
        return cls(Slot.WORKSPACE, shape, strides, offset, dtype, aligned=True)

    def rows(self, start: int, stop: int) -> Dense:
        shape = (*self.batch, min(stop, self.shape[-2]) - start, self.shape[-1])
        return replace(self, shape=shape, offset=self.offset + start * self.strides[-2])

    @property
    def kind(self) -> DenseKind:
        down, across = (abs(stride) or float("inf") for stride in self.strides[-2:])
        size, is_column = self.dtype.itemsize, self.shape[-1] == 1
        axis = 0 if down < across and not (is_column and self.strides[-2] != size) else 1
        contiguous = self.strides[axis - 2] == size or (is_column and axis == 1)
        line = self.shape[axis - 2] * size
        starts = (line, self.offset, *self.strides[:-2], self.strides[-1 - axis])
        aligned = self.aligned and contiguous and not any(n % VECTOR_BYTES for n in starts)
        return DenseKind(self.dtype, axis, contiguous, aligned)

    def arguments(self, name: str) -> Arguments:
        strides = {f"{name}_stride{axis}": self.strides[axis - 2] for axis in (0, 1)}
        return super().arguments(name) | strides


@dataclass(frozen=True)
class Packed(_Matrices):
    """Its slot's address is the header's. Only its batch strides mean anything."""

    layout: Layout
    transposed: bool = False
    """The rows that are stored are its columns."""
    exponents: Exponents | None = None
    """If the host knows them."""
    cut_from: Geometry | None = None
    """If it is only some rows of a matrix: where that one's parts lie, from these rows."""

    @classmethod
    def new(cls, layout: Layout, shape: Shape, slot: Slot) -> Packed:
        strides = packed_strides(shape[:-2], layout.geometry(*shape[-2:]).matrix)
        return cls(slot, shape, (*strides, 0, 0), HEADER_BYTES, layout)

    @property
    def mT(self) -> Self:
        return replace(super().mT, transposed=not self.transposed)

    @property
    def stored(self) -> Self:
        return self.mT if self.transposed else self

    @property
    def geometry(self) -> Geometry:
        return self.cut_from or self.layout.geometry(*self.stored.shape[-2:])

    def rows(self, start: int, stop: int) -> Packed:
        """Stored ones, from where a panel of scales starts."""
        whole, skipped = self.geometry, start // PANEL * self.geometry.panel
        scale_panels = start // self.layout.format.block_rows // PANEL
        scales_at = whole.scales_at + scale_panels * whole.scale_panel - skipped
        parts = whole._replace(scales_at=scales_at, tensor_scale_at=whole.tensor_scale_at - skipped)
        shape = (*self.batch, min(stop, self.shape[-2]) - start, self.shape[-1])
        return replace(self, shape=shape, offset=self.offset + skipped, cut_from=parts)

    @property
    def nbytes(self) -> int:
        return HEADER_BYTES + math.prod(self.batch) * self.geometry.matrix

    @property
    def kind(self) -> PackedKind:
        return PackedKind(self.layout, self.transposed)

    def arguments(self, name: str) -> Arguments:
        sizes = {f"{name}_{field}": size for field, size in self.geometry._asdict().items()}
        return super().arguments(name) | sizes


Operand = Dense | Packed


@dataclass(frozen=True, eq=False)
class PackedSpec:
    """As `Spec`, for a quantized tensor. One that has a single axis is stored as a row."""

    matrices: Packed
    is_vector: bool
    device: str
    library: Library
    needs_gradient = False

    @property
    def shape(self) -> Shape:
        return self.matrices.shape[self.is_vector :]


packed_spec_of = lru_cache(maxsize=8192)(PackedSpec)


def merged_batches(operands: Sequence[Any]) -> list[Any]:
    """Operands that share a batch shape, with as few batch axes as their strides allow."""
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
