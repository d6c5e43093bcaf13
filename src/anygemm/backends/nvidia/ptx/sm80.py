"""The instructions of Ampere, and a few plain ones that later chips added."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

from anygemm.lang.instructions import Assembly, Instruction, Intrinsic, MatrixInstruction
from anygemm.lang.layouts import LaneLayout, Mode
from anygemm.lang.memory import Pointer
from anygemm.lang.trace import current
from anygemm.lang.types import (
    Type,
    bf16,
    f8,
    f16,
    f32,
    f64,
    global_address,
    i8,
    i32,
    shared_address,
    u16,
    u32,
)
from anygemm.lang.values import Index, Value

__instructions__ = True

PTX_TYPES = {bf16: "bf16", f16: "f16", f32: "f32", f64: "f64", i8: "s8", i32: "s32", f8: "e4m3"}

_QUADS = (Mode(4, columns=2), Mode(8, rows=1))
ACC_LAYOUT = LaneLayout(_QUADS, (Mode(2, columns=1), Mode(2, rows=8)))


def ptx(
    name: str,
    text: str,
    results: Sequence[Type] = (),
    operands: Sequence[Type] = (),
    *,
    needs: str = "sm_80",
    in_place: bool = False,
    settings: tuple[Any, ...] = (),
) -> Instruction:
    spelling = Assembly(text, in_place)
    return Instruction(name, tuple(results), tuple(operands), spelling, needs, settings=settings)


def operand_layouts(type: Type) -> tuple[LaneLayout, LaneLayout]:
    """Gives the layouts of `mma.sync`'s A and B fragments: 16 and 8 rows of 32 bytes."""
    word = 4 // type.size
    lanes = (Mode(4, columns=word), Mode(8, rows=1))
    within, far = Mode(word, columns=1), Mode(2, columns=4 * word)
    return LaneLayout(lanes, (within, Mode(2, rows=8), far)), LaneLayout(lanes, (within, far))


@cache
def mma(type: Type, wide_doubles: bool = False) -> MatrixInstruction:
    """`mma.sync`. Hopper reaches its float64 rate only with the wide form."""
    if type != f64:
        (a, b), c = operand_layouts(type), ACC_LAYOUT
    else:
        lanes = (Mode(4, columns=1), Mode(8, rows=1))
        b = LaneLayout(lanes, (Mode(1 + wide_doubles, columns=4),))
        a = LaneLayout(lanes, (Mode(1 + wide_doubles, rows=8), *b.slots))
        c = ACC_LAYOUT if wide_doubles else LaneLayout(_QUADS, ACC_LAYOUT.slots[:1])
    total = {f64: f64, i8: i32}.get(type, f32)
    name = f"mma.sync.aligned.m{c.shape[0]}n8k{a.shape[1]}"
    types = ".".join(PTX_TYPES[t] for t in (total, type, type, total))
    fragments = [type.x(a.slot_count), type.x(b.slot_count), total.x(c.slot_count)]
    text = f"{name}.row.col.{types} {{%0}}, {{%1}}, {{%2}}, {{%3}};"
    needs = "sm_90" if wide_doubles else "sm_80"
    instruction = ptx("mma", text, fragments[2:], fragments, needs=needs, settings=(a, b, c))
    return MatrixInstruction(name.replace(".aligned", ""), type, total, a, b, c, instruction)


FOUR_ALONG_K = LaneLayout((Mode(8, rows=1), Mode(4, columns=8)), ())
"""The rows that lanes name, for `ldmatrix` to give 8 x 32 elements."""


def ldmatrix(row: Pointer, count: int, transposed: bool = False) -> Value:
    """Lanes 8i to 8i + 7 name the 16-byte rows of matrix i. Each lane gets a word of each."""
    text = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16 {{%0}}, [%1];"
    return ptx("ldmatrix", text, [u32.x(count)], [shared_address], settings=(transposed,))(row)


def movmatrix(pair: Value) -> Value:
    """Transposes 8 x 8 16-bit values, held as `ldmatrix` gives them."""
    text = "movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
    return ptx("movmatrix", text, [pair.type], [pair.type])(pair)


def prmt(low: Value, high: Value, picks: Sequence[int] | Value) -> Value:
    """Picks four of the eight bytes of two words. A `Value` has its picks in four nibbles."""
    selector = picks if isinstance(picks, Value) else sum(x << 4 * i for i, x in enumerate(picks))
    return Instruction("prmt", (u32,), (u32,) * 3, Intrinsic("llvm.nvvm.prmt"), "sm_80")(
        low, high, selector
    )


def lop3_select(mask: Index, ones: Value, zeros: Value) -> Value:
    """Takes `ones` where the mask is set, and else `zeros`. LLVM would use two instructions."""
    text = "lop3.b32 %0, %2, %3, %1, 0xE4;"
    select = Instruction("select_bits", (u32,), (u32,) * 3, Assembly(text), "sm_80", pure=True)
    return select(mask, ones, zeros)


def set_gt_bf16x2(pair: Value, limits: Value) -> Value:
    """Gives a mask of the halves that exceed their limit. LLVM would compare them one by one."""
    text = "set.gt.u32.bf16x2 %0, %1, %2;"
    return Instruction("set.gt", (u32,), (u32, u32), Assembly(text), "sm_90", pure=True)(
        pair, limits
    )


def cvt_e4m3x2(low: Value, high: Value) -> Value:
    """Rounds two floats to E4M3 codes in 16 bits: to nearest even, saturating."""
    text = "cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;"
    return Instruction("cvt.e4m3x2", (u16,), (f32, f32), Assembly(text), "sm_90", pure=True)(
        low, high
    )


def rcp_approx(x: Value) -> Value:
    """Gives 1 / x within a unit in the last place, and exactly for a power of two."""
    text = "rcp.approx.ftz.f32 %0, %1;"
    return Instruction("rcp", (f32,), (f32,), Assembly(text), "sm_80", pure=True)(x)


def cp_async(
    target: Pointer, source: Pointer, valid_bytes: Index, keep: bool = False, size: int = 16
) -> None:
    """Bytes past `valid_bytes` are zeros, and are not read. `keep` caches them in L1."""
    text = f"cp.async.{'ca' if keep else 'cg'}.shared.global [%0], [%1], {size}, %2;"
    copy = ptx("cp.async", text, [], [shared_address, global_address, i32], settings=(size,))
    copy.issue(target, source, valid_bytes)


def cp_async_commit() -> None:
    ptx("cp.async.commit_group", "cp.async.commit_group;").issue()


def cp_async_wait_and_syncwarp(pending: int) -> None:
    """Waits until at most `pending` groups are on their way, so that any lane may read the rest.

    The instruction alone waits only for the copies of its own thread.
    """
    ptx("cp.async.wait_group", f"cp.async.wait_group {pending};", settings=(pending,)).issue()
    syncwarp()


def syncwarp() -> None:
    ptx("bar.warp.sync", "bar.warp.sync -1;").issue()


def prefetch(start: Pointer, size: Index) -> None:
    """Prefetches into L2, if the chip can. L2 is coherent, so this may precede the PDL wait."""
    if "tma" in current().target.features:
        text = "cp.async.bulk.prefetch.L2.global [%0], %1;"
        ptx("prefetch", text, [], [global_address, i32], needs="sm_90").issue(start, size)
