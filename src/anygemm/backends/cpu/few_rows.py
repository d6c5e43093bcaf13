"""Few rows times quantized weights: the weights stream from memory and are decoded in registers."""

from __future__ import annotations

from operator import add

from anygemm.backends.cpu.chip import Cpu
from anygemm.backends.cpu.decode import StoredTile
from anygemm.backends.cpu.instructions import prefetch
from anygemm.backends.cpu.pack import Buffer, pack
from anygemm.backends.cpu.sums import CACHE_LINE, Sums
from anygemm.lang import (
    COLUMNS,
    Kernel,
    Pointer,
    Value,
    Variable,
    argument,
    block,
    f32,
    fma,
    i32,
    loop,
    maximum,
    minimum,
    pin,
    round_up,
    shared,
    u64,
    where,
)
from anygemm.layout import PANEL
from anygemm.parts.factors import PackedFactor
from anygemm.parts.product import Decodings, Product
from anygemm.problem import ProblemKind

MAX_ROWS = 48
MAX_COLUMNS = 1024
DEPTH = 8192
PREFETCH_BYTES = 2048


def most_rows(cpu: Cpu) -> int:
    """Beyond this, decoding each weight once into scratch costs less."""
    return 24 if cpu.registers == 32 else 8


def register_tile(cpu: Cpu, rows: int) -> tuple[int, int]:
    """Rows, and vectors of weights. Each of their products takes two registers."""
    shapes = {32: [(1, 2), (2, 2), (4, 2), (8, 1), (12, 1)], 16: [(1, 2), (2, 1), (4, 1)]}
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
                x = [activations.at(i + r, 0) for r in range(sums.rows)]
                totals = _stream(weights, ns, x, first_k, depth, lanes)
                sums.add(i, j, totals, first_k == tile.k_start)
        with loop(0, rows, sums.rows) as i:
            sums.finish(tile, i, i, minimum(rows - i, sums.rows), columns)
    return kernel


def _stream(
    weights: PackedFactor,
    ns: list[Value],
    x: list[Pointer],
    first_k: Value,
    depth: Value,
    lanes: int,
) -> list[list[Value]]:
    """The sums of each row of `x` with the vector of weights' rows at each of `ns`."""
    layout, type = weights.matrix.layout, f32.x(lanes)
    # With so few rows, scaling each block's sums costs less than scaling its weights.
    blocks = layout.scale_groups
    scales_sums = len(x) <= 2 and min(map(len, blocks)) >= 16 and layout.format.element.emax <= 8
    totals = [[Variable(0, type) for _ in range(len(ns) * (2 - scales_sums))] for _ in x]
    with loop(0, depth, layout.span) as k:
        for n in ns[:: max(PANEL // lanes, 1)]:
            ahead = weights.matrix.tile(n, first_k + k).advance(PREFETCH_BYTES)
            for offset in range(0, layout.tile_bytes, CACHE_LINE):
                prefetch(ahead.advance(offset))
        tiles = [StoredTile(weights, n, first_k + k, lanes) for n in ns]
        for slots in blocks if scales_sums else [list(range(layout.span))]:
            sums = [[Variable(0, type) for _ in 2 * ns] for _ in x] if scales_sums else totals
            for slot in slots[::2]:
                decode = StoredTile.pairs if scales_sums else StoredTile.scaled_pairs
                decoded = [half for tile in tiles for half in decode(tile, slot // 2)]
                for row, line in zip(x, sums, strict=True):
                    both = (row + k + slot).cast(u64).load().repeat(lanes // 2).view(f32)
                    for total, values in zip(line, decoded, strict=True):
                        updated = fma(both, values, total.value)
                        total.value = pin(updated) if len(x) > 2 else updated
            for line, of_block in zip(totals, sums, strict=True) if scales_sums else ():
                for total, tile, values in zip(
                    line, tiles, _by_rows(tiles[0], of_block), strict=True
                ):
                    total.value = fma(values, tile.scales(slots[0]), total.value)
    return [
        [total.value for total in line] if scales_sums else _by_rows(tiles[0], line)
        for line in totals
    ]


def _by_rows(tile: StoredTile, halves: list[Variable]) -> list[Value]:
    return [
        add(*tile.by_rows(halves[i].value, halves[i + 1].value)) for i in range(0, len(halves), 2)
    ]
