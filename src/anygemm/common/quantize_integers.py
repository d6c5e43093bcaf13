"""Quantizes to integer elements, bit for bit as `formats.blocks` defines it.

Each kernel is one thread's work, and they run in this order. A block's words in the workspace are
how far it reaches below zero, how far above, and then the errors of `mse`.
"""

from __future__ import annotations

import math
from functools import reduce
from operator import add

from anygemm.common.blocks import BlockEntries
from anygemm.common.convert import ConversionKind, find_block, grid_shape, shape
from anygemm.common.numbers import decode_scale_in_range, narrow
from anygemm.common.quantize import (
    Workspace,
    load_granule,
    load_tile_row,
    quotients,
    raise_extreme,
    store_tile_row,
)
from anygemm.formats import Format, blocks
from anygemm.formats.blocks import ERROR_UNIT, FLOAT32_MAX, FLOAT32_MIN_NORMAL, FLOAT32_TINY
from anygemm.lang import Variable, loop, when
from anygemm.lang.memory import Pointer
from anygemm.lang.trace import current
from anygemm.lang.types import f32, f64, i32, u32, u64
from anygemm.lang.values import Value, clamp, constant, fold, iota, maximum, minimum, vector, where

_FIRST_ERROR = 2


def measure_blocks(index: Value, conversion: ConversionKind, rule: str | None) -> None:
    """Widens a block's range to that of one granule. Among integers, NaN is above infinity."""
    x, _, block = load_granule(index, conversion, rule)
    bits = x.view(x.type.signed)
    for word, side in enumerate((bits ^ 1 << x.type.bits - 1, bits)):
        size = maximum(fold(maximum, side), 0).view(x.type.element)
        raise_extreme(block + word, size, conversion.layout.format)


def measure_errors(index: Value, conversion: ConversionKind, rule: str | None) -> None:
    """Adds one granule's squared error under each of its block's candidate ranges."""
    format, (x, _, block) = conversion.layout.format, load_granule(index, conversion, rule)
    x, (below, above, is_finite) = clamp(x, -FLOAT32_MAX, FLOAT32_MAX).to(f32), _extremes(block)
    norm = (1 / maximum(maximum(below, above), FLOAT32_MIN_NORMAL)).to(f32)
    with when(is_finite), loop(0, blocks.INTEGER_CANDIDATES) as candidate:
        part = blocks.shrinkage(format.element, candidate.to(f64))
        code, zero = _fit(below * part, above * part, format)
        divisor = _divisor(decode_scale_in_range(code, format.scale))
        miss = (x - _rint(clamp(x / divisor, *_limits(divisor, zero, format))) * divisor) * norm
        error = fold(add, miss * miss) * (1 / ERROR_UNIT)
        (block + (_FIRST_ERROR + candidate)).atomic("add", error.to(u64))


def choose_scales(index: Value, conversion: ConversionKind, rule: str | None) -> None:
    """Stores the scale and the zero point of one block of the padded grid."""
    format, (matrix, row, column) = conversion.layout.format, find_block(index, "padded_grid")
    target, (rows, columns) = conversion.packed_matrix("y", matrix), grid_shape()
    entries = {"scales": Variable(0, u32), "zero_points": Variable(0, u32)}
    with when((row < rows) & (column < columns)):
        block = Workspace.of(matrix, format, rule).block(row, column)
        below, above, is_finite = _extremes(block)
        if rule == "mse":
            part = blocks.shrinkage(format.element, _best_candidate(block).to(f64))
            below, above = below * part, above * part
        code, entries["zero_points"].value = _fit(below, above, format)
        entries["scales"].value = where(is_finite, code, blocks.scale_code_limits(format.scale)[2])
    for plane in format.block_planes:
        pointer = target.entry_pointer(plane, row, column)
        pointer.store(entries[plane.name].value.to(pointer.type))


def encode_rows(index: Value, conversion: ConversionKind) -> None:
    """Encodes one row of a tile, whose scales and zero points are in place."""
    format, tile_k = conversion.layout.format, conversion.layout.tile_k
    x, target, _, row, column = load_tile_row(index, conversion)
    run = math.gcd(format.block_length, tile_k)
    planes = {
        plane: vector([target.entry_of(plane, row, column + at) for at in range(0, tile_k, run)])
        for plane in format.block_planes
    }
    entries = BlockEntries(format, planes.__getitem__, in_range=False)
    scales = entries.scales()
    runs = zip(x.split(run), scales, entries.zero_points().repeat(len(scales)), strict=True)
    codes = vector([_encode(some, scale, zero, format) for some, scale, zero in runs])
    # A layout's padding is zero, which is not the code of the zeros that were loaded for it.
    rows, columns = shape()
    codes = where(iota(tile_k) < where(row < rows, columns - column, 0), codes, 0)
    store_tile_row(target, row, column, codes, list(planes.values()))


def _extremes(block: Pointer) -> tuple[Value, Value, Value]:
    """Gives a block's reach below and above zero, and whether it is finite. If not, both are 0."""
    below, above = (block[word].view(f64) for word in range(_FIRST_ERROR))
    is_finite = (below < math.inf) & (above < math.inf)
    below, above = (where(is_finite, minimum(side, FLOAT32_MAX), 0.0) for side in (below, above))
    return below, above, is_finite


def _best_candidate(block: Pointer) -> Value:
    errors = block + _FIRST_ERROR
    best, least = Variable(0), Variable(errors[0] - (errors[0] >> blocks.MARGIN_BITS))
    with loop(1, blocks.INTEGER_CANDIDATES) as i, when(errors[i] < least.value):
        best.value, least.value = i, errors[i]
    return best.value


def _fit(below: Value, above: Value, format: Format) -> tuple[Value, Value]:
    """Gives the least scale's code, and the zero point, whose codes span from -below to above."""
    top, zero = format.element.max, format.zero_point
    if isinstance(zero, int):
        needs = [side / count for side, count in ((below, zero), (above, top - zero)) if count]
        return _rounded_up(reduce(maximum, needs), format), constant(zero, u32)
    code = _rounded_up((below + above) / top, format)
    steps = below / maximum(decode_scale_in_range(code, format.scale).to(f64), FLOAT32_TINY)
    return code, _rint(minimum(steps, top)).to(i32).view(u32)


def _rounded_up(scale: Value, format: Format) -> Value:
    most = format.scale.max_code
    nearest = minimum(narrow(scale, format.scale_dtype).to(u32), most)
    is_short = decode_scale_in_range(nearest, format.scale).to(f64) < scale
    return minimum(nearest + is_short.to(u32), most)


def _encode(x: Value, scale: Value, zero: Value, format: Format) -> Value:
    """Gives the codes of a run in one block. Under a NaN scale, they are all the zero point."""
    divisor = _divisor(scale)
    # Clipping comes first, since a side of zero that has no codes could overflow the quotient.
    low, high = ((n * divisor).to(x.type.element) for n in _limits(divisor, zero, format))
    x = clamp(where(scale == scale, x, 0.0), low, high)
    if x.type.element == f32 and current().target.is_gpu:
        scaled = quotients(x, divisor, format.element)
    elif x.type.element == f32 and format.scale.bits == 16:
        # A tie times so short a scale is a float32, so no other x has a quotient that rounds to it.
        scaled = x / divisor
    else:
        scaled = x.to(f64) / divisor.to(f64)
    return _rint(scaled).to(i32).view(u32) + zero


def _limits(divisor: Value, zero: Value, format: Format) -> tuple[Value, Value]:
    """Gives the least and the greatest code - zero point whose values float32 can hold."""
    reach = Variable(format.element.max_code, u32)
    with when(divisor > FLOAT32_MAX / 256):
        reach.value = (FLOAT32_MAX / divisor.to(f64)).to(u32)
    low, high = (minimum(n, reach.value).view(i32) for n in (zero, format.element.max_code - zero))
    return -low.to(f32), high.to(f32)


def _divisor(scale: Value) -> Value:
    return where(scale > 0, scale, 1.0)


def _rint(x: Value) -> Value:
    """Rounds small numbers to even, by adding one whose last place is 1."""
    shifter = 1.5 * 2.0**x.type.mantissa_bits
    return x + shifter - shifter
