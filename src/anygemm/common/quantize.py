"""Quantizing as kernels, bit for bit as `formats.blocks` defines it.

Each function is one thread's work. They run in the order of this file, with a workspace of
64-bit words for each matrix: its greatest magnitude, each block's, then the errors of `mse`.
A format whose blocks lie within a tile's row needs only the last two, and only the first word.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from anygemm.common.convert import ConversionKind, digits, note_frags, raise_to, shape
from anygemm.common.dense import DenseMatrix, batch_digits
from anygemm.common.numbers import decode_finite, decode_scale, encode_finite, widen
from anygemm.common.packed import PackedMatrix
from anygemm.formats import Format, NumberType, blocks, dtypes
from anygemm.formats.blocks import ERROR_UNIT, FLOAT32_MAX, FLOAT32_TINY
from anygemm.lang.control import Variable, loop, when
from anygemm.lang.layouts import COLUMNS
from anygemm.lang.math import exponent_of
from anygemm.lang.memory import Pointer, argument, pointer_argument
from anygemm.lang.trace import current
from anygemm.lang.types import Type, f32, f64, i32, i64, u32, u64
from anygemm.lang.values import (
    Value,
    ceil_div,
    clamp,
    constant,
    fma,
    fold,
    maximum,
    minimum,
    vector,
    where,
)
from anygemm.problem.layout import PANEL, Layout


def granule(format: Format) -> int:
    """A run of this many, from a multiple of it, lies in one block."""
    return math.gcd(format.block_length, 64)


def words_per_block(format: Format, rule: str | None) -> int:
    return 1 + (rule == "mse") * len(blocks.candidate_steps(format.scale))


def is_row_by_row(layout: Layout, rule: str | None) -> bool:
    """Whether the thread that encodes a row of a tile can also choose its scales."""
    format = layout.format
    in_a_row = format.block_rows == 1 and layout.tile_k % format.block_length == 0
    return in_a_row and format.block_length >= 8 and rule != "mse"


class Workspace(NamedTuple):
    start: Pointer
    stride: int

    @classmethod
    def of(cls, matrix: Value, format: Format, rule: str | None) -> Workspace:
        start = pointer_argument("workspace", u64) + matrix * argument("workspace_words", i64)
        return cls(start, words_per_block(format, rule))

    def block(self, row: Value, column: Value) -> Pointer:
        return self.start + (
            1 + (row.to(i64) * argument("grid_columns", i32) + column) * self.stride
        )

    def tensor_scale(self, format: Format) -> Value:
        if not format.tensor_scale:
            return constant(1, f64)
        top = self.start.load().view(f64)
        rounded = (top / blocks.tensor_scale_divisor(format)).to(f32).to(f64)
        return where(top > 0, maximum(rounded, FLOAT32_TINY), 1.0)


class _TileRow(NamedTuple):
    x: Value
    target: PackedMatrix
    matrix: Value
    row: Value
    column: Value

    @classmethod
    def load(cls, index: Value, conversion: ConversionKind) -> _TileRow:
        """Neighbouring threads get rows whose codes are neighbours."""
        span, (rows, columns) = conversion.layout.tile_k, shape()
        row, tile, panel, matrix = digits(
            index, PANEL, ceil_div(columns, span), ceil_div(rows, PANEL)
        )
        (source, target), row = conversion.matrices(matrix), panel * PANEL + row
        x = widened(source.load(row, tile * span, span, COLUMNS), conversion)
        return cls(x, target, matrix, row, tile * span)

    def amax(self, length: int) -> Value:
        return vector([_greatest_magnitude(block) for block in self.x.split(length)])


def measure_blocks(index: Value, conversion: ConversionKind, rule: str | None) -> None:
    x, _, block = _load_granule(index, conversion, rule)
    amax = _greatest_magnitude(x).to(f64).view(u64)
    format = conversion.layout.format
    if format.block == (1, granule(format)):
        block.store(amax)
    else:
        raise_to(block, amax)


def measure_matrices(index: Value, conversion: ConversionKind, rule: str | None) -> None:
    column, row, matrix = digits(index, argument("grid_columns", i32), argument("grid_rows", i32))
    workspace = Workspace.of(matrix, conversion.layout.format, rule)
    raise_to(workspace.start, _usable(workspace.block(row, column).load().view(f64)).view(u64))


def measure_errors(index: Value, conversion: ConversionKind, rule: str | None) -> None:
    format = conversion.layout.format
    x, workspace, block = _load_granule(index, conversion, rule)
    x = clamp(x.to(f64), -FLOAT32_MAX, FLOAT32_MAX)
    amax, outer = _usable(block.load().view(f64)), workspace.tensor_scale(format)
    first = _first_choice(amax, outer, format, rule)
    with when(amax > 0), loop(0, workspace.stride - 1) as candidate:
        divisor = _value(_candidate(first, candidate, outer, format), format) * outer
        codes = encode_finite(x / divisor, format.element)
        miss = (x - decode_finite(codes, format.element).to(f64) * divisor) / amax
        error = fold(lambda a, b: a + b, (miss * miss * (1 / ERROR_UNIT)).to(u64))
        (block + (1 + candidate)).atomic("add", error)


def choose_scales(index: Value, conversion: ConversionKind, rule: str | None) -> None:
    """One block of the padded grid."""
    format = conversion.layout.format
    padded = argument("padded_grid_columns", i32), argument("padded_grid_rows", i32)
    column, row, matrix = digits(index, *padded)
    target = PackedMatrix.declare(
        "y", conversion.layout, shape(), batch_digits(matrix, conversion.batch_rank)
    )
    workspace, code = Workspace.of(matrix, format, rule), Variable(0)
    outer = workspace.tensor_scale(format)
    with when((row < argument("grid_rows", i32)) & (column < argument("grid_columns", i32))):
        block = workspace.block(row, column)
        amax = block.load().view(f64)
        first = _first_choice(_usable(amax), outer, format, rule)
        code.value = first
        if rule == "mse":
            least = Variable(block[1])
            with (
                loop(1, workspace.stride - 1) as candidate,
                when(block[1 + candidate] < least.value),
            ):
                least.value = block[1 + candidate]
                code.value = _candidate(first, candidate, outer, format)
        code.value = _or_nan(code.value, amax, format)
    place = target.scale_pointer(row, column)
    place.store(code.value.to(place.type))


def measure_rows(index: Value, conversion: ConversionKind, rule: str | None) -> None:
    """One row of a tile, for the tensor scale."""
    row, format = _TileRow.load(index, conversion), conversion.layout.format
    amax = fold(maximum, _usable(row.amax(format.block_length)))
    raise_to(Workspace.of(row.matrix, format, rule).start, amax.to(f64).view(u64))


def encode_rows(
    index: Value, conversion: ConversionKind, rule: str | None, chooses_scales: bool
) -> None:
    """One row of a tile."""
    layout, format, mine = (
        conversion.layout,
        conversion.layout.format,
        _TileRow.load(index, conversion),
    )
    target, row, column = mine.target, mine.row, mine.column
    length, outer = math.gcd(format.block_length, layout.tile_k), None
    if format.tensor_scale:
        outer = Workspace.of(mine.matrix, format, rule).tensor_scale(format)
        with when((row == 0) & (column == 0)):
            target.tensor_scale().store(outer.to(f32))

    starts = range(0, layout.tile_k, length)
    if chooses_scales:
        scales = scale_for(mine.amax(length), format, rule, outer).to(u32)
        places = [target.scale_pointer(row, column // length + i) for i in range(len(starts))]
        together = len(scales) if layout.scale_index(0, 1) == 1 else 1
        for place, codes in zip(places[::together], scales.split(together), strict=True):
            place.store(codes.to(place.type))
    else:
        scales = vector([target.scale_of(row, column + at).load() for at in starts]).to(u32)

    codes, frags = encode_scaled(mine.x, scales, format, outer), []
    for frag in range(layout.frags):
        held = [frag * layout.frag_step + at for at in layout.columns]
        frags.append(
            (codes[held], scales[[held[slots[0]] // length for slots in layout.scale_groups]])
        )
    target.store_row(row, column, [codes for codes, _ in frags])
    note_frags(target, frags)


def scale_for(amax: Value, format: Format, rule: str | None, outer: Value | None = None) -> Value:
    """The code. `outer` is the tensor scale, in float64."""
    amax = amax if _divides_exactly(amax, format) else amax.to(f64)
    outer = constant(1, amax.type.element) if outer is None else outer
    return _or_nan(_first_choice(_usable(amax), outer, format, rule), amax, format)


def encode_scaled(x: Value, scales: Value, format: Format, outer: Value | None = None) -> Value:
    """The scales are of equal runs of x."""
    values, is_single = decode_scale(scales, format.scale), x.type.element == f32
    is_short = isinstance(format.scale, NumberType) and format.scale.mantissa_bits > 0

    def spread(of_runs: Value) -> Value:
        return of_runs[[i * len(scales) // len(x) for i in range(len(x))]]

    if _divides_exactly(x, format):
        scaled = x * spread(decode_scale(254 - minimum(scales, 254), format.scale))
    elif is_single and (outer is None or is_short) and current().target.is_gpu:
        runs = zip(x.split(len(x) // len(values)), values, strict=True)
        scaled = vector(
            [
                quotients(run, scale, format.element)
                if outer is None
                else quotients(run, outer.to(f32), format.element, where(scale > 0, scale, 1.0))
                for run, scale in runs
            ]
        )
    else:
        divisors = values.to(f64) if outer is None else values.to(f64) * outer
        scaled = clamp(x.to(f64), -FLOAT32_MAX, FLOAT32_MAX) / spread(
            where(divisors > 0, divisors, 1.0)
        )
    return encode_finite(scaled, format.element) & spread(
        where(values == values, constant(0xFF, u32), 0)
    )


def _divides_exactly(x: Value, format: Format) -> bool:
    """In float32."""
    return x.type.element == f32 and format.scale.mantissa_bits == 0 and not format.tensor_scale


def quotients(x: Value, scale: Value, element: NumberType, short: Value | float = 1.0) -> Value:
    """Float32s that round to the same codes as x / (scale * short) does. It needs a true `fma`.

    Take the nearest number that could be a code or a tie, and lean to the remainder's side.
    `short` has so few digits that its product with that number is exact.
    """
    # Both are brought near 1, where neither the reciprocal nor the remainder can underflow.
    lift = where(scale < 2.0**-40, 2.0**80, where(scale > 2.0**40, 2.0**-80, 1.0))
    x, divisor = x * lift, where(scale > 0, scale * lift, 1.0)
    dropped = f32.mantissa_bits - element.mantissa_bits - 1
    near = (x * (1 / (divisor * short))).view(u32) + (1 << dropped - 1) & -(1 << dropped)
    remainder = fma(-abs(near.view(f32)) * short, divisor, abs(x))
    # As an integer it has the same sign, and the shift leaves less than half a step of it.
    return (near + (remainder.view(i32) >> 32 - dropped).view(u32)).view(f32)


def _load_granule(
    index: Value, conversion: ConversionKind, rule: str | None
) -> tuple[Value, Workspace, Pointer]:
    format, (rows, columns) = conversion.layout.format, shape()
    length = granule(format)
    piece, row, matrix = digits(index, ceil_div(columns, length), rows)
    source = DenseMatrix.declare(
        "x", conversion.dense, shape(), batch_digits(matrix, conversion.batch_rank)
    )
    x = widened(source.load(row, piece * length, length, COLUMNS), conversion)
    workspace = Workspace.of(matrix, format, rule)
    block = workspace.block(row // format.block_rows, piece * length // format.block_length)
    return x, workspace, block


def widened(bits: Value, conversion: ConversionKind) -> Value:
    type: Type = (
        f64 if conversion.dense.dtype in (dtypes.float64, dtypes.int32, dtypes.int64) else f32
    )
    return widen(bits, conversion.dense.dtype, type)


def _greatest_magnitude(x: Value) -> Value:
    """As integers, NaN is above infinity."""
    return fold(maximum, abs(x).view(x.type.signed)).view(x.type)


def _usable(amax: Value) -> Value:
    return where(amax < math.inf, minimum(amax, FLOAT32_MAX), 0.0)


def _or_nan(code: Value, amax: Value, format: Format) -> Value:
    return where(amax < math.inf, code, blocks.scale_code_limits(format.scale)[2])


def _first_choice(amax: Value, outer: Value, format: Format, rule: str | None) -> Value:
    element, scale = format.element, format.scale
    rule = blocks.default_rule(format) if rule == "mse" else rule
    amax /= outer
    if rule is not None:
        type = amax.type
        fraction = amax.view(type.unsigned) & (1 << type.mantissa_bits) - 1
        step = (
            fraction >= math.ceil((blocks.step_up_from(element, rule) - 1) * 2**type.mantissa_bits)
        ).to(i32)
        code = exponent_of(amax).to(i32) + step + (127 - element.emax)
    elif isinstance(scale, NumberType):
        code = encode_finite(amax / element.max, scale).view(i32)
    else:
        code = (amax / element.max).to(f32).view(i32)
    least, most, _ = blocks.scale_code_limits(scale)
    code = where(amax > 0, clamp(code, least, most), 0)
    return code - _overflows(code, outer, format).to(i32)


def _candidate(first: Value, candidate: Value, outer: Value, format: Format) -> Value:
    step = constant(0, i32)
    for i, distance in enumerate(blocks.candidate_steps(format.scale)):
        step = where(candidate == i, distance, step)
    least, most, _ = blocks.scale_code_limits(format.scale)
    code = clamp(first.to(i64) + step, least, most).to(i32)
    return where(_overflows(code, outer, format), first, code)


def _overflows(code: Value, outer: Value, format: Format) -> Value:
    scale = decode_scale(code.view(u32), format.scale).to(outer.type)
    return scale * outer * format.element.max > FLOAT32_MAX


def _value(code: Value, format: Format) -> Value:
    return decode_scale(code.view(u32), format.scale).to(f64)
