"""NVIDIA ModelOpt."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from anygemm.checkpoints.layer import Layer, Tensors, layer, stems
from anygemm.formats import FORMATS, Format

_FORMATS = {
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
    "MXFP4": "mxfp4",
    "MXFP8": "mxfp8",
    "FP8": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8_row",
    "FP8_PB_WO": "fp8_block",
}


def layers(tensors: Tensors, config: Any) -> Iterator[Layer]:
    is_mixed = config["quant_algo"] == "MIXED_PRECISION"
    usual = None if is_mixed or config["quant_algo"] is None else _format(config)
    for stem in stems(tensors, ".weight_scale"):
        format = usual or _format(config["quantized_layers"][stem] if is_mixed else config)
        data, scales = tensors.pop(f"{stem}.weight"), tensors.pop(f"{stem}.weight_scale")
        outer = tensors.pop(f"{stem}.weight_scale_2") if format.tensor_scale else None
        if len(scales.shape) == 4 and scales.shape[1::2] == (1, 1):
            scales = scales._replace(shape=scales.shape[::2])
        yield layer(f"{stem}.weight", format, data, scales, outer)


def _format(entry: Any) -> Format:
    if entry["quant_algo"] not in _FORMATS:
        raise ValueError(f"quant_algo {entry['quant_algo']!r} is none of {', '.join(_FORMATS)}")
    format = FORMATS[_FORMATS[entry["quant_algo"]]]
    length = format.block[1] and (entry.get("group_size") or format.block[1])
    rows = 1 if format.block[0] == 1 else length
    return Format(format.element, format.scale, (rows, length), format.tensor_scale)
