"""Quantizes bfloat16 to NVFP4, bit for bit as the general kernels do.

The tensor scale takes a pass of its own. In both passes a warp takes a few tiles, and a lane
takes two pieces of each, whose codes are 16 neighbouring bytes. Nothing is divided by a piece's
scale: the seven limits between codes are multiplied by it, and pairs are compared with those.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.nvidia.dequant.layout import TILE_K
from anygemm.backends.nvidia.ptx import sm80
from anygemm.backends.nvidia.quantize.pairs import (
    MAGNITUDES,
    PIECE,
    greatest_of,
    greatest_over_lanes,
    load_piece,
)
from anygemm.common.convert import (
    ConversionKind,
    digits,
    header_words,
    raise_header,
    raise_to,
    shape,
)
from anygemm.common.dense import DenseMatrix
from anygemm.common.numbers import decode_scale
from anygemm.common.packed import PackedMatrix
from anygemm.common.quantize import Workspace, quotients
from anygemm.formats import FORMATS, Format, e2m1, e4m3
from anygemm.lang.control import Variable, loop, when
from anygemm.lang.memory import argument
from anygemm.lang.threads import block, lane, wave
from anygemm.lang.trace import Kernel
from anygemm.lang.types import bf16, f32, f64, i32, u8, u32, u64
from anygemm.lang.values import (
    Value,
    ceil_div,
    constant,
    fold,
    maximum,
    minimum,
    round_up,
    vector,
    where,
)
from anygemm.problem.layout import PANEL, Layout
from anygemm.problem.operand import Arguments
from anygemm.runtime.plan import KernelKey, Launch

NVFP4 = FORMATS["nvfp4"]
WARPS = 4
TILES = 4
"""That a warp takes."""
STRIDE = WARPS * TILE_K
"""Columns from one of them to the next."""


def takes(format: Format) -> bool:
    return format == NVFP4


def steps(gpu: Gpu, conversion: ConversionKind, panels: int, arguments: Arguments) -> list[Launch]:
    blocks = panels * ceil_div(arguments["columns"], TILES * STRIDE)
    return [
        Launch(KernelKey(schedule, (gpu, conversion)), blocks, arguments | {"blocks": blocks})
        for schedule in (measure_nvfp4, quantize_nvfp4)
    ]


class _Share(NamedTuple):
    """A lane's."""

    source: DenseMatrix
    target: PackedMatrix
    workspace: Workspace
    row: Value
    first: Value
    """Its column in the warp's first tile."""

    @classmethod
    def of(cls, conversion: ConversionKind, index: Value) -> _Share:
        rows, columns = shape()
        run, panel, matrix = digits(index, ceil_div(columns, TILES * STRIDE), ceil_div(rows, PANEL))
        first = run * (TILES * STRIDE) + wave() * TILE_K + lane() % 2 * (2 * PIECE)
        workspace = Workspace.of(matrix, NVFP4, None)
        return cls(*conversion.matrices(matrix), workspace, panel * PANEL + lane() // 2, first)

    def load(self, column: Value) -> Value:
        return vector([load_piece(self.source, self.row, column + at) for at in (0, PIECE)])


def measure_nvfp4(gpu: Gpu, conversion: ConversionKind) -> Kernel:
    """Pieces that are not finite do not count."""
    with Kernel("measure_nvfp4", gpu.target, 32 * WARPS, blocks_per_sm=8) as kernel:
        gpu.begin()
        mine = _Share.of(conversion, block())
        sizes = _greatest(vector([mine.load(mine.first + i * STRIDE) for i in range(TILES)]))
        amax = greatest_over_lanes(fold(maximum, where(sizes < math.inf, sizes, 0.0)), 1, 32)
        with when(lane() == 0):
            raise_to(mine.workspace.start, amax.to(f64).view(u64))
    return kernel


def quantize_nvfp4(gpu: Gpu, conversion: ConversionKind) -> Kernel:
    """It starts where the first pass ended, since that part is still in the cache."""
    with Kernel("quantize_nvfp4", gpu.target, 32 * WARPS, blocks_per_sm=5) as kernel:
        gpu.begin()
        mine = _Share.of(conversion, argument("blocks", i32) - 1 - block())
        target, row, following = mine.target, mine.row, Variable(mine.load(mine.first))
        outer, extremes = mine.workspace.tensor_scale(NVFP4), Variable(0, i32.x(2))
        with when((row == 0) & (mine.first == 0)):
            target.tensor_scale().store(outer.to(f32))

        stop = minimum(mine.first + TILES * STRIDE, round_up(target.shape[1], TILE_K))
        with loop(mine.first, stop, STRIDE) as column:
            pieces = following.value
            with when(column + STRIDE < stop):
                following.value = mine.load(column + STRIDE)
            amax = _greatest(pieces)
            scales = _scales_for(amax, outer.to(f32))
            near, far = (
                _encode(
                    piece, decode_scale(scales[i], NVFP4.scale), outer, conversion.layout, 2 * i
                )
                for i, piece in enumerate(pieces.split(PIECE // 2))
            )
            offset = conversion.layout.word_offset(row % PANEL, 0, lane() % 2)
            target.tile(row, column).advance(offset).store(near | far)
            target.scale_pointer(row, column // PIECE).store(scales.to(u8))
            words = header_words((amax > 0).to(u32), scales, NVFP4)
            extremes.value = maximum(extremes.value, vector([maximum(*two) for two in words]))
        raise_header(target, extremes.value)
    return kernel


def _greatest(pieces: Value) -> Value:
    return vector([greatest_of(piece) for piece in pieces.split(PIECE // 2)]).view(f32)


def _scales_for(amax: Value, outer: Value) -> Value:
    """The codes for two pieces."""
    nearest = sm80.cvt_e4m3x2(*quotients(amax, outer, e4m3, e2m1.max)).view(u8).to(u32)
    return where(amax < math.inf, maximum(nearest, (amax > 0).to(u32)), e4m3.max_code + 1)


def _encode(piece: Value, scale: Value, outer: Value, layout: Layout, first: int) -> Value:
    """A word for each fragment, with the codes of pairs `first` and `first + 1` in their places."""
    limits = _limits(scale, outer)
    words = [constant(0, u32)] * layout.frags
    for i, pair in enumerate(piece):
        *places, sign = (layout.bit(2 * (first + i // 4), bit) for bit in range(e2m1.bits))
        bits = [*_search(pair & MAGNITUDES, limits)[::-1], pair >> 15 - sign]
        for bit, place in zip(bits, (*places, sign), strict=True):
            words[i % 4] = sm80.lop3_select(0x10001 << place, bit, words[i % 4])
    return where(scale == scale, vector(words), 0)


def _limits(scale: Value, outer: Value) -> list[Value]:
    """The greatest bfloat16 that rounds to each code but the last, in both halves of a word."""
    # Lowered by the difference of the biases, a float64 starts with the bits of a bfloat16.
    lowered = outer * 2.0 ** (bf16.bias - f64.bias) * scale.to(f64)
    found = []
    for code, (below, above) in enumerate(pairwise(e2m1.values[:8].tolist())):
        # A tie goes to the even code, so an odd one ends just short of it. A tie has 31 digits.
        limit = lowered * ((below + above) / 2 * (1 - code % 2 * 2.0**-40))
        bits = (limit.view(u64) >> f64.mantissa_bits - bf16.mantissa_bits).to(u32)
        found.append(bits * 0x10001)
    return found


def _search(sizes: Value, limits: Sequence[Value]) -> list[Value]:
    """How many of the limits each half exceeds: a mask for each bit, the highest first."""
    middle = len(limits) // 2
    above = sm80.set_gt_bf16x2(sizes, limits[middle])
    sides = zip(limits[middle + 1 :], limits[:middle], strict=True)
    rest = [sm80.lop3_select(above, upper, lower) for upper, lower in sides]
    return [above, *(_search(sizes, rest) if rest else ())]
