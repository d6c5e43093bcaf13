"""Block-scaled formats: an element type, a scale type and the block that shares a scale."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, NamedTuple

from anygemm.formats import dtypes, types
from anygemm.formats.dtypes import DType
from anygemm.formats.types import IntegerType, NumberType, ScaleType

Block = tuple[int | None, int | None]

MAX_EXTENT = 1 << 29
"""The longest axis. Kernels index with 32 bits and address with 64."""


class Plane(NamedTuple):
    """One of the arrays that a quantized tensor is made of."""

    name: str
    bits: int
    block: tuple[int, int] | None
    """The rows and columns that share an entry. With None, a whole matrix has one number."""
    dtype: DType
    """The type that holds one entry outside the packed layout."""

    @property
    def is_tiled(self) -> bool:
        """Whether it is stored in panels. Otherwise it is a plain row of numbers."""
        return self.block is not None and self.name != "permutation"

    def shape(self, tensor: tuple[int, ...], transposed: bool = False) -> tuple[int, ...]:
        """Gives its shape in a tensor of that shape. Blocks at the edges may be short."""
        if self.block is None:
            return tensor[:-2]
        block = self.block[:: -1 if transposed else 1][-len(tensor) :]
        return (*tensor[:-2], *(-(-n // side) for n, side in zip(tensor[-2:], block, strict=True)))


@dataclass(frozen=True, init=False, repr=False)
class Format:
    """value = ((element - zero point) * scale + offset) * the matrix's `tensor_scale`.

    A block shares its scale, zero point and offset. `block` is a length along the last axis, or
    (rows, length); `None` spans a whole axis. The keywords are for unsigned integer elements.
    """

    element: NumberType
    scale: ScaleType
    block: Block
    tensor_scale: bool | Literal["row"]
    """With "row", each row has its own, as the parts that `concatenate` joins need."""
    zero_point: int | Literal["stored"] = 0
    """The code that means zero in every block, or "stored" if each block has its own."""
    offset: bool = False
    superblock: int | None = None
    """Scales and offsets are int8, and this many columns share a float16 that multiplies each."""
    permuted: bool = False
    """Stored column j is the matrix's column `permutation[j]`, as with GPTQ's act-order."""

    def __init__(
        self,
        element: str | NumberType,
        scale: str | ScaleType,
        block: int | Block | None,
        tensor_scale: bool | Literal["row"] = False,
        *,
        zero_point: int | Literal["stored"] = 0,
        offset: bool = False,
        superblock: int | None = None,
        permuted: bool = False,
    ) -> None:
        if isinstance(tensor_scale, str) and tensor_scale != "row":
            raise ValueError(f"tensor_scale must be True, False or 'row', not {tensor_scale!r}")
        vars(self).update(
            element=_element(element),
            scale=_scale(scale),
            block=_block(block),
            tensor_scale="row" if tensor_scale == "row" else bool(tensor_scale),
            zero_point=int(zero_point) if isinstance(zero_point, Integral) else zero_point,
            offset=bool(offset),
            superblock=int(superblock) if isinstance(superblock, Integral) else superblock,
            permuted=bool(permuted),
        )
        _check_integer_options(self)

    def __repr__(self) -> str:
        block = self.block[1] if self.block[0] == 1 else self.block
        options = {"tensor_scale": self.tensor_scale} | self.options
        extra = "".join(f", {name}={value!r}" for name, value in options.items() if value)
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
    def is_integer(self) -> bool:
        return isinstance(self.element, IntegerType)

    @property
    def scales_rows(self) -> bool:
        return self.tensor_scale == "row"

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that make this format, without those that have their defaults."""
        names = "zero_point", "offset", "superblock", "permuted"
        return {name: value for name in names if (value := getattr(self, name))}

    @property
    def scale_dtype(self) -> DType:
        """The type of an entry of the `scales` plane."""
        if isinstance(self.scale, NumberType):
            return dtypes.uint8
        return dtypes.int8 if self.superblock else dtypes.as_dtype(self.scale.name, "scale")

    @property
    def planes(self) -> tuple[Plane, ...]:
        """The codes, and then what gives them their values."""
        per_row = (1, MAX_EXTENT) if self.scales_rows else None
        return (
            Plane("codes", self.element.bits, (1, 1), dtypes.uint8),
            *self.block_planes,
            *[Plane("permutation", 32, (MAX_EXTENT, 1), dtypes.int32)] * self.permuted,
            *[Plane("tensor_scale", 32, per_row, dtypes.float32)] * bool(self.tensor_scale),
        )

    @property
    def block_planes(self) -> tuple[Plane, ...]:
        """The planes that have an entry for each block or superblock, with the scales first."""
        block, dtype = (self.block_rows, self.block_length), self.scale_dtype
        names = ["scales", *["offsets"] * self.offset]
        planes = [Plane(name, 8 * dtype.itemsize, block, dtype) for name in names]
        if self.superblock:
            planes += [Plane(f"super_{x}", 16, (1, self.superblock), dtypes.float16) for x in names]
        if self.zero_point == "stored":
            planes.append(Plane("zero_points", 8, block, dtypes.uint8))
        return tuple(planes)

    def plane(self, name: str) -> Plane:
        return next(plane for plane in self.planes if plane.name == name)

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Gives the grid of blocks over a tensor."""
        return self.planes[1].shape(shape)


def _element(element: str | NumberType) -> NumberType:
    found = types.ELEMENTS.get(element) if isinstance(element, str) else element
    if isinstance(found, IntegerType) and found in types.ELEMENTS.values():
        return found
    if not isinstance(found, NumberType) or not found.signed or found.bits not in (4, 6, 8):
        raise ValueError(f"element must be one of {', '.join(types.ELEMENTS)}, not {element!r}")
    if not found.has_zero or found.bias < 0:
        raise ValueError(f"element {found} must have a zero, and a bias that is not negative")
    return found


def _scale(scale: str | ScaleType) -> ScaleType:
    known: dict[str, ScaleType] = {**types.BYTE_SCALES, **types.FLOAT_SCALES}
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


def _check_integer_options(format: Format) -> None:
    element, zero, superblock = format.element, format.zero_point, format.superblock
    if not format.is_integer:
        if format.options:
            name = next(iter(format.options))
            raise ValueError(f"{name} needs an element from uint2 to uint8, not {element}")
        return
    if isinstance(format.scale, NumberType) or format.tensor_scale:
        choices = ", ".join(types.FLOAT_SCALES)
        raise ValueError(f"{element} takes a scale of {choices}, and no tensor_scale")
    if zero != "stored" and not (isinstance(zero, int) and 0 <= zero <= element.max_code):
        raise ValueError(f"zero_point must be 'stored' or 0 to {element.max_code}, not {zero!r}")
    if superblock is None:
        return
    is_length = isinstance(superblock, int) and 0 < superblock <= MAX_EXTENT
    if not is_length or superblock % format.block_length or format.block_rows != 1:
        raise ValueError(
            f"superblock must be a whole number of blocks in a row, not {superblock!r}"
        )
    if format.scale != types.float16:
        raise ValueError(f"a superblock's scale must be float16, not {format.scale}")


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
    "int4": Format("uint4", "bfloat16", 128, zero_point=8),
    "int4_zp": Format("uint4", "bfloat16", 128, zero_point="stored"),
    "int8_row": Format("uint8", "float32", (1, None), zero_point=128),
}


def as_format(format: str | Format) -> Format:
    if isinstance(format, Format):
        return format
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(
            f"unknown format {format!r}; pass a Format, or one of {', '.join(FORMATS)}"
        )
    return FORMATS[format]


def as_json(format: Format) -> list[Any]:
    """Gives the arguments that make a format, and then its keywords if it has any."""
    arguments = [format.element.name, format.scale.name, format.block, format.tensor_scale]
    return [*arguments, format.options] if format.options else arguments


def from_json(arguments: list[Any]) -> Format:
    return Format(*arguments[:4], **dict(*arguments[4:]))
