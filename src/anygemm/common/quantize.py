"""Quantizes to float elements, bit for bit as `formats.blocks` defines it.

`quantize_tile` works on values in registers. The general kernels follow it, each as one thread's
work, in the order in which they run. A format whose blocks lie within a tile's row needs only
`measure_rows` and `encode_rows`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

from anygemm.common.convert import ConversionKind, digits, find_block, find_chunk, grid_shape, shape
from anygemm.common.header import atomic_max, note_frags
from anygemm.common.numbers import decode_finite, decode_scale, encode_finite, narrow, widen
from anygemm.common.packed import PackedMatrix
from anygemm.formats import Format, NumberType, blocks, dtypes
from anygemm.formats.blocks import ERROR_UNIT, FLOAT32_MAX, FLOAT32_TINY, granule
from anygemm.lang import COLUMNS, Variable, ceil_div, loop, when
from anygemm.lang.math import exponent_of
from anygemm.lang.memory import Pointer, argument, pointer_argument
from anygemm.lang.trace import current
from anygemm.lang.types import f32, f64, i32, i64, u32, u64
from anygemm.lang.values import Value, clamp, constant, fma, fold, maximum, minimum, vector, where
from anygemm.problem.layout import PANEL, Layout


def quantize_tile(
    values: Sequence[Value],
    run: int,
    format: Format,
    rule: str | None,
    tensor_scale: Value | None = None,
) -> tuple[Iterator[Value], Value]:
    """Gives the codes of some float vectors, and their scales' codes. It touches no memory.

    Block i is the i-th `run` elements of all the vectors: so one vector may hold whole blocks,
    or each position in the vectors may be a block. `tensor_scale` is a float64.
    Each vector is encoded when it is taken, so that storing the scales first saves registers.
    """
    scales = scale_for(_amax(values, run), format, rule, tensor_scale).to(u32)
    return (_encode(x, scales, format, tensor_scale) for x in values), scales


def scale_for(
    amax: Value, format: Format, rule: str | None, tensor_scale: Value | None = None
) -> Value:
    """Gives the code of the scale that `rule` picks for each amax."""
    amax = amax if _divides_exactly(amax, format) else amax.to(f64)
    tensor_scale = constant(1, amax.type.element) if tensor_scale is None else tensor_scale
    return _or_nan(_first_choice(_usable(amax), tensor_scale, format, rule), amax, format)


def quotients(x: Value, scale: Value, element: NumberType, short: Value | float = 1.0) -> Value:
    """Gives float32s that round to the same codes as x / (scale * short). It needs a true `fma`.

    It takes the nearest number that could be a code or a tie, and leans to the remainder's side.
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


def widened(bits: Value, conversion: ConversionKind) -> Value:
    """Gives dense elements as float32, or as float64 where their type has more digits."""
    dtype = conversion.dense.dtype
    return widen(bits, dtype, f64 if dtype in (dtypes.float64, dtypes.int32, dtypes.int64) else f32)


def words_per_block(format: Format, rule: str | None) -> int:
    if format.is_integer:
        return 2 + (rule == "mse") * blocks.INTEGER_CANDIDATES
    return 1 + (rule == "mse") * len(blocks.candidate_steps(format.scale))


def is_row_by_row(layout: Layout, rule: str | None) -> bool:
    """Tells whether the thread that encodes a row of a tile can also choose its scales."""
    format = layout.format
    in_a_row = format.block_rows == 1 and layout.tile_k % format.block_length == 0
    return in_a_row and format.block_length >= 8 and rule != "mse" and not format.is_integer


class Workspace(NamedTuple):
    """A matrix's 64-bit words: its amax, then each block's extremes and the errors of `mse`."""

    start: Pointer
    stride: int

    @classmethod
    def of(cls, matrix: Value, format: Format, rule: str | None) -> Workspace:
        start = pointer_argument("workspace", u64) + matrix * argument("workspace_words", i64)
        return cls(start, words_per_block(format, rule))

    def block(self, row: Value, column: Value) -> Pointer:
        number = row.to(i64) * argument("grid_columns", i32) + column
        return self.start + (1 + number * self.stride)

    def tensor_scale(self, format: Format) -> Value:
        if not format.tensor_scale:
            return constant(1, f64)
        amax = self.start.load().view(f64)
        rounded = (amax / blocks.tensor_scale_divisor(format)).to(f32).to(f64)
        return where(amax > 0, maximum(rounded, FLOAT32_TINY), 1.0)


def measure_blocks(index: Value, conversion: ConversionKind, rule: str | None) -> None:
    """Raises a block's amax to that of one granule."""
    format, (x, _, block) = conversion.layout.format, load_granule(index, conversion, rule)
    raise_extreme(block, _amax([x], len(x)), format)


def raise_extreme(word: Pointer, size: Value, format: Format) -> None:
    """Raises a block's word to a granule's magnitude, which may be NaN."""
    bits = size.to(f64).view(u64)
    if format.block == (1, granule(format)):
        word.store(bits)
    else:
        atomic_max(word, bits)


def measure_matrices(index: Value, conversion: ConversionKind, rule: str | None) -> None:
    """Raises a matrix's amax to that of one block."""
    matrix, row, column = find_block(index, "grid")
    workspace = Workspace.of(matrix, conversion.layout.format, rule)
    atomic_max(workspace.start, _usable(workspace.block(row, column).load().view(f64)).view(u64))


def measure_errors(index: Value, conversion: ConversionKind, rule: str | None) -> None:
    """Adds one granule's squared error under each of its block's candidate scales."""
    format, (x, workspace, block) = conversion.layout.format, load_granule(index, conversion, rule)
    x = clamp(x.to(f64), -FLOAT32_MAX, FLOAT32_MAX)
    amax, tensor_scale = _usable(block.load().view(f64)), workspace.tensor_scale(format)
    first = _first_choice(amax, tensor_scale, format, rule)
    with when(amax > 0), loop(0, workspace.stride - 1) as candidate:
        code = _candidate(first, candidate, tensor_scale, format)
        divisor = decode_scale(code.view(u32), format.scale).to(f64) * tensor_scale
        codes = encode_finite(x / divisor, format.element)
        miss = (x - decode_finite(codes, format.element).to(f64) * divisor) / amax
        error = fold(add, (miss * miss * (1 / ERROR_UNIT)).to(u64))
        (block + (1 + candidate)).atomic("add", error)


def choose_scales(index: Value, conversion: ConversionKind, rule: str | None) -> None:
    """Stores the scale of one block of the padded grid."""
    format, (matrix, row, column) = conversion.layout.format, find_block(index, "padded_grid")
    target = conversion.packed_matrix("y", matrix)
    workspace, code = Workspace.of(matrix, format, rule), Variable(0)
    tensor_scale, (rows, columns) = workspace.tensor_scale(format), grid_shape()
    with when((row < rows) & (column < columns)):
        block = workspace.block(row, column)
        amax = block.load().view(f64)
        code.value = first = _first_choice(_usable(amax), tensor_scale, format, rule)
        if rule == "mse":
            least = Variable(block[1])
            with loop(1, workspace.stride - 1) as i, when(block[1 + i] < least.value):
                least.value = block[1 + i]
                code.value = _candidate(first, i, tensor_scale, format)
        code.value = _or_nan(code.value, amax, format)
    pointer = target.scale_pointer(row, column)
    pointer.store(code.value.to(pointer.type))


def measure_rows(index: Value, conversion: ConversionKind, rule: str | None) -> None:
    """Raises a matrix's amax to that of one row of a tile."""
    format, (x, _, matrix, _, _) = conversion.layout.format, load_tile_row(index, conversion)
    amax = fold(maximum, _usable(_amax([x], format.block_length)))
    atomic_max(Workspace.of(matrix, format, rule).start, amax.to(f64).view(u64))


def encode_rows(
    index: Value, conversion: ConversionKind, rule: str | None, chooses_scales: bool
) -> None:
    """Encodes one row of a tile, under scales that it chooses or that are in place already."""
    layout, format = conversion.layout, conversion.layout.format
    x, target, matrix, row, column = load_tile_row(index, conversion)
    run, tensor_scale = math.gcd(format.block_length, layout.tile_k), None
    if format.tensor_scale:
        tensor_scale = Workspace.of(matrix, format, rule).tensor_scale(format)
        with when((row == 0) & (column == 0)):
            target.tensor_scale().store(tensor_scale.to(f32))

    if chooses_scales:
        encoded, scales = quantize_tile([x], run, format, rule, tensor_scale)
        pointers = [target.scale_pointer(row, column // run + i) for i in range(len(scales))]
        together = len(scales) if layout.entry_index(format.plane("scales"), 0, 1) == 1 else 1
        for pointer, some in zip(pointers[::together], scales.split(together), strict=True):
            pointer.store(some.to(pointer.type))
        codes = next(encoded)
    else:
        starts = range(0, layout.tile_k, run)
        scales = vector([target.block_of(row, column + at).bits() for at in starts])
        codes = _encode(x, scales, format, tensor_scale)
    store_tile_row(target, row, column, codes, [scales])


def store_tile_row(
    target: PackedMatrix, row: Value, column: Value, codes: Value, planes: Sequence[Value]
) -> None:
    """Stores the codes, and notes in the header each plane's entries for their equal runs."""
    layout, run, frags = target.layout, len(codes) // len(planes[0]), []
    for frag in range(layout.frags):
        held = [frag * layout.frag_step + at for at in layout.columns]
        runs = [held[slots[0]] // run for slots in layout.scale_groups]
        frags.append((codes[held], vector([entries[runs] for entries in planes])))
    target.store_row(row, column, [codes for codes, _ in frags])
    note_frags(target, frags)


def load_tile_row(
    index: Value, conversion: ConversionKind
) -> tuple[Value, PackedMatrix, Value, Value, Value]:
    """Gives the values, the target, and their matrix, row and column. Rows vary fastest."""
    tile_k, (row, tile) = conversion.layout.tile_k, digits(index, PANEL)
    matrix, top, column = find_chunk(tile, tile_k)
    source, target = conversion.matrices(matrix)
    x = widened(source.load(top + row, column, tile_k, COLUMNS), conversion)
    return x, target, matrix, top + row, column


def load_granule(
    index: Value, conversion: ConversionKind, rule: str | None
) -> tuple[Value, Workspace, Pointer]:
    format, (rows, columns) = conversion.layout.format, shape()
    length = granule(format)
    run, row, matrix = digits(index, ceil_div(columns, length), rows)
    bits = conversion.dense_matrix("x", matrix).load(row, run * length, length, COLUMNS)
    x, workspace = widened(bits, conversion), Workspace.of(matrix, format, rule)
    block = workspace.block(row // format.block_rows, run * length // format.block_length)
    return x, workspace, block


def _amax(values: Sequence[Value], run: int) -> Value:
    """Gives each block's amax. It compares integers, among which NaN is above infinity."""
    type = values[0].type
    sizes = reduce(maximum, [abs(x).view(type.signed) for x in values])
    amax = sizes if run == 1 else vector([fold(maximum, some) for some in sizes.split(run)])
    return amax.view(type)


def _encode(x: Value, scales: Value, format: Format, tensor_scale: Value | None) -> Value:
    """Gives the codes of x, whose equal runs have a scale each. A NaN scale makes them zero."""
    element, factors = format.element, decode_scale(scales, format.scale)
    is_short = isinstance(format.scale, NumberType) and format.scale.mantissa_bits > 0
    run = len(x) // len(scales)
    spread = [i // run for i in range(len(x))]
    if _divides_exactly(x, format):
        scaled = x * decode_scale(254 - minimum(scales, 254), format.scale)[spread]
    elif x.type.element == f32 and (tensor_scale is None or is_short) and current().target.is_gpu:
        parts = [
            quotients(some, factor, element)
            if tensor_scale is None
            else quotients(some, tensor_scale.to(f32), element, where(factor > 0, factor, 1.0))
            for some, factor in zip(x.split(run), factors, strict=True)
        ]
        scaled = vector(parts)
    else:
        divisors = factors.to(f64) if tensor_scale is None else factors.to(f64) * tensor_scale
        x = clamp(x.to(f64), -FLOAT32_MAX, FLOAT32_MAX)
        scaled = x / where(divisors > 0, divisors, 1.0)[spread]
    codes = encode_finite(scaled, element)
    return codes & where(factors == factors, constant(0xFF, u32), 0)[spread]


def _divides_exactly(x: Value, format: Format) -> bool:
    """Tells whether x is float32 and is divided only by a power of two."""
    return x.type.element == f32 and format.scale.mantissa_bits == 0 and not format.tensor_scale


def _usable(amax: Value) -> Value:
    return where(amax < math.inf, minimum(amax, FLOAT32_MAX), 0.0)


def _or_nan(code: Value, amax: Value, format: Format) -> Value:
    return where(amax < math.inf, code, blocks.scale_code_limits(format.scale)[2])


def _first_choice(amax: Value, tensor_scale: Value, format: Format, rule: str | None) -> Value:
    """Gives the scale's code for a finite amax; for `mse`, the one that its search starts from."""
    element, scale = format.element, format.scale
    rule = blocks.default_rule(format) if rule == "mse" else rule
    amax /= tensor_scale
    if rule is not None:
        unit = 1 << amax.type.mantissa_bits
        fraction = amax.view(amax.type.unsigned) & unit - 1
        step = (fraction >= math.ceil((blocks.step_up_from(element, rule) - 1) * unit)).to(i32)
        code = exponent_of(amax).to(i32) + step + (127 - element.emax)
    elif isinstance(scale, NumberType):
        code = encode_finite(amax / element.max, scale).view(i32)
    else:
        code = narrow(amax / element.max, format.scale_dtype).to(i32)
    least, most, _ = blocks.scale_code_limits(scale)
    code = where(amax > 0, clamp(code, least, most), 0)
    return code - _overflows(code, tensor_scale, format).to(i32)


def _candidate(first: Value, candidate: Value, tensor_scale: Value, format: Format) -> Value:
    step = constant(0, i32)
    for i, distance in enumerate(blocks.candidate_steps(format.scale)):
        step = where(candidate == i, distance, step)
    least, most, _ = blocks.scale_code_limits(format.scale)
    code = clamp(first.to(i64) + step, least, most).to(i32)
    return where(_overflows(code, tensor_scale, format), first, code)


def _overflows(code: Value, tensor_scale: Value, format: Format) -> Value:
    scale = decode_scale(code.view(u32), format.scale).to(tensor_scale.type)
    return scale * tensor_scale * format.element.max > FLOAT32_MAX
