"""Joins quantized weights along N, with no value changed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from anygemm.arrays import NUMPY, View
from anygemm.backends import conversions
from anygemm.dispatch import to_numpy
from anygemm.formats import MAX_EXTENT, Format, dtypes
from anygemm.formats.format import Plane
from anygemm.problem.operand import Dense
from anygemm.tensor import QuantizedTensor, assemble


def concatenate(tensors: Iterable[QuantizedTensor]) -> QuantizedTensor:
    """Joins [..., N, K] weights of one format along N.

    If the parts' tensor scales differ, the result has one for each row. If a part ends inside a
    block, the result's blocks have fewer rows.
    """
    parts = list(tensors)
    _check(parts)
    format, context = _joint_format(parts), parts[0]._context
    others = (NUMPY.view(_joined(parts, plane)) for plane in format.planes[1:])
    return assemble(context, [_codes(parts), *map(context.bring, others)], format, -1)


def _check(parts: Sequence[Any]) -> None:
    if not parts or not all(isinstance(x, QuantizedTensor) for x in parts):
        raise TypeError("tensors must be one or more QuantizedTensors")
    for x in parts:
        if x.ndim < 2 or x.axis != -1:
            raise ValueError(f"{x} must be [..., N, K], with blocks along K")
        if _essentials(x) != _essentials(parts[0]):
            raise ValueError(f"{x} and {parts[0]} must differ only in N")


def _essentials(x: QuantizedTensor) -> tuple[Any, ...]:
    """Leaves out what `concatenate` itself may change, so that its results can be joined again."""
    format = replace(
        x.format, block=(1, x.format.block[1]), tensor_scale=bool(x.format.tensor_scale)
    )
    return format, x.shape[:-2], x.shape[-1], x.device


def _joint_format(parts: Sequence[QuantizedTensor]) -> Format:
    format = parts[0].format
    if len(parts) > 1:
        heights = [x.format.block[0] or 1 for x in parts]
        rows = math.gcd(*heights, *(x.shape[-2] for x in parts[:-1]))
        format = replace(format, block=(rows, format.block[1]))
    if format.tensor_scale:
        is_shared = not any(x.format.scales_rows for x in parts) and _agree(parts, "tensor_scale")
        format = replace(format, tensor_scale=is_shared or "row")
    if format.permuted and not _agree(parts, "permutation"):
        raise ValueError("act-order weights can be joined only if their permutations are the same")
    return format


def _agree(parts: Sequence[QuantizedTensor], name: str) -> bool:
    return len({_on_host(x, name).tobytes() for x in parts}) == 1


def _on_host(part: QuantizedTensor, name: str) -> Any:
    return to_numpy(part._plane(part.format.plane(name)))


def _joined(parts: Sequence[QuantizedTensor], plane: Plane) -> Any:
    """These planes are small, so the host joins them."""
    if plane.block is None or not plane.is_tiled:
        return _on_host(parts[0], plane.name)
    pieces = []
    for part in parts:
        entries, own = _on_host(part, plane.name), part.format.plane(plane.name).block
        rows = np.arange(0, part.shape[-2], plane.block[0]) // (own[0] if own else MAX_EXTENT)
        pieces.append((entries if own else entries[..., None, None])[..., rows, :])
    return np.concatenate(pieces, axis=-2)


def _codes(parts: Sequence[QuantizedTensor]) -> View:
    context, (*batch, _, columns) = parts[0]._context, parts[0].shape
    stops = list(accumulate(x.shape[-2] for x in parts))
    codes = context.empty((*batch, stops[-1], columns), dtypes.uint8)
    for part, stop in zip(parts, stops, strict=True):
        target = Dense.of(codes.spec, "y").rows(stop - part.shape[-2], stop)
        launch = conversions.load_plane(
            context.backend, part._matrices, target, part.format.planes[0]
        )
        context.run([launch], packed=part._view.owner, y=codes)
    return codes
