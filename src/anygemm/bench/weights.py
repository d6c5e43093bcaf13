"""Makes and copies quantized operands without running `quantize`."""

from __future__ import annotations

from typing import Any

import numpy as np

from anygemm.formats import Format, dtypes
from anygemm.tensor import QuantizedTensor

DEVIATIONS = 5.6
"""The range of 128 normal values is about this many standard deviations, which the codes span."""
SUBSCALE = 50
"""The middle of the integer scales in a superblock, which GGUF keeps under 64."""


def integer_tensor(
    normal: Any, format: Format, axis: int, random: np.random.Generator
) -> QuantizedTensor:
    """Makes weights that look as if they were quantized from standard normal values.

    The codes follow `normal`, on its device. Every other plane is random.
    """
    top, zero = format.element.max_code, format.zero_point
    step, middle = DEVIATIONS / top, zero if isinstance(zero, int) and zero else top / 2
    codes = (normal * (1 / step) + middle).round().clip(0, top)
    codes = codes.astype(np.uint8) if isinstance(codes, np.ndarray) else codes.byte()
    # Without a zero point, the offsets bring the mean back to zero.
    sizes = {"scales": step, "offsets": step if zero else -step * middle}
    if format.superblock:
        supers = {f"super_{name}": size / SUBSCALE for name, size in sizes.items()}
        sizes = dict.fromkeys(sizes, SUBSCALE) | supers
    sizes["zero_points"] = middle
    planes = {}
    for plane in format.planes[1:]:
        factors = random.random(plane.shape(tuple(codes.shape), axis == -2), np.float32) * 0.4 + 0.8
        values = (
            factors.argsort(axis) if plane.name == "permutation" else factors * sizes[plane.name]
        )
        planes[plane.name] = (values + 0.5 * (plane.dtype == dtypes.uint8)).astype(plane.dtype)
    return QuantizedTensor.from_codes(codes, format=format, axis=axis, **planes)


def rebuilt(
    tensor: QuantizedTensor, format: Format | None = None, **planes: Any
) -> QuantizedTensor:
    """Copies a tensor into new memory, with another format or other planes if they are given."""
    planes = tensor.planes() | planes
    return QuantizedTensor.from_codes(
        tensor.codes(), format=format or tensor.format, axis=tensor.axis, **planes
    )
