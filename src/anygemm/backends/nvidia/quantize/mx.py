"""Quantizes bfloat16 to an MX format at the speed of memory, bit for bit as the general kernels do.

A warp copies a chunk into shared memory with `cp.async`, and `ldmatrix` then hands each lane
the pairs of its own fragments. They are encoded a pair at a time, in 16-bit arithmetic.
"""

from __future__ import annotations

from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.smem import SmemTile
from anygemm.backends.nvidia.dequant.bit_tricks import packed_words
from anygemm.backends.nvidia.dequant.layout import TILE_K
from anygemm.backends.nvidia.ptx import sm80
from anygemm.backends.nvidia.quantize import frame
from anygemm.backends.nvidia.quantize.frame import MAGNITUDES, Request
from anygemm.common.convert import ConversionKind, find_chunk, shape
from anygemm.common.dense import DenseMatrix
from anygemm.common.header import HeaderStatistics
from anygemm.common.quantize import scale_for
from anygemm.formats import FixedPointType, Format, NumberType, e8m0
from anygemm.lang.control import loop, when
from anygemm.lang.layouts import COLUMNS
from anygemm.lang.memory import argument
from anygemm.lang.threads import block, from_lane, lane, wave
from anygemm.lang.trace import Kernel
from anygemm.lang.types import bf16, f32, i64, u8, u16, u32
from anygemm.lang.values import Value, constant, maximum, minimum, vector, where
from anygemm.problem.layout import PANEL
from anygemm.runtime.plan import Launch

BLOCK_K = 4 * TILE_K
"""The columns in a warp's chunk."""
WARPS = 4
_SIGNS = 0x80008000


def supports(format: Format) -> bool:
    is_float = format.element.has_negative_zero and not isinstance(format.element, FixedPointType)
    return is_float and format.scale == e8m0 and format.block == (1, 32) and not format.tensor_scale


def launches(request: Request) -> list[Launch]:
    return [request.launch(quantize_blocks, request.chunks(BLOCK_K), request.rule, per_block=WARPS)]


def quantize_blocks(gpu: Gpu, conversion: ConversionKind, rule: str | None) -> Kernel:
    """Each lane of a quad chooses one of the four scales that the quad's fragments have."""
    layout, format = conversion.layout, conversion.layout.format
    with Kernel("quantize_blocks", gpu.target, 32 * WARPS, blocks_per_sm=6) as kernel:
        gpu.begin()
        (_, columns), index = shape(), block().to(i64) * WARPS + wave()
        smem = SmemTile.allocate(bf16, (PANEL, BLOCK_K), COLUMNS, WARPS).copy(wave())
        with when(index < argument("count", i64)):
            matrix, row, first = find_chunk(index, BLOCK_K)
            source, target = conversion.matrices(matrix)
            statistics = HeaderStatistics(target)
            sm80.syncwarp()
            _copy_chunk(source, smem, row, first + lane() * 8)
            sm80.cp_async_wait_and_syncwarp(0)
            mine = smem.corner(*sm80.FOUR_ALONG_K.origin(lane()))
            with loop(0, minimum(columns - first, BLOCK_K), TILE_K) as at:
                column, places = first + at, (mine.at(i, at + k) for i in (0, 8) for k in (0, 32))
                pairs = [pair for place in places for pair in sm80.ldmatrix(place, 4)]
                amax = _amax_of_my_block(pairs)
                scale = scale_for(amax, format, rule)
                target.scale_pointer(row, column // 32)[lane()] = scale.to(u8)
                scales = [from_lane(scale, lane() // 4 * 4 + i) for i in range(4)]
                codes = [_encode(x, scales[i // 4], format.element) for i, x in enumerate(pairs)]
                upper, lower = (packed_words(codes[i : i + 8], layout, bf16) for i in (0, 8))
                for i, word in enumerate(upper + lower):
                    target.tile(row, column)[32 * i + lane()] = word
                statistics.add((amax > 0).to(u32), scale.view(u32))
            statistics.store()
    return kernel


def _copy_chunk(source: DenseMatrix, smem: SmemTile, row: Value, column: Value) -> None:
    """Starts this lane's copies: eight columns of each row, or zeros past the edge."""
    for i in range(PANEL):
        valid = where((row + i < source.shape[0]) & (column < source.shape[1]), 16, 0)
        sm80.cp_async(smem.at(i, lane() * 8), source.at(row + i, column), valid)
    sm80.cp_async_commit()


def _amax_of_my_block(pairs: list[Value]) -> Value:
    blocks = [frame.amax_of_halves(pairs[i : i + 4]) for i in range(0, 16, 4)]
    halves = (vector(blocks[i : i + 2]) for i in (0, 2))
    upper, lower = (frame.max_over_lanes(maximum(x[::2], x[1::2]), 1, 4).view(u32) for x in halves)
    two = where(lane() % 4 < 2, upper, lower)
    return where(lane() % 2 == 0, two << 16, two & 0xFFFF0000).view(f32)


def _encode(pair: Value, scale: Value, element: NumberType) -> Value:
    """Gives two codes under an E8M0 scale, with their fields where a bfloat16 has its own."""
    keeps = where(scale == 0xFF, constant(0, u32), 0xFFFFFFFF)
    dropped, binade = bf16.mantissa_bits - element.mantissa_bits, 0x10001 << bf16.mantissa_bits
    inverse = ((254 - minimum(scale, 253)).view(u32) * binade).view(bf16)
    size = ((pair & (keeps & MAGNITUDES)).view(bf16) * inverse).view(u16)
    size = minimum(size, constant(element.max, bf16).view(u16))
    exponent = (size.view(u32) & 0x7F807F80).view(u16)
    exponent = maximum(exponent, constant(element.min_normal, bf16).view(u16))
    shifter = (exponent.view(u32) + dropped * binade).view(bf16)
    rounded = size.view(bf16) + shifter - shifter
    return (rounded * 2.0 ** (element.bias - bf16.bias)).view(u32) | pair & (keeps & _SIGNS)
