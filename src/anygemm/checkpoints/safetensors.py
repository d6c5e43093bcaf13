"""Reads and writes safetensors. The official package only validates: it cannot give NumPy FP8."""

from __future__ import annotations

import json
import os
import secrets
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from anygemm.checkpoints.stored import (
    MAX_HEADER_BYTES,
    MAX_NAME_LENGTH,
    MAX_TENSORS,
    File,
    Stored,
    Unreadable,
    check_limit,
)

DTYPES = {
    code: np.dtype(name)
    for code, name in {
        **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
        **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
        "BOOL": "bool",
        "BF16": "bfloat16",
        "C64": "complex64",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E5M2": "float8_e5m2",
        "F8_E4M3FNUZ": "float8_e4m3fnuz",
        "F8_E5M2FNUZ": "float8_e5m2fnuz",
        "F8_E8M0": "float8_e8m0fnu",
    }.items()
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_METADATA = "__metadata__"
_COPY_BYTES = 8 << 20


def read_header(file: File) -> tuple[list[Stored | Unreadable], dict[str, str]]:
    length = int(file.read(0, 8).view("<u8")[0])
    if file.size > 8 and file.read(8, 1)[0] != ord("{"):
        raise ValueError(
            "it is neither safetensors nor GGUF; a pickle or a Git LFS pointer is never read"
        )
    check_limit("the header's size", length, MAX_HEADER_BYTES)
    header = json.loads(file.read(8, length).tobytes())
    metadata = header.pop(_METADATA, None) or {}
    check_limit("the number of tensors", len(header), MAX_TENSORS)
    file.check_holds(8 + length, max((x["data_offsets"][1] for x in header.values()), default=0))
    try:
        safe_open(file.path, "numpy")
    except SafetensorError as error:
        raise ValueError(f"the header is inconsistent: {error}") from None
    return [
        Stored(name, DTYPES[x["dtype"]], tuple(x["shape"]), file, 8 + length + x["data_offsets"][0])
        if x["dtype"] in DTYPES
        else Unreadable(name, file, f"its type, {x['dtype']}, is not supported")
        for name, x in header.items()
    ], metadata


def write(path: Path, arrays: Iterable[tuple[str, NDArray[Any]]], metadata: dict[str, str]) -> None:
    """Writes a file atomically, and holds only one of the arrays in memory at a time."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        spooled: dict[str, tuple[np.dtype[Any], tuple[int, ...], int, int]] = {}
        for name, array in arrays:
            _check(name, array, spooled)
            spooled[name] = array.dtype, array.shape, spool.tell(), array.nbytes
            spool.write(array.ravel().view(np.uint8).data)
        # With the widest types first, every array is aligned.
        order = sorted(spooled, key=lambda name: -spooled[name][0].itemsize)
        header: dict[str, Any] = {_METADATA: metadata}
        end = 0
        for name in order:
            dtype, shape, _, size = spooled[name]
            offsets = [end, end + size]
            header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": offsets}
            end += size
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        text += b" " * (-len(text) % 8)
        check_limit("the header's size", len(text), MAX_HEADER_BYTES)
        try:
            with partial.open("xb") as file:
                if path.exists():
                    partial.chmod(path.stat().st_mode)
                file.write(len(text).to_bytes(8, "little") + text)
                for _, _, start, size in map(spooled.__getitem__, order):
                    spool.seek(start)
                    for done in range(0, size, _COPY_BYTES):
                        file.write(spool.read(min(_COPY_BYTES, size - done)))
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _check(name: str, array: NDArray[Any], taken: dict[str, Any]) -> None:
    if name == _METADATA or name in taken:
        raise ValueError(f"the name {name!r} is taken; rename that tensor")
    check_limit("a name's length", len(name), MAX_NAME_LENGTH)
    check_limit("the number of tensors", len(taken) + 1, MAX_TENSORS)
    if array.dtype not in _CODES:
        raise TypeError(f"{name} is {array.dtype}, which safetensors cannot hold; convert it")
