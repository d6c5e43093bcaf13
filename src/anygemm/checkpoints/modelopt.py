"""Reads the checkpoints of NVIDIA ModelOpt."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from anygemm.checkpoints.layer import Array, Layer, Tensors, layer, stems
from anygemm.checkpoints.stored import Stored
from anygemm.formats import FORMATS, Format

_FORMATS = {
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
    "MXFP4": "mxfp4",
    "W4A16_MXFP4": "mxfp4",
    "W4A8_MXFP4_FP8": "mxfp4",
    "MXFP8": "mxfp8",
    "FP8": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8_row",
    "FP8_PB_WO": "fp8_block",
}


class _Transposed(Stored):
    """A stored array whose `shape` and `read` both have the last two axes swapped."""

    def read(self) -> Array:
        return Stored(*_transposed(self)).read().mT


def layers(tensors: Tensors, config: Any) -> Iterator[Layer]:
    is_mixed = config["quant_algo"] == "MIXED_PRECISION"
    usual = None if is_mixed or config["quant_algo"] is None else _format(config)
    # Experts that a model holds in one parameter have `_` where a layer has a dot.
    for separator in "._":
        for stem in stems(tensors, f"{separator}weight_scale"):
            format = usual or _format(_listed(stem, config) if is_mixed else config)
            data = tensors.pop(f"{stem}.weight" if separator == "." else stem)
            scales = tensors.pop(f"{stem}{separator}weight_scale")
            tensor_scale = tensors.pop(f"{scales.name}_2") if format.tensor_scale else None
            if len(scales.shape) == 4 and scales.shape[1::2] == (1, 1):
                scales = scales._replace(shape=scales.shape[::2])
            if separator == "_":  # Such experts are stored as [E, K, N].
                data, scales = (_transposed(x) if len(x.shape) == 3 else x for x in (data, scales))
            yield layer(f"{stem}.weight", format, data, scales, tensor_scale)


def _transposed(stored: Stored) -> Stored:
    *batch, rows, columns = stored.shape
    return _Transposed(*stored._replace(shape=(*batch, columns, rows)))


def _listed(module: str, config: Any) -> Any:
    """Gives the config's entry for this module, or for its nearest listed ancestor."""
    parts, listed = module.split("."), config["quantized_layers"]
    ancestors = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
    return listed[next((name for name in ancestors if name in listed), module)]


def _format(entry: Any) -> Format:
    if entry["quant_algo"] not in _FORMATS:
        raise ValueError(f"quant_algo {entry['quant_algo']!r} is none of {', '.join(_FORMATS)}")
    format = FORMATS[_FORMATS[entry["quant_algo"]]]
    length = format.block[1] and (entry.get("group_size") or format.block[1])
    rows = 1 if format.block[0] == 1 else length
    return Format(format.element, format.scale, (rows, length), format.tensor_scale)
