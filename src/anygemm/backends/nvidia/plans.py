"""Which of NVIDIA's fast schedules can run a problem, and in what shape."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from anygemm.backends import conversions
from anygemm.backends.gpu import scaling
from anygemm.backends.gpu.backend import GpuBackend
from anygemm.backends.nvidia import boxes, few_rows, many_rows, stores, weights
from anygemm.backends.plan import Plan, Recipe, Step
from anygemm.formats import dtypes
from anygemm.lang import COLUMNS, Type, bf16, ceil_div, i8, round_up
from anygemm.layout import PANEL
from anygemm.operand import Dense, Packed, PackedKind
from anygemm.parts.decoding import constant_run, half_type, plain_decoding
from anygemm.parts.product import Decodings, count_tiles
from anygemm.problem import Problem

FEW_ROWS = 16
OTHER_SHAPES = 3
"""Of `many_rows`, offered after the best."""
_RESERVED = 1024
"""Bytes of shared memory that each block costs beyond its own."""


@dataclass(frozen=True)
class Operands:
    """A problem whose `b` is the weights, and its activations in a form that copies can read."""

    backend: GpuBackend
    problem: Problem
    type: Type
    x: Dense
    staging: tuple[Step, ...] = ()
    workspace: int = 0

    def decodings(self, may_fold: bool = True) -> Decodings:
        b = self.problem.b.kind
        of_weights = weights.decoding(b, self.type, may_fold) if isinstance(b, PackedKind) else None
        return plain_decoding(self.problem.a.kind, self.type), of_weights

    def plan(self, name: str, summary: str, step: Step) -> Plan:
        note = f"; activations first copied to {self.type}" if self.staging else ""
        return Plan(name, summary + note, (*self.staging, step), self.workspace)


def fast_plans(backend: GpuBackend, problem: Problem) -> Iterator[Plan]:
    problem = _weights_last(problem)
    is_hopper = "sm_90a" in backend.gpu.target.features
    streams = isinstance(problem.b, Packed) and not problem.b.transposed
    few = operands(backend, problem, along_k=True) if streams else None
    if few and problem.rows_together <= (FEW_ROWS if is_hopper else 4 * FEW_ROWS):
        yield few_rows_plan(few, few_rows_shape(few))
    many = (
        operands(backend, problem, along_k=False)
        if is_hopper and _can_copy_weights(problem)
        else None
    )
    if many:
        for shape in sorted(many_rows_shapes(many), key=lambda s: _cycles(many, s))[
            : 1 + OTHER_SHAPES
        ]:
            yield many_rows_plan(many, shape)


def operands(backend: GpuBackend, problem: Problem, along_k: bool) -> Operands | None:
    """`along_k` asks for activations whose rows are contiguous."""
    a, b = problem.a, problem.b
    type = i8 if problem.sums == dtypes.int32 else half_type(a.kind, b.kind, weights.STEP)
    if type is None or problem.is_complex or not problem.k:
        return None
    if (isinstance(a, Packed) and type != bf16) or (isinstance(b, Dense) and b.dtype != type.dtype):
        return None
    if isinstance(a, Dense) and a.dtype == type.dtype and boxes.has_aligned_lines(a):
        may_be_turned = not along_k and type.size == 2 and problem.m >= 64
        if a.kind.axis == COLUMNS or may_be_turned:
            return Operands(backend, problem, type, a)

    distinct = [n if step else 1 for n, step in zip(a.batch, a.strides, strict=False)]
    a = a.with_batch(distinct, a.strides[:-2])
    padded = Dense.in_workspace((*a.shape[:-1], round_up(problem.k, 16)), type.dtype)
    x = replace(padded, shape=a.shape)
    if isinstance(a, Packed):
        decoding = plain_decoding(a.kind, type)
        step = conversions.dequantize(backend, a, x, bool(decoding and decoding.folds), False)
    else:
        step = conversions.copy(backend, a, x)
    size = math.prod(padded.shape) * type.size
    return Operands(backend, problem, type, x.broadcast(problem.a.shape), (step,), size)


def _weights_last(problem: Problem) -> Problem:
    """The quantized operand; of two, the larger; of none, so that D's rows are contiguous."""
    a_is_packed, b_is_packed = (isinstance(x, Packed) for x in (problem.a, problem.b))
    if a_is_packed != b_is_packed:
        swaps = a_is_packed
    elif a_is_packed or min(problem.m, problem.n) < 128:
        swaps = problem.m > problem.n
    else:
        swaps = problem.d.kind.axis != COLUMNS
    return problem.transposed() if swaps else problem


def _can_copy_weights(problem: Problem) -> bool:
    b = problem.b
    if len(problem.batch) > boxes.MAX_BATCH_RANK or min(b.strides[:-2], default=0) < 0:
        return False
    if isinstance(b, Packed):
        return True
    return boxes.has_aligned_lines(b) and (b.kind.axis == COLUMNS or b.dtype.itemsize == 2)


# Few rows


def few_rows_shape(operands: Operands) -> few_rows.Shape:
    """As many panels to a block as give each SM one block, or an equal number of them."""
    problem, gpu = operands.problem, operands.backend.gpu
    assert isinstance(problem.b, Packed)
    rows = (
        16
        if operands.problem.rows_together > 8
        else 8
        if operands.problem.rows_together > 2 or problem.sizes
        else 2
    )
    if isinstance(problem.a, Packed) and problem.m > rows:
        rows = 16
    total, most = count_tiles(problem, rows, PANEL), 8 if rows < 16 else 4
    if not weights.streamed_scale_bytes(problem.b.layout):
        most = 2 if len(problem.b.layout.scale_groups) <= 2 else 1  # look-ups take registers
    rounds = ceil_div(total, most * gpu.cores)
    panels = ceil_div(total, rounds * gpu.cores) if rounds <= 2 else min(most, 4)
    # A lone block takes its whole SM, or the next kernel's would come to lie two on some.
    room = gpu.shared_limit if rounds == 1 else gpu.shared_limit // 2 - _RESERVED
    sizes = product((16, 8, 4)[rounds > 1 :], (3, 2))
    shapes = [few_rows.Shape(rows, panels, warps, 1, stages, 32) for warps, stages in sizes]
    return next((s for s in shapes if s.shared_bytes(problem.b.layout) <= room), shapes[-1])


def few_rows_plan(operands: Operands, shape: few_rows.Shape) -> Plan:
    problem, backend = operands.problem, operands.backend
    b = problem.b.kind
    assert isinstance(b, PackedKind)
    # In float16, scaling the sums costs less than folding wide scales, and has room for any.
    is_wide = b.layout.format.scale.mantissa_bits == 0 and constant_run(b) % 32 == 0
    decodings = operands.decodings(may_fold=operands.type == bf16 or not is_wide)
    recipe = Recipe(
        few_rows.few_rows,
        (backend.gpu, problem.kind, operands.x.kind._replace(aligned=True), decodings, shape),
    )
    columns = shape.panels * PANEL
    step = backend.product_step(recipe, problem, (shape.rows, columns), **operands.x.arguments("x"))
    summary = f"mma.sync in {operands.type}, {columns} columns a block, K over {shape.warps} warps"
    return operands.plan("few_rows", summary, step)


# Many rows


def many_rows_shapes(operands: Operands) -> Iterator[many_rows.Shape]:
    problem = operands.problem
    interval = scaling.interval(problem.kind, operands.decodings())
    # Scales that multiply the sums take as many registers again.
    b = problem.b
    has_odd_blocks = isinstance(b, Packed) and b.layout.format.block_length % 16
    most_sums = 256 if interval is None and not has_odd_blocks else 128
    if (of_a := operands.decodings()[0]) and not of_a.folds and interval != scaling.ONCE:
        most_sums = 64 if interval and interval >= 64 else 32
    for rows in (16, 32, 64, 128, 256):
        is_too_tall = rows >= 2 * max(operands.problem.rows_together, 16)
        if is_too_tall or not _least_rows(operands) <= rows <= max(
            most_sums, _least_rows(operands)
        ):
            continue
        for slabs in (1, 2) if 2 * rows <= most_sums and rows >= 64 else (1,):
            for splits in (1, 2, 3, 4, 8):
                tiles = count_tiles(problem, rows, 128 * slabs)
                has_room = (
                    tiles * splits <= 2 * operands.backend.gpu.cores and problem.k >= 128 * splits
                )
                if splits == 1 or has_room:
                    yield from filter(
                        None, [fitted(operands, many_rows.Shape(rows, slabs, 1, 0, splits))]
                    )


def fitted(operands: Operands, shape: many_rows.Shape) -> many_rows.Shape | None:
    """With the best store, and as many stages as fit."""
    problem, gpu = operands.problem, operands.backend.gpu
    if shape.splits == 1 and shape.rows >= 64 and _can_copy_result(problem):
        shape = shape._replace(copied_rows=min(shape.rows, 128))
    axis = COLUMNS if problem.sizes else problem.d.kind.axis
    layout = shape.rows, shape.columns, many_rows.GROUPS, axis, shape.splits, shape.copied_rows
    room = (gpu.shared_limit + _RESERVED) // shape.blocks_per_core - 3 * _RESERVED
    for_stores = stores.shared_bytes(*layout)
    stage = sum(part.size for part in shape.boxes(operands.x.kind, problem.b.kind))
    stages = min((room - for_stores * (shape.splits == 1)) // stage, shape.stages or 8)
    return shape._replace(stages=stages) if stages >= 2 and for_stores <= room else None


def many_rows_plan(operands: Operands, shape: many_rows.Shape) -> Plan:
    problem, backend, x = operands.problem, operands.backend, operands.x
    x_kind = x.kind._replace(aligned=True)
    x_boxes, b_boxes = shape.boxes(x_kind, problem.b.kind)
    maps = x_boxes.maps(x) | b_boxes.maps(problem.b)
    if shape.copied_rows:
        maps |= boxes.dense_map("d_map", problem.d, shape.copied_rows)
    tile = shape.rows, shape.columns * (1 + shape.pairs)
    clusters = count_tiles(problem, *tile)
    if shape.splits == 1:
        clusters = min(clusters, backend.gpu.cores * shape.blocks_per_core // shape.cluster)
    recipe = Recipe(
        many_rows.many_rows, (backend.gpu, problem.kind, x_kind, operands.decodings(), shape)
    )
    step = backend.product_step(
        recipe, problem, tile, clusters * shape.cluster, shape.cluster, **maps
    )
    name = f"many_rows {shape.rows}x{shape.columns}" + f" split {shape.splits}" * (shape.splits > 1)
    summary = (
        f"wgmma in {operands.type}, tiles of {shape.rows} x {shape.columns}, {shape.stages} stages"
    )
    return operands.plan(name + " in pairs" * shape.pairs, summary, step)


def _least_rows(operands: Operands) -> int:
    a = operands.problem.a
    return 64 if operands.x.kind.axis != COLUMNS or (isinstance(a, Packed) and a.transposed) else 16


def _can_copy_result(problem: Problem) -> bool:
    c, d = problem.c, problem.d
    is_plain = problem.sizes is None and (
        problem.epilogue is None or problem.epilogue.name == "relu"
    )
    is_bias = c is None or (
        c.strides[-2] == 0 and c.dtype.itemsize <= 4 and c.dtype != dtypes.int32
    )
    is_row_major = d.kind.axis == COLUMNS and boxes.has_aligned_lines(d)
    return (
        is_plain
        and is_bias
        and is_row_major
        and d.dtype in dtypes.HALVES
        and problem.sums == dtypes.float32
    )


def _cycles(operands: Operands, shape: many_rows.Shape) -> float:
    problem, cores = operands.problem, operands.backend.gpu.cores
    rounds = ceil_div(count_tiles(problem, shape.rows, shape.columns) * shape.splits, cores)
    per_step = max(4 * shape.rows * shape.slabs, 320 * shape.slabs) + shape.rows / 4
    storing = 1500 + shape.rows * shape.slabs * (8 if shape.splits == 1 else 24)
    return rounds * (ceil_div(problem.k, 64 * shape.splits) * per_step + storing)
