"""Quantizes bfloat16 to NVFP4, bit for bit as the general kernels do.

The tensor scale takes a pass of its own. In both passes a warp takes a few tiles, and a lane
takes two runs of each, whose codes are 16 neighbouring bytes. Nothing is divided by a run's
scale: the seven limits between codes are multiplied by it, and pairs are compared with those.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.nvidia.dequant.layout import TILE_K
from anygemm.backends.nvidia.ptx import sm80
from anygemm.backends.nvidia.quantize import frame
from anygemm.backends.nvidia.quantize.frame import MAGNITUDES, RUN, Request
from anygemm.common.convert import ConversionKind, find_chunk
from anygemm.common.dense import DenseMatrix
from anygemm.common.header import HeaderStatistics, atomic_max
from anygemm.common.numbers import decode_scale
from anygemm.common.quantize import Workspace, quotients
from anygemm.formats import Format, e2m1, e4m3, ue4m3
from anygemm.lang.control import Variable, loop, when
from anygemm.lang.memory import argument
from anygemm.lang.threads import block, lane, wave
from anygemm.lang.trace import Kernel
from anygemm.lang.types import bf16, f32, f64, i32, u8, u32, u64
from anygemm.lang.values import Value, constant, fold, maximum, minimum, round_up, vector, where
from anygemm.problem.layout import PANEL, Layout
from anygemm.runtime.plan import Launch

WARPS = 4
TILES = 4
"""The tiles that each warp takes."""
STRIDE = WARPS * TILE_K
"""The columns from one of a warp's tiles to its next."""
BLOCK_K = TILES * STRIDE


def supports(format: Format) -> bool:
    is_scaled_twice = format.scale == ue4m3 and format.tensor_scale
    return is_scaled_twice and format.element == e2m1 and format.block == (1, RUN)


def launches(request: Request) -> list[Launch]:
    chunks = request.chunks(BLOCK_K)
    return [request.launch(measure_nvfp4, chunks), request.launch(quantize_nvfp4, chunks)]


def measure_nvfp4(gpu: Gpu, conversion: ConversionKind) -> Kernel:
    """Finds each matrix's amax. Runs that are not finite do not count."""
    with Kernel("measure_nvfp4", gpu.target, 32 * WARPS, blocks_per_sm=8) as kernel:
        gpu.begin()
        matrix, row, first = _find_lane(block())
        workspace = Workspace.of(matrix, conversion.layout.format, None)
        source, _ = conversion.matrices(matrix)
        sizes = _amax(vector([_load(source, row, first + i * STRIDE) for i in range(TILES)]))
        amax = frame.max_over_lanes(fold(maximum, where(sizes < math.inf, sizes, 0.0)), 1, 32)
        with when(lane() == 0):
            atomic_max(workspace.start, amax.to(f64).view(u64))
    return kernel


def quantize_nvfp4(gpu: Gpu, conversion: ConversionKind) -> Kernel:
    """Encodes backwards, since what the first pass read last is still in the cache."""
    layout, format = conversion.layout, conversion.layout.format
    with Kernel("quantize_nvfp4", gpu.target, 32 * WARPS, blocks_per_sm=5) as kernel:
        gpu.begin()
        matrix, row, first = _find_lane(argument("count", i32) - 1 - block())
        workspace = Workspace.of(matrix, format, None)
        source, target = conversion.matrices(matrix)
        following = Variable(_load(source, row, first))
        tensor_scale, statistics = workspace.tensor_scale(format), HeaderStatistics(target)
        with when((row == 0) & (first == 0)):
            target.tensor_scale().store(tensor_scale.to(f32))

        stop = minimum(first + BLOCK_K, round_up(target.shape[1], TILE_K))
        with loop(first, stop, STRIDE) as column:
            runs = following.value
            with when(column + STRIDE < stop):
                following.value = _load(source, row, column + STRIDE)
            amax = _amax(runs)
            scales = _scales_for(amax, tensor_scale.to(f32))
            near, far = (
                _encode(run, decode_scale(scales[i], ue4m3), tensor_scale, layout, 2 * i)
                for i, run in enumerate(runs.split(RUN // 2))
            )
            offset = layout.word_offset(row % PANEL, 0, lane() % 2)
            target.tile(row, column).advance(offset).store(near | far)
            target.scale_pointer(row, column // RUN).store(scales.to(u8))
            statistics.add((amax > 0).to(u32), scales)
        statistics.store()
    return kernel


def _find_lane(index: Value) -> tuple[Value, Value, Value]:
    """Gives this lane's matrix, its row, and its column in the warp's first tile."""
    matrix, top, left = find_chunk(index, BLOCK_K)
    return matrix, top + lane() // 2, left + wave() * TILE_K + lane() % 2 * (2 * RUN)


def _load(source: DenseMatrix, row: Value, column: Value) -> Value:
    return vector([frame.load_run(source, row, column + at) for at in (0, RUN)])


def _amax(runs: Value) -> Value:
    return vector([frame.amax_of(run) for run in runs.split(RUN // 2)]).view(f32)


def _scales_for(amax: Value, tensor_scale: Value) -> Value:
    """Gives the scale codes of two runs."""
    nearest = sm80.cvt_e4m3x2(*quotients(amax, tensor_scale, e4m3, e2m1.max)).view(u8).to(u32)
    return where(amax < math.inf, maximum(nearest, (amax > 0).to(u32)), e4m3.max_code + 1)


def _encode(run: Value, scale: Value, tensor_scale: Value, layout: Layout, first: int) -> Value:
    """Gives a word for each fragment, with the codes of pairs `first` and `first + 1` in place."""
    limits = _limits(scale, tensor_scale)
    words = [constant(0, u32)] * layout.frags
    for i, pair in enumerate(run):
        *places, sign = (layout.bit(2 * (first + i // 4), bit) for bit in range(e2m1.bits))
        bits = [*_search(pair & MAGNITUDES, limits)[::-1], pair >> 15 - sign]
        for bit, place in zip(bits, (*places, sign), strict=True):
            words[i % 4] = sm80.lop3_select(0x10001 << place, bit, words[i % 4])
    return where(scale == scale, vector(words), 0)


def _limits(scale: Value, tensor_scale: Value) -> list[Value]:
    """Gives the greatest bfloat16 that rounds to each code but the last, twice in a word."""
    # Lowered by the difference of the biases, a float64 starts with the bits of a bfloat16.
    lowered = tensor_scale * 2.0 ** (bf16.bias - f64.bias) * scale.to(f64)
    found = []
    for code, (below, above) in enumerate(pairwise(e2m1.values[:8].tolist())):
        # A tie goes to the even code, so an odd one ends just short of it. A tie has 31 digits.
        limit = lowered * ((below + above) / 2 * (1 - code % 2 * 2.0**-40))
        bits = (limit.view(u64) >> f64.mantissa_bits - bf16.mantissa_bits).to(u32)
        found.append(bits * 0x10001)
    return found


def _search(sizes: Value, limits: Sequence[Value]) -> list[Value]:
    """Counts the limits that each half exceeds, as a mask for each bit, the highest first."""
    middle = len(limits) // 2
    above = sm80.set_gt_bf16x2(sizes, limits[middle])
    sides = zip(limits[middle + 1 :], limits[:middle], strict=True)
    rest = [sm80.lop3_select(above, upper, lower) for upper, lower in sides]
    return [above, *(_search(sizes, rest) if rest else ())]
