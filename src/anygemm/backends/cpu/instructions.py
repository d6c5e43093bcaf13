"""The few CPU instructions that LLVM does not find by itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from anygemm.lang.instructions import IndirectCall, Instruction, intrinsic
from anygemm.lang.memory import Pointer
from anygemm.lang.trace import current
from anygemm.lang.types import Type, f32, i8, i16, i32, u8, u32, u64
from anygemm.lang.values import Value, constant, pin

_MXCSR_DEFAULT = 0x1F80


def prefetch(place: Pointer, level: int = 1) -> None:
    """Into the cache of that level. The address need not be valid."""
    operands = [place.address.type, i32, i32, i32]
    intrinsic("prefetch", "llvm.prefetch", [], operands).issue(place, 0, 4 - level, 1)


def look_up_floats(table: Sequence[float], indices: Value) -> Value:
    """Of 16, by the low four bits of each index."""
    operands = [f32.x(16), u32.x(16)]
    name = "llvm.x86.avx512.permvar.sf.512"
    permute = intrinsic("vpermps", name, [f32.x(16)], operands, needs="avx512f")
    return permute(constant(table, f32), indices)


def look_up_bytes(table: Sequence[int], indices: Value) -> Value:
    """Of 16, by indices below 16."""
    if "neon" in current().target.features:
        instruction = intrinsic("tbl", "llvm.aarch64.neon.tbl1.v16i8", [u8.x(16)], [u8.x(16)] * 2)
    else:
        name = "llvm.x86.avx2.pshuf.b"
        instruction = intrinsic("vpshufb", name, [u8.x(32)], [u8.x(32)] * 2, needs="avx2")
    return instruction(constant([*table] * (len(indices) // 16), u8), indices)


class ByteDots:
    """In each 32-bit lane, a sum of products of bytes: 0 to 127 times -127 to 127."""

    def __init__(self, start: Value, largest_product: int) -> None:
        self._total, self._short = start, list[Value]()
        self._room = (2**15 - 1) // (2 * largest_product)

    def add(self, unsigned: Value, signed: Value) -> None:
        """Four products more."""
        features, type = current().target.features, self._total.type
        bytes = unsigned.view(i8), signed.view(i8)
        operands, bits = [x.type for x in bytes], 8 * type.size
        if "vnni" in features:
            dot = intrinsic(
                "vpdpbusd", f"llvm.x86.avx512.vpdpbusd.{bits}", [type], [type, *operands]
            )
            self._total = dot(self._total, *bytes)
        elif "dotprod" in features:
            dot = intrinsic("sdot", "llvm.aarch64.neon.sdot.v4i32.v16i8", [type], [type, *operands])
            self._total = dot(self._total, *bytes)
        else:
            name = {256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}[bits]
            pairs = intrinsic("vpmaddubsw", f"llvm.x86.{name}", [i16.x(bits // 16)], operands)(
                *bytes
            )
            self._short.append(pin(self._short[-1] + pairs) if self._short else pairs)
            if len(self._short) == self._room:
                self._widen()

    def total(self) -> Value:
        if self._short:
            self._widen()
        return self._total

    def _widen(self) -> None:
        short, type = self._short[-1], self._total.type
        name = {256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[8 * type.size]
        self._total += intrinsic("vpmaddwd", f"llvm.x86.{name}", [type], [short.type] * 2)(short, 1)
        self._short = []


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
