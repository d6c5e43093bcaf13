"""Quantizes bfloat16 to FP8 with float scales, bit for bit as the general kernels do.

A thread takes a piece: 16 columns of a row, whose codes are 16 neighbouring bytes of a tile.
"""

from __future__ import annotations

from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.nvidia import instructions as ptx
from anygemm.backends.nvidia import maxima
from anygemm.backends.nvidia.layout import SPAN
from anygemm.backends.plan import Recipe, Step
from anygemm.formats import FORMATS, Format, e4m3
from anygemm.lang import (
    COLUMNS,
    Index,
    Kernel,
    Value,
    Variable,
    barrier,
    block,
    ceil_div,
    constant,
    f32,
    from_lane,
    lane,
    loop,
    maximum,
    minimum,
    round_up,
    shared,
    thread,
    u32,
    vector,
    wave,
    when,
    where,
)
from anygemm.layout import PANEL
from anygemm.operand import Arguments
from anygemm.parts.dense import DenseMatrix
from anygemm.parts.packed import PackedMatrix
from anygemm.parts.quantize import quotients, scale_for
from anygemm.parts.strands import Job, digits, header_words, raise_header, shape

PIECE = 16
GROUP = FORMATS["fp8_group"].block_length
GROUPS = 4
"""That a block takes of each row of a panel."""
HEIGHT = 2
"""Rows that a block takes whole. So few stay in the cache, and their pieces fill a sector."""
PREFETCHED = 16384
"""Columns of each."""


def takes(format: Format) -> bool:
    return format in (FORMATS["fp8_row"], FORMATS["fp8_group"])


def step(gpu: Gpu, job: Job, panels: int, arguments: Arguments) -> Step:
    if job.layout.format.block_length != GROUP:
        # Longer rows get fewer blocks at a time, so that together they still fit the cache.
        threads = 256 if arguments["columns"] <= 6144 else 512
        return Step(Recipe(quantize_rows, (gpu, job, threads)), panels * PANEL // HEIGHT, arguments)
    blocks = panels * ceil_div(arguments["columns"], GROUPS * GROUP)
    return Step(Recipe(quantize_groups, (gpu, job)), blocks, arguments)


def quantize_groups(gpu: Gpu, job: Job) -> Kernel:
    """A few lanes share the groups of a row, and each chooses the scale of one."""
    pieces = GROUP // PIECE
    with Kernel("quantize_groups", gpu.target, PANEL * pieces, blocks_per_core=8) as kernel:
        gpu.begin()
        rows, columns = shape()
        run, panel, matrix = digits(
            block(), ceil_div(columns, GROUPS * GROUP), ceil_div(rows, PANEL)
        )
        (source, target), row = job.matrices(matrix), panel * PANEL + thread() // pieces
        mine = [(run * GROUPS + i) * GROUP + lane() % pieces * PIECE for i in range(GROUPS)]
        loaded, greatest = [_load(source, row, column) for column in mine], constant(0, u32)
        for i, pairs in enumerate(loaded):
            greatest = where(
                lane() % GROUPS == i, maxima.over_lanes(_greatest(pairs), 1, pieces), greatest
            )
        scale, group = _scale_for(greatest, target), run * GROUPS + lane() % pieces

        for i, (column, pairs) in enumerate(zip(mine, loaded, strict=True)):
            of_group = from_lane(scale, lane() // pieces * pieces + i)
            with when(column < round_up(columns, SPAN)):
                _store(target, row, column, pairs, of_group)
        with when((lane() % pieces < GROUPS) & (group * GROUP < columns)):
            _store_scale(target, row, group, scale, greatest)
    return kernel


def quantize_rows(gpu: Gpu, job: Job, threads: int) -> Kernel:
    """A block reads its rows twice, the second time from the cache."""
    with Kernel("quantize_rows", gpu.target, threads, blocks_per_core=1536 // threads) as kernel:
        gpu.begin()
        (rows, columns), of_warps = shape(), shared(u32, threads // 32 * HEIGHT)
        top, matrix = digits(block(), round_up(rows, PANEL) // HEIGHT)
        (source, target), row = job.matrices(matrix), top * HEIGHT + thread() % HEIGHT
        mine = thread() // HEIGHT * PIECE, round_up(columns, SPAN), threads // HEIGHT * PIECE
        with when((thread() < HEIGHT) & (row < rows)):
            ptx.prefetch(source.at(row, 0), minimum(columns, PREFETCHED) * 2)
        found = Variable(0, u32)
        with loop(*mine) as column:
            found.value = maximum(found.value, _greatest(_load(source, row, column)))
        of_warp = maxima.over_lanes(found.value, HEIGHT, 32)
        with when(lane() < HEIGHT):
            of_warps[wave() * HEIGHT + lane()] = of_warp
        barrier()

        greatest = maxima.over_lanes(
            of_warps[lane() % (threads // 32 * HEIGHT)], HEIGHT, threads // 32 * HEIGHT
        )
        scale = _scale_for(greatest, target)
        with loop(*mine) as column:
            _store(target, row, column, _load(source, row, column), scale)
        with when(thread() < HEIGHT):
            _store_scale(target, row, 0, scale, greatest)
    return kernel


def _load(source: DenseMatrix, row: Value, column: Value) -> Value:
    """A piece, as eight pairs."""
    return vector([source.load(row, column + at, 8, COLUMNS).view(u32) for at in (0, 8)])


def _greatest(pairs: Value) -> Value:
    """The magnitude, as a float32's bits."""
    two = maxima.of_pairs(pairs).view(u32)
    return maximum(two << 16, two & 0xFFFF0000)


def _scale_for(greatest: Value, target: PackedMatrix) -> Value:
    return scale_for(greatest.view(f32), target.format, None).view(f32)


def _store_scale(
    target: PackedMatrix, row: Value, group: Index, scale: Value, greatest: Value
) -> None:
    target.scale_pointer(row, group).store(scale.view(u32))
    raise_header(target, header_words((greatest > 0).to(u32), scale.view(u32), target.format))


def _store(target: PackedMatrix, row: Value, column: Value, pairs: Value, scale: Value) -> None:
    x = vector([half for pair in pairs for half in (pair << 16, pair & 0xFFFF0000)]).view(f32)
    codes = [ptx.to_e4m3(*two).to(u32) for two in quotients(x, scale, e4m3).split(2)]
    words = vector([ptx.permute_bytes(codes[i], codes[i + 4], (4, 0, 5, 1)) for i in range(4)])
    offset = target.layout.word_offset(row % PANEL, 0, column % SPAN // PIECE)
    target.tile(row, column).advance(offset).store(where(scale == scale, words, 0))
