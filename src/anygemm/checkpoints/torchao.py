"""Reads torchao's MX and NVFP4 tensors, which the file's metadata describes."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from anygemm.arrays import Shape
from anygemm.checkpoints.layer import Array, Layer, Tensors, layer, unpacked_shape
from anygemm.formats import Format

_ELEMENTS = {
    "float4_e2m1fn_x2": "e2m1",
    "fp6_e2m3": "e2m3",
    "fp6_e3m2": "e3m2",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
}


def layers(tensors: Tensors, metadata: dict[str, str]) -> Iterator[Layer]:
    for name in [name for name in tensors if name.endswith("_qdata")]:
        module, dot, part = name.removesuffix("_qdata").rpartition(".")
        prefix, entry = module + dot + part, module + dot + part.removeprefix("_")
        if entry not in metadata:
            raise ValueError(f"the metadata lacks torchao's description of {entry}")
        described = json.loads(metadata[entry])
        format = _format(described["_type"], described["_data"])
        data, scales = tensors.pop(name), tensors.pop(f"{prefix}_scale")
        is_listed = format.tensor_scale and "per_tensor_scale" in described["_tensor_data_names"]
        tensor_scale = tensors.pop(f"{prefix}_per_tensor_scale") if is_listed else None
        tensors.pop(f"{prefix}_act_per_tensor_scale", None)
        is_packed, arrange = format.element.bits == 4, None
        if described["_data"]["is_swizzled_scales"]:
            shape = unpacked_shape(data, 4 if is_packed else 8)
            *batch, rows, columns = grid = format.scales_shape(shape)
            needed = (*batch, 32 * -(-rows // 128), 16 * -(-columns // 4))
            if scales.shape != needed:
                raise ValueError(
                    f"{scales.name} is {scales.shape}, but swizzled it must be {needed}"
                )
            arrange = partial(_unswizzled, grid=grid)
        yield layer(entry, format, data, scales, tensor_scale, is_packed=is_packed, arrange=arrange)


def _format(kind: str, fields: Any) -> Format:
    if kind == "NVFP4Tensor":
        return Format("e2m1", "ue4m3", int(fields["block_size"]), tensor_scale=True)
    if kind != "MXTensor":
        raise ValueError(f"torchao's {kind} is not supported; MXTensor and NVFP4Tensor are")
    element = fields["elem_dtype"]
    element = element if isinstance(element, str) else element["_data"]
    if element not in _ELEMENTS:
        raise ValueError(f"elem_dtype {element!r} is none of {', '.join(_ELEMENTS)}")
    return Format(_ELEMENTS[element], "e8m0", int(fields["block_size"]))


def _unswizzled(scales: Array, grid: Shape) -> Array:
    """Undoes cuBLAS's scale swizzle: 128 x 4 tiles, in which rows 32 apart lie together."""
    *batch, rows, columns = grid
    down, across = -(-rows // 128), -(-columns // 4)
    tiles = scales.reshape(-1, down, across, 32, 4, 4).transpose(0, 1, 4, 3, 2, 5)
    return tiles.reshape(*batch, 128 * down, 4 * across)[..., :rows, :columns]
