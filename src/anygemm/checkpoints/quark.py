"""Reads the checkpoints of AMD Quark."""

from __future__ import annotations

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from anygemm.checkpoints.layer import Layer, Tensors, layer, stems
from anygemm.formats import Format

_ELEMENTS = {
    "fp4": "e2m1",
    "fp6_e2m3": "e2m3",
    "fp6_e3m2": "e3m2",
    "fp8_e4m3": "e4m3",
    "fp8_e5m2": "e5m2",
}
_ONLINE_ROTATIONS = ("online_r1_rotation", "r3", "r4", "online_had")


def layers(tensors: Tensors, config: Any) -> Iterator[Layer]:
    if (kind := config["export"]["weight_format"]) != "real_quantized":
        raise ValueError(f"weight_format {kind!r} is not supported; export as 'real_quantized'")
    for algorithm in config.get("algo_config") or ():
        if online := [name for name in _ONLINE_ROTATIONS if algorithm.get(name)]:
            raise ValueError(f"{online[0]} rotates activations at run time, which is not supported")
    by_type = (config.get("layer_type_quant_config") or {}).get("Linear")
    by_name = config.get("layer_quant_config") or {}
    for stem in stems(tensors, ".weight_scale"):
        matches = (entry for pattern, entry in by_name.items() if fnmatchcase(stem, pattern))
        entry = by_name.get(stem) or next(matches, by_type or config["global_quant_config"])
        format = _format(entry["weight"])
        data, scales = tensors.pop(f"{stem}.weight"), tensors.pop(f"{stem}.weight_scale")
        tensor_scale = tensors.pop(f"{stem}.weight_scale_2") if format.tensor_scale else None
        yield layer(f"{stem}.weight", format, data, scales, tensor_scale)


def _format(weight: Any) -> Format:
    """Gives a weight config's format. A second stage, if any, quantizes the first's scales."""
    first, *later = weight if isinstance(weight, list) else [weight]
    if first["dtype"] not in _ELEMENTS:
        raise ValueError(f"dtype {first['dtype']!r} is none of {', '.join(_ELEMENTS)}")
    stages = [(x["dtype"], x["qscheme"], x["is_scale_quant"]) for x in later]
    if stages not in ([], [("fp8_e4m3", "per_tensor", True)]):
        raise ValueError(f"weights quantized in stages {stages} are not supported")
    blocks = {
        ("per_tensor", None): (None, None),
        ("per_channel", 0): (1, None),
        ("per_group", -1): (1, first.get("group_size") or 0),
        ("per_group", 1): (1, first.get("group_size") or 0),
    }
    scheme = first["qscheme"], None if first["qscheme"] == "per_tensor" else first["ch_axis"]
    if scheme not in blocks:
        raise ValueError(f"qscheme {scheme[0]!r} along axis {scheme[1]} is not supported")
    scale = "ue4m3" if later else "e8m0" if first.get("scale_format") == "e8m0" else "float32"
    return Format(_ELEMENTS[first["dtype"]], scale, blocks[scheme], tensor_scale=bool(later))
