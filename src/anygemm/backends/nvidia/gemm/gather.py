"""A pre-pass for act-order weights: it copies x with its K in the order that they are stored in.

A block holds a few whole rows in shared memory, so that global memory is read and written in order.
"""

from __future__ import annotations

from anygemm.backends import conversions
from anygemm.backends.gpu.chip import Gpu
from anygemm.common.convert import shape
from anygemm.common.dense import DenseMatrix
from anygemm.common.numbers import narrow, widen
from anygemm.common.packed import PackedMatrix
from anygemm.formats.dtypes import DType
from anygemm.lang.control import loop
from anygemm.lang.layouts import COLUMNS
from anygemm.lang.memory import shared
from anygemm.lang.threads import barrier, block, thread
from anygemm.lang.trace import Kernel
from anygemm.lang.types import f32, u16
from anygemm.lang.values import ceil_div, iota, round_up, vector, where
from anygemm.problem.gemm import Problem
from anygemm.problem.layout import Layout
from anygemm.problem.operand import Dense, DenseKind, Packed
from anygemm.runtime.plan import KernelKey, Launch

THREADS = 512
MAX_ELEMENTS = 1 << 15
"""The most elements that a block holds."""
_VECTOR = 8


def supports(problem: Problem) -> bool:
    return not problem.batch and isinstance(problem.a, Dense) and problem.k <= MAX_ELEMENTS


def launch(gpu: Gpu, a: Dense, x: Dense, weights: Packed) -> Launch:
    """The rows of `x` are padded to whole vectors."""
    m, k = a.shape
    pitch = max(1 << (k - 1).bit_length(), _VECTOR)
    rows = min(MAX_ELEMENTS // pitch, 4) if m > 2 * gpu.sm_count else 1
    key = KernelKey(gather, (gpu, a.kind, x.dtype, weights.layout, rows, pitch))
    return Launch(
        key, ceil_div(m, rows), conversions.arguments_of(a, x, (m, k)) | weights.arguments("b")
    )


def gather(
    gpu: Gpu, kind: DenseKind, dtype: DType, layout: Layout, rows: int, pitch: int
) -> Kernel:
    with Kernel("gather", gpu.target, THREADS) as kernel:
        gpu.begin()
        (m, k), first, held = shape(), block() * rows, shared(u16, rows * pitch)
        source = DenseMatrix.declare("x", kind, (m, k), [])
        target = DenseMatrix.declare(
            "y", DenseKind(dtype, COLUMNS, True, True), (m, round_up(k, _VECTOR)), []
        )
        with loop(thread() * _VECTOR, k, THREADS * _VECTOR) as column:
            loaded = [source.load(first + i, column, _VECTOR, COLUMNS) for i in range(rows)]
            for i, bits in enumerate(loaded):
                held[i * pitch + column] = (
                    bits if kind.dtype == dtype else narrow(widen(bits, kind.dtype, f32), dtype)
                )
        barrier()
        permutation = PackedMatrix.declare("b", layout, (m, k), []).permutation()
        with loop(thread() * _VECTOR, k, THREADS * _VECTOR) as column:
            order = where(column + iota(_VECTOR) < k, (permutation + column).load(_VECTOR), 0)
            for i in range(rows):
                target.store(
                    first + i, column, vector([held[i * pitch + at] for at in order]), COLUMNS
                )
    return kernel
