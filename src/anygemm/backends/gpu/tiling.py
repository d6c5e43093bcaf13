"""The shapes that the general kernel can take, and the type it multiplies in."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from anygemm.backends.gpu import promotion
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.smem import tile_bytes
from anygemm.common.scaling import half_type, plain_dequant
from anygemm.common.scheduler import FALLBACK, Dequants
from anygemm.formats import dtypes
from anygemm.lang.instructions import MatrixInstruction
from anygemm.lang.layouts import ROWS, LaneLayout, Mode
from anygemm.lang.types import Type, bf16, f16, f32, f64, i8, i32, u32
from anygemm.lang.values import Value, fma
from anygemm.problem.gemm import ProblemKind
from anygemm.problem.operand import DenseKind, Kind, PackedKind

SHAPES = ((128, 128), (128, 64), (64, 64), (32, 64))
_DEPTHS, _UNROLLS = {1: 64, 2: 32, 4: 16, 8: 16}, {1: 64, 2: 32, 4: 16, 8: 8}
"""By the bytes of an element."""


class Tiling(NamedTuple):
    type: Type
    """Of the operands in shared memory."""
    shape: tuple[int, int]
    waves: tuple[int, int]
    depth: int
    """Of a step along K."""
    unroll: int
    buffers: int
    lane_side: int = 0
    """If not 0, there is no matrix instruction, and each lane multiplies squares this large."""
    scale_every: int = 0
    copies: tuple[bool, bool] = (False, False)
    """Whether A, and B, reach shared memory by asynchronous copies."""
    rebases: bool = False
    """See `Gpu.rebased`."""

    def instruction(self, gpu: Gpu, a_axis: int, b_axis: int) -> MatrixInstruction:
        found = None if self.lane_side else gpu.matrix_instruction(self.type)
        return found or _lane_product(
            self.type, gpu.target.wave_size, self.lane_side, a_axis, b_axis
        )


def operand_type(gpu: Gpu, kind: ProblemKind) -> tuple[Type, Dequants]:
    """The narrowest that holds both exactly and that the chip has an instruction for."""
    if kind.acc_dtype == dtypes.float64:
        return f64, FALLBACK
    if kind.acc_dtype == dtypes.int32:
        return i8 if gpu.matrix_instruction(i8) else i32, FALLBACK
    halves = [type for type in (bf16, f16) if gpu.matrix_instruction(type)]
    type = (
        None if kind.is_complex else half_type(kind.a, kind.b, _step(gpu, halves), halves)
    ) or f32
    a, b = (plain_dequant(x, type, gpu.keeps_subnormals) for x in (kind.a, kind.b))
    return type, (a, b)


def tilings(gpu: Gpu, kind: ProblemKind) -> Iterator[Tiling]:
    """Those that fit the chip, largest first."""
    type, dequants = operand_type(gpu, kind)
    mma, operands = gpu.matrix_instruction(type), (kind.a, kind.b)
    interval = promotion.interval(kind, dequants)
    scale_every = math.gcd(interval, 32) if interval else 0
    can_copy = [gpu.has_cp_async and not kind.is_complex and _is_held_as(x, type) for x in operands]
    depth = 32 if type == f32 and all(can_copy) else _DEPTHS[type.size]
    depth = max(depth, *(_least_extents(x)[1] for x in operands))
    unroll = scale_every or (_UNROLLS[type.size] if mma or type == f32 else 4)

    for shape in SHAPES[_largest_shape(gpu, kind, type, depth, scale_every) :]:
        sides = list(zip(shape, operands, strict=True))
        if any(n < max(_least_extents(x)[0], 2 * mma.shape[0] if mma else 0) for n, x in sides):
            continue
        size = sum(tile_bytes(type, (n, depth), _axis(x)) for n, x in sides)
        is_deep = all(can_copy) and 6 * size <= gpu.smem_capacity
        if buffers := min(gpu.smem_capacity // size, 3 if is_deep else 2):
            waves = (2, 4) if shape == SHAPES[0] and gpu.target.wave_size == 32 else (2, 2)
            copies = can_copy[0] and buffers > 1, can_copy[1] and buffers > 1
            steps = depth if is_deep and type == f32 and shape[0] <= 64 else unroll
            yield Tiling(
                type, shape, waves, depth, steps, buffers, 0 if mma else 4, scale_every, copies
            )


def _largest_shape(gpu: Gpu, kind: ProblemKind, type: Type, depth: int, scale_every: int) -> int:
    """Of `SHAPES`. What takes many registers on its way to shared memory leaves few for sums."""
    mma, operands = gpu.matrix_instruction(type), (kind.a, kind.b)
    packed = [x.layout for x in operands if isinstance(x, PackedKind)]
    if any(len(layout.scale_groups) > 8 for layout in packed):
        return 3 if _least_extents(kind.a)[0] <= 32 and (not mma or mma.shape[0] <= 16) else 2
    is_wide = bool(packed) and type.size > 2 and depth > _DEPTHS[type.size]
    if (
        is_wide
        or scale_every
        or kind.is_complex
        or not (all(map(_is_lean, operands)) and (mma or type == f32))
    ):
        return 2
    # Two float64 blocks of half the size hide each other's barriers.
    return int(type == f64 and gpu.target.wave_size == 32)


def fallback_tiling(gpu: Gpu, kind: ProblemKind) -> Tiling:
    """Small in code and registers, since it rides along in every kernel that has scales."""
    (rows, a_depth), (columns, b_depth) = _least_extents(kind.a), _least_extents(kind.b)
    shape = max(rows, gpu.target.wave_size // 2), max(columns, 32)
    return Tiling(f64, shape, (2, 2), max(a_depth, b_depth, 16), 2, 1, lane_side=2)


def _step(gpu: Gpu, types: list[Type]) -> int:
    instructions = filter(None, map(gpu.matrix_instruction, types))
    return max((mma.shape[2] for mma in instructions), default=1)


def _is_lean(kind: Kind) -> bool:
    if isinstance(kind, PackedKind):
        return kind.layout.format.block_length % 16 == 0
    return kind.aligned or kind.dtype.itemsize == 4


def _is_held_as(kind: Kind, type: Type) -> bool:
    return (
        isinstance(kind, DenseKind)
        and kind.dtype == type.dtype
        and (kind.aligned or type.size >= 4)
    )


def _axis(kind: Kind) -> int:
    return kind.axis if isinstance(kind, DenseKind) else int(not kind.transposed)


def _least_extents(kind: Kind) -> tuple[int, int]:
    """Rows and depth: a stored tile is taken whole."""
    if isinstance(kind, DenseKind):
        return 1, 1
    return (kind.layout.tile_k, 1) if kind.transposed else (1, kind.layout.tile_k)


def _lane_product(
    type: Type, wave_size: int, side: int, a_axis: int, b_axis: int
) -> MatrixInstruction:
    """Plain multiply-adds, dressed as a matrix instruction."""
    depth, down, across = 16 // type.size, wave_size // 8, 8

    def steps(lanes: int, axis: int) -> tuple[int, int]:
        """Of a lane and of a slot, such that loads are whole vectors and in different banks."""
        return (side, 1) if axis == ROWS else (1, lanes)

    (a_lane, a_slot), (b_lane, b_slot) = steps(down, a_axis), steps(across, b_axis)
    along_k = Mode(depth, columns=1)
    a = LaneLayout((Mode(across), Mode(down, a_lane)), (along_k, Mode(side, a_slot)))
    b = LaneLayout((Mode(across, b_lane), Mode(down)), (along_k, Mode(side, b_slot)))
    c = LaneLayout(
        (Mode(across, columns=b_lane), Mode(down, a_lane)),
        (Mode(side, columns=b_slot), Mode(side, a_slot)),
    )

    def apply(left: Value, right: Value, acc: Value) -> Value:
        wrapping = u32 if type == i32 else type
        left, right, acc = (x.view(wrapping) for x in (left, right, acc))
        for k in range(depth):
            rows = left[[slot // side * depth + k for slot in range(side * side)]]
            columns = right[[slot % side * depth + k for slot in range(side * side)]]
            acc = fma(rows, columns, acc)
        return acc.view(type)

    return MatrixInstruction("fma", type, type, a, b, c, apply)
