"""Steps that quantize, dequantize and rearrange, on any back end."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from anygemm.backends.base import Backend
from anygemm.common import convert
from anygemm.common import quantize as quantizing
from anygemm.common.convert import ConversionKind
from anygemm.formats import dtypes
from anygemm.lang import ceil_div
from anygemm.problem.layout import Layout
from anygemm.problem.operand import (
    Arguments,
    Dense,
    Operand,
    Packed,
    Slot,
    batch_arguments,
    merged_batches,
)
from anygemm.runtime.plan import Launch, Plan

_HEADER_WORDS = 2


class Conversion:
    """Steps from `x` to `y`, of which one is quantized. Its orientation is the stored one."""

    def __init__(self, backend: Backend, x: Operand, y: Operand) -> None:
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
        self.grid = self.layout.format.scales_shape(self.shape)
        self.padded_grid = self.layout.padded_grid(*self.shape)
        self.arguments = arguments_of(x, y, self.shape)
        for name, grid in (("grid", self.grid), ("padded_grid", self.padded_grid)):
            self.arguments |= {f"{name}_rows": grid[0], f"{name}_columns": grid[1]}

    def step(self, per_matrix: int, work: Callable[..., None], *settings: Any) -> Launch:
        count = self.matrices * per_matrix
        return self.backend.each(count, work, (self.kind, *settings), self.arguments)

    @property
    def tile_rows(self) -> int:
        return math.prod(self.layout.padded(*self.shape)) // self.layout.tile_k

    def each_frag(self, work: Callable[..., None], *settings: Any) -> Launch:
        return self.step(self.tile_rows * self.layout.frags, work, *settings)


def quantize(backend: Backend, x: Dense, y: Packed, rule: str | None) -> Plan:
    if 0 in y.shape:
        return plan([clear(backend, y.slot, y.nbytes // 4)])
    conversion, format = Conversion(backend, x, y), y.layout.format
    words = int(format.tensor_scale)
    conversion.arguments |= {"workspace": Slot.WORKSPACE, "workspace_words": words}
    if faster := backend.quantizer(
        conversion.kind, rule, conversion.matrices, conversion.arguments
    ):
        steps = faster
    elif quantizing.is_row_by_row(y.layout, rule):
        steps = [conversion.step(conversion.tile_rows, quantizing.encode_rows, rule, True)]
        if format.tensor_scale:
            steps.insert(0, conversion.step(conversion.tile_rows, quantizing.measure_rows, rule))
    else:
        words = 1 + math.prod(conversion.grid) * quantizing.words_per_block(format, rule)
        conversion.arguments["workspace_words"] = words
        encoding = conversion.step(conversion.tile_rows, quantizing.encode_rows, None, False)
        steps = [*_choose_scales(conversion, rule), encoding]

    clears = [clear(backend, y.slot, _HEADER_WORDS)]
    if words:
        clears.append(clear(backend, Slot.WORKSPACE, 2 * words * conversion.matrices))
    return plan(clears + steps, 8 * words * conversion.matrices)


def _choose_scales(conversion: Conversion, rule: str | None) -> Iterator[Launch]:
    format = conversion.layout.format
    granules = conversion.shape[0] * ceil_div(conversion.shape[1], quantizing.granule(format))
    yield conversion.step(granules, quantizing.measure_blocks, rule)
    if format.tensor_scale:
        yield conversion.step(math.prod(conversion.grid), quantizing.measure_matrices, rule)
    if rule == "mse":
        yield conversion.step(granules, quantizing.measure_errors, rule)
    yield conversion.step(math.prod(conversion.padded_grid), quantizing.choose_scales, rule)


def from_codes(
    backend: Backend, codes: Dense, scales: Dense, outer: Dense | None, y: Packed
) -> Plan:
    grid = Conversion(backend, scales, y)
    steps = [
        clear(backend, y.slot, _HEADER_WORDS),
        grid.step(math.prod(grid.padded_grid), convert.store_scales),
        Conversion(backend, codes, y).each_frag(convert.store_codes),
    ]
    return plan(steps + ([copy(backend, outer, tensor_scales(y))] if outer else []))


def dequantize(
    backend: Backend, x: Packed, y: Dense, block_scales: bool = True, tensor_scale: bool = True
) -> Launch:
    return Conversion(backend, x, y).each_frag(convert.dequantize, block_scales, tensor_scale)


def codes(backend: Backend, x: Packed, y: Dense) -> Launch:
    return Conversion(backend, x, y).each_frag(convert.load_codes)


def scales(backend: Backend, x: Packed, y: Dense) -> Launch:
    conversion = Conversion(backend, x, y)
    return conversion.step(math.prod(conversion.grid), convert.load_scales)


def tensor_scales(x: Packed) -> Dense:
    """Seen as 1 x 1 matrices."""
    offset = x.offset + x.geometry.tensor_scale_at
    return Dense(x.slot, (*x.batch, 1, 1), x.strides, offset, dtypes.float32, aligned=False)


def copy(backend: Backend, x: Dense, y: Dense) -> Launch:
    x, y = merged_batches([x, y])
    length = max(convert.COPY_BYTES // x.dtype.itemsize, 1)
    shape, axis = (x.shape[-2], x.shape[-1]), y.kind.axis
    count = math.prod(x.batch) * ceil_div(shape[axis], length) * shape[1 - axis]
    settings = x.kind, y.kind, len(x.batch)
    return backend.each(count, convert.copy, settings, arguments_of(x, y, shape))


def repack(backend: Backend, x: Dense, y: Dense, bits: tuple[int, int], columns: int) -> Launch:
    x, y = (replace(operand, aligned=False) for operand in merged_batches([x, y]))
    count = math.prod(x.shape[:-1]) * ceil_div(columns, convert.REPACK_CODES)
    settings = (x.kind, y.kind), bits, len(x.batch)
    return backend.each(count, convert.repack, settings, arguments_of(x, y, (x.shape[-2], columns)))


def clear(backend: Backend, slot: Slot, words: int) -> Launch:
    return backend.each(words, convert.clear, (), {"y": slot})


def plan(steps: list[Launch], workspace: int = 0) -> Plan:
    return Plan("conversion", "", tuple(steps), workspace)


def arguments_of(x: Operand, y: Operand, shape: tuple[int, int]) -> Arguments:
    extents = {"rows": shape[0], "columns": shape[1]}
    return x.arguments("x") | y.arguments("y") | batch_arguments(x.batch) | extents
