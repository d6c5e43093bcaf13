"""What the operands allow the general kernel: its type, its instruction and its tile shapes."""

from __future__ import annotations

from anygemm.backends.gpu.chip import Gpu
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
BLOCK_K = {1: 64, 2: 32, 4: 16, 8: 16}
"""The usual block_k, by the bytes of an element."""


def operand_type(gpu: Gpu, kind: ProblemKind) -> tuple[Type, Dequants]:
    """Gives the narrowest type that holds both operands exactly and that the chip can multiply."""
    if kind.acc_dtype == dtypes.float64:
        return f64, FALLBACK
    if kind.acc_dtype == dtypes.int32:
        return i8 if gpu.matrix_instruction(i8) else i32, FALLBACK
    mma_k = {type: mma.shape[2] for type in (bf16, f16) if (mma := gpu.matrix_instruction(type))}
    half = half_type(kind.a, kind.b, max(mma_k.values(), default=1), list(mma_k))
    type = half if half and not kind.is_complex else f32
    a, b = (plain_dequant(x, type, gpu.keeps_subnormals) for x in (kind.a, kind.b))
    return type, (a, b)


def tile_shapes(
    gpu: Gpu, kind: ProblemKind, type: Type, block_k: int, promotes: bool
) -> list[tuple[int, int]]:
    """Gives the shapes whose accumulators fit in the registers that the loaders leave free."""
    mma, operands = gpu.matrix_instruction(type), (kind.a, kind.b)
    min_m, min_n = (max(min_extents(x)[0], 2 * mma.shape[0] if mma else 0) for x in operands)
    packed = [x.layout for x in operands if isinstance(x, PackedKind)]
    is_wide = bool(packed) and type.size > 2 and block_k > BLOCK_K[type.size]
    is_lean = all(map(_loads_in_few_registers, operands)) and (mma or type == f32)
    if any(len(layout.scale_groups) > 8 for layout in packed):
        largest = (32, 64) if min_m <= 32 else (64, 64)
    elif is_wide or promotes or kind.output.is_gated or kind.is_complex or not is_lean:
        largest = 64, 64
    else:  # Two float64 blocks of half the size hide each other's barriers.
        largest = (128, 64) if type == f64 and gpu.target.wave_size == 32 else (128, 128)
    return [(m, n) for m, n in SHAPES[SHAPES.index(largest) :] if m >= min_m and n >= min_n]


def _loads_in_few_registers(kind: Kind) -> bool:
    if isinstance(kind, PackedKind):
        return kind.layout.format.block_length % 16 == 0
    return kind.aligned or kind.dtype.itemsize == 4


def is_raw(kind: Kind, type: Type) -> bool:
    """Whether an operand is already of this type, in aligned units of at least 4 bytes."""
    if isinstance(kind, PackedKind):
        return False
    return kind.dtype == type.dtype and (kind.aligned or type.size >= 4)


def smem_axis(kind: Kind) -> int:
    return kind.axis if isinstance(kind, DenseKind) else int(not kind.transposed)


def min_extents(kind: Kind) -> tuple[int, int]:
    """Gives the fewest rows and the least K that can be loaded: a packed tile is taken whole."""
    if isinstance(kind, DenseKind):
        return 1, 1
    return (kind.layout.tile_k, 1) if kind.transposed else (1, kind.layout.tile_k)


def fma_as_mma(type: Type, lanes: int, side: int, a_axis: int, b_axis: int) -> MatrixInstruction:
    """Dresses plain FMAs as an MMA, in which each lane accumulates `side` x `side` of D."""
    mma_k, down, across = 16 // type.size, lanes // 8, 8

    # These strides of lanes and slots make each load a whole vector, in banks of its own.
    a_lane, a_slot = (side, 1) if a_axis == ROWS else (1, down)
    b_lane, b_slot = (side, 1) if b_axis == ROWS else (1, across)
    along_k = Mode(mma_k, columns=1)
    a = LaneLayout((Mode(across), Mode(down, a_lane)), (along_k, Mode(side, a_slot)))
    b = LaneLayout((Mode(across, b_lane), Mode(down)), (along_k, Mode(side, b_slot)))
    c_lanes = Mode(across, columns=b_lane), Mode(down, a_lane)
    c = LaneLayout(c_lanes, (Mode(side, columns=b_slot), Mode(side, a_slot)))

    def apply(left: Value, right: Value, acc: Value) -> Value:
        wrapping = u32 if type == i32 else type
        left, right, acc = (x.view(wrapping) for x in (left, right, acc))
        for k in range(mma_k):
            rows = left[[slot // side * mma_k + k for slot in range(side * side)]]
            columns = right[[slot % side * mma_k + k for slot in range(side * side)]]
            acc = fma(rows, columns, acc)
        return acc.view(type)

    return MatrixInstruction("fma", type, type, a, b, c, apply)
