"""Checks the arrays from which a quantized tensor is assembled, and gives them their types."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from anygemm.arrays import NUMPY, Shape, View, as_numpy, view
from anygemm.dispatch import DeviceContext, to_numpy
from anygemm.formats import Format, dtypes
from anygemm.formats.format import Plane


def checked_planes(
    context: DeviceContext, given: dict[str, Any], format: Format, shape: Shape, transposed: bool
) -> list[View]:
    """Gives each plane but the codes on the context's device, for a tensor of this shape."""
    names = {name for name, array in given.items() if array is not None}
    if odd := sorted(names ^ {plane.name for plane in format.planes[1:]}):
        need = "has no" if odd[0] in names else "needs" if odd[0].endswith("s") else "needs a"
        raise ValueError(f"{format} {need} {odd[0]}")
    planes = []
    for plane in format.planes[1:]:
        held = _in_its_type(view(given[plane.name], plane.name), plane, format)
        planes.append(_stretched(context.bring(held), plane.shape(shape, transposed), plane.name))
        if plane.name == "permutation":
            _check_permutation(planes[-1], -2 if transposed else -1)
    return planes


def as_bytes(codes: View, name: str, bits: int) -> View:
    """Any one-byte type is taken for its bits. Wider integers are converted on the host."""
    spec = codes.spec
    if spec.dtype.itemsize == 1 and spec.dtype.kind != "b":
        codes = codes._replace(spec=replace(spec, dtype=dtypes.uint8))
    elif spec.dtype.kind not in "iu" or spec.device != "cpu":
        raise TypeError(f"{name} is {spec.dtype}; pass bytes, which encode() makes from values")
    if spec.device != "cpu" or 0 in spec.shape or (bits == 8 and spec.dtype.itemsize == 1):
        return codes
    array = as_numpy(codes)
    if array.min() < 0 or array.max() >> bits:
        raise ValueError(
            f"{name} must lie in 0..{(1 << bits) - 1}; is it packed, or of another type?"
        )
    converted = NUMPY.view(array.astype(np.uint8, copy=False))
    return converted._replace(spec=replace(converted.spec, library=spec.library))


def _in_its_type(held: View, plane: Plane, format: Format) -> View:
    """Only a float32 plane may round what it is given."""
    dtype = held.spec.dtype
    if plane.name == "zero_points":
        # Kernels rely on their range, so the host checks even those that are on a GPU.
        return as_bytes(NUMPY.view(to_numpy(held)), plane.name, format.element.bits)
    if plane.dtype == dtypes.uint8:
        return as_bytes(held, plane.name, 8)
    if dtype == plane.dtype:
        return held
    if (dtype.itemsize == 1 and plane.dtype.kind != "i") or dtype.kind in "cOSU":
        raise TypeError(f"{plane.name} is {dtype}; this format's is {plane.dtype}")
    values = to_numpy(held).astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        converted = values.astype(plane.dtype)
        is_exact = np.array_equal(converted.astype(np.float64), values, equal_nan=True)
    if not is_exact and plane.dtype != dtypes.float32:
        raise ValueError(f"{plane.name} holds values that this format's {plane.dtype} cannot")
    return NUMPY.view(converted)


def _check_permutation(held: View, axis: int) -> None:
    order = np.moveaxis(to_numpy(held), axis, -1)
    if (np.sort(order) != np.arange(order.shape[-1])).any():
        raise ValueError(f"permutation must hold each of 0..{order.shape[-1] - 1} once")


def _stretched(held: View, shape: Shape, name: str) -> View:
    """One number serves for all; otherwise the shape must match."""
    spec = held.spec
    if math.prod(spec.shape) == 1 and (
        name == "tensor_scale" or math.prod(shape) == 1 or not spec.shape
    ):
        return held._replace(spec=replace(spec, shape=shape, strides=(0,) * len(shape)))
    if spec.shape != shape:
        raise ValueError(f"{name} is {spec.shape}, but these codes need {shape}")
    return held
