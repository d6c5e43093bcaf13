"""Few rows times quantized weights: the weights stream from memory and are decoded in registers."""

from __future__ import annotations

from anygemm.backends.cpu.chip import Cpu
from anygemm.backends.cpu.decode import tile_columns
from anygemm.backends.cpu.instructions import prefetch
from anygemm.backends.cpu.pack import Buffer, pack
from anygemm.backends.cpu.sums import CACHE_LINE, Sums
from anygemm.lang import (
    COLUMNS,
    Kernel,
    argument,
    block,
    f32,
    fma,
    i32,
    loop,
    maximum,
    minimum,
    round_up,
    shared,
    where,
)
from anygemm.layout import PANEL
from anygemm.parts.factors import PackedFactor
from anygemm.parts.product import Decodings, Product
from anygemm.problem import ProblemKind

MAX_ROWS = 48
MAX_COLUMNS = 1024
DEPTH = 8192
PREFETCH_BYTES = 1024


def register_tile(cpu: Cpu, rows: int) -> tuple[int, int]:
    """Rows, and vectors of weights. Each of those also needs registers for its word and scale."""
    shapes = {32: [(1, 4), (2, 4), (4, 4), (8, 2), (12, 2)], 16: [(1, 2), (2, 2), (4, 2)]}
    return min(shapes[cpu.registers], key=lambda s: -(-rows // s[0]) * (s[0] + 3))


def few_rows(
    cpu: Cpu, kind: ProblemKind, decodings: Decodings, registers: tuple[int, int]
) -> Kernel:
    lanes = cpu.lanes(f32)
    with Kernel("few_rows", cpu.target) as kernel:
        pitch = DEPTH + CACHE_LINE // f32.size
        held = shared(f32, MAX_ROWS * pitch, align=CACHE_LINE)
        activations = Buffer(lambda row, k: held + (row * pitch + k), COLUMNS, f32.x(lanes))
        sums = Sums(f32.x(lanes), False, registers, (MAX_ROWS, MAX_COLUMNS))

        task_columns = argument("task_columns", i32)
        tile = Product(kind, decodings).tile(block(), MAX_ROWS, task_columns)
        weights = tile.b
        assert isinstance(weights, PackedFactor)
        layout = weights.matrix.layout
        rows = minimum(MAX_ROWS, tile.stop_row - tile.row)
        columns = minimum(task_columns, weights.shape[0] - tile.column)
        last_vector = round_up(weights.shape[0], PANEL) - lanes
        k_stop = where(rows > 0, maximum(tile.k_stop, tile.k_start + 1), 0)

        with loop(tile.k_start, k_stop, DEPTH) as first_k:
            depth = round_up(minimum(tile.k_stop - first_k, DEPTH), layout.span)
            pack(tile.a, (tile.row, first_k), (round_up(rows, sums.rows), depth), activations)
            with loop(0, columns, sums.columns) as j, loop(0, rows, sums.rows) as i:
                starts = range(0, sums.columns, lanes)
                ns = [minimum(tile.column + j + start, last_vector) for start in starts]
                accumulators = sums.accumulators(sums.rows)
                with loop(0, depth, layout.span) as k:
                    for n in ns[:: max(PANEL // lanes, 1)]:
                        ahead = weights.matrix.tile(n, first_k + k).advance(PREFETCH_BYTES)
                        for line in range(0, layout.tile_bytes, CACHE_LINE):
                            prefetch(ahead.advance(line))
                    x = activations.at(i, k)
                    streams = [tile_columns(weights, n, first_k + k, lanes) for n in ns]
                    for step, decoded in enumerate(zip(*streams, strict=True)):
                        for r, row in enumerate(accumulators):
                            factor = x[r * pitch + step].repeat(lanes)
                            for accumulator, column in zip(row, decoded, strict=True):
                                accumulator.value = fma(factor, column, accumulator.value)
                sums.add(i, j, accumulators, first_k == tile.k_start)
        with loop(0, rows, sums.rows) as i:
            sums.finish(tile, i, i, minimum(rows - i, sums.rows), columns)
    return kernel
