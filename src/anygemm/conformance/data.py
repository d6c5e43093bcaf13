"""Makes the suite's operands, and places them in memory between guard bands."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygemm.arrays import NUMPY, View, as_numpy, packed_strides, spec_of
from anygemm.backends.gpu.driver import DeviceMemory
from anygemm.dispatch import context_for, to_numpy
from anygemm.formats import FORMATS, Format, NumberType, as_format, blocks, dtypes
from anygemm.formats.dtypes import DType, as_dtype
from anygemm.tensor import QuantizedTensor

Array = NDArray[Any]
Generator = np.random.Generator

GUARD_BYTES = 256


def dense_values(shape: tuple[int, ...], dtype: DType, exact: bool, random: Generator) -> Array:
    """Makes random values. If `exact`, they are small integers, which accumulate exactly."""
    if dtype in dtypes.COMPLEX:
        real, imaginary = (dense_values(shape, dtypes.float64, exact, random) for _ in range(2))
        return np.asarray(real + 1j * imaginary).astype(dtype)
    if dtype.kind == "i":
        return random.integers(-128, 128, shape).astype(dtype)
    values = random.integers(-4, 5, shape) if exact else random.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def block_values(
    shape: tuple[int, ...], format: Format, exact: bool, random: Generator
) -> blocks.Blocks:
    """Makes random codes and unequal scales. If `exact`, both are small multiples of 1/2."""
    element, scale = format.element, format.scale
    if format.is_integer:
        return _integer_values(shape, format, exact, random)
    values = element.values[: 1 << element.bits]
    is_small_half = (np.abs(values) <= 6) & (np.floor(values * 2) == values * 2)
    usable = is_small_half if exact else np.isfinite(values)
    codes = random.choice(np.flatnonzero(usable).astype(np.uint8), shape)
    scales = _scales(format.scales_shape(shape), min(element.max, 16), exact, random)
    stored = (
        scale.encode(scales) if isinstance(scale, NumberType) else scales.astype(format.scale_dtype)
    )
    choices = [0.25, 0.5, 2] if exact else [0.3, 1.7]
    tensor_scale = np.asarray(
        random.choice(choices, (*shape[:-1], 1) if format.scales_rows else shape[:-2]), np.float32
    )
    return blocks.Blocks(codes, stored, tensor_scale if format.tensor_scale else None)


def _scales(grid: tuple[int, ...], divisor: float, exact: bool, random: Generator) -> Array:
    if exact:
        return np.asarray(random.choice([0.5, 1, 1.5, 2, 3], grid))
    return np.asarray(2.0 ** random.uniform(-4, 2, grid) / divisor)


def _integer_values(
    shape: tuple[int, ...], format: Format, exact: bool, random: Generator
) -> blocks.Blocks:
    """Some scales and offsets are negative, and some are zero."""
    top, zero = format.element.max_code, format.zero_point
    middle = zero if isinstance(zero, int) else top // 2
    low, high = (max(middle - 4, 0), min(middle + 4, top)) if exact else (0, top)
    planes = {}
    for plane in format.planes:
        grid = plane.shape(shape)
        if plane.name == "permutation":
            values = np.argsort(random.random(grid))
        elif plane.dtype == dtypes.uint8:
            values = random.integers(low, high, grid, endpoint=True)
        elif plane.dtype == dtypes.int8:
            values = random.integers(-2, 3, grid) if exact else random.integers(-128, 128, grid)
        else:
            divisor = min(top, 16) * (128 if format.superblock else 1)
            values = _scales(grid, divisor, exact, random) * random.choice(
                [1, 1, 1, 1, -1, -1, 0], grid
            )
        planes[plane.name] = values.astype(plane.dtype)
    return blocks.Blocks(**planes)


def quantized(held: blocks.Blocks, format: Format, device: str) -> tuple[QuantizedTensor, Array]:
    """Gives the quantized tensor on a device, and its reference values in float64."""
    tensor = QuantizedTensor.from_codes(format=format, **held._asdict())
    return tensor.to(device), blocks.dequantize(held, format)


def operand(
    kind: str | Format,
    shape: tuple[int, ...],
    layout: str,
    exact: bool,
    random: Generator,
    device: str,
    scale_bytes: tuple[int, ...] = (),
    is_unread: bool = False,
) -> tuple[Any, Array, Array]:
    """Gives an operand, its values, and the magnitudes that the bound counts."""
    if isinstance(kind, str) and kind not in FORMATS:
        values = dense_values(shape, as_dtype(kind, "operand"), exact, random)
        held = poison(values.dtype) if is_unread else values
        placed = Guarded.place(np.broadcast_to(held, shape), layout, device)
        return placed.array, placed.values, placed.values
    format, is_transposed = as_format(kind), layout == "c"
    stored = (*shape[:-2], shape[-1], shape[-2]) if is_transposed else shape
    planes = block_values(stored, format, exact, random)
    if scale_bytes:
        planes.scales[...] = np.resize(scale_bytes, len(planes.scales))[:, None]
    tensor, values = quantized(planes, format, device)
    sizes = blocks.magnitudes(planes, format)
    return (tensor.mT, values.mT, sizes.mT) if is_transposed else (tensor, values, sizes)


class Guarded(NamedTuple):
    """An array on a device, with poison (NaN, for floats) all around it and in its gaps."""

    array: Any
    values: Array
    whole: View
    image: Array
    """The bytes that were first written to the whole allocation."""
    offset: int
    strides: tuple[int, ...]

    @classmethod
    def place(cls, values: Array, layout: str, device: str) -> Guarded:
        if layout == "b":
            values = np.broadcast_to(values[..., :1, :], values.shape)
        size, strides = values.itemsize, _strides(values.shape, values.itemsize, layout)
        low, high = spec_of(values.dtype, values.shape, strides, "cpu", NUMPY).span
        offset = GUARD_BYTES - low + size * (layout == "m")
        image = np.resize(poison(values.dtype).view(np.uint8), offset + high + GUARD_BYTES)
        _window(image, offset, values, strides)[...] = values
        context = context_for(device, NUMPY)
        whole = context.bring(NUMPY.view(image.copy()))
        if isinstance(context.memory, DeviceMemory):
            array: Any = context.memory.part(whole, offset, values.dtype, values.shape, strides)
        else:
            array = _window(whole.owner, offset, values, strides)
        return cls(array, values, whole, image, offset, strides)

    def read(self) -> tuple[Array, bool]:
        """Gives the array's values now, and whether the bytes around them are unchanged."""
        now = to_numpy(self.whole).copy()
        window = _window(now, self.offset, self.values, self.strides)
        values = window.copy()
        window[...] = self.values
        return values, np.array_equal(now, self.image)


def poison(dtype: DType) -> Array:
    return np.array([np.iinfo(dtype).max if dtype.kind == "i" else math.nan]).astype(dtype)


def _strides(shape: tuple[int, ...], size: int, layout: str) -> tuple[int, ...]:
    if len(shape) < 2:
        return (size,) * len(shape)
    *batch, rows, columns = shape
    gap = 16 // math.gcd(size, 16)
    row, column = {
        "c": (1, rows + gap),
        "s": (2 * columns + 3, 2),
        "n": (-columns - 1, -1),
        "m": (columns + 1, 1),
        "p": (columns // gap * gap + gap, 1),
        "b": (0, 1),
    }.get(layout, (columns + gap, 1))
    matrix = (rows * abs(row) + columns * abs(column)) // gap * gap + gap
    return (*packed_strides(tuple(batch), matrix * size), row * size, column * size)


def _window(image: Array, offset: int, like: Array, strides: tuple[int, ...]) -> Array:
    spec = spec_of(like.dtype, like.shape, strides, "cpu", NUMPY)
    return as_numpy(View(spec, image.ctypes.data + offset, image))
