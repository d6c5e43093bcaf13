"""The few CPU instructions that LLVM does not find by itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from anygemm.lang.instructions import IndirectCall, Instruction, intrinsic
from anygemm.lang.memory import Pointer
from anygemm.lang.trace import current
from anygemm.lang.types import Type, f32, i8, i16, i32, u8, u32, u64
from anygemm.lang.values import Value, constant, pin

CACHE_LINE = 64
_MXCSR_DEFAULT = 0x1F80


def prefetch(place: Pointer, level: int = 1) -> None:
    """Fetches a line into the cache of that level. The address need not be valid."""
    operands = [place.address.type, i32, i32, i32]
    intrinsic("prefetch", "llvm.prefetch", [], operands).issue(place, 0, 4 - level, 1)


def look_up_floats(table: Sequence[float], indices: Value) -> Value:
    """Picks from 16 floats by the low four bits of each index."""
    name = "x86.avx512.permvar.sf.512"
    return _apply("vpermps", name, f32.x(16), constant(table, f32), indices, needs="avx512f")


def look_up_bytes(table: Sequence[int], indices: Value) -> Value:
    """Picks from 16 bytes by indices below 16."""
    bytes = constant([*table] * (len(indices) // 16), u8)
    if "neon" in current().target.features:
        return _apply("tbl", "aarch64.neon.tbl1.v16i8", u8.x(16), bytes, indices)
    return _apply("vpshufb", "x86.avx2.pshuf.b", u8.x(32), bytes, indices, needs="avx2")


class ByteDots:
    """Each 32-bit lane accumulates products of bytes: 0 to 127 times -127 to 127."""

    def __init__(self, start: Value, max_product: int) -> None:
        self._acc, self._acc16 = start, list[Value]()
        # Without a dot product, pairs of products add up in 16 bits for as long as they fit.
        self._room = (2**15 - 1) // (2 * max_product)

    def add(self, unsigned: Value, signed: Value) -> None:
        """Adds the four products of each lane's bytes."""
        features, type = current().target.features, self._acc.type
        bytes, bits = (unsigned.view(i8), signed.view(i8)), 8 * type.size
        if "vnni" in features:
            self._acc = _apply("vpdpbusd", f"x86.avx512.vpdpbusd.{bits}", type, self._acc, *bytes)
        elif "dotprod" in features:
            self._acc = _apply("sdot", "aarch64.neon.sdot.v4i32.v16i8", type, self._acc, *bytes)
        else:
            name = {256: "x86.avx2.pmadd.ub.sw", 512: "x86.avx512.pmaddubs.w.512"}[bits]
            pairs = _apply("vpmaddubsw", name, i16.x(bits // 16), *bytes)
            self._acc16.append(pin(self._acc16[-1] + pairs) if self._acc16 else pairs)
            if len(self._acc16) == self._room:
                self.total()

    def total(self) -> Value:
        """Widens what is still in 16 bits, and gives the whole sum."""
        if self._acc16:
            pairs, type = self._acc16[-1], self._acc.type
            name = {32: "llvm.x86.avx2.pmadd.wd", 64: "llvm.x86.avx512.pmaddw.d.512"}[type.size]
            self._acc += intrinsic("vpmaddwd", name, [type], [pairs.type] * 2)(pairs, 1)
            self._acc16 = []
        return self._acc


def _apply(mnemonic: str, name: str, result: Type, *args: Value, needs: str | None = None) -> Value:
    return intrinsic(mnemonic, f"llvm.{name}", [result], [x.type for x in args], needs=needs)(*args)


def pause() -> None:
    features = current().target.features
    if "x86" in features:
        intrinsic("pause", "llvm.x86.sse2.pause").issue()
    elif "neon" in features:
        intrinsic("yield", "llvm.aarch64.hint", [], [i32]).issue(1)


def call(function: Value, *arguments: Value, result: Type | None = None) -> list[Value]:
    """Calls a C function by its address."""
    types = tuple(value.type for value in (function, *arguments))
    results = () if result is None else (result,)
    return Instruction("call", results, types, IndirectCall()).issue(function, *arguments)


@contextmanager
def default_float_mode(cell: Pointer) -> Iterator[None]:
    """Rounds to nearest even and keeps subnormals for a while. `cell` is 8 spare bytes."""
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
