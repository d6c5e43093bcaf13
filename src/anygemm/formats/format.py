"""Block-scaled formats: an element type, a scale type and the block that shares a scale."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import numpy as np

from anygemm.formats import types
from anygemm.formats.types import NumberType, ScaleType

Block = tuple[int | None, int | None]

MAX_EXTENT = 1 << 29
"""The longest axis. Kernels index with 32 bits and address with 64."""


class Plane(NamedTuple):
    """One of the arrays that a quantized tensor is made of."""

    name: str
    bits: int
    block: tuple[int, int] | None
    """The rows and columns that share an entry. With None, a whole matrix has one number."""

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return np.dtype(np.float32 if self.bits == 32 else np.uint8)

    def shape(self, tensor: tuple[int, ...], transposed: bool = False) -> tuple[int, ...]:
        """Gives its shape in a tensor of that shape. Blocks at the edges may be short."""
        if self.block is None:
            return tensor[:-2]
        block = self.block[:: -1 if transposed else 1][-len(tensor) :]
        return (*tensor[:-2], *(-(-n // side) for n, side in zip(tensor[-2:], block, strict=True)))


@dataclass(frozen=True, init=False, repr=False)
class Format:
    """value = element * its block's scale * the matrix's `tensor_scale`, if it has one.

    `block` is a length along the last axis, or (rows, length); `None` spans a whole axis.
    """

    element: NumberType
    scale: ScaleType
    block: Block
    tensor_scale: bool

    def __init__(
        self,
        element: str | NumberType,
        scale: str | ScaleType,
        block: int | Block | None,
        tensor_scale: bool = False,
    ) -> None:
        object.__setattr__(self, "element", _element(element))
        object.__setattr__(self, "scale", _scale(scale))
        object.__setattr__(self, "block", _block(block))
        object.__setattr__(self, "tensor_scale", bool(tensor_scale))

    def __repr__(self) -> str:
        block = self.block[1] if self.block[0] == 1 else self.block
        extra = ", tensor_scale=True" if self.tensor_scale else ""
        return f"Format({self.element.name!r}, {self.scale.name!r}, {block}{extra})"

    def __hash__(self) -> int:
        """Every call hashes its formats, and the types' names are quicker than their fields."""
        return hash((self.element.name, self.scale.name, self.block))

    def __str__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        return next((name for name, known in FORMATS.items() if known == self), repr(self))

    @property
    def block_rows(self) -> int:
        return self.block[0] or MAX_EXTENT

    @property
    def block_length(self) -> int:
        return self.block[1] or MAX_EXTENT

    @property
    def scale_dtype(self) -> np.dtype[np.generic]:
        return np.dtype(np.float32 if self.scale == types.float32 else np.uint8)

    @property
    def planes(self) -> tuple[Plane, ...]:
        """The codes, and then what gives them their values."""
        return (
            Plane("codes", self.element.bits, (1, 1)),
            Plane("scales", 8 * self.scale_dtype.itemsize, (self.block_rows, self.block_length)),
            *[Plane("tensor_scale", 32, None)] * self.tensor_scale,
        )

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Gives the grid of blocks over a tensor."""
        return self.planes[1].shape(shape)


def _element(element: str | NumberType) -> NumberType:
    found = types.ELEMENTS.get(element) if isinstance(element, str) else element
    if not isinstance(found, NumberType) or not found.signed or found.bits not in (4, 6, 8):
        raise ValueError(f"element must be one of {', '.join(types.ELEMENTS)}, not {element!r}")
    if not found.has_zero or found.bias < 0:
        raise ValueError(f"element {found} must have a zero, and a bias that is not negative")
    return found


def _scale(scale: str | ScaleType) -> ScaleType:
    known: dict[str, ScaleType] = {**types.BYTE_SCALES, "float32": types.float32}
    name = getattr(scale, "__name__", str(scale))
    if name not in known:
        raise ValueError(f"scale must be one of {', '.join(known)}, not {scale!r}")
    return known[name]


def _block(block: int | Block | None) -> Block:
    sides = tuple(block) if isinstance(block, tuple | list) else (1, block)
    whole_or_sized = (s is None or (isinstance(s, Integral) and 0 < s <= MAX_EXTENT) for s in sides)
    if len(sides) != 2 or not all(whole_or_sized):
        raise ValueError(f"block must be a positive length or (rows, length), not {block!r}")
    rows, length = (None if side is None else int(side) for side in sides)
    return rows, length


FORMATS = {
    "mxfp4": Format("e2m1", "e8m0", 32),
    "mxfp6": Format("e2m3", "e8m0", 32),
    "mxfp6_e3m2": Format("e3m2", "e8m0", 32),
    "mxfp8": Format("e4m3", "e8m0", 32),
    "mxfp8_e5m2": Format("e5m2", "e8m0", 32),
    "mxint8": Format("int8", "e8m0", 32),
    "nvfp4": Format("e2m1", "ue4m3", 16, tensor_scale=True),
    "fp8": Format("e4m3", "float32", (None, None)),
    "fp8_row": Format("e4m3", "float32", (1, None)),
    "fp8_group": Format("e4m3", "float32", 128),
    "fp8_block": Format("e4m3", "float32", (128, 128)),
}


def as_format(format: str | Format) -> Format:
    if isinstance(format, Format):
        return format
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(
            f"unknown format {format!r}; pass a Format, or one of {', '.join(FORMATS)}"
        )
    return FORMATS[format]
