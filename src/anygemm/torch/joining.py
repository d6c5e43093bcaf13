"""Stacks quantized tensors, and moves their rows and columns, with no value changed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anygemm.formats import Format
from anygemm.tensor import QuantizedTensor


def stacked(parts: Sequence[QuantizedTensor]) -> QuantizedTensor | None:
    """Stacks matrices of one shape, or gives None if no one format holds them all."""
    first, format = parts[0], _common_format(parts)
    if format is None:
        return None
    data, shape = torch.stack([x.packed() for x in parts]), (len(parts), *first.shape)
    each = [_planes(x, format) for x in parts]
    planes = {name: torch.stack([x[name] for x in each]) for name in each[0]}
    return QuantizedTensor.from_packed(data, format=format, shape=shape, axis=first.axis, **planes)


def gathered(parts: Sequence[QuantizedTensor], rows: Tensor) -> QuantizedTensor | None:
    """Takes these rows of the matrices laid end to end, or gives None if they cannot be joined."""
    format = _common_format(parts)
    if format is None or parts[0].ndim != 2 or parts[0].axis != -1:
        return None
    each = [{"codes": x.codes(), **_planes(x, format)} for x in parts]
    planes = {}
    for plane in format.planes:
        first, *others = arrays = [x[plane.name] for x in each]
        if plane.is_tiled and plane.block:
            # Rows that shared a block may now part, so each row gets an entry of its own.
            side, pairs = plane.block[0], zip(arrays, parts, strict=True)
            by_row = [x[torch.arange(len(part), device=x.device) // side] for x, part in pairs]
            planes[plane.name] = torch.cat(by_row)[rows.to(first.device)]
        elif all(torch.equal(x, first) for x in others):
            planes[plane.name] = first
        else:
            return None
    return QuantizedTensor.from_codes(format=replace(format, block=(1, format.block[1])), **planes)


def with_columns_at(matrix: QuantizedTensor, places: Tensor) -> QuantizedTensor | None:
    """Moves column j to `places[j]`, or gives None if the format can have no permutation."""
    if not matrix.format.is_integer:
        return None
    format = replace(matrix.format, permuted=True)
    planes = _planes(matrix, format)
    planes["permutation"] = places.to(planes["permutation"])[planes["permutation"]]
    return QuantizedTensor.from_codes(matrix.codes(), format=format, **planes)


def _common_format(parts: Sequence[QuantizedTensor]) -> Format | None:
    """Finds a format for parts that differ at most in their zero points and in act-order."""
    formats = {x.format for x in parts}
    zeros, permuted = {x.zero_point for x in formats}, any(x.permuted for x in formats)
    plain = {replace(x, zero_point=0, permuted=False) for x in formats}
    if len(plain) > 1 or len({x.axis for x in parts}) > 1:
        return None
    zero_point = zeros.pop() if len(zeros) == 1 else "stored"
    return replace(plain.pop(), zero_point=zero_point, permuted=permuted)


def _planes(matrix: QuantizedTensor, format: Format) -> dict[str, Any]:
    """Gives the planes that hold a matrix in a format that may store what its own implies."""
    planes = matrix.planes()
    scales, zero = planes["scales"], matrix.format.zero_point
    if format.zero_point != zero:
        planes["zero_points"] = torch.full_like(scales, zero, dtype=torch.uint8)
    if format.permuted and not matrix.format.permuted:
        order = torch.arange(matrix.shape[matrix.axis], dtype=torch.int32, device=scales.device)
        planes["permutation"] = order[None] if matrix.axis == -1 else order[:, None]
    return planes
