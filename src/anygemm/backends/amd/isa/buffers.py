"""Buffer resources: a base and a size that the hardware checks, with 32-bit offsets.

Out of range, a load gives zero and a store is dropped. Sources disagree on whether the scalar
offset counts in that check, so keep it 0 where the check matters.
"""

from __future__ import annotations

from dataclasses import dataclass

from anygemm.lang.instructions import Instruction, Intrinsic, intrinsic
from anygemm.lang.memory import Pointer
from anygemm.lang.threads import uniform
from anygemm.lang.trace import current
from anygemm.lang.types import Type, f32, i32, i64, shared_address, u8, u16, u32, u64
from anygemm.lang.values import Index, Value, ValueLike, as_value, clamp, constant, vector

__instructions__ = True

MAX_BYTES = (1 << 31) - 16
OUTSIDE = -(1 << 31)
"""An offset that no buffer reaches, to mask a lane with."""

_RAW_ACCESS = {"gfx9": 0x00020000, "gfx10": 0x31014000, "gfx11": 0x31004000, "gfx12": 0x31004000}
"""Word 3 of a descriptor asks for 32-bit data, and from gfx10 on, for bounds in bytes."""
_DESCRIPTOR = u32.x(4)
_DEVICE_SCOPE, _NON_TEMPORAL = 2 << 3, 1
_ONLY_VECTOR_MEMORY = {"gfx9": 0x0F70, "gfx10": 0x3F70}
"""These operands of s_waitcnt have vmcnt at 0, and the other counters at their maxima."""


def descriptor(base: Value, size: Value) -> Value:
    """Makes a resource's four words from a 64-bit address and a size in bytes."""
    if "gfx1250" in current().target.features:  # 57 bits of address, then 45 of size
        words = vector([base.view(u64) | size.to(u64) << 57, size.to(u64) >> 7]).view(u32)
        # Here LLVM would keep them in vector registers, and loop over lanes at each access.
        return vector([uniform(word) for word in words])
    if not (flags := _for_generation(_RAW_ACCESS)):
        raise ValueError(f"{current().target.name} has no buffer resources")
    address = (base.view(u64) & (1 << 48) - 1).view(u32)
    return vector([*address, size.to(u32), constant(flags, u32)])


@dataclass(frozen=True, eq=False)
class Buffer:
    """A buffer resource, which must be the same in all lanes. Offsets are in bytes.

    `glc` makes an access coherent across the device, and `slc` marks it as streaming.
    """

    words: Value

    @classmethod
    def over(cls, start: Pointer, size: Index = MAX_BYTES) -> Buffer:
        """A larger size is cut to 2 GiB: move `start` to reach further."""
        return cls(descriptor(start.address, clamp(as_value(size, i64), 0, MAX_BYTES)))

    def load(
        self,
        type: Type,
        offset: Index,
        scalar_offset: Index = 0,
        *,
        glc: bool = False,
        slc: bool = False,
    ) -> Value:
        """Loads up to 16 bytes."""
        load = _access("load", [_carrier(type)], [])
        return load(self.words, offset, scalar_offset, _cache_bits(glc, slc, loads=True)).view(type)

    def store(
        self,
        value: Value,
        offset: Index,
        scalar_offset: Index = 0,
        *,
        glc: bool = False,
        slc: bool = False,
    ) -> None:
        carrier = _carrier(value.type)
        store = _access("store", [], [carrier])
        store.issue(value.view(carrier), self.words, offset, scalar_offset, _cache_bits(glc, slc))

    def add(
        self, value: Value, offset: Index, scalar_offset: Index = 0, *, slc: bool = False
    ) -> Value:
        """Adds a float32 or an int32 atomically, and gives the old value. `when` masks lanes."""
        if value.type not in (f32, i32, u32):
            raise TypeError(f"a buffer adds f32, i32 or u32, not {value.type}")
        name, needs = ("fadd", "buffer add") if value.type == f32 else ("add", "buffers")
        bits = 2 * slc | (_DEVICE_SCOPE if _has_scopes() else 0)
        add = _access(f"atomic.{name}", [value.type], [value.type], needs)
        return add(value, self.words, offset, scalar_offset, bits)

    def load_to_shared(
        self,
        target: Pointer,
        size: int,
        offset: Index,
        scalar_offset: Index = 0,
        *,
        glc: bool = False,
        slc: bool = False,
    ) -> None:
        """Lane i's `size` bytes land at `target` + i * `size`, by the next `wait_for_loads`."""
        if size not in (4, 16):
            raise ValueError(f"a lane loads 4 or 16 bytes into LDS, not {size}")
        spelling = Intrinsic("llvm.amdgcn.raw.buffer.load.lds", fills_shared=True)
        operands = (_DESCRIPTOR, shared_address, *[i32] * 5)
        needs = "gfx950" if size == 16 else "loads to LDS"
        load = Instruction("buffer.load.lds", (), operands, spelling, needs)
        bits = _cache_bits(glc, slc, loads=True)
        load.issue(self.words, target, size, offset, scalar_offset, 0, bits)


def wait_for_loads() -> None:
    """Waits for this wave's loads into LDS. Other waves need a barrier after it."""
    counts = _for_generation(_ONLY_VECTOR_MEMORY)
    intrinsic("s_waitcnt", "llvm.amdgcn.s.waitcnt", [], [i32], needs="loads to LDS").issue(counts)


@dataclass(frozen=True, eq=False)
class BufferPointer(Pointer):
    """Stands in for a pointer, in code that is written for any GPU. Its address is an offset."""

    buffer: Buffer

    @classmethod
    def to(cls, place: Pointer) -> BufferPointer:
        """Gives a pointer that reaches 2 GiB forwards from `place`."""
        return cls(constant(0, u32), place.type, Buffer.over(place))

    def advance(self, bytes: Index) -> Pointer:
        return BufferPointer(self.address + as_value(bytes, u32).to(u32), self.type, self.buffer)

    def cast(self, type: Type) -> Pointer:
        return BufferPointer(self.address, type, self.buffer)

    def load(self, length: int = 1, *, align: int = 0) -> Value:
        unit = self._access_type(length, align)
        starts = range(0, length * self.type.size, unit.size)
        return vector([self.buffer.load(unit, (self.address + at).view(i32)) for at in starts])

    def store(self, value: ValueLike, *, align: int = 0) -> None:
        value = self._checked(value)
        unit = self._access_type(len(value), align)
        for i, part in enumerate(value.split(unit.length)):
            self.buffer.store(part, (self.address + i * unit.size).view(i32))

    def atomic(self, operation: str, value: ValueLike) -> Value:
        assert operation == "add"
        return self.buffer.add(self._checked(value), self.address.view(i32))

    def _access_type(self, length: int, align: int) -> Type:
        """Whole words need only a word's alignment."""
        size = length * self.type.size
        return self.type.x(min(size & -size, align if 0 < align < 4 else 16) // self.type.size)


def _carrier(type: Type) -> Type:
    if type.size not in (1, 2, 4, 8, 12, 16):
        raise TypeError(f"a buffer moves 1 or 2 bytes, or 1 to 4 words, not {type}")
    return {1: u8, 2: u16}.get(type.size, u32.x(type.size // 4))


def _access(op: str, results: list[Type], data: list[Type], needs: str = "buffers") -> Instruction:
    name, operands = f"buffer.{op}", [*data, _DESCRIPTOR, i32, i32, i32]
    return intrinsic(name, f"llvm.amdgcn.raw.{name}", results, operands, needs=needs)


def _for_generation(table: dict[str, int]) -> int:
    return next((word for name, word in table.items() if name in current().target.features), 0)


def _has_scopes() -> bool:
    return bool({"gfx12", "gfx1250"} & current().target.features)


def _cache_bits(glc: bool, slc: bool, loads: bool = False) -> int:
    if _has_scopes():
        return _DEVICE_SCOPE * glc | _NON_TEMPORAL * slc
    if loads and "gfx10" in current().target.features:
        return 0b101 * glc | slc << 1  # with dlc, to pass its second cache too
    # gfx942 and gfx950 spell the device's scope sc1.
    return glc << (4 if "sc1" in current().target.features else 0) | slc << 1
