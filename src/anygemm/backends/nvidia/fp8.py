"""Both operands narrow, on Hopper's FP8 tensor cores.

FP8 codes serve as they are stored. FP4 and FP6 become E4M3 with their scales folded in, which
is exact while the scales span few enough binades; `if_ordinary_is` guards what runs if not.
The instruction's accumulator is short, so it only ever sums 128 of K, for half of the rows.
While it does, the next stage's weights are decoded.
"""

from __future__ import annotations

import math
from functools import partial

from anygemm.backends.gpu import scaling
from anygemm.backends.gpu.chip import Gpu
from anygemm.backends.gpu.tiled import ordinary_scales
from anygemm.backends.nvidia import hopper
from anygemm.backends.nvidia.boxes import Boxes, CoreBoxes, PackedBoxes
from anygemm.backends.nvidia.layout import SPAN, FragmentLayout
from anygemm.backends.nvidia.pipeline import Pipeline, Shape, Work
from anygemm.backends.nvidia.weights import WeightTile
from anygemm.backends.plan import Recipe
from anygemm.formats import FORMATS, Format, e4m3, e8m0
from anygemm.lang import (
    Kernel,
    Value,
    Variable,
    argument,
    ceil_div,
    f32,
    fma,
    i32,
    lane,
    loop,
    only_if,
    u8,
    u32,
    vector,
    when,
    where,
)
from anygemm.layout import PANEL
from anygemm.operand import Kind, PackedKind
from anygemm.parts.decoding import Decoding, is_ordinary
from anygemm.parts.dense import batch_digits
from anygemm.parts.factors import PackedFactor, declare_factor
from anygemm.parts.packed import PackedMatrix, exponents
from anygemm.parts.product import Decodings, Product
from anygemm.parts.strands import digits
from anygemm.problem import ProblemKind

DEPTH = 128
STAGED = FragmentLayout(FORMATS["fp8"])
"""Of activations that are not FP8 already."""
TOLERANCE = 2.0**-6
"""Of |A| @ |B|. Each of 128 terms, and each of 4 sums, may lose 2**-13 of the largest."""


def decoding(format: Format) -> Decoding | None:
    """None if it cannot enter. The type `u8` stands for E4M3."""
    if format.element == e4m3 and format.block_length % DEPTH == 0:
        return Decoding(format, u8, folds=False)
    fits = format.element.bits < 8 and format.element.mantissa_bits <= e4m3.mantissa_bits
    if not fits or format.scale != e8m0 or format.block != (1, 32):
        return None
    top = math.floor(math.log2(e4m3.max / format.element.max))
    # Above `highest`, the factor for a block of zeros would have no exponent left.
    return Decoding(format, u8, True, top, int(math.log2(e4m3.min_positive)), highest=top + 4)


def boxes(shape: Shape, b: Kind) -> tuple[Boxes, Boxes]:
    assert isinstance(b, PackedKind)
    tiles = DEPTH // SPAN
    return CoreBoxes("x", PackedKind(STAGED, False), shape.rows, tiles), PackedBoxes(
        "b", b, shape.columns, tiles
    )


def fp8(gpu: Gpu, kind: ProblemKind, decodings: Decodings, shape: Shape) -> Kernel:
    with Kernel("fp8", gpu.target, shape.threads) as kernel:
        pipeline = Pipeline(shape, *boxes(shape, kind.b), DEPTH)
        product = Product(kind, decodings)
        verdict, folds = product.is_ordinary, any(x and x.folds for x in decodings)
        assert verdict is not None
        with when(verdict) if folds else ordinary_scales(gpu, product):
            pipeline.run(
                product, partial(_multiply, pipeline, scaling.interval(kind, decodings)), 240
            )
    return kernel


def _multiply(pipeline: Pipeline, interval: int | None, work: Work) -> list[Value]:
    tile, half = work.tile, pipeline.shape.rows // 2
    halves = range(half), range(half, 2 * half)
    sums, short = [Variable(0, f32.x(half // 2)) for _ in halves], Variable(0, f32.x(half // 2))
    # Two sets of registers take turns, since one must not change while `wgmma` reads it.
    even, odd = ([Variable(0, u32.x(8)) for _ in halves] for _ in range(2))

    def decode(into: Variable, stage: Value, k: Value, number: int) -> None:
        into.value = hopper.pinned(pipeline.weight_tile(tile, stage, 0, k, number).e4m3_fragments())

    def take_stage(k: Value, now: list[Variable], following: list[Variable]) -> None:
        assert isinstance(pipeline.x, CoreBoxes)
        stage, has_next = pipeline.stage.value, k + DEPTH < work.k_stop
        weights = [part for fragments in now for part in fragments.value.split(4)]
        pipeline.advance()
        with when(has_next):
            pipeline.wait_until_full()
        for number, (rows, total) in enumerate(zip(halves, sums, strict=True)):
            scales = 1.0 if interval in (None, scaling.ONCE) else pipeline.scales(tile, 0, k, rows)
            hopper.begin_products()
            for step, x in enumerate(pipeline.x.operands(pipeline.memory(stage)[0], rows.start)):
                hopper.wgmma(short, weights[step], x, u8, adds=step > 0)
            hopper.commit_products()
            decode(following[number], where(has_next, pipeline.stage.value, stage), k, number)
            hopper.wait_for_products(0)
            if number == 1:
                pipeline.release(stage)
            total.value = hopper.pinned(fma(hopper.pinned(short.value), scales, total.value))

    with when(work.k_start < work.k_stop):
        pipeline.wait_until_full()
        for number, fragments in enumerate(even):
            decode(fragments, pipeline.stage.value, work.k_start, number)
    with loop(work.k_start, work.k_stop, 2 * DEPTH) as k:
        take_stage(k, even, odd)
        with when(k + DEPTH < work.k_stop):
            take_stage(k + DEPTH, odd, even)

    if interval == scaling.ONCE:
        for rows, total in zip(halves, sums, strict=True):
            total.value *= pipeline.scales(tile, 0, work.k_start, rows)
    return [vector([total.value for total in sums])]


def stage_activations(index: Value, kind: PackedKind, how: Decoding, batch_rank: int) -> None:
    """A warp turns one tile of "a" into E4M3, in "x"."""
    shape = argument("m", i32), argument("k", i32)
    _, tile, panel, matrix = digits(index, 32, ceil_div(shape[1], SPAN), ceil_div(shape[0], PANEL))
    batch, row, column = batch_digits(matrix, batch_rank), panel * PANEL, tile * SPAN
    source = declare_factor("a", kind, shape, batch, decoding=how, shift=how.shift(exponents("a")))
    assert isinstance(source, PackedFactor)
    words = WeightTile.from_global(source, row, column).e4m3_words()
    target = PackedMatrix.declare("x", STAGED, shape, batch).tile(row, column)
    for i, word in enumerate(words):
        target[32 * i + lane()] = word


def if_ordinary_is(gpu: Gpu, recipe: Recipe, decodings: Decodings, wanted: bool) -> Kernel:
    """Another kernel, to run only if these decodings are exact; or only if they are not."""

    def verdict() -> Value:
        gpu.begin()
        found: Value = is_ordinary(
            [(x, exponents(f"{name}_header")) for x, name in zip(decodings, "ab", strict=True) if x]
        )
        return found if wanted else ~found

    return only_if(recipe.trace(), verdict)
