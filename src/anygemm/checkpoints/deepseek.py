"""Reads DeepSeek's block FP8, and the other checkpoints whose `quant_method` is "fp8"."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from anygemm.checkpoints.layer import E8M0, Layer, Tensors, entry_name, layer, stems
from anygemm.checkpoints.stored import Stored
from anygemm.formats import FORMATS, Format, dtypes


def layers(tensors: Tensors, config: Any) -> Iterator[Layer]:
    if config.get("fmt", "e4m3") != "e4m3":
        raise ValueError(f"fmt {config['fmt']!r} is not supported")
    rows, length = config.get("weight_block_size") or (None, None)
    format = Format("e4m3", "float32", (rows, length))
    # Despite its name, a scale_inv multiplies the codes.
    data_suffixes = {"_scale_inv": "", ".weight_scale": ".weight", ".scale": ".weight"}
    for suffix, data_suffix in data_suffixes.items():
        for stem in stems(tensors, suffix):
            name = stem + data_suffix
            if suffix == ".scale" and (name not in tensors or tensors[name].dtype.itemsize > 1):
                continue
            data, scales = tensors.pop(name), tensors.pop(stem + suffix)
            if data.dtype == dtypes.int8 and config.get("expert_dtype") == "fp4":
                yield _fp4(entry_name(name), data, scales)
                continue
            if scales.dtype == dtypes.uint8 and config.get("scale_fmt") == "ue8m0":
                scales = scales._replace(dtype=E8M0)
            found = layer(entry_name(name), format, data, scales)
            yield replace(found, outputs_first=len(data.shape) == 2)


def _fp4(name: str, data: Stored, scales: Stored) -> Layer:
    format = FORMATS["mxfp4"] if scales.dtype.itemsize == 1 else Format("e2m1", "float32", 32)
    return layer(name, format, data, scales)
