"""Launches that quantize, dequantize and rearrange, on any back end."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from anygemm.backends.base import Backend
from anygemm.common import convert, quantize_integers
from anygemm.common import quantize as quantizing
from anygemm.common.convert import ConversionKind
from anygemm.formats.blocks import granule
from anygemm.formats.format import Plane
from anygemm.lang import ceil_div
from anygemm.problem.layout import Layout
from anygemm.problem.operand import (
    Arguments,
    Dense,
    Given,
    Operand,
    Packed,
    batch_arguments,
    merged_batches,
)
from anygemm.runtime.plan import Launch, Plan

_HEADER_WORDS = 2


class Converter:
    """Makes launches from `x` to `y`, of which one is quantized, in its stored orientation.

    The kernels' grid is that of `plane`.
    """

    def __init__(self, backend: Backend, x: Operand, y: Operand, plane: str = "scales") -> None:
        packed = x if isinstance(x, Packed) else y
        assert isinstance(packed, Packed)
        if packed.transposed:
            x, y, packed = x.mT, y.mT, packed.mT
        x, y = merged_batches([x, y])
        dense = y if isinstance(x, Packed) else x
        assert isinstance(dense, Dense)
        self.backend = backend
        self.layout: Layout = packed.layout
        self.kind = ConversionKind(dense.kind, self.layout, len(x.batch))
        self.matrices = math.prod(x.batch)
        self.shape = packed.shape[-2], packed.shape[-1]
        self.grid = self.layout.format.plane(plane).shape(self.shape)
        self.padded_grid = self.layout.padded(self.layout.format.plane(plane), *self.shape)
        self.arguments = arguments_of(x, y, self.shape)
        for name, grid in (("grid", self.grid), ("padded_grid", self.padded_grid)):
            self.arguments |= {f"{name}_rows": grid[0], f"{name}_columns": grid[1]}

    def each(self, per_matrix: int, work: Callable[..., None], *settings: Any) -> Launch:
        count = self.matrices * per_matrix
        return self.backend.each(count, work, (self.kind, *settings), self.arguments)

    @property
    def tile_rows(self) -> int:
        return (
            math.prod(self.layout.padded(self.layout.format.planes[0], *self.shape))
            // self.layout.tile_k
        )

    def each_frag(self, work: Callable[..., None], *settings: Any) -> Launch:
        return self.each(self.tile_rows * self.layout.frags, work, *settings)


def quantize(backend: Backend, x: Dense, y: Packed, rule: str | None) -> Plan:
    if 0 in y.shape:
        return Plan("quantize", "", (clear(backend, y.base, y.nbytes // 4),))
    conversion, format = Converter(backend, x, y), y.layout.format
    words = int(bool(format.tensor_scale))
    conversion.arguments |= {"workspace": Given("workspace"), "workspace_words": words}
    if faster := backend.quantizer(
        conversion.kind, rule, conversion.matrices, conversion.arguments
    ):
        launches = faster
    elif quantizing.is_row_by_row(y.layout, rule):
        launches = [conversion.each(conversion.tile_rows, quantizing.encode_rows, rule, True)]
        if format.tensor_scale:
            launches.insert(0, conversion.each(conversion.tile_rows, quantizing.measure_rows, rule))
    else:
        words = 1 + math.prod(conversion.grid) * quantizing.words_per_block(format, rule)
        conversion.arguments["workspace_words"] = words
        launches = list(_in_passes(conversion, rule))

    clears = [clear(backend, y.base, _HEADER_WORDS)]
    if words:
        clears.append(clear(backend, "workspace", 2 * words * conversion.matrices))
    return Plan("quantize", "", (*clears, *launches), 8 * words * conversion.matrices)


def _in_passes(conversion: Converter, rule: str | None) -> Iterator[Launch]:
    format = conversion.layout.format
    kernels = quantize_integers if format.is_integer else quantizing
    granules = conversion.shape[0] * ceil_div(conversion.shape[1], granule(format))
    yield conversion.each(granules, kernels.measure_blocks, rule)
    if format.tensor_scale:
        yield conversion.each(math.prod(conversion.grid), quantizing.measure_matrices, rule)
    if rule == "mse":
        yield conversion.each(granules, kernels.measure_errors, rule)
    yield conversion.each(math.prod(conversion.padded_grid), kernels.choose_scales, rule)
    if format.is_integer:
        yield conversion.each(conversion.tile_rows, quantize_integers.encode_rows)
    else:
        yield conversion.each(conversion.tile_rows, quantizing.encode_rows, None, False)


def store_planes(backend: Backend, planes: dict[Plane, Dense], y: Packed) -> list[Launch]:
    """Packs a tensor. Its codes go last, since the header's range takes in their scales."""
    launches = [clear(backend, y.base, _HEADER_WORDS)]
    for plane, x in reversed(planes.items()):
        if not plane.is_tiled:
            launches.append(copy(backend, x, _untiled(y, plane)))
            continue
        conversion = Converter(backend, x, y, plane.name)
        if plane.name == "codes":
            launches.append(conversion.each_frag(convert.store_codes))
        else:
            launches.append(
                conversion.each(math.prod(conversion.padded_grid), convert.store_entries, plane)
            )
    return launches


def load_plane(backend: Backend, x: Packed, y: Dense, plane: Plane) -> Launch:
    if not plane.is_tiled:
        return copy(backend, _untiled(x, plane), y)
    conversion = Converter(backend, x, y, plane.name)
    if plane.name == "codes":
        return conversion.each_frag(convert.load_codes)
    return conversion.each(math.prod(conversion.grid), convert.load_entries, plane)


def dequantize(
    backend: Backend, x: Packed, y: Dense, block_scales: bool = True, tensor_scale: bool = True
) -> Launch:
    return Converter(backend, x, y).each_frag(convert.dequantize, block_scales, tensor_scale)


def take(backend: Backend, x: Packed, rows: Dense, y: Dense) -> Launch:
    """Dequantizes the stored rows that a batch of single integers names."""
    (rows,), layout, count = merged_batches([rows]), x.layout, y.shape[0]
    arguments = arguments_of(x, y, (x.shape[0], x.shape[1])) | batch_arguments(rows.batch)
    arguments |= rows.arguments("taken") | {"taken_count": count}
    settings = ConversionKind(y.kind, layout, 0), rows.dtype, len(rows.batch)
    frags = count * ceil_div(x.shape[1], layout.tile_k) * layout.frags
    return backend.each(frags, convert.take, settings, arguments)


def _untiled(x: Packed, plane: Plane) -> Dense:
    """Sees a plane that is a plain row of numbers as a batch of matrices."""
    start = next(region.start for region in x.geometry.regions if region.plane == plane)
    sides = plane.shape(x.shape[-2:], x.transposed) or (1, 1)
    strides = *x.strides[:-2], *(plane.dtype.itemsize * (side > 1) for side in sides)
    return Dense(x.base, (*x.batch, *sides), strides, x.offset + start, plane.dtype, aligned=False)


def copy(backend: Backend, x: Dense, y: Dense, rows: Dense | None = None) -> Launch:
    """If `rows` is given, it names the row of x that each row of y takes."""
    x, y = merged_batches([x, y])
    length = max(convert.COPY_BYTES // x.dtype.itemsize, 1)
    shape, axis = (x.shape[-2], x.shape[-1]), y.kind.axis
    count = math.prod(x.batch) * ceil_div(shape[axis], length) * shape[1 - axis]
    settings = x.kind, y.kind, len(x.batch), rows is not None
    arguments = arguments_of(x, y, shape) | (rows.arguments("x_rows") if rows else {})
    return backend.each(count, convert.copy, settings, arguments)


def repack(backend: Backend, x: Dense, y: Dense, bits: tuple[int, int], columns: int) -> Launch:
    x, y = (replace(operand, aligned=False) for operand in merged_batches([x, y]))
    count = math.prod(x.shape[:-1]) * ceil_div(columns, convert.REPACK_CODES)
    settings = (x.kind, y.kind), bits, len(x.batch)
    return backend.each(count, convert.repack, settings, arguments_of(x, y, (x.shape[-2], columns)))


def clear(backend: Backend, base: str, words: int) -> Launch:
    return backend.each(words, convert.clear, (), {"y": Given(base)})


def arguments_of(x: Operand, y: Operand, shape: tuple[int, int]) -> Arguments:
    extents = {"rows": shape[0], "columns": shape[1]}
    return x.arguments("x") | y.arguments("y") | batch_arguments(x.batch) | extents
