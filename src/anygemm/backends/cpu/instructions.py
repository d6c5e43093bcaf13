"""The few CPU instructions that LLVM does not find by itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from anygemm.lang import Pointer, Type, Value, constant, current, f32, i32, u32, u64
from anygemm.lang.instructions import IndirectCall, Instruction, intrinsic

_MXCSR_DEFAULT = 0x1F80

_PERMUTE_8 = intrinsic(
    "vpermps", "llvm.x86.avx2.permps", [f32.x(8)], [f32.x(8), u32.x(8)], needs="avx2"
)
_PERMUTE_16 = intrinsic(
    "vpermps",
    "llvm.x86.avx512.permvar.sf.512",
    [f32.x(16)],
    [f32.x(16), u32.x(16)],
    needs="avx512f",
)
_PERMUTE_32 = intrinsic(
    "vpermi2ps",
    "llvm.x86.avx512.vpermi2var.ps.512",
    [f32.x(16)],
    [f32.x(16), u32.x(16), f32.x(16)],
    needs="avx512f",
)


def look_up_bits(lanes: int) -> int:
    """How many index bits `look_up` can take for a vector of this length."""
    features = current().target.features
    return {16: 5 * ("avx512f" in features), 8: 3 * ("avx2" in features)}.get(lanes, 0)


def look_up(table: Sequence[int], index: Value) -> Value:
    """u32 entries, in one instruction. Index bits beyond the table's are ignored."""
    lanes = len(index)
    entries = list(table) * max(lanes // len(table), 1)
    first, *second = constant(entries, u32).view(f32).split(lanes)
    permute = _PERMUTE_32 if second else _PERMUTE_16 if lanes == 16 else _PERMUTE_8
    return permute(first, index, *second).view(u32)


def prefetch(place: Pointer, level: int = 1) -> None:
    """Into the cache of that level. The address need not be valid."""
    operands = [place.address.type, i32, i32, i32]
    intrinsic("prefetch", "llvm.prefetch", [], operands).issue(place, 0, 4 - level, 1)


def pause() -> None:
    features = current().target.features
    if "x86" in features:
        intrinsic("pause", "llvm.x86.sse2.pause").issue()
    elif "neon" in features:
        intrinsic("yield", "llvm.aarch64.hint", [], [i32]).issue(1)


def call(function: Value, *arguments: Value, result: Type | None = None) -> list[Value]:
    """A C function, by its address."""
    types = tuple(value.type for value in (function, *arguments))
    results = () if result is None else (result,)
    return Instruction("call", results, types, IndirectCall()).issue(function, *arguments)


@contextmanager
def default_float_mode(cell: Pointer) -> Iterator[None]:
    """Nearest-even, with subnormals, whatever this thread had chosen. `cell` is 8 spare bytes."""
    features, cell = current().target.features, cell.cast(u32)
    if "x86" in features:
        load = intrinsic("ldmxcsr", "llvm.x86.sse.ldmxcsr", [], [cell.address.type])
        intrinsic("stmxcsr", "llvm.x86.sse.stmxcsr", [], [cell.address.type]).issue(cell)
        cell[1] = _MXCSR_DEFAULT
        load.issue(cell + 1)
        yield
        load.issue(cell)
    elif "neon" in features:
        write = intrinsic("msr fpcr", "llvm.aarch64.set.fpcr", [], [u64])
        saved = intrinsic("mrs fpcr", "llvm.aarch64.get.fpcr", [u64])()
        write.issue(0)
        yield
        write.issue(saved)
    else:
        yield
