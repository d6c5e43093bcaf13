"""Reads the GGUF container, and its quantized tensors."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from functools import partial
from typing import Any

from anygemm.checkpoints import ggml
from anygemm.checkpoints.layer import Layer, Tensors, read_tensor_scale
from anygemm.checkpoints.stored import (
    MAX_HEADER_BYTES,
    MAX_TENSORS,
    File,
    Stored,
    Unreadable,
    check_limit,
)
from anygemm.formats import dtypes
from anygemm.tensor import QuantizedTensor

MAGIC = b"GGUF"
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
    for blocks in [x for x in tensors.values() if x.dtype in ggml.BY_RECORD]:
        kind = ggml.BY_RECORD[tensors.pop(blocks.name).dtype]
        stem = blocks.name.removesuffix(".weight")
        shape, format = (*blocks.shape[:-1], blocks.shape[-1] * kind.length), kind.format
        scale = tensors.pop(f"{stem}.scale", None) if format.tensor_scale else None
        counts = 1, math.prod(shape[:-2])
        if scale and (scale.dtype != dtypes.float32 or math.prod(scale.shape) not in counts):
            raise ValueError(f"{scale.name} must be one float32, or one for each expert")
        yield Layer(blocks.name, format, shape, blocks.file, partial(_read, blocks, scale, shape))


def _read(blocks: Stored, scale: Stored | None, shape: tuple[int, ...]) -> QuantizedTensor:
    kind = ggml.BY_RECORD[blocks.dtype]
    found = kind.planes(blocks.read())
    planes: dict[str, Any] = {
        x.name: found[x.name].reshape(x.shape(shape)) for x in kind.format.block_planes
    }
    if kind.format.tensor_scale:
        planes["tensor_scale"] = read_tensor_scale(scale, shape)
    codes = found["codes"].reshape(shape)
    return QuantizedTensor.from_codes(codes, format=kind.format, **planes)


def _placed(
    file: File, described: list[tuple[str, tuple[int, ...], int, int]], start: int, alignment: int
) -> Iterator[Stored | Unreadable]:
    """Locates the tensors, which must lie end to end: a gap or overlap means a wrong header."""
    end: int | None = 0
    for name, shape, kind, offset in sorted(described, key=lambda tensor: tensor[3]):
        if end is not None and offset != end:
            raise ValueError(f"{name} starts at byte {offset} of the data, not at {end}")
        file.check_holds(start, offset)
        if kind not in ggml.DTYPES:
            end = None
            yield Unreadable(name, file, ggml.refusal(kind))
            continue
        if blocks := ggml.BLOCK_TYPES.get(kind):
            if not shape or 0 in shape or shape[-1] % blocks.length:
                raise ValueError(
                    f"{name} is {shape}, which is not rows of blocks of {blocks.length}"
                )
            shape = (*shape[:-1], shape[-1] // blocks.length)
        stored = Stored(name, ggml.DTYPES[kind], shape, file, start + offset)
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
