"""Small M times quantized weights, `few_rows`: the weights are never packed.

A task packs its rows of A as float32. B streams from memory behind a prefetch, is dequantized in
registers, and meets a broadcast pair of A's columns, so each accumulator takes two registers.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import add

from anygemm.backends.cpu import tasks
from anygemm.backends.cpu.chip import Cpu
from anygemm.backends.cpu.dequant import StoredTile
from anygemm.backends.cpu.isa import CACHE_LINE, prefetch
from anygemm.backends.cpu.pack import Pair, Scratch, pack
from anygemm.backends.cpu.tasks import Config, Microtile, Task, fast_dequants
from anygemm.backends.split_k import SLICE_MULTIPLE
from anygemm.common.loaders import PackedLoader
from anygemm.common.packed import PackedMatrix
from anygemm.common.scaling import Accumulator
from anygemm.common.scheduler import Dequants, Gemm
from anygemm.lang import COLUMNS, Kernel, Pointer, Variable, argument, f32, i32, loop, shared, u64
from anygemm.lang.values import Value, ceil_div, fma, fold, minimum, pin, round_up
from anygemm.problem.gemm import Problem, ProblemKind
from anygemm.problem.layout import PANEL, Layout
from anygemm.problem.operand import Packed, PackedKind
from anygemm.runtime.plan import KernelKey, Plan

BLOCK_M = 48
KC = 8192
PREFETCH_BYTES, PREFETCH_ENTRY_BYTES = 4096, 256
MIN_PROMOTED = 16
"""Shorter blocks scale their weights."""
MICROTILES = {32: [(1, 2), (2, 2), (4, 2), (8, 1), (12, 1)], 16: [(1, 2), (2, 1), (4, 1)]}
"""The rows of A and vectors of B that fit in so many registers."""


def supports(problem: Problem) -> bool:
    along_k = not any(x.transposed for x in (problem.a, problem.b) if isinstance(x, Packed))
    has_weights = isinstance(_weights_as_b(problem).b, Packed)
    return has_weights and along_k and fast_dequants(problem) is not None


def is_preferred(cpu: Cpu, problem: Problem) -> bool:
    """With more rows, dequantizing each weight once into scratch costs less."""
    max_rows = 24 if cpu.registers == 32 else 8
    return supports(problem) and _weights_as_b(problem).rows_together <= max_rows


def plan(cpu: Cpu, problem: Problem, max_threads: int) -> Plan:
    problem, lanes = _weights_as_b(problem), cpu.lanes(f32)
    rows, threads = (
        min(problem.rows_together, BLOCK_M),
        tasks.useful_threads(problem, max_threads),
    )
    mr, vectors = min(MICROTILES[cpu.registers], key=lambda s: ceil_div(rows, s[0]) * (s[0] + 3))
    # Several tasks a thread even out their speeds; each packs A anew.
    block_n = min(
        round_up(ceil_div(problem.n, 1 if threads == 1 else 4 * threads), 64),
        tasks.max_columns(problem),
    )
    config = Config(f32.x(lanes), mr, vectors * lanes, KC)
    key = KernelKey(few_rows, (cpu, problem.kind, fast_dequants(problem), config))
    summary = f"{cpu.name}, weights dequantized in registers, {mr} rows at once, {threads} threads"
    return Plan("few_rows", summary, (tasks.launch(key, problem, (BLOCK_M, block_n), threads),))


def _weights_as_b(problem: Problem) -> Problem:
    """Swaps the operands so that B is quantized. Of two quantized ones, the larger streams."""
    ways = (way for way in (problem, problem.transposed()) if isinstance(way.b, Packed))
    return min(ways, key=lambda way: way.m, default=problem)


def few_rows(cpu: Cpu, kind: ProblemKind, dequants: Dequants, config: Config) -> Kernel:
    assert isinstance(kind.b, PackedKind)
    lanes, layout = config.vector.length, kind.b.layout
    uses_sums = _uses_sums(layout, config.mr)
    pitch = KC + uses_sums * KC // MIN_PROMOTED + CACHE_LINE // f32.size
    with Kernel("few_rows", cpu.target) as kernel:
        scratch = shared(f32, BLOCK_M * pitch, align=CACHE_LINE)
        a = Scratch(lambda row, k: scratch + (row * pitch + k), COLUMNS, config.vector)
        shape = BLOCK_M, argument("task_columns", i32)
        task = Task(Gemm(kind, dequants), shape, BLOCK_M, config)
        tile = task.tile
        last = round_up(tile.b.shape[0], PANEL) - lanes
        with loop(tile.k_start, task.k_stop, config.kc) as pc:
            kc = round_up(minimum(tile.k_stop - pc, config.kc), layout.tile_k)
            size = round_up(task.rows, config.mr), kc
            pack(tile.a, (tile.row, pc), size, a)
            if uses_sums:
                _add_up_blocks(a, size, layout)
            for left, b in task.passes:
                assert isinstance(b, PackedLoader)
                with loop(0, task.columns, config.nr) as j, loop(0, task.rows, config.mr) as i:
                    ns = [minimum(tile.column + j + n, last) for n in range(0, config.nr, lanes)]
                    rows = [a.at(i + r, 0) for r in range(config.mr)]
                    acc = _multiply(rows, b, ns, pc, kc, lanes)
                    task.update(i, left + j, acc, pc == tile.k_start)
        with loop(0, task.rows, config.mr) as i:
            task.store(i, held_at=i)
    return kernel


def _promotes(layout: Layout, mr: int) -> bool:
    """With so few rows, promoting each block's sums costs less than scaling its weights."""
    is_long = len(layout.scale_groups[0]) >= MIN_PROMOTED
    return mr <= 2 and is_long and layout.format.element.emax <= 8


def _uses_sums(layout: Layout, mr: int) -> bool:
    """Whether offsets multiply each block's sum of A.

    A zero point cannot: its term would cancel, and leave an error that the bound does not allow.
    """
    return layout.format.offset and _promotes(layout, mr)


def _sum_at(row: Pointer, k: Value, layout: Layout) -> Pointer:
    """The sums of a packed row's blocks follow its values."""
    return row + KC + k // len(layout.scale_groups[0])


def _add_up_blocks(a: Scratch, size: Pair, layout: Layout) -> None:
    length = len(layout.scale_groups[0])
    with loop(0, size[0]) as i, loop(0, size[1], length) as k:
        _sum_at(a.at(i, 0), k, layout).store(fold(add, a.at(i, k).load(length)))


@contextmanager
def _loop_over_tiles(
    b: PackedLoader, ns: list[Value], pc: Value, kc: Value, lanes: int
) -> Iterator[tuple[Value, list[StoredTile]]]:
    """Stored zero points take a dozen instructions to prepare, so a block's tiles share them."""
    format, tile_k = b.matrix.format, b.matrix.layout.tile_k
    span = math.gcd(format.block_length, SLICE_MULTIPLE, KC)
    if format.zero_point == "stored" and span > tile_k:
        with loop(0, kc, span) as start:
            entries = [StoredTile(b, n, pc + start, lanes).first_entries() for n in ns]
            with loop(start, minimum(start + span, kc), tile_k) as k:
                yield (
                    k,
                    [StoredTile(b, n, pc + k, lanes, x) for n, x in zip(ns, entries, strict=True)],
                )
    else:
        with loop(0, kc, tile_k) as k:
            yield k, [StoredTile(b, n, pc + k, lanes) for n in ns]


def _multiply(
    rows: list[Pointer], b: PackedLoader, ns: list[Value], pc: Value, kc: Value, lanes: int
) -> Microtile:
    """Multiplies each of A's `rows` by the `lanes` rows of B at each of `ns`, over `kc` of K."""
    layout, type, blocks = b.matrix.layout, f32.x(lanes), b.matrix.layout.scale_groups
    promotes = _promotes(layout, len(rows))
    # Without pins, LLVM spills in these cases. In the others it orders the work better itself.
    pins = len(rows) > 2 or (len(rows) == 1 and layout.format.is_integer)
    dequantize = StoredTile.pairs if promotes else StoredTile.scaled_pairs
    # FMAs add to two halves for each vector of B. Promotion adds those into one accumulator.
    acc = [[Accumulator(type) for _ in ns * (2 - promotes)] for _ in rows]
    with _loop_over_tiles(b, ns, pc, kc, lanes) as (k, tiles):
        for n in ns[:: max(PANEL // lanes, 1)]:
            _prefetch(b.matrix, n, pc + k)
        for slots in blocks if promotes else [list(range(layout.tile_k))]:
            partials = [[x.partial(promotes) for x in line * (1 + promotes)] for line in acc]
            for slot in slots[::2]:
                weights = [half for tile in tiles for half in dequantize(tile, slot // 2)]
                for row, halves in zip(rows, partials, strict=True):
                    pair = (row + k + slot).cast(u64).load().repeat(lanes // 2).view(f32)
                    for half, values in zip(halves, weights, strict=True):
                        updated = fma(pair, values, half.value)
                        half.value = pin(updated) if pins else updated
            for line, halves in zip(acc, partials, strict=True) if promotes else ():
                for total, tile, x in zip(line, tiles, _add_halves(tiles[0], halves), strict=True):
                    total.promote(x, tile.scales(slots[0]))
            for row, line in zip(rows, acc, strict=True) if _uses_sums(layout, len(rows)) else ():
                of_a = _sum_at(row, k + slots[0], layout).load().repeat(lanes)
                for total, tile in zip(line, tiles, strict=True):
                    total.promote(of_a, tile.offsets(slots[0]))
    return [[x.value for x in line] if promotes else _add_halves(tiles[0], line) for line in acc]


def _prefetch(matrix: PackedMatrix, row: Value, k: Value) -> None:
    """The hardware's prefetcher falls behind when each of several planes is a stream of its own."""
    ahead = matrix.tile(row, k).advance(PREFETCH_BYTES)
    for offset in range(0, matrix.layout.tile_bytes, CACHE_LINE):
        prefetch(ahead.advance(offset))
    for plane in matrix.format.block_planes if matrix.format.superblock else ():
        assert plane.block is not None
        entry = matrix.entry_pointer(plane, row, k // plane.block[1])
        prefetch(entry.advance(PREFETCH_ENTRY_BYTES))


def _add_halves(tile: StoredTile, halves: Sequence[Variable]) -> list[Value]:
    """Adds the sums of the even and the odd columns, which leaves a row of B in each lane."""
    pairs = zip(halves[::2], halves[1::2], strict=True)
    return [add(*tile.by_rows(first.value, second.value)) for first, second in pairs]
