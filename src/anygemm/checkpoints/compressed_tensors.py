"""Reads and writes compressed-tensors, the checkpoint layout of vLLM and llm-compressor."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from anygemm.checkpoints.layer import E4M3, Array, Layer, Tensors, layer, stems
from anygemm.formats import FORMATS, Format
from anygemm.tensor import QuantizedTensor

# Each layout's name gives its element type, that type's bits, and its scale type.
_LAYOUTS = {
    "mxfp4-pack-quantized": ("e2m1", 4, "e8m0"),
    "mxfp6-pack-quantized": ("e2m3", 6, "e8m0"),
    "mxfp8-quantized": ("e4m3", 8, "e8m0"),
    "nvfp4-pack-quantized": ("e2m1", 4, "ue4m3"),
    "float-quantized": ("e4m3", 8, "float32"),
    "naive-quantized": ("e4m3", 8, "float32"),
}
WRITABLE = [
    FORMATS[name]
    for name in ("mxfp4", "mxfp6", "mxfp8", "nvfp4", "fp8", "fp8_row", "fp8_group", "fp8_block")
]
MAX_PATTERN_CHOICES = 8


def layers(tensors: Tensors, config: Any) -> Iterator[Layer]:
    for key in ("transform_config", "sparsity_config", "moe_sparsity_config"):
        # Sparse weights that are stored "dense" hold their zeros like any other value.
        if config.get(key) and config[key].get("format") != "dense":
            raise ValueError(f"{key} is not supported")
    if (status := config.get("quantization_status", "compressed")) not in ("compressed", "frozen"):
        raise ValueError(f"quantization_status is {status!r}; save the model compressed")
    groups = [group for group in (config["config_groups"] or {}).values() if group["weights"]]
    formats = {
        target: _format(group.get("format") or config["format"], group["weights"])
        for group in groups
        for target in group["targets"]
    }
    distinct = set(formats.values())
    for stem in stems(tensors, ".weight_scale"):
        format = next(iter(distinct)) if len(distinct) == 1 else _targeted(stem, formats)
        data = tensors.pop(f"{stem}.{_data_name(format)}")
        scales = tensors.pop(f"{stem}.weight_scale")
        global_scale = tensors.pop(f"{stem}.weight_global_scale") if format.tensor_scale else None
        found = layer(f"{stem}.weight", format, data, scales, global_scale, is_reciprocal=True)
        shape = tensors.pop(f"{stem}.weight_shape", None)
        if shape and (shape.shape != (len(found.shape),) or tuple(shape.read()) != found.shape):
            raise ValueError(f"{shape.name} disagrees with {data.name}, which holds {found.shape}")
        yield found


def can_hold(format: Format, columns: int) -> bool:
    """Whether the layout can hold rows of this length: it allows no short block in a row."""
    return format.block[0] != 1 or columns % (format.block[1] or 1) == 0


def parts(name: str, tensor: QuantizedTensor) -> Iterator[tuple[str, Array]]:
    """Gives the named arrays that store a quantized matrix, which must be on the host."""
    stem, format = name.removesuffix(".weight"), tensor.format
    data, scales = tensor.packed(), tensor.scales()
    yield f"{stem}.{_data_name(format)}", data.view(E4M3) if format.element.bits == 8 else data
    scales = scales.reshape(1) if format.block == (None, None) else scales
    yield f"{stem}.weight_scale", scales.view(E4M3) if format.tensor_scale else scales
    if format.tensor_scale:
        yield f"{stem}.weight_global_scale", np.reshape(1 / tensor.tensor_scale, 1)


def config_for(format: Format, quantized: Sequence[str], others: Sequence[str]) -> dict[str, Any]:
    """Makes a `quantization_config`. Both lists name modules as transformers does."""
    key = format.element.name, format.element.bits, format.scale.name
    name = next(name for name, known in _LAYOUTS.items() if known == key)
    rows, length = format.block
    weights = {"type": "float", "num_bits": key[1], "symmetric": True, "dynamic": False}
    if length is None:
        weights |= {"strategy": "channel" if rows else "tensor"}
    elif rows == 1:
        strategy = "tensor_group" if format.tensor_scale else "group"
        weights |= {"strategy": strategy, "group_size": length}
    else:
        weights |= {"strategy": "block", "block_structure": [rows, length]}
    if format.scale_dtype == np.uint8:
        weights["scale_dtype"] = "torch.float8_e4m3fn" if format.tensor_scale else "torch.uint8"
    targets = _targets(quantized, others)
    group = {"format": name, "targets": targets, "weights": weights, "input_activations": None}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": name,
        "config_groups": {"group_0": group},
        "ignore": list(others),
    }


def _targets(quantized: Sequence[str], others: Sequence[str]) -> list[str]:
    """Gives patterns that match the `quantized` modules and none of the `others`.

    "Linear" would take in a head that is added later. Each pattern is the shortest safe end of a
    name, since the start depends on the class, or the program, that loads the model.
    """
    left = "\n".join(others)

    @cache
    def is_safe(pattern: str) -> bool:
        return not re.search(rf"(^|\.){pattern}$", left, re.MULTILINE)

    def target(module: str) -> str:
        parts = module.split(".")
        first_index = next((i for i, part in enumerate(parts) if part.isdecimal()), len(parts) - 1)
        for start in range(first_index, -1, -1):
            end = parts[start:]
            general = (r"\d+" if part.isdecimal() else re.escape(part) for part in end)
            for pattern in (r"\.".join(general), re.escape(".".join(end))):
                if is_safe(pattern):
                    return rf"re:(.*\.)?{pattern}$"
        return module

    return sorted(set(map(target, quantized)))


def _data_name(format: Format) -> str:
    return "weight" if format.element.bits == 8 else "weight_packed"


def _format(name: str, weights: Any) -> Format:
    if name not in _LAYOUTS:
        raise ValueError(f"format {name!r} is none of {', '.join(_LAYOUTS)}")
    element, bits, scale = _LAYOUTS[name]
    found = weights["type"], weights["num_bits"], weights.get("symmetric", True)
    if found != ("float", bits, True):
        raise ValueError(f"{name} needs symmetric {bits}-bit floats, but the config has {weights}")
    strategy = weights["strategy"]
    blocks = {
        "tensor": (None, None),
        "channel": (1, None),
        **dict.fromkeys(("group", "tensor_group"), weights.get("group_size") or 0),
        "block": weights.get("block_structure") or 0,
    }
    if strategy not in blocks:
        raise ValueError(f"strategy {strategy!r} is none of {', '.join(blocks)}")
    return Format(element, scale, blocks[strategy], tensor_scale=scale == "ue4m3")


def _targeted(module: str, formats: dict[str, Format]) -> Format:
    """Finds a module's format: by its exact name, or else a pattern, or else its class."""
    patterns = [x for x in sorted(formats) if x.startswith("re:") and _matches(x[3:], module)]
    for target in (module, *patterns, "Linear"):
        if target in formats:
            return formats[target]
    raise ValueError(f"{module} is quantized, but no entry of config_groups targets it")


def _matches(pattern: str, module: str) -> bool:
    repeats, choices = len(re.findall(r"\.[*+{]", pattern)), len(re.findall(r"[*+?{(]", pattern))
    if re.search(r"\)[*+{]", pattern) or repeats > 4 or choices > MAX_PATTERN_CHOICES:
        raise ValueError(f"the target {pattern!r} could take too long to match; simplify it")
    try:
        return re.match(pattern, module) is not None
    except re.error as error:
        raise ValueError(f"the target {pattern!r} is no regular expression: {error}") from None
