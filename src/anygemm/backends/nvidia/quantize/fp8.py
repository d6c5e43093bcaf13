"""Quantizes bfloat16 to FP8 with float scales, bit for bit as the general kernels do.

A thread takes a piece, whose codes are 16 neighbouring bytes of a tile.
"""

from __future__ import annotations

from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.nvidia.dequant.layout import TILE_K
from anygemm.backends.nvidia.ptx import sm80
from anygemm.backends.nvidia.quantize.pairs import (
    PIECE,
    as_floats,
    greatest_of,
    greatest_over_lanes,
    load_piece,
)
from anygemm.common.convert import ConversionKind, digits, header_words, raise_header, shape
from anygemm.common.packed import PackedMatrix
from anygemm.common.quantize import quotients, scale_for
from anygemm.formats import FORMATS, Format, e4m3
from anygemm.lang.control import Variable, loop, when
from anygemm.lang.memory import shared
from anygemm.lang.threads import barrier, block, from_lane, lane, thread, wave
from anygemm.lang.trace import Kernel
from anygemm.lang.types import f32, u32
from anygemm.lang.values import Index, Value, ceil_div, constant, maximum, round_up, vector, where
from anygemm.problem.layout import PANEL
from anygemm.problem.operand import Arguments
from anygemm.runtime.plan import KernelKey, Launch

GROUP = FORMATS["fp8_group"].block_length
GROUPS = 4
"""That a block takes of each row of a panel."""
HEIGHT = 2
"""Rows that a block takes whole. Their pieces fill a sector."""
HELD = 4
"""Pieces of those that each thread keeps in registers."""


def takes(format: Format) -> bool:
    return format in (FORMATS["fp8_row"], FORMATS["fp8_group"])


def step(gpu: Gpu, conversion: ConversionKind, panels: int, arguments: Arguments) -> Launch:
    if conversion.layout.format.block_length != GROUP:
        wanted = ceil_div(arguments["columns"] * HEIGHT, HELD * PIECE)
        threads = next((n for n in (128, 256) if n >= wanted), 512)
        return Launch(
            KernelKey(quantize_rows, (gpu, conversion, threads)),
            panels * PANEL // HEIGHT,
            arguments,
        )
    blocks = panels * ceil_div(arguments["columns"], GROUPS * GROUP)
    return Launch(KernelKey(quantize_groups, (gpu, conversion)), blocks, arguments)


def quantize_groups(gpu: Gpu, conversion: ConversionKind) -> Kernel:
    """A few lanes share the groups of a row, and each chooses the scale of one."""
    pieces = GROUP // PIECE
    with Kernel("quantize_groups", gpu.target, PANEL * pieces, blocks_per_sm=8) as kernel:
        gpu.begin()
        rows, columns = shape()
        run, panel, matrix = digits(
            block(), ceil_div(columns, GROUPS * GROUP), ceil_div(rows, PANEL)
        )
        (source, target), row = conversion.matrices(matrix), panel * PANEL + thread() // pieces
        mine = [(run * GROUPS + i) * GROUP + lane() % pieces * PIECE for i in range(GROUPS)]
        loaded, amax = [load_piece(source, row, column) for column in mine], constant(0, u32)
        for i, pairs in enumerate(loaded):
            amax = where(
                lane() % GROUPS == i, greatest_over_lanes(greatest_of(pairs), 1, pieces), amax
            )
        scale, group = _scale_for(amax, target), run * GROUPS + lane() % pieces

        for i, (column, pairs) in enumerate(zip(mine, loaded, strict=True)):
            of_group = from_lane(scale, lane() // pieces * pieces + i)
            with when(column < round_up(columns, TILE_K)):
                _store(target, row, column, pairs, of_group)
        with when((lane() % pieces < GROUPS) & (group * GROUP < columns)):
            _store_scale(target, row, group, scale, amax)
    return kernel


def quantize_rows(gpu: Gpu, conversion: ConversionKind, threads: int) -> Kernel:
    """What a block cannot hold of its rows it reads twice, the second time from the cache."""
    with Kernel("quantize_rows", gpu.target, threads, blocks_per_sm=1024 // threads) as kernel:
        gpu.begin()
        (rows, columns), of_warps = shape(), shared(u32, threads // 32 * HEIGHT)
        top, matrix = digits(block(), round_up(rows, PANEL) // HEIGHT)
        (source, target), row = conversion.matrices(matrix), top * HEIGHT + thread() % HEIGHT
        first, stride = thread() // HEIGHT * PIECE, threads // HEIGHT * PIECE
        rest = first + HELD * stride, round_up(columns, TILE_K), stride
        held = [load_piece(source, row, first + i * stride) for i in range(HELD)]
        found = Variable(greatest_of(vector(held)))
        with loop(*rest) as column:
            found.value = maximum(found.value, greatest_of(load_piece(source, row, column)))
        of_warp = greatest_over_lanes(found.value, HEIGHT, 32)
        with when(lane() < HEIGHT):
            of_warps[wave() * HEIGHT + lane()] = of_warp
        barrier()

        amax = greatest_over_lanes(
            of_warps[lane() % (threads // 32 * HEIGHT)], HEIGHT, threads // 32 * HEIGHT
        )
        scale = _scale_for(amax, target)
        for i, pairs in enumerate(held):
            with when(first + i * stride < round_up(columns, TILE_K)):
                _store(target, row, first + i * stride, pairs, scale)
        with loop(*rest) as column:
            _store(target, row, column, load_piece(source, row, column), scale)
        with when(thread() < HEIGHT):
            _store_scale(target, row, 0, scale, amax)
    return kernel


def _scale_for(amax: Value, target: PackedMatrix) -> Value:
    return scale_for(amax.view(f32), target.format, None).view(f32)


def _store_scale(target: PackedMatrix, row: Value, group: Index, scale: Value, amax: Value) -> None:
    target.scale_pointer(row, group).store(scale.view(u32))
    raise_header(target, header_words((amax > 0).to(u32), scale.view(u32), target.format))


def _store(target: PackedMatrix, row: Value, column: Value, pairs: Value, scale: Value) -> None:
    codes = [
        sm80.cvt_e4m3x2(*two).to(u32) for two in quotients(as_floats(pairs), scale, e4m3).split(2)
    ]
    words = vector([sm80.prmt(codes[i], codes[i + 4], (4, 0, 5, 1)) for i in range(4)])
    offset = target.layout.word_offset(row % PANEL, 0, column % TILE_K // PIECE)
    target.tile(row, column).advance(offset).store(where(scale == scale, words, 0))
