"""Puts x's K in the order in which act-order weights are stored.

A pre-pass does so into the workspace: with many rows, each block holds a few in shared memory, so
that global memory is read in order. For one or two rows a launch costs too much, so the small-M
kernel calls `hold_rows` and `gather_tile` itself.
"""

from __future__ import annotations

from anygemm.backends import conversions
from anygemm.backends.gpu.backend import GpuBackend
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.smem import SmemTile
from anygemm.backends.nvidia.ptx import sm80
from anygemm.common.convert import digits, shape
from anygemm.common.dense import DenseMatrix
from anygemm.common.numbers import narrow, widen
from anygemm.common.packed import PackedMatrix
from anygemm.formats.dtypes import DType
from anygemm.lang.control import loop
from anygemm.lang.layouts import COLUMNS
from anygemm.lang.memory import Pointer, shared
from anygemm.lang.threads import barrier, block, lane, thread
from anygemm.lang.trace import Kernel, current
from anygemm.lang.types import f32, i32, u16
from anygemm.lang.values import Value, ceil_div, iota, minimum, round_up, vector, where
from anygemm.problem.gemm import Problem
from anygemm.problem.layout import Layout
from anygemm.problem.operand import Dense, DenseKind, Packed
from anygemm.runtime.plan import KernelKey, Launch

THREADS = 512
MAX_ROWS = 4
MAX_ELEMENTS = 1 << 15
"""The most elements that a block holds."""
_VECTOR = 8


def supports(problem: Problem) -> bool:
    return not problem.batch and isinstance(problem.a, Dense)


def launch(backend: GpuBackend, a: Dense, x: Dense, weights: Packed) -> Launch:
    """The rows of `x` are padded to whole vectors."""
    (m, k), gpu = a.shape, backend.gpu
    arguments = conversions.arguments_of(a, x, (m, k)) | weights.arguments("b")
    pitch, settings = max(1 << (k - 1).bit_length(), _VECTOR), (a.kind, x.dtype, weights.layout)
    if m < gpu.sm_count or pitch > MAX_ELEMENTS:
        return backend.each(m * ceil_div(k, 2), gather_pair, settings, arguments)
    rows = min(MAX_ELEMENTS // pitch, MAX_ROWS) if m > 4 * gpu.sm_count else 1
    return Launch(
        KernelKey(gather_rows, (gpu, *settings, rows, pitch)), ceil_div(m, rows), arguments
    )


def gather_pair(index: Value, kind: DenseKind, dtype: DType, layout: Layout) -> None:
    source, target, permutation = _declare(kind, dtype, layout)
    pair, row = (x.to(i32) for x in digits(index, ceil_div(source.shape[1], 2)))
    bits = source.permuted(COLUMNS, permutation).load(row, 2 * pair, 2, COLUMNS)
    target.write(row, 2 * pair, _converted(bits, kind.dtype, dtype), COLUMNS)


def gather_rows(
    gpu: Gpu, kind: DenseKind, dtype: DType, layout: Layout, rows: int, pitch: int
) -> Kernel:
    with Kernel("gather_rows", gpu.target, THREADS) as kernel:
        gpu.begin()
        source, target, permutation = _declare(kind, dtype, layout)
        k, first, held = source.shape[1], block() * rows, shared(u16, rows * pitch)
        with loop(thread() * _VECTOR, k, THREADS * _VECTOR) as column:
            loaded = [source.load(first + i, column, _VECTOR, COLUMNS) for i in range(rows)]
            for i, bits in enumerate(loaded):
                held[i * pitch + column] = _converted(bits, kind.dtype, dtype)
        barrier()
        with loop(thread() * _VECTOR, k, THREADS * _VECTOR) as column:
            order = where(column + iota(_VECTOR) < k, (permutation + column).load(_VECTOR), 0)
            for i in range(rows):
                target.store(
                    first + i, column, vector([held[i * pitch + at] for at in order]), COLUMNS
                )
    return kernel


def hold_rows(x: DenseMatrix, first_row: Value, size: tuple[int, int]) -> list[Pointer]:
    """Commits the block's copies of x's rows to shared memory. Rows past the last repeat it."""
    held = [shared(u16, size[1]) for _ in range(size[0])]
    with loop(thread() * _VECTOR, x.shape[1], current().threads * _VECTOR) as k:
        for i, row in enumerate(held):
            source = x.at(minimum(first_row + i, x.shape[0] - 1), k)
            sm80.cp_async(row + k, source, minimum((x.shape[1] - k) * 2, 16))
    sm80.cp_async_commit()
    return held


def gather_tile(
    held: list[Pointer], permutation: Pointer, columns_left: Value, into: SmemTile
) -> None:
    """A warp fills 64 columns, two to a lane, and then waits for all its lanes."""
    at = 2 * lane()
    order = (permutation + at).load(2)
    for i, row in enumerate(held):
        pair = where(at + iota(2) < columns_left, vector([row[k] for k in order]), 0)
        into.at(i, at).cast(u16).store(pair)
    sm80.syncwarp()


def _declare(
    kind: DenseKind, dtype: DType, layout: Layout
) -> tuple[DenseMatrix, DenseMatrix, Pointer]:
    (m, k), by_rows = shape(), DenseKind(dtype, COLUMNS, contiguous=True, aligned=True)
    source = DenseMatrix.declare("x", kind, (m, k), [])
    target = DenseMatrix.declare("y", by_rows, (m, round_up(k, _VECTOR)), [])
    return source, target, PackedMatrix.declare("b", layout, (m, k), []).permutation()


def _converted(bits: Value, old: DType, new: DType) -> Value:
    return bits if old == new else narrow(widen(bits, old, f32), new)
