"""Reads the GGUF container, and its MXFP4, NVFP4 and Q8_0 tensors."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from anygemm.checkpoints.layer import Array, Layer, Tensors, read_tensor_scale
from anygemm.checkpoints.stored import (
    MAX_HEADER_BYTES,
    MAX_TENSORS,
    File,
    Stored,
    Unreadable,
    check_limit,
)
from anygemm.formats import FORMATS, Format, dtypes
from anygemm.tensor import QuantizedTensor

MAGIC = b"GGUF"


class _Blocks(NamedTuple):
    format: Format
    length: int
    split: Callable[[Array], tuple[Array, Array]]
    """Splits an array of block records into codes and scales."""


def _mxfp4(blocks: Array) -> tuple[Array, Array]:
    codes, scales = _nibbles(blocks["codes"]), blocks["scale"]
    # ggml has no NaN scale, and its quantizer gives that byte to blocks of tiny numbers.
    return codes, np.where((scales == 255) & ~(codes & 7).any(axis=-1), np.uint8(0), scales)


def _nvfp4(blocks: Array) -> tuple[Array, Array]:
    scales = blocks["scale"]
    return _nibbles(blocks["codes"]), np.where(scales == 0x7F, np.uint8(0), scales)


def _q8(blocks: Array) -> tuple[Array, Array]:
    """Splits Q8_0 blocks. Our int8 means code / 64, so the scales are multiplied by 64."""
    return blocks["codes"], blocks["scale"].astype(np.float32) * 64


def _nibbles(codes: Array) -> Array:
    """Unpacks 4-bit codes: the low nibbles are a block's first half, the high its second."""
    return np.concatenate([codes & 15, codes >> 4], axis=-1)


_MXFP4 = np.dtype([("scale", "u1"), ("codes", "u1", 16)])
_NVFP4 = np.dtype([("scale", "u1", 4), ("codes", "u1", (4, 8))])
_Q8 = np.dtype([("scale", "<f2"), ("codes", "u1", 32)])
_BLOCKS = {
    _MXFP4: _Blocks(FORMATS["mxfp4"], 32, _mxfp4),
    _NVFP4: _Blocks(FORMATS["nvfp4"], 64, _nvfp4),
    _Q8: _Blocks(Format("int8", "float32", 32), 32, _q8),
}
_TYPES = {
    **{24 + i: np.dtype(f"i{1 << i}") for i in range(4)},
    0: dtypes.float32,
    1: dtypes.float16,
    28: dtypes.float64,
    30: dtypes.bfloat16,
    8: _Q8,
    39: _MXFP4,
    40: _NVFP4,
}
_UNREAD_TYPES = dict(
    [
        *enumerate(("Q4_0", "Q4_1"), 2),
        *enumerate(("Q5_0", "Q5_1"), 6),
        *enumerate(("Q8_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_K", "IQ2_XXS"), 9),
        *enumerate(("IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS"), 17),
        *((29, "IQ1_M"), (34, "TQ1_0"), (35, "TQ2_0"), (41, "Q1_0")),
    ]
)
_UINT16, _UINT32, _STRING, _ARRAY = 2, 4, 8, 9
_VALUE_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}


def read_header(file: File) -> tuple[list[Stored | Unreadable], int]:
    """Gives the file's tensors, and the number of files that the model is split into.

    A quantized tensor has a record dtype, one record to a block, so its shape counts blocks.
    """
    header = _Cursor(file)
    _, version, count, fields = header.take("<4sIQQ")
    if version not in (2, 3):
        raise ValueError(f"GGUF version {version} is not supported; little-endian 2 and 3 are")
    check_limit("the number of tensors", count, MAX_TENSORS)
    check_limit("the number of metadata fields", fields, MAX_TENSORS)
    alignment, files = 32, 1
    for _ in range(fields):
        key, (kind,) = header.string(), header.take("<I")
        if (key, kind) == (b"general.alignment", _UINT32):
            (alignment,) = header.take("<I")
        elif (key, kind) == (b"split.count", _UINT16):
            (files,) = header.take("<H")
        else:
            header.skip(kind)
    described = []
    for _ in range(count):
        name, (rank,) = header.string().decode(), header.take("<I")
        check_limit(f"{name}'s number of axes", rank, 4)
        shape, (kind, offset) = header.take(f"<{rank}Q")[::-1], header.take("<IQ")
        described.append((name, shape, kind, offset))
    if alignment.bit_count() != 1:
        raise ValueError(f"general.alignment is {alignment}, which is no power of two")
    return list(_placed(file, described, header.at + -header.at % alignment, alignment)), files


def layers(tensors: Tensors) -> Iterator[Layer]:
    for blocks in [x for x in tensors.values() if x.dtype in _BLOCKS]:
        kind, stem = _BLOCKS[tensors.pop(blocks.name).dtype], blocks.name.removesuffix(".weight")
        shape, format = (*blocks.shape[:-1], blocks.shape[-1] * kind.length), kind.format
        scale = tensors.pop(f"{stem}.scale", None) if format.tensor_scale else None
        counts = 1, math.prod(shape[:-2])
        if scale and (scale.dtype != dtypes.float32 or math.prod(scale.shape) not in counts):
            raise ValueError(f"{scale.name} must be one float32, or one for each expert")
        yield Layer(blocks.name, format, shape, blocks.file, partial(_read, blocks, scale, shape))


def _read(blocks: Stored, scale: Stored | None, shape: tuple[int, ...]) -> QuantizedTensor:
    format, _, split = _BLOCKS[blocks.dtype]
    codes, scales = split(blocks.read())
    tensor_scale = read_tensor_scale(scale, shape) if format.tensor_scale else None
    grid = scales.reshape(format.scales_shape(shape))
    return QuantizedTensor.from_codes(codes.reshape(shape), grid, format, tensor_scale)


def _placed(
    file: File, described: list[tuple[str, tuple[int, ...], int, int]], start: int, alignment: int
) -> Iterator[Stored | Unreadable]:
    """Locates the tensors, which must lie end to end: a gap or overlap means a wrong header."""
    end: int | None = 0
    for name, shape, kind, offset in sorted(described, key=lambda tensor: tensor[3]):
        if end is not None and offset != end:
            raise ValueError(f"{name} starts at byte {offset} of the data, not at {end}")
        file.check_holds(start, offset)
        if kind not in _TYPES:
            end = None
            type = _UNREAD_TYPES.get(kind, kind)
            cause = f"ggml type {type} is not supported; MXFP4, NVFP4, Q8_0 and plain numbers are"
            yield Unreadable(name, file, cause)
            continue
        if blocks := _BLOCKS.get(_TYPES[kind]):
            if not shape or 0 in shape or shape[-1] % blocks.length:
                raise ValueError(
                    f"{name} is {shape}, which is not rows of blocks of {blocks.length}"
                )
            shape = (*shape[:-1], shape[-1] // blocks.length)
        stored = Stored(name, _TYPES[kind], shape, file, start + offset)
        file.check_holds(stored.offset, stored.nbytes)
        end = offset + stored.nbytes + -stored.nbytes % alignment
        yield stored
    if end is not None and file.size > start + end:
        raise ValueError(f"the file has {file.size - start - end} bytes after its last tensor")


class _Cursor:
    def __init__(self, file: File) -> None:
        self._file, self.at = file, 0
        self._data = file.read(0, min(file.size, MAX_HEADER_BYTES)).data

    def take(self, format: str) -> tuple[int, ...]:
        return struct.unpack(format, self._bytes(struct.calcsize(format)))

    def string(self) -> bytes:
        return self._bytes(*self.take("<Q")).tobytes()

    def skip(self, kind: int) -> None:
        kind, count = self.take("<IQ") if kind == _ARRAY else (kind, 1)
        if kind in _VALUE_BYTES:
            self._bytes(count * _VALUE_BYTES[kind])
        elif kind == _STRING:
            check_limit("the length of a list of strings", count, 2 * MAX_TENSORS)
            for _ in range(count):
                self.string()
        else:
            raise ValueError(f"the metadata has a value of unknown type {kind}")

    def _bytes(self, count: int) -> memoryview:
        self._file.check_holds(self.at, count)
        self.at += count
        check_limit("the header's size", self.at, MAX_HEADER_BYTES)
        return self._data[self.at - count : self.at]
