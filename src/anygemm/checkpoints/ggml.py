"""ggml's types: how each stores a block of weights, and the format that has the same values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from anygemm.checkpoints.layer import Array
from anygemm.formats import FORMATS, Format, dtypes

Planes = dict[str, Array]


class BlockType(NamedTuple):
    name: str
    format: Format
    length: int
    """The number of weights in a record."""
    fields: list[tuple[Any, ...]]
    """A record's fields, in order. One that holds a plane as we do has that plane's name."""
    decode: Callable[[Array], Planes]
    """Gives the format's other planes, from an array of records."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.fields)

    def planes(self, records: Array) -> Planes:
        return {name: records[name] for name, *_ in self.fields} | self.decode(records)


def _fields(runs: Array, bits: int) -> Array:
    """Splits each run of bytes on the last axis: the lowest `bits` of them all, then the next."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = runs[..., None, :] >> shifts
    fields &= (1 << bits) - 1
    return fields.reshape(*runs.shape[:-1], -1)


def _codes(records: Array, high: Array | None = None) -> Array:
    """Gives each code's low nibble, under its `high` bits."""
    codes = _fields(records["low"], 4)
    if high is not None:
        high <<= 4
        codes |= high.reshape(codes.shape)
    return codes


def _q4(records: Array) -> Planes:
    return {"codes": _codes(records)}


def _q5(records: Array) -> Planes:
    return {"codes": _codes(records, np.unpackbits(records["high"], axis=-1, bitorder="little"))}


def _q8(records: Array) -> Planes:
    return {"codes": records["signed"] ^ 128}


def _q4_k(records: Array, high: Array | None = None) -> Planes:
    """Twelve bytes hold eight scales a and eight minima b, of six bits each. For j < 4:

    byte j      | a[j + 4]'s top 2 | a[j]                      |
    byte j + 4  | b[j + 4]'s top 2 | b[j]                      |
    byte j + 8  | b[j + 4]'s low 4        | a[j + 4]'s low 4   |
    """
    first, nibbles = records["sixes"][..., :2, :], _fields(records["sixes"][..., 2, :], 4)
    last = first >> 6 << 4 | nibbles.reshape(first.shape)
    sixes = np.concatenate([first & 63, last], axis=-1).view(np.int8)
    return {
        "codes": _codes(records, high),
        "scales": sixes[..., 0, :],
        "offsets": sixes[..., 1, :],
        "super_offsets": -records["dmin"],
    }


def _q5_k(records: Array) -> Planes:
    return _q4_k(records, _fields(records["high"], 1))


def _q6_k(records: Array) -> Planes:
    return {"codes": _codes(records, _fields(records["high"], 2))}


def _mxfp4(records: Array) -> Planes:
    codes, scales = _codes(records), records["scales"]
    # ggml has no NaN scale, and its quantizer gives that byte to blocks of tiny numbers.
    is_tiny = (scales == 255) & ~(codes & 7).any(axis=-1)
    return {"codes": codes, "scales": np.where(is_tiny, np.uint8(0), scales)}


def _nvfp4(records: Array) -> Planes:
    scales = records["scales"]
    return {"codes": _codes(records), "scales": np.where(scales == 0x7F, np.uint8(0), scales)}


def _integers(bits: int, block: int = 32, **options: Any) -> Format:
    return Format(f"uint{bits}", "float16", block, **options)


_D, _M, _HIGH, _LOW = ("scales", "<f2"), ("offsets", "<f2"), ("high", "u1", 4), ("low", "u1", 16)
_K_SCALES = [("super_scales", "<f2"), ("dmin", "<f2"), ("sixes", "u1", (3, 4))]
_K_LOW = "low", "u1", (4, 32)
BLOCK_TYPES = {
    2: BlockType("Q4_0", _integers(4, zero_point=8), 32, [_D, _LOW], _q4),
    3: BlockType("Q4_1", _integers(4, offset=True), 32, [_D, _M, _LOW], _q4),
    6: BlockType("Q5_0", _integers(5, zero_point=16), 32, [_D, _HIGH, _LOW], _q5),
    7: BlockType("Q5_1", _integers(5, offset=True), 32, [_D, _M, _HIGH, _LOW], _q5),
    8: BlockType("Q8_0", _integers(8, zero_point=128), 32, [_D, ("signed", "u1", 32)], _q8),
    12: BlockType(
        "Q4_K", _integers(4, offset=True, superblock=256), 256, [*_K_SCALES, _K_LOW], _q4_k
    ),
    13: BlockType(
        "Q5_K",
        _integers(5, offset=True, superblock=256),
        256,
        [*_K_SCALES, ("high", "u1", 32), _K_LOW],
        _q5_k,
    ),
    14: BlockType(
        "Q6_K",
        _integers(6, 16, zero_point=32, superblock=256),
        256,
        [
            ("low", "u1", (2, 64)),
            ("high", "u1", (2, 32)),
            ("scales", "i1", 16),
            ("super_scales", "<f2"),
        ],
        _q6_k,
    ),
    39: BlockType("MXFP4", FORMATS["mxfp4"], 32, [("scales", "u1"), _LOW], _mxfp4),
    40: BlockType(
        "NVFP4", FORMATS["nvfp4"], 64, [("scales", "u1", 4), ("low", "u1", (4, 8))], _nvfp4
    ),
}
BY_RECORD = {kind.dtype: kind for kind in BLOCK_TYPES.values()}
DTYPES = {
    **{24 + i: np.dtype(f"i{1 << i}") for i in range(4)},
    0: dtypes.float32,
    1: dtypes.float16,
    28: dtypes.float64,
    30: dtypes.bfloat16,
    **{number: kind.dtype for number, kind in BLOCK_TYPES.items()},
}
"""The types that we read, by ggml's number for them."""
_UNREAD = dict(
    [
        *enumerate(("Q8_1", "Q2_K", "Q3_K"), 9),
        *enumerate(("Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S"), 15),
        *enumerate(("IQ2_S", "IQ4_XS"), 22),
        *enumerate(("Q4_0_4_4", "Q4_0_4_8", "Q4_0_8_8", "TQ1_0", "TQ2_0"), 31),
        *((29, "IQ1_M"), (41, "Q1_0")),
    ]
)


def refusal(number: int) -> str:
    known = ", ".join(kind.name for kind in BLOCK_TYPES.values())
    name = _UNREAD.get(number, number)
    return f"ggml type {name} is not supported; {known} and plain numbers are"
