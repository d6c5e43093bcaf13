"""Which of AMD's fast schedules can run a problem, and in what shape."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from anygemm.backends import split_k
from anygemm.backends.amd import few_rows, many_rows, scaled, weights
from anygemm.backends.amd.matrix import (
    SCALED_ELEMENTS,
    Matrix,
    has_scaled_wmma,
    scaled_mfma,
    scaled_wmma,
)
from anygemm.backends.gpu.backend import GpuBackend
from anygemm.backends.gpu.generic import gemm_launch
from anygemm.common.numbers import PART_TYPES
from anygemm.common.scaling import constant_run, plain_dequant
from anygemm.common.scheduler import count_tiles
from anygemm.formats import NumberType, dtypes, e8m0
from anygemm.lang import COLUMNS, Target, f32
from anygemm.problem.gemm import Problem
from anygemm.problem.layout import PANEL
from anygemm.problem.operand import Dense, Packed
from anygemm.runtime.plan import KernelKey, Plan

ATOMIC_SPLITS = 4


def fast_plans(backend: GpuBackend, problem: Problem) -> Iterator[Plan]:
    if isinstance(problem.a, Packed) and isinstance(problem.b, Packed):
        yield from _scaled_plans(backend, problem)
    else:
        yield from _decoding_plans(
            backend, problem.transposed() if isinstance(problem.a, Packed) else problem
        )


def atomic_plans(backend: GpuBackend, problem: Problem) -> Iterator[Plan]:
    """D starts as beta * C, and each piece of K is added to it in whatever order they end."""
    adds = (
        problem.d.dtype == problem.acc_dtype
        and problem.output.epilogue is None
        and backend.can_rebase(problem)
    )
    is_float = problem.acc_dtype == dtypes.float32 and "buffer add" in backend.gpu.target.features
    if not (adds and is_float and problem.k > split_k.SLICE_MULTIPLE and problem.sizes is None):
        return
    pieces = split_k.slices_of(problem, ATOMIC_SPLITS)
    pieces = replace(
        pieces, output=replace(pieces.output, d=problem.d.broadcast(pieces.d.shape), is_atomic=True)
    )
    start, inner = (
        backend.tiled(x, backend.best_tiling(x)) for x in (problem.without_product(), pieces)
    )
    summary = (
        f"{inner.summary}; K in {pieces.batch[0]} pieces, added by buffer atomics in any order"
    )
    yield Plan(
        f"{inner.name} atomic split {ATOMIC_SPLITS}", summary, start.launches + inner.launches
    )


def _scaled_instruction(target: Target, a: Packed, b: Packed) -> Matrix | None:
    left, right = a.layout.format, b.layout.format
    elements, scales = (left.element, right.element), (left.scale, right.scale)
    if (
        a.transposed
        or b.transposed
        or left.block != right.block
        or left.block not in ((1, 16), (1, 32))
    ):
        return None
    if "gfx1250" in target.features and has_scaled_wmma(elements, scales):
        assert isinstance(left.scale, NumberType) and isinstance(right.scale, NumberType)
        return scaled_wmma(*elements, (left.scale, right.scale), left.block_length)
    is_mx = scales == (e8m0, e8m0) and left.block_length == 32 and {*elements} <= {*SCALED_ELEMENTS}
    return scaled_mfma(*elements) if is_mx and "gfx950" in target.features else None


def _scaled_plans(backend: GpuBackend, problem: Problem) -> Iterator[Plan]:
    gpu, a, b = backend.gpu, problem.a, problem.b
    assert isinstance(a, Packed) and isinstance(b, Packed)
    mma = _scaled_instruction(gpu.target, a, b)
    if mma is None:
        return
    large = scaled.Shape(256, 256 if gpu.target.wave_size == 64 else 128, (2, 4), 256)
    if large.shared_bytes(a.layout, b.layout) > gpu.smem_capacity or gpu.target.wave_size == 32:
        large = large._replace(depth=128)
    shapes = [large, scaled.Shape(64, 64, (2, 2), 256)]
    fills = 2 * count_tiles(problem, *large[:2]) >= gpu.sm_count and problem.rows_together > 128
    dequants = plain_dequant(a.kind, f32), plain_dequant(b.kind, f32)
    for shape in shapes[:: 1 if fills else -1]:
        key = KernelKey(scaled.scaled, (gpu, problem.kind, dequants, mma, shape))
        summary = f"tiles of {shape.rows} x {shape.columns} x {shape.depth}, on {mma.name}"
        step = gemm_launch(backend.gpu, key, problem, shape[:2])
        yield Plan(f"scaled {shape.rows}x{shape.columns}", summary, (step,))


def _decoding_plans(backend: GpuBackend, problem: Problem) -> Iterator[Plan]:
    gpu, a, b = backend.gpu, problem.a, problem.b
    if (
        not isinstance(b, Packed)
        or b.transposed
        or not isinstance(a, Dense)
        or a.dtype not in dtypes.HALVES
    ):
        return
    type = PART_TYPES[a.dtype]
    mma, dequant = gpu.matrix_instruction(type), plain_dequant(b.kind, type, gpu.keeps_subnormals)
    is_streamable = a.kind.aligned and a.kind.axis == COLUMNS and backend.can_rebase(problem)
    if not isinstance(mma, Matrix) or dequant is None or not is_streamable:
        return
    if not dequant.folds and constant_run(b.kind) % weights.depth(mma):
        return
    settings, rows = (gpu, problem.kind, (None, dequant)), problem.rows_together

    if rows <= 2 * few_rows.ROWS:
        panels = 2 if count_tiles(problem, few_rows.ROWS, 2 * PANEL) >= gpu.sm_count else 1
        key = KernelKey(few_rows.few_rows, (*settings, panels))
        summary = f"weights decoded in registers, K over {few_rows.WAVES} waves, on {mma.name}"
        yield Plan(
            "few_rows",
            summary,
            (gemm_launch(backend.gpu, key, problem, (few_rows.ROWS, panels * PANEL)),),
        )

    # A wave of 32 holds twice the sums in each lane, which leaves no room to scale them.
    has_room = dequant.folds or gpu.target.wave_size == 64
    shape = 128 if rows > 64 and has_room else 64, many_rows.COLUMNS_PER_BLOCK
    key = KernelKey(many_rows.many_rows, (*settings, shape[0]))
    summary = f"weights decoded in registers, tiles of {shape[0]} x {shape[1]}, on {mma.name}"

    def solve(piece: Problem) -> Plan:
        made = key._replace(settings=(gpu, piece.kind, *key.settings[2:]))
        return Plan(
            f"many_rows {shape[0]}x{shape[1]}",
            summary,
            (gemm_launch(backend.gpu, made, piece, shape),),
        )

    splits = backend.splits_to_fill(problem, shape)
    if splits > 1:
        yield split_k.split_k(backend, problem, splits, solve)
    yield solve(problem)
