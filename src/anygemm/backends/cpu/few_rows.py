"""Few rows times quantized weights: the weights stream from memory and are decoded in registers."""

from __future__ import annotations

from operator import add

from anygemm.backends.cpu.chip import Cpu
from anygemm.backends.cpu.decode import StoredTile
from anygemm.backends.cpu.epilogue import CACHE_LINE, Sums
from anygemm.backends.cpu.instructions import prefetch
from anygemm.backends.cpu.pack import Buffer, pack
from anygemm.common.loaders import PackedLoader
from anygemm.common.scheduler import Dequants, Gemm
from anygemm.lang.control import Variable, loop
from anygemm.lang.layouts import COLUMNS
from anygemm.lang.memory import Pointer, argument, shared
from anygemm.lang.threads import block
from anygemm.lang.trace import Kernel
from anygemm.lang.types import f32, i32, u64
from anygemm.lang.values import Value, fma, maximum, minimum, pin, round_up, where
from anygemm.problem.gemm import ProblemKind
from anygemm.problem.layout import PANEL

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


def few_rows(cpu: Cpu, kind: ProblemKind, dequants: Dequants, registers: tuple[int, int]) -> Kernel:
    lanes = cpu.lanes(f32)
    with Kernel("few_rows", cpu.target) as kernel:
        pitch = DEPTH + CACHE_LINE // f32.size
        held = shared(f32, MAX_ROWS * pitch, align=CACHE_LINE)
        activations = Buffer(lambda row, k: held + (row * pitch + k), COLUMNS, f32.x(lanes))
        acc = Sums(f32.x(lanes), False, registers, (MAX_ROWS, MAX_COLUMNS))

        task_columns = argument("task_columns", i32)
        tile = Gemm(kind, dequants).tile(block(), MAX_ROWS, task_columns)
        weights = tile.b
        assert isinstance(weights, PackedLoader)
        layout = weights.matrix.layout
        rows = minimum(MAX_ROWS, tile.stop_row - tile.row)
        columns = minimum(task_columns, weights.shape[0] - tile.column)
        last_vector = round_up(weights.shape[0], PANEL) - lanes
        k_stop = where(rows > 0, maximum(tile.k_stop, tile.k_start + 1), 0)

        with loop(tile.k_start, k_stop, DEPTH) as first_k:
            depth = round_up(minimum(tile.k_stop - first_k, DEPTH), layout.tile_k)
            pack(tile.a, (tile.row, first_k), (round_up(rows, acc.rows), depth), activations)
            with loop(0, columns, acc.columns) as j, loop(0, rows, acc.rows) as i:
                starts = range(0, acc.columns, lanes)
                ns = [minimum(tile.column + j + start, last_vector) for start in starts]
                x = [activations.at(i + r, 0) for r in range(acc.rows)]
                totals = _stream(weights, ns, x, first_k, depth, lanes)
                acc.add(i, j, totals, first_k == tile.k_start)
        with loop(0, rows, acc.rows) as i:
            acc.finish(tile, i, i, minimum(rows - i, acc.rows), columns)
    return kernel


def _stream(
    weights: PackedLoader,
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
    promotes = len(x) <= 2 and min(map(len, blocks)) >= 16 and layout.format.element.emax <= 8
    totals = [[Variable(0, type) for _ in range(len(ns) * (2 - promotes))] for _ in x]
    with loop(0, depth, layout.tile_k) as k:
        for n in ns[:: max(PANEL // lanes, 1)]:
            ahead = weights.matrix.tile(n, first_k + k).advance(PREFETCH_BYTES)
            for offset in range(0, layout.tile_bytes, CACHE_LINE):
                prefetch(ahead.advance(offset))
        tiles = [StoredTile(weights, n, first_k + k, lanes) for n in ns]
        for slots in blocks if promotes else [list(range(layout.tile_k))]:
            acc = [[Variable(0, type) for _ in 2 * ns] for _ in x] if promotes else totals
            for slot in slots[::2]:
                decode = StoredTile.pairs if promotes else StoredTile.scaled_pairs
                decoded = [half for tile in tiles for half in decode(tile, slot // 2)]
                for row, line in zip(x, acc, strict=True):
                    both = (row + k + slot).cast(u64).load().repeat(lanes // 2).view(f32)
                    for total, values in zip(line, decoded, strict=True):
                        updated = fma(both, values, total.value)
                        total.value = pin(updated) if len(x) > 2 else updated
            for line, of_block in zip(totals, acc, strict=True) if promotes else ():
                for total, tile, values in zip(
                    line, tiles, _by_rows(tiles[0], of_block), strict=True
                ):
                    total.value = fma(values, tile.scales(slots[0]), total.value)
    return [
        [total.value for total in line] if promotes else _by_rows(tiles[0], line) for line in totals
    ]


def _by_rows(tile: StoredTile, halves: list[Variable]) -> list[Value]:
    return [
        add(*tile.by_rows(halves[i].value, halves[i + 1].value)) for i in range(0, len(halves), 2)
    ]
