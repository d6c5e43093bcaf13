"""Makes a layer's weight from the pieces that vLLM's loaders chose, with no value changed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor

from anygemm.concatenation import concatenate
from anygemm.tensor import QuantizedTensor
from anygemm.torch.interleaved import in_halves
from anygemm.torch.joining import stacked
from anygemm.vllm.stand_ins import Source, Target, Window


def dense(target: Target) -> Tensor:
    values = target.dense()
    if values.isnan().any():
        raise _incomplete(target)
    return values


def linear(target: Target) -> list[QuantizedTensor]:
    """Gives runs of rows: one, unless they differ in format or in act-order."""
    (parts,) = _matrices(target)
    try:
        return [_joined(parts)]
    except ValueError:
        return parts


def experts(target: Target, is_interleaved: bool = False) -> QuantizedTensor | Tensor:
    """Gives [E, N, K]. If gate and up alternate row by row, the gate's rows are put first."""
    if not target.pieces:
        return in_halves(dense(target), 1) if is_interleaved else dense(target)
    try:
        whole = _joined([_stacked(parts) for parts in zip(*_matrices(target), strict=True)])
    except ValueError as error:
        raise ValueError(f"{target.name} cannot be made one tensor: {error}") from None
    if not is_interleaved:
        return whole
    by_row = _with_blocks(whole, 1, whole.format.block[1])
    return concatenate([by_row[:, 0::2], by_row[:, 1::2]])


def _stacked(matrices: Sequence[QuantizedTensor]) -> QuantizedTensor:
    if (whole := stacked(matrices)) is None:
        raise ValueError("its experts differ in format")
    return whole


def _joined(parts: list[QuantizedTensor]) -> QuantizedTensor:
    return concatenate(parts) if len(parts) > 1 else parts[0]


def _matrices(target: Target) -> list[list[QuantizedTensor]]:
    """Gives each matrix's parts, in the order of their rows."""
    *count, height, width = target.shape
    places: list[list[Window]] = [[] for _ in range(math.prod(count))]
    for place in sorted(target.pieces, key=lambda x: x.rows.start):
        places[place.matrix].append(place)
    for row in places:
        edges = [0, *accumulate(len(x.rows) for x in row)]
        is_tiled = edges == [*(x.rows.start for x in row), height]
        if not is_tiled or any(len(x.columns) != width for x in row):
            raise _incomplete(target)
    # One tensor may hold every expert's gate, and another every expert's up.
    read = lru_cache(2)(lambda source: source.packed())
    return [[_cut(read, *target.pieces[place]) for place in row] for row in places]


def _cut(
    read: Callable[[Source], QuantizedTensor], source: Source, window: Window
) -> QuantizedTensor:
    whole = read(source)
    matrix, (rows, length) = whole[window.matrix] if whole.ndim == 3 else whole, whole.format.block
    if whole.format.permuted and len(window.columns) != whole.shape[-1]:
        raise ValueError(
            f"{source.name} is in act-order, which scatters each block over all its columns, so "
            "ranks cannot share it; use pipeline parallelism instead of tensor parallelism"
        )
    block = (_side(rows, window.rows), _side(length, window.columns))
    return window.within(_with_blocks(matrix, *block))  # type: ignore[no-any-return]


def _side(side: int | None, span: range) -> int | None:
    """Gives the longest side of a block on which this span starts."""
    return math.gcd(side, span.start) if side else None


def _with_blocks(tensor: QuantizedTensor, rows: int | None, length: int | None) -> QuantizedTensor:
    """Divides each block into smaller ones, which repeat its scale."""
    if (rows, length) == tensor.format.block:
        return tensor
    format, planes = replace(tensor.format, block=(rows, length)), tensor.planes()
    for old, new in zip(tensor.format.block_planes, format.block_planes, strict=True):
        assert old.block and new.block
        down, across = (
            torch.arange(0, extent, step) // side
            for extent, step, side in zip(tensor.shape[-2:], new.block, old.block, strict=True)
        )
        planes[old.name] = planes[old.name][..., down, :][..., across]
    return QuantizedTensor.from_codes(tensor.codes(), format=format, **planes)


def _incomplete(target: Target) -> ValueError:
    return ValueError(f"the checkpoint lacks some or all of {target.name}, or has a NaN in it")
