"""Quantizes bfloat16 at the speed of memory, to the same bits as the general kernels give.

A warp copies a few tiles of a panel into shared memory, and `ldmatrix` then hands each lane
the pairs of its own strands. MX formats are encoded a pair at a time, in 16-bit arithmetic.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from operator import or_

from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.shared_tile import SharedTile
from anygemm.backends.nvidia import instructions as ptx
from anygemm.backends.nvidia.layout import SPAN
from anygemm.backends.nvidia.weights import Moves, gather_bits
from anygemm.formats import FixedPointType, Format, NumberType, dtypes, e4m3, e8m0
from anygemm.lang import (
    COLUMNS,
    Index,
    Kernel,
    Value,
    Variable,
    argument,
    barrier,
    bf16,
    block,
    ceil_div,
    constant,
    f32,
    from_lane,
    i64,
    lane,
    loop,
    maximum,
    minimum,
    shared,
    thread,
    u8,
    u16,
    u32,
    vector,
    wave,
    when,
    where,
)
from anygemm.lang.math import exponent_of
from anygemm.layout import EXPONENT_ORIGIN, NOT_FINITE, PANEL, Layout
from anygemm.operand import DenseKind
from anygemm.parts.dense import DenseMatrix, batch_digits
from anygemm.parts.numbers import decode_scale
from anygemm.parts.packed import PackedMatrix, header
from anygemm.parts.quantize import quotients, scale_for
from anygemm.parts.strands import Job, digits, raise_to, shape

CHUNK = 4 * SPAN
"""Columns that a warp takes at a time."""
WARPS, ROW_WARPS = 4, 8
_MAGNITUDES, _SIGNS = 0x7FFF7FFF, 0x80008000


def takes(source: DenseKind, format: Format, rule: str | None) -> bool:
    element = format.element
    is_mx = format == Format(element, e8m0, 32) and element.has_negative_zero
    is_mx &= not isinstance(element, FixedPointType)
    is_plain = source == DenseKind(dtypes.bfloat16, COLUMNS, contiguous=True, aligned=True)
    return is_plain and rule != "mse" and (is_mx or format == Format(e4m3, "float32", (1, None)))


def quantize_blocks(gpu: Gpu, job: Job, rule: str | None) -> Kernel:
    """Each lane of a quad chooses one of the four scales that the quad's strands have."""
    with Kernel("quantize_blocks", gpu.target, 32 * WARPS, blocks_per_core=6) as kernel:
        gpu.begin()
        (rows, columns), index = shape(), block().to(i64) * WARPS + wave()
        held = SharedTile.allocate(bf16, (PANEL, CHUNK), COLUMNS, WARPS).copy(wave())
        with when(index < argument("count", i64)):
            chunk, panel, matrix = digits(index, ceil_div(columns, CHUNK), ceil_div(rows, PANEL))
            source, target = _matrices(job, matrix)
            row, low, high = panel * PANEL, Variable(0), Variable(0)
            for column, pairs in _tiles(source, held, row, chunk * CHUNK):
                greatest = _greatest_of_my_block(pairs)
                code = scale_for(greatest, target.format, rule)
                target.scale_pointer(row, column // 32)[lane()] = code.to(u8)
                codes = [from_lane(code, lane() // 4 * 4 + i) for i in range(4)]
                placed = [
                    _encode_pair(pair, codes[i // 4], target.format.element)
                    for i, pair in enumerate(pairs)
                ]
                _store_words(target, row, column, _as_words(placed, job.layout))
                _widen_range(low, high, code, greatest, target.format)
            _publish_range(low, high)
    return kernel


def quantize_rows(gpu: Gpu, job: Job) -> Kernel:
    """FP8 with a scale for each row. A block reads its panel twice, the second time from L2."""
    with Kernel("quantize_rows", gpu.target, 32 * ROW_WARPS, blocks_per_core=2) as kernel:
        gpu.begin()
        (rows, columns), maxima = shape(), shared(u32, ROW_WARPS * PANEL)
        held = SharedTile.allocate(bf16, (PANEL, CHUNK), COLUMNS, ROW_WARPS).copy(wave())
        panel, matrix = digits(block(), ceil_div(rows, PANEL))
        (source, target), row = _matrices(job, matrix), panel * PANEL
        mine, found = [lane() // 4, lane() // 4 + 8], [Variable(0, u16.x(2)) for _ in range(2)]
        with loop(wave() * CHUNK, columns, ROW_WARPS * CHUNK) as first:
            for _, pairs in _tiles(source, held, row, first):
                for half, greatest in enumerate(found):
                    greatest.value = maximum(greatest.value, _greatest(pairs[8 * half :][:8]))
        for i, greatest in zip(mine, found, strict=True):
            both = _over_quad(greatest.value)
            maxima[wave() * PANEL + i] = maximum(both[0], both[1]).to(u32) << 16
        barrier()

        low, high, scales = Variable(0), Variable(0), []
        for i in mine:
            size = reduce(maximum, (maxima[warp * PANEL + i] for warp in range(ROW_WARPS))).view(
                f32
            )
            code = scale_for(size, target.format, None)
            with when(thread() // 4 == lane() // 4):
                target.scale_pointer(row + i, 0).store(code.view(u32))
            _widen_range(low, high, code, size, target.format)
            scales.append(decode_scale(code.view(u32), target.format.scale))
        with when(wave() == 0):
            _publish_range(low, high)
        # Backwards, since the end of the panel is what L2 holds best.
        last = (columns - 1) // CHUNK * CHUNK
        with loop(wave() * CHUNK, columns, ROW_WARPS * CHUNK) as back:
            for column, pairs in _tiles(source, held, row, last - back):
                words = [_encode_four(pairs[i : i + 2], scales[i // 8]) for i in range(0, 16, 2)]
                _store_words(target, row, column, words)
    return kernel


def _matrices(job: Job, matrix: Value) -> tuple[DenseMatrix, PackedMatrix]:
    batch = batch_digits(matrix, job.batch_rank)
    return DenseMatrix.declare("x", job.dense, shape(), batch), PackedMatrix.declare(
        "y", job.layout, shape(), batch
    )


def _tiles(
    source: DenseMatrix, held: SharedTile, row: Value, first: Value
) -> Iterator[tuple[Value, list[Value]]]:
    """The column of a chunk's tile, and this lane's eight pairs of each of its two rows."""
    column = first + lane() * 8
    ptx.sync_warp()
    for i in range(PANEL):
        valid = where((row + i < source.shape[0]) & (column < source.shape[1]), 16, 0)
        ptx.copy_async(held.at(i, lane() * 8), source.at(row + i, column), valid)
    ptx.commit_copies()
    ptx.wait_for_copies(0)
    mine = held.corner(*ptx.FOUR_ALONG_K.origin(lane()))
    with loop(0, minimum(source.shape[1] - first, CHUNK), SPAN) as at:
        places = (mine.at(half, at + far) for half in (0, 8) for far in (0, 32))
        yield first + at, [pair for place in places for pair in ptx.load_matrices(place, 4)]


def _greatest(pairs: list[Value]) -> Value:
    """For each half of the words. As integers, NaN is above infinity."""
    return reduce(maximum, ((pair & _MAGNITUDES).view(u16) for pair in pairs))


def _over_quad(two: Value) -> Value:
    for distance in (1, 2):
        two = maximum(two, from_lane(two, lane() ^ distance))
    return two


def _greatest_of_my_block(pairs: list[Value]) -> Value:
    blocks = [_greatest(pairs[i : i + 4]) for i in range(0, 16, 4)]
    halves = (vector(blocks[i : i + 2]) for i in (0, 2))
    upper, lower = (_over_quad(maximum(x[::2], x[1::2])).view(u32) for x in halves)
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
    size = ((pair & (keeps & _MAGNITUDES)).view(bf16) * inverse).view(u16)
    size = minimum(size, constant(element.max, bf16).view(u16))
    exponent = maximum(
        (size.view(u32) & 0x7F807F80).view(u16), constant(element.min_normal, bf16).view(u16)
    )
    shifter = (exponent.view(u32) + (dropped * 0x10001 << bf16.mantissa_bits)).view(bf16)
    rounded = size.view(bf16) + shifter - shifter
    return (rounded * 2.0 ** (element.bias - bf16.bias)).view(u32) | pair & (keeps & _SIGNS)


def _encode_four(pairs: list[Value], scale: Value) -> Value:
    x = vector([half for pair in pairs for half in (pair << 16, pair & 0xFFFF0000)]).view(f32)
    first, second = (ptx.to_e4m3(*two) for two in quotients(x, scale, e4m3).split(2))
    word = ptx.permute_bytes(first.to(u32), second.to(u32), (4, 0, 5, 1))
    return where(scale == scale, word, 0)


def _as_words(placed: list[Value], layout: Layout) -> list[Value]:
    element, words = layout.format.element, []
    lowest = bf16.mantissa_bits - element.mantissa_bits
    for pairs in (placed[:8], placed[8:]):
        moves: list[dict[int, Moves]] = [{} for _ in range(layout.words)]
        for slot in range(16):
            for bit, place in enumerate([*range(lowest, lowest + element.magnitude_bits), 15]):
                word, new = divmod(layout.bit(slot, bit), 32)
                moves[word].setdefault(slot // 2, {})[new] = 16 * (slot % 2) + place
        words += [
            reduce(or_, (gather_bits(pairs[i], some) for i, some in word.items())) for word in moves
        ]
    return words


def _store_words(target: PackedMatrix, row: Index, column: Index, words: list[Value]) -> None:
    mine = target.tile(row, column) + lane()
    for i, word in enumerate(words):
        mine[32 * i] = word


def _widen_range(
    low: Variable, high: Variable, code: Value, greatest: Value, format: Format
) -> None:
    scale = decode_scale(code.view(u32), format.scale)
    low.value = maximum(
        low.value, where((greatest > 0) & (scale > 0), EXPONENT_ORIGIN - exponent_of(scale), 0)
    )
    high.value = maximum(
        high.value, where(scale == scale, exponent_of(scale), NOT_FINITE) + EXPONENT_ORIGIN
    )


def _publish_range(low: Variable, high: Variable) -> None:
    for word, found in enumerate((low, high)):
        raise_to(header("y") + word, found.value.view(u32))
