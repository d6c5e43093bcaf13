"""Quantizes bfloat16 to FP8 with float scales, bit for bit as the general kernels do.

A thread loads runs into registers, and lanes exchange their amax. It encodes with `cvt`, and
stores each run's codes as 16 neighbouring bytes of a tile.
"""

from __future__ import annotations

from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.nvidia.dequant.layout import TILE_K
from anygemm.backends.nvidia.ptx import sm80
from anygemm.backends.nvidia.quantize import frame
from anygemm.backends.nvidia.quantize.frame import RUN, Request
from anygemm.common.convert import ConversionKind, digits, find_chunk, shape
from anygemm.common.header import header_words, update_header
from anygemm.common.packed import PackedMatrix
from anygemm.common.quantize import quotients, scale_for
from anygemm.formats import Format, e4m3
from anygemm.lang.control import Variable, loop, when
from anygemm.lang.memory import shared
from anygemm.lang.threads import barrier, block, from_lane, lane, thread, wave
from anygemm.lang.trace import Kernel
from anygemm.lang.types import f32, u32
from anygemm.lang.values import Index, Value, ceil_div, constant, maximum, round_up, vector, where
from anygemm.problem.layout import PANEL
from anygemm.runtime.plan import Launch

GROUP = 128
GROUPS = 4
"""The scale groups of each row in a thread block's chunk."""
BLOCK_M = 2
"""The rows that a thread block takes whole, under row scales. Their runs fill a sector."""
HELD = 4
"""The runs of those rows that each thread keeps in registers."""


def supports(format: Format) -> bool:
    by_rows = format.block in ((1, None), (1, GROUP)) and not format.tensor_scale
    return by_rows and format.element == e4m3 and format.scale.bits == 32


def launches(request: Request) -> list[Launch]:
    if request.conversion.layout.format.block_length == GROUP:
        return [request.launch(quantize_groups, request.chunks(GROUPS * GROUP))]
    wanted = ceil_div(request.arguments["columns"] * BLOCK_M, HELD * RUN)
    threads = next((n for n in (128, 256) if n >= wanted), 512)
    return [request.launch(quantize_rows, request.panels * PANEL // BLOCK_M, threads)]


def quantize_groups(gpu: Gpu, conversion: ConversionKind) -> Kernel:
    """A few lanes share the groups of a row, and each chooses the scale of one."""
    runs = GROUP // RUN
    with Kernel("quantize_groups", gpu.target, PANEL * runs, blocks_per_sm=8) as kernel:
        gpu.begin()
        matrix, top, first = find_chunk(block(), GROUPS * GROUP)
        (source, target), row = conversion.matrices(matrix), top + thread() // runs
        mine = [first + i * GROUP + lane() % runs * RUN for i in range(GROUPS)]
        loaded, amax = [frame.load_run(source, row, column) for column in mine], constant(0, u32)
        for i, pairs in enumerate(loaded):
            found = frame.max_over_lanes(frame.amax_of(pairs), 1, runs)
            amax = where(lane() % GROUPS == i, found, amax)
        scale, group = _scale_for(amax, target), first // GROUP + lane() % runs

        for i, (column, pairs) in enumerate(zip(mine, loaded, strict=True)):
            of_group = from_lane(scale, lane() // runs * runs + i)
            with when(column < round_up(source.shape[1], TILE_K)):
                _store(target, row, column, pairs, of_group)
        with when((lane() % runs < GROUPS) & (group * GROUP < source.shape[1])):
            _store_scale(target, row, group, scale, amax)
    return kernel


def quantize_rows(gpu: Gpu, conversion: ConversionKind, threads: int) -> Kernel:
    """A block reads twice what it cannot hold of its rows, the second time from the cache."""
    partials = threads // 32 * BLOCK_M
    with Kernel("quantize_rows", gpu.target, threads, blocks_per_sm=1024 // threads) as kernel:
        gpu.begin()
        (rows, columns), of_warps = shape(), shared(u32, partials)
        top, matrix = digits(block(), round_up(rows, PANEL) // BLOCK_M)
        (source, target), row = conversion.matrices(matrix), top * BLOCK_M + thread() % BLOCK_M
        first, stride = thread() // BLOCK_M * RUN, threads // BLOCK_M * RUN
        rest = first + HELD * stride, round_up(columns, TILE_K), stride
        held = [frame.load_run(source, row, first + i * stride) for i in range(HELD)]
        found = Variable(frame.amax_of(vector(held)))
        with loop(*rest) as column:
            found.value = maximum(found.value, frame.amax_of(frame.load_run(source, row, column)))
        of_warp = frame.max_over_lanes(found.value, BLOCK_M, 32)
        with when(lane() < BLOCK_M):
            of_warps[wave() * BLOCK_M + lane()] = of_warp
        barrier()

        amax = frame.max_over_lanes(of_warps[lane() % partials], BLOCK_M, partials)
        scale = _scale_for(amax, target)
        for i, pairs in enumerate(held):
            with when(first + i * stride < round_up(columns, TILE_K)):
                _store(target, row, first + i * stride, pairs, scale)
        with loop(*rest) as column:
            _store(target, row, column, frame.load_run(source, row, column), scale)
        with when(thread() < BLOCK_M):
            _store_scale(target, row, 0, scale, amax)
    return kernel


def _scale_for(amax: Value, target: PackedMatrix) -> Value:
    return scale_for(amax.view(f32), target.format, None).view(f32)


def _store_scale(target: PackedMatrix, row: Value, group: Index, scale: Value, amax: Value) -> None:
    target.scale_pointer(row, group).store(scale.view(u32))
    update_header(target, header_words((amax > 0).to(u32), scale.view(u32), target.format))


def _store(target: PackedMatrix, row: Value, column: Value, pairs: Value, scale: Value) -> None:
    scaled = quotients(frame.as_floats(pairs), scale, e4m3)
    codes = [sm80.cvt_e4m3x2(*two).to(u32) for two in scaled.split(2)]
    words = vector([sm80.prmt(codes[i], codes[i + 4], (4, 0, 5, 1)) for i in range(4)])
    offset = target.layout.word_offset(row % PANEL, 0, column % TILE_K // RUN)
    target.tile(row, column).advance(offset).store(where(scale == scale, words, 0))
