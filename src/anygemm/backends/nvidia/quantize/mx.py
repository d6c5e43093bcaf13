"""Quantizes bfloat16 to an MX format at the speed of memory, bit for bit as the general kernels do.

A warp copies a few tiles of a panel into shared memory, and `ldmatrix` then hands each lane
the pairs of its own fragments. They are encoded a pair at a time, in 16-bit arithmetic.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from operator import or_

from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.smem import SmemTile
from anygemm.backends.nvidia.dequant.bit_tricks import Moves, field_places, gather_bits
from anygemm.backends.nvidia.dequant.layout import TILE_K
from anygemm.backends.nvidia.ptx import sm80
from anygemm.backends.nvidia.quantize.pairs import MAGNITUDES, greatest_halves, greatest_over_lanes
from anygemm.common.convert import ConversionKind, digits, header_words, raise_header, shape
from anygemm.common.dense import DenseMatrix
from anygemm.common.quantize import scale_for
from anygemm.formats import FixedPointType, Format, NumberType, e8m0
from anygemm.lang.control import Variable, loop, when
from anygemm.lang.layouts import COLUMNS
from anygemm.lang.memory import argument
from anygemm.lang.threads import block, from_lane, lane, wave
from anygemm.lang.trace import Kernel
from anygemm.lang.types import bf16, f32, i32, i64, u8, u16, u32
from anygemm.lang.values import Value, ceil_div, constant, maximum, minimum, vector, where
from anygemm.problem.layout import PANEL, Layout
from anygemm.problem.operand import Arguments
from anygemm.runtime.plan import KernelKey, Launch

CHUNK = 4 * TILE_K
"""Columns that a warp takes at a time."""
WARPS = 4
_SIGNS = 0x80008000


def takes(format: Format) -> bool:
    element = format.element
    is_float = element.has_negative_zero and not isinstance(element, FixedPointType)
    return is_float and format == Format(element, e8m0, 32)


def step(
    gpu: Gpu, conversion: ConversionKind, rule: str | None, panels: int, arguments: Arguments
) -> Launch:
    count = panels * ceil_div(arguments["columns"], CHUNK)
    key = KernelKey(quantize_blocks, (gpu, conversion, rule))
    return Launch(key, ceil_div(count, WARPS), arguments | {"count": count})


def quantize_blocks(gpu: Gpu, conversion: ConversionKind, rule: str | None) -> Kernel:
    """Each lane of a quad chooses one of the four scales that the quad's fragments have."""
    with Kernel("quantize_blocks", gpu.target, 32 * WARPS, blocks_per_sm=6) as kernel:
        gpu.begin()
        (rows, columns), index = shape(), block().to(i64) * WARPS + wave()
        held = SmemTile.allocate(bf16, (PANEL, CHUNK), COLUMNS, WARPS).copy(wave())
        with when(index < argument("count", i64)):
            chunk, panel, matrix = digits(index, ceil_div(columns, CHUNK), ceil_div(rows, PANEL))
            source, target = conversion.matrices(matrix)
            row, extremes = panel * PANEL, Variable(0, i32.x(2))
            for column, pairs in _tiles(source, held, row, chunk * CHUNK):
                amax = _greatest_of_my_block(pairs)
                code = scale_for(amax, target.format, rule)
                target.scale_pointer(row, column // 32)[lane()] = code.to(u8)
                codes = [from_lane(code, lane() // 4 * 4 + i) for i in range(4)]
                placed = [
                    _encode_pair(pair, codes[i // 4], target.format.element)
                    for i, pair in enumerate(pairs)
                ]
                for i, word in enumerate(_as_words(placed, conversion.layout)):
                    target.tile(row, column)[32 * i + lane()] = word
                words = header_words((amax > 0).to(u32), code.view(u32), target.format)
                extremes.value = maximum(extremes.value, vector(words))
            raise_header(target, extremes.value)
    return kernel


def _tiles(
    source: DenseMatrix, held: SmemTile, row: Value, first: Value
) -> Iterator[tuple[Value, list[Value]]]:
    """The column of a chunk's tile, and this lane's eight pairs of each of its two rows."""
    column = first + lane() * 8
    sm80.syncwarp()
    for i in range(PANEL):
        valid = where((row + i < source.shape[0]) & (column < source.shape[1]), 16, 0)
        sm80.cp_async(held.at(i, lane() * 8), source.at(row + i, column), valid)
    sm80.cp_async_commit()
    sm80.cp_async_wait(0)
    mine = held.corner(*sm80.FOUR_ALONG_K.origin(lane()))
    with loop(0, minimum(source.shape[1] - first, CHUNK), TILE_K) as at:
        places = (mine.at(half, at + far) for half in (0, 8) for far in (0, 32))
        yield first + at, [pair for place in places for pair in sm80.ldmatrix(place, 4)]


def _greatest_of_my_block(pairs: list[Value]) -> Value:
    blocks = [greatest_halves(pairs[i : i + 4]) for i in range(0, 16, 4)]
    halves = (vector(blocks[i : i + 2]) for i in (0, 2))
    upper, lower = (greatest_over_lanes(maximum(x[::2], x[1::2]), 1, 4).view(u32) for x in halves)
    two = where(lane() % 4 < 2, upper, lower)
    return where(lane() % 2 == 0, two << 16, two & 0xFFFF0000).view(f32)


def _encode_pair(pair: Value, scale_code: Value, element: NumberType) -> Value:
    """Two codes, with their fields where a bfloat16 has its own."""
    keeps, dropped = (
        where(scale_code == 0xFF, constant(0, u32), 0xFFFFFFFF),
        bf16.mantissa_bits - element.mantissa_bits,
    )
    inverse = ((254 - minimum(scale_code, 253)).view(u32) * (0x10001 << bf16.mantissa_bits)).view(
        bf16
    )
    size = ((pair & (keeps & MAGNITUDES)).view(bf16) * inverse).view(u16)
    size = minimum(size, constant(element.max, bf16).view(u16))
    exponent = maximum(
        (size.view(u32) & 0x7F807F80).view(u16), constant(element.min_normal, bf16).view(u16)
    )
    shifter = (exponent.view(u32) + (dropped * 0x10001 << bf16.mantissa_bits)).view(bf16)
    rounded = size.view(bf16) + shifter - shifter
    return (rounded * 2.0 ** (element.bias - bf16.bias)).view(u32) | pair & (keeps & _SIGNS)


def _as_words(placed: list[Value], layout: Layout) -> list[Value]:
    element, words = layout.format.element, []
    for pairs in (placed[:8], placed[8:]):
        moves: list[dict[int, Moves]] = [{} for _ in range(layout.words)]
        for slot in range(16):
            for bit, place in enumerate(field_places(element, bf16)):
                word, new = divmod(layout.bit(slot, bit), 32)
                moves[word].setdefault(slot // 2, {})[new] = 16 * (slot % 2) + place
        words += [
            reduce(or_, (gather_bits(pairs[i], some) for i, some in word.items())) for word in moves
        ]
    return words
