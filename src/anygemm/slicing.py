"""Turns an index into ranges of rows and columns, and those into ranges of a plane's blocks."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from anygemm.arrays import Shape, View, as_numpy
from anygemm.problem.describe import SIZE_TYPES, check_type


def full_index(index: Any, shape: Shape, full_shape: Shape) -> list[int | slice]:
    picks = list(index) if isinstance(index, tuple) else [index]
    gap = next((i for i, pick in enumerate(picks) if pick is ...), len(picks))
    named = len(picks) - (gap < len(picks))
    if named > len(shape):
        raise IndexError(f"{named} indices are too many for a tensor of shape {shape}")
    picks[gap : gap + 1] = [slice(None)] * (len(shape) - named)
    if not all(isinstance(p, slice | int | np.integer) and not isinstance(p, bool) for p in picks):
        raise TypeError(
            "a QuantizedTensor takes integers, slices and ...; dequantize() it for more"
        )
    whole = [slice(None)] * (len(full_shape) - len(shape))
    return [*whole, *(pick if isinstance(pick, slice) else int(pick) for pick in picks)]


def as_range(pick: int | slice, extent: int) -> range:
    if isinstance(pick, slice):
        return range(extent)[pick] or range(0)
    if not -extent <= pick < extent:
        raise IndexError(f"index {pick} is outside an axis of {extent}")
    return range(pick % extent, pick % extent + 1)


def blocks_of(side: range, length: int) -> range:
    """The blocks under a slice, if it leaves them as blocks."""
    if length == 1 or not side:
        return side
    first, last = side[0] // length, side[-1] // length
    if first != last and (side.step != 1 or side.start % length):
        raise ValueError(
            f"index cuts across blocks of {length}: start on a multiple of that with step 1, "
            "or dequantize() first"
        )
    return range(first, last + 1)


def sliced(whole: View, sides: list[range], dropped: list[int]) -> View:
    spec = whole.spec
    shape, strides, pointer = list(spec.shape), list(spec.strides), whole.pointer
    for axis in range(-min(len(shape), 2), 0):
        pointer += sides[axis].start * strides[axis]
        shape[axis], strides[axis] = len(sides[axis]), sides[axis].step * strides[axis]
    for axis in dropped:
        del shape[axis], strides[axis]
    cut = replace(spec, shape=tuple(shape), strides=tuple(strides), aligned=False)
    return View(cut, pointer, whole.owner)


def check_rows(rows: View, extent: int) -> None:
    """Checks the type of some row numbers, and their range if the host can read them."""
    if 0 not in rows.spec.shape:
        check_type(rows.spec.dtype, SIZE_TYPES, "rows")
        if not extent:
            raise IndexError("there are no rows to take")
        if rows.spec.device == "cpu":
            numbers = as_numpy(rows)
            for pick in (numbers.min(), numbers.max()):
                as_range(int(pick), extent)
