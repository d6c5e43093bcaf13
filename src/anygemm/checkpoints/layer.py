"""A quantized tensor in a file: its parts, checked against each other before any is read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.arrays import Shape
from anygemm.checkpoints.stored import File, Stored
from anygemm.formats import Format, dtypes, e8m0, packed_length, ue4m3
from anygemm.tensor import QuantizedTensor

Array = NDArray[Any]
Tensors = dict[str, Stored]
"""The stored arrays, by name. Each producer's reader removes those that it claims."""

E8M0, E4M3 = np.dtype("float8_e8m0fnu"), np.dtype("float8_e4m3fn")
_FLOAT_SCALES = (dtypes.float32, *dtypes.HALVES, E8M0)


@dataclass(frozen=True)
class Layer:
    name: str
    format: Format
    shape: Shape
    file: File
    read: Callable[[], QuantizedTensor]
    outputs_first: bool = True
    """Whether it is stored as [N, K]. If not, it is oriented as the dense parameter would be."""


def entry_name(stem: str) -> str:
    return stem if stem.endswith(".weight") or stem == "weight" else f"{stem}.weight"


def layer(
    name: str,
    format: Format,
    data: Stored,
    scales: Stored,
    tensor_scale: Stored | None = None,
    *,
    is_packed: bool = True,
    is_reciprocal: bool = False,
    arrange: Callable[[Array], Array] | None = None,
) -> Layer:
    """Checks rows of codes and a grid of scales. `arrange` unswizzles scales, if need be."""
    element = format.element
    shape = unpacked_shape(data, element.bits if is_packed else 8)
    if element.bits == 8 and dtypes.FP8.get(data.dtype) != element:
        raise ValueError(f"{data.name} is {data.dtype}, but the config says {element}")
    if element.bits < 8:
        _check_type(data, (dtypes.uint8, dtypes.int8), format)
    byte_types = (dtypes.uint8, E8M0 if format.scale == e8m0 else E4M3)
    _check_type(scales, byte_types if format.scale_dtype == dtypes.uint8 else _FLOAT_SCALES, format)
    grid = format.scales_shape(shape)
    is_scalar = format.block == (None, None) and not without_last_ones(scales.shape)
    if not (arrange or is_scalar) and without_last_ones(scales.shape) != without_last_ones(grid):
        raise ValueError(f"{scales.name} is {scales.shape}, but {format} of {shape} needs {grid}")
    if tensor_scale:
        _check_type(tensor_scale, _FLOAT_SCALES, format)
        if without_last_ones(tensor_scale.shape) not in ((), without_last_ones(shape[:-2])):
            raise ValueError(
                f"{tensor_scale.name} is {tensor_scale.shape}, but needs one number for each matrix"
            )

    def read() -> QuantizedTensor:
        held = scales.read()
        held = arrange(held) if arrange else held.reshape(() if is_scalar else grid)
        if format.scale == ue4m3 and (held.view(np.uint8) > 0x80).any():
            raise ValueError(f"{scales.name} holds a negative scale")
        if format.scale_dtype == dtypes.float32:
            held = held.astype(np.float32)
        factor = (
            read_tensor_scale(tensor_scale, shape, is_reciprocal) if format.tensor_scale else None
        )
        if is_packed:
            return QuantizedTensor.from_packed(data.read(), held, format, shape, factor)
        return QuantizedTensor.from_codes(data.read(), held, format, factor)

    return Layer(name, format, shape, data.file, read)


def unpacked_shape(data: Stored, bits: int) -> Shape:
    if len(data.shape) < 2:
        raise ValueError(f"{data.name} is {data.shape}, but weights have at least two axes")
    columns = data.shape[-1] * 8 // bits
    if packed_length(columns, bits) != data.shape[-1] or 0 in data.shape:
        raise ValueError(f"{data.name} is {data.shape}, which is not rows of {bits}-bit codes")
    return (*data.shape[:-1], columns)


@np.errstate(divide="ignore", over="ignore", invalid="ignore")
def read_tensor_scale(stored: Stored | None, shape: Shape, is_reciprocal: bool = False) -> Array:
    values = stored.read().astype(np.float32) if stored else np.ones((), np.float32)
    values = values.reshape(shape[:-2] if values.size > 1 else ())
    return np.asarray(1 / values if is_reciprocal else values)


def stems(tensors: Tensors, suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]


def _check_type(part: Stored, allowed: tuple[np.dtype[Any], ...], format: Format) -> None:
    if part.dtype not in allowed:
        raise ValueError(
            f"{part.name} is {part.dtype}, but {format} needs {dtypes.listed(allowed)}"
        )


def without_last_ones(shape: Shape) -> Shape:
    return without_last_ones(shape[:-1]) if shape[-1:] == (1,) else shape
