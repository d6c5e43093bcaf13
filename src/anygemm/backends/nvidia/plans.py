"""Which of NVIDIA's fast schedules can run a problem, best first."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from anygemm.backends import split_k
from anygemm.backends.gpu.backend import GpuBackend
from anygemm.backends.gpu.generic import gemm_launch
from anygemm.backends.nvidia import shapes
from anygemm.backends.nvidia.dequant import prepass
from anygemm.backends.nvidia.dequant.layout import TILE_K
from anygemm.backends.nvidia.gemm import sm80_small_m, sm90_fp8, sm90_loads, sm90_wgmma
from anygemm.backends.nvidia.gemm.operands import Operands, staged_rows
from anygemm.backends.nvidia.gemm.sm90_pipeline import Shape
from anygemm.common.scaling import constant_run
from anygemm.common.scheduler import Dequants, count_tiles
from anygemm.formats import MAX_EXTENT, dtypes
from anygemm.lang import COLUMNS, bf16
from anygemm.problem.gemm import Problem
from anygemm.problem.layout import PANEL
from anygemm.problem.operand import Arguments, Given, Operand, Packed, PackedKind
from anygemm.runtime.plan import KernelKey, Launch, Plan

FP8_ROWS = 512
"""With fewer, the product is too short to repay the extra launches."""


def fast_plans(backend: GpuBackend, problem: Problem) -> Iterator[Plan]:
    plans = _in_parts(backend, _weights_last(problem))
    return (plan for plan in plans if plan.workspace <= split_k.MAX_WORKSPACE)


def _in_parts(backend: GpuBackend, problem: Problem) -> Iterator[Plan]:
    rows = staged_rows(backend, problem) if _can_copy_weights(problem) else problem.m
    if rows >= problem.m:
        yield from _plans(backend, problem)
        return
    # Copying all the activations at once would take too much workspace.
    parts = [next(_plans(backend, problem.rows(i, i + rows))) for i in range(0, problem.m, rows)]
    steps = tuple(step for part in parts for step in part.launches)
    summary = f"{parts[0].summary}; {rows} rows at a time"
    workspace, tolerance = max(x.workspace for x in parts), max(x.tolerance for x in parts)
    yield replace(
        parts[0], summary=summary, launches=steps, workspace=workspace, tolerance=tolerance
    )


def _plans(backend: GpuBackend, problem: Problem) -> Iterator[Plan]:
    is_hopper, rows = "sm_90a" in backend.gpu.target.features, problem.rows_together
    streams = isinstance(problem.b, Packed) and not problem.b.transposed
    is_few = streams and rows <= shapes.FEW_ROWS * (1 if is_hopper else 4)
    few = Operands.of(backend, problem, along_k=True) if is_few else None
    many = (
        Operands.of(backend, problem, along_k=False)
        if is_hopper and _can_copy_weights(problem)
        else None
    )
    prefers_few = few is not None and (many is None or shapes.streaming_wins(problem))
    if few and prefers_few:
        yield few_rows_plan(few, shapes.for_few_rows(few))
    if many:
        best, *others = (
            partial(_wgmma_plan, many, *choice) for choice in shapes.for_many_rows(many)
        )
        if rows >= FP8_ROWS:
            yield from _fp8_plans(backend, problem, best)
        yield best()
        yield from (other() for other in others)
        if rows < FP8_ROWS:
            yield from _fp8_plans(backend, problem, best)
    if few and not prefers_few:
        yield few_rows_plan(few, shapes.for_few_rows(few))


def _weights_last(problem: Problem) -> Problem:
    """The quantized one; of two, B unless it is short; of none, so that D is stored by rows."""
    a_is_packed, b_is_packed = (isinstance(x, Packed) for x in (problem.a, problem.b))
    if a_is_packed != b_is_packed:
        swaps = a_is_packed
    elif a_is_packed or min(problem.m, problem.n) < 128:
        swaps = problem.n < min(problem.m, FP8_ROWS)
    else:
        swaps = problem.d.kind.axis != COLUMNS
    return problem.transposed() if swaps else problem


def _can_copy_weights(problem: Problem) -> bool:
    b = problem.b
    if len(problem.batch) > sm90_loads.MAX_BATCH_RANK or min(b.strides[:-2], default=0) < 0:
        return False
    if isinstance(b, Packed):
        return True
    return sm90_loads.has_aligned_lines(b) and (b.kind.axis == COLUMNS or b.dtype.itemsize == 2)


def few_rows_plan(operands: Operands, shape: sm80_small_m.Shape) -> Plan:
    problem, backend = operands.problem, operands.backend
    b = problem.b.kind
    assert isinstance(b, PackedKind)
    # In float16, scaling the sums costs less than folding wide scales, and has room for any.
    is_wide = b.layout.format.scale.mantissa_bits == 0 and constant_run(b) % 32 == 0
    dequants = operands.dequants(may_fold=operands.type == bf16 or not is_wide)
    key = KernelKey(
        sm80_small_m.few_rows, (backend.gpu, problem.kind, operands.x_kind, dequants, shape)
    )
    columns = shape.panels * PANEL
    step = gemm_launch(
        backend.gpu, key, problem, (shape.rows, columns), **operands.x.arguments("x")
    )
    summary = f"mma.sync in {operands.type}, {columns} columns a block, K over {shape.warps} warps"
    return operands.plan("few_rows", summary, step)


def _wgmma_plan(operands: Operands, shape: Shape, pieces: int) -> Plan:
    if pieces == 1:
        return many_rows_plan(operands, shape)

    def solve(problem: Problem) -> Plan:
        x = operands.x.broadcast((*problem.batch, *operands.x.shape[-2:]))
        return many_rows_plan(replace(operands, problem=problem, x=x), shape)

    return split_k.split_k(operands.backend, operands.problem, pieces, solve, operands.workspace)


def many_rows_plan(operands: Operands, shape: Shape) -> Plan:
    problem, backend = operands.problem, operands.backend
    x_boxes, b_boxes = sm90_wgmma.boxes(shape, operands.x_kind, problem.b.kind)
    key = KernelKey(
        sm90_wgmma.many_rows,
        (backend.gpu, problem.kind, operands.x_kind, operands.dequants(), shape),
    )
    step = _pipeline_step(
        backend, key, problem, shape, x_boxes.maps(operands.x) | b_boxes.maps(problem.b)
    )
    name = f"many_rows {shape.rows}x{shape.columns}" + f" cluster {shape.splits}" * (
        shape.splits > 1
    )
    summary = (
        f"wgmma in {operands.type}, tiles of {shape.rows} x {shape.columns}, {shape.stages} stages"
    )
    return operands.plan(name, summary, step)


def _pipeline_step(
    backend: GpuBackend, key: KernelKey, problem: Problem, shape: Shape, maps: Arguments
) -> Launch:
    if shape.copied_rows:
        lines = shape.copied_rows if problem.d.kind.axis == COLUMNS else TILE_K
        maps |= sm90_loads.dense_map("d_map", problem.d, lines)
    blocks = count_tiles(problem, shape.rows, shape.columns) * shape.splits
    if shape.splits == 1:
        blocks = min(blocks, backend.gpu.sm_count * shape.blocks_per_sm)
    return gemm_launch(
        backend.gpu, key, problem, (shape.rows, shape.columns), blocks, shape.splits, **maps
    )


def _fp8_plans(
    backend: GpuBackend, problem: Problem, otherwise: Callable[[], Plan]
) -> Iterator[Plan]:
    if problem.d.dtype not in dtypes.HALVES or problem.sizes:
        return
    # What takes the activations' place is copied unless it is FP8, and weights never are.
    turned = [problem.transposed()] if _is_8_bit(problem.b) else []
    ways = [problem, *turned] if _is_8_bit(problem.a) else [*turned, problem]
    if way := next((way for way in ways if _fp8_decodings(way)), None):
        yield fp8_plan(backend, way, otherwise, shapes.for_fp8(backend.gpu, way))


def _is_8_bit(x: Operand) -> bool:
    return isinstance(x, Packed) and x.layout.format.element.bits == 8


def _fp8_decodings(problem: Problem) -> Dequants | None:
    a, b = problem.a, problem.b
    if not (isinstance(a, Packed) and isinstance(b, Packed)) or a.transposed or b.transposed:
        return None
    x, w = sm90_fp8.dequant(a.layout.format), sm90_fp8.dequant(b.layout.format)
    if (
        x is None
        or w is None
        or min(a.strides[:-2], default=0) < 0
        or not _can_copy_weights(problem)
    ):
        return None
    is_once = all(y.folds or y.format.block_length == MAX_EXTENT for y in (x, w))
    fits = math.prod(a.shape) <= split_k.MAX_WORKSPACE
    return (x, w) if (fits if x.folds else is_once or x.format.block_rows % 128 == 0) else None


def fp8_plan(
    backend: GpuBackend, problem: Problem, otherwise: Callable[[], Plan], shape: Shape
) -> Plan:
    gpu, dequants, x = backend.gpu, _fp8_decodings(problem), problem.a
    assert dequants and dequants[0] and isinstance(x, Packed)

    def guarded(step: Launch, wanted: bool) -> Launch:
        key = KernelKey(sm90_fp8.guarded, (gpu, step.key, dequants, wanted))
        headers = {"a_header": Given(problem.a.base), "b_header": Given(problem.b.base)}
        return replace(step, key=key, arguments=step.arguments | headers)

    steps, workspace = [], 0
    if dequants[0].folds:
        source, x = x, Packed.new(prepass.E4M3, x.shape, "workspace")
        steps.append(guarded(prepass.step(gpu, source, x, dequants[0]), wanted=True))
        workspace = x.nbytes
    x_boxes, b_boxes = sm90_fp8.boxes(shape, problem.b.kind)
    key = KernelKey(sm90_fp8.fp8, (gpu, problem.kind, dequants, shape))
    steps.append(
        _pipeline_step(backend, key, problem, shape, x_boxes.maps(x) | b_boxes.maps(problem.b))
    )
    summary = f"wgmma in e4m3, tiles of {shape.rows} x {shape.columns}, promoted every {sm90_fp8.DEPTH} of K"
    if any(each and each.folds for each in dequants):
        fallback = otherwise()
        steps += (guarded(step, wanted=False) for step in fallback.launches)
        workspace = max(workspace, fallback.workspace)
        summary += f"; or, if the scales spread too far, {fallback.name}"
    return Plan("fp8", summary, tuple(steps), workspace, tolerance=sm90_fp8.TOLERANCE)
