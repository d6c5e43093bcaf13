"""The types of kernel values: scalars, short vectors of them, and addresses."""

from __future__ import annotations

from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np


class Type(NamedTuple):
    kind: str
    """bool, int, uint, float or bfloat; for an address, its space: global or shared."""
    bits: int
    length: int = 1

    def __repr__(self) -> str:
        letters = {"int": "i", "uint": "u", "float": "f", "bfloat": "bf"}.get(self.kind)
        name = f"{letters}{self.bits}" if letters else self.kind
        return name if self.length == 1 else f"{name}.x({self.length})"

    def x(self, length: int) -> Type:
        """A vector of `length` of this type's elements; a scalar for 1."""
        return Type(self.kind, self.bits, length)

    @property
    def element(self) -> Type:
        return self.x(1)

    @property
    def size(self) -> int:
        """The number of bytes."""
        return self.bits * self.length // 8

    @property
    def is_float(self) -> bool:
        return self.kind in ("float", "bfloat")

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_address(self) -> bool:
        return self.kind in ("global", "shared")

    @property
    def unsigned(self) -> Type:
        return Type("uint", self.bits, self.length)

    @property
    def signed(self) -> Type:
        return Type("int", self.bits, self.length)

    @property
    def mantissa_bits(self) -> int:
        return 7 if self.kind == "bfloat" else int(np.finfo(self.dtype).nmant)

    @property
    def bias(self) -> int:
        return (1 << (self.bits - self.mantissa_bits - 2)) - 1

    @property
    def dtype(self) -> np.dtype[Any]:
        """NumPy's type for one element."""
        if self.kind in ("bfloat", "e4m3"):
            return np.dtype("bfloat16" if self.kind == "bfloat" else "float8_e4m3fn")
        if self.is_address:
            return np.dtype(np.int64)
        found: np.dtype[Any] = np.dtype(
            "bool" if self.kind == "bool" else f"{self.kind}{self.bits}"
        )
        return found


boolean = Type("bool", 1)
i8, i16, i32, i64 = (Type("int", bits) for bits in (8, 16, 32, 64))
u8, u16, u32, u64 = (Type("uint", bits) for bits in (8, 16, 32, 64))
f16, f32, f64 = (Type("float", bits) for bits in (16, 32, 64))
bf16 = Type("bfloat", 16)
f8 = Type("e4m3", 8)
"""It names what a matrix instruction multiplies. Registers hold such codes as integers."""
global_address = Type("global", 64)
shared_address = Type("shared", 32)
