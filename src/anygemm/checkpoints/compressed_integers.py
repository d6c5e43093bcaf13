"""The tensors of an integer layer in compressed-tensors.

Its integers are signed. Adding half their range gives our codes, and it adds that itself when it
packs them into words: codes along K, and zero points along N.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from anygemm.arrays import Shape
from anygemm.checkpoints.integers import (
    SCALES,
    WORDS,
    act_order,
    check_part,
    fields,
    from_words,
    words_for,
)
from anygemm.checkpoints.layer import Array, Layer, Tensors, without_last_ones
from anygemm.checkpoints.stored import Stored
from anygemm.formats import Format, dtypes, pack
from anygemm.tensor import QuantizedTensor


def layer(tensors: Tensors, stem: str, format: Format, is_packed: bool) -> Layer:
    """`format` is the config's. The layer's has the type of the scales in the file."""
    data = tensors.pop(f"{stem}.weight_packed" if is_packed else f"{stem}.weight")
    scales, g_idx = tensors.pop(f"{stem}.weight_scale"), tensors.pop(f"{stem}.weight_g_idx", None)
    # Older versions saved a symmetric layer's zero points too.
    zeros_name, bits = f"{stem}.weight_zero_point", format.element.bits
    has_zeros = format.zero_point == "stored" or zeros_name in tensors
    zeros = tensors.pop(zeros_name) if has_zeros else None
    has_shape = is_packed or f"{stem}.weight_shape" in tensors
    shape = _shape(tensors.pop(f"{stem}.weight_shape"), data) if has_shape else data.shape
    if len(shape) < 2 or min(shape) < 1:
        raise ValueError(f"{data.name} is {shape}, but weights are matrices, and not empty")
    grid, what = format.scales_shape(shape), f"{shape} in {bits} bits and blocks of {format.block}"
    if is_packed:
        check_part(data, WORDS, (*shape[:-1], words_for(shape[-1], bits)), what)
    else:
        check_part(data, (dtypes.int8,), shape, what)
    scales = _as_grid(scales, grid)
    check_part(scales, SCALES, grid, what)
    if zeros and zeros.dtype in WORDS:
        check_part(zeros, WORDS, (*grid[:-2], words_for(grid[-2], bits), grid[-1]), what)
    elif zeros:
        check_part(zeros := _as_grid(zeros, grid), (dtypes.int8,), grid, what)
    if g_idx:
        check_part(g_idx, (dtypes.int32, dtypes.int64), shape[-1:], what)
    format = replace(format, scale=scales.dtype.name)  # type: ignore[arg-type]

    def read() -> QuantizedTensor:
        planes: dict[str, Any] = {"scales": scales.read(), **act_order(g_idx, format, shape)}
        if zeros:
            is_in_words = zeros.dtype in WORDS
            rows = np.arange(grid[-2])
            points = fields(zeros.read(), bits, rows) if is_in_words else _unsigned(zeros, bits)
            if format.zero_point == "stored":
                planes["zero_points"] = points
            elif (points != format.zero_point).any():
                raise ValueError(f"{zeros.name} is not all zero, but the config says symmetric")
        if is_packed:
            return from_words(data.read(), format, shape, planes)
        codes = _unsigned(data, bits)
        if format.permuted:
            codes = np.take_along_axis(codes, planes["permutation"], -1)
        return QuantizedTensor.from_codes(codes, format=format, **planes)

    return Layer(f"{stem}.weight", format, shape, data.file, read)


def parts(stem: str, tensor: QuantizedTensor) -> Iterator[tuple[str, Array]]:
    """Gives the named arrays that store a matrix as `pack-quantized`."""
    planes = tensor.planes()
    yield f"{stem}.weight_packed", _as_words(tensor.packed())
    yield f"{stem}.weight_scale", planes["scales"]
    yield f"{stem}.weight_shape", np.array(tensor.shape, np.int64)
    if "zero_points" in planes:
        packed = pack(planes["zero_points"].T, tensor.format.element.bits)
        yield f"{stem}.weight_zero_point", _as_words(packed).T


def _shape(stored: Stored, data: Stored) -> Shape:
    if stored.dtype.kind not in "iu" or stored.shape != (len(data.shape),):
        raise ValueError(f"{stored.name} must be an integer for each axis of {data.name}")
    return tuple(stored.read().tolist())


def _as_grid(part: Stored, grid: Shape) -> Stored:
    fits = without_last_ones(part.shape) == without_last_ones(grid)
    return part._replace(shape=grid) if fits else part


def _unsigned(part: Stored, bits: int) -> Array:
    codes = part.read().view(np.uint8)
    codes += 1 << bits - 1
    if int(codes.max()) >> bits:
        raise ValueError(f"{part.name} holds integers of more than {bits} bits")
    return codes


def _as_words(rows: Array) -> Array:
    return np.ascontiguousarray(np.pad(rows, ((0, 0), (0, -rows.shape[1] % 4)))).view(np.int32)
