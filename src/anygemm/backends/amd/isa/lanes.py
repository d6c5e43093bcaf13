"""Instructions that work lane by lane: DPP8, the half2 dot product, and scaled conversions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from anygemm import formats
from anygemm.formats import NumberType
from anygemm.lang.instructions import MatrixInstruction, intrinsic
from anygemm.lang.layouts import LaneLayout, Mode
from anygemm.lang.types import Type, bf16, boolean, f16, f32, i32, u32
from anygemm.lang.values import Value, ValueLike, vector

__instructions__ = True

CONVERTIBLE = {
    formats.e4m3: "fp8",
    formats.e5m2: "bf8",
    formats.e2m3: "fp6",
    formats.e3m2: "bf6",
    formats.e2m1: "fp4",
}


def dpp8(x: Value, sources: Sequence[int] | int) -> Value:
    """In each group of eight lanes, lane i gets the word of lane `sources[i]`, or all get one's."""
    sources = [sources] * 8 if isinstance(sources, int) else sources
    if len(sources) != 8 or not all(0 <= source < 8 for source in sources):
        raise ValueError(f"DPP8 takes eight lanes from 0 to 7, not {sources}")
    selector = sum(source << 3 * i for i, source in enumerate(sources))
    move = intrinsic("dpp8", "llvm.amdgcn.mov.dpp8", [u32], [u32, i32], needs="dpp8")
    return move(x.view(u32), selector).view(x.type)


def dot2(a: Value, b: Value, c: ValueLike) -> Value:
    """Gives c + a[0] * b[0] + a[1] * b[1], from float16 pairs to float32."""
    operands = [f16.x(2), f16.x(2), f32, boolean]
    return intrinsic("dot2", "llvm.amdgcn.fdot2", [f32], operands, needs="dot2")(a, b, c, False)


@cache
def dpp8_dot(share: str = "a", reuse: int = 4, depth: int = 8) -> MatrixInstruction:
    """A float16 product in which one lane of eight shares its row of A, or of B, with the rest.

    That operand has 32 rows, and the other 8 * `reuse`. LLVM does not fuse a broadcast into a
    dot product, so each broadcast serves `reuse` of them.
    """
    if share not in ("a", "b") or depth % 2:
        raise ValueError(f"share must be 'a' or 'b' and depth even, not {share!r} and {depth}")
    along_k = Mode(depth, columns=1)
    shared = LaneLayout((Mode(32, rows=1),), (along_k,))
    own = LaneLayout((Mode(8, rows=1), Mode(4)), (along_k, Mode(reuse, rows=8)))
    acc_lanes = Mode(8, columns=1), Mode(4, rows=8)
    acc = LaneLayout(acc_lanes, (Mode(reuse, columns=8), Mode(8, rows=1)))

    def apply(a: Value, b: Value, c: Value) -> Value:
        passed, kept = (a, b) if share == "a" else (b, a)
        totals, rows = list(c), [row.split(2) for row in kept.split(depth)]
        for k, pair in enumerate(passed.split(2)):
            for source in range(8):
                broadcast = dpp8(pair, source)
                for slot, row in enumerate(rows, source * reuse):
                    totals[slot] = dot2(broadcast, row[k], totals[slot])
        return vector(totals)

    layouts = (shared, own, acc) if share == "a" else (own, shared, acc.transposed())
    return MatrixInstruction("dpp8 and dot2", f16, f32, *layouts, apply)


def widen(words: Value, element: NumberType, scale: ValueLike, type: Type) -> Value:
    """Converts a stream of codes to float32 or bfloat16, by gfx950's v_cvt_scalef32.

    Only the exponent of the float32 `scale` counts. FP6 comes in multiples of six words.
    """
    is_fp6, parts = element.bits == 6, (False, True) if element.bits == 8 else range(4)
    if element not in CONVERTIBLE or type not in (f32, bf16) or (is_fp6 and len(words) % 6):
        raise ValueError(f"no scaled conversion takes {words.type} of {element} to {type}")
    name = f"llvm.amdgcn.cvt.scalef32.pk{'32' * is_fp6}.{type}.{CONVERTIBLE[element]}"
    operands = [u32.x(6), f32] if is_fp6 else [u32, f32, boolean if element.bits == 8 else i32]
    results, settings = [type.x(32 if is_fp6 else 2)], (element,)
    convert = intrinsic("cvt.scalef32", name, results, operands, needs="gfx950", settings=settings)
    if is_fp6:
        return vector([convert(six, scale) for six in words.split(6)])
    return vector([convert(word, scale, part) for word in words for part in parts])
