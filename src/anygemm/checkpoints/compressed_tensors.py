"""Reads and writes compressed-tensors, the checkpoint layout of vLLM and llm-compressor."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from anygemm.checkpoints import compressed_integers
from anygemm.checkpoints.configs import check_among, checked_pattern
from anygemm.checkpoints.integers import act_ordered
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
_PACKED_INTEGERS = "pack-quantized"
_INTEGER_LAYOUTS = (_PACKED_INTEGERS, "int-quantized", "naive-quantized")
WRITABLE = [
    FORMATS[name]
    for name in (
        *("mxfp4", "mxfp6", "mxfp8", "nvfp4", "fp8", "fp8_row", "fp8_group", "fp8_block"),
        *("int4", "int4_zp", "int8_row"),
    )
]


class _Scheme(NamedTuple):
    layout: str
    format: Format
    needs_g_idx: bool


def layers(tensors: Tensors, config: Any) -> Iterator[Layer]:
    for key in ("transform_config", "sparsity_config", "moe_sparsity_config"):
        # Sparse weights that are stored "dense" hold their zeros like any other value.
        if config.get(key) and config[key].get("format") != "dense":
            raise ValueError(f"{key} is not supported")
    if (status := config.get("quantization_status", "compressed")) not in ("compressed", "frozen"):
        raise ValueError(f"quantization_status is {status!r}; save the model compressed")
    groups = [group for group in (config["config_groups"] or {}).values() if group["weights"]]
    schemes = {
        target: _scheme(group.get("format") or config["format"], group["weights"])
        for group in groups
        for target in group["targets"]
    }
    distinct, shuffled = set(schemes.values()), act_ordered(tensors, ".weight_g_idx")
    for stem in stems(tensors, ".weight_scale"):
        scheme = next(iter(distinct)) if len(distinct) == 1 else _targeted(stem, schemes)
        if (format := scheme.format).is_integer:
            if scheme.needs_g_idx and f"{stem}.weight_g_idx" not in tensors:
                raise ValueError(f"{stem}.weight_g_idx is missing, though the config has actorder")
            format = replace(format, permuted=stem in shuffled)
            is_packed = scheme.layout == _PACKED_INTEGERS
            yield compressed_integers.layer(tensors, stem, format, is_packed)
            continue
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
    if format.is_integer:
        yield from compressed_integers.parts(stem, tensor)
        return
    data, scales = tensor.packed(), tensor.scales()
    yield f"{stem}.{_data_name(format)}", data.view(E4M3) if format.element.bits == 8 else data
    scales = scales.reshape(1) if format.block == (None, None) else scales
    yield f"{stem}.weight_scale", scales.view(E4M3) if format.tensor_scale else scales
    if format.tensor_scale:
        yield f"{stem}.weight_global_scale", np.reshape(1 / tensor.tensor_scale, 1)


def config_for(format: Format, quantized: Sequence[str], others: Sequence[str]) -> dict[str, Any]:
    """Makes a `quantization_config`. Both lists name modules as transformers does."""
    key = format.element.name, format.element.bits, format.scale.name
    name = next((name for name, known in _LAYOUTS.items() if known == key), _PACKED_INTEGERS)
    rows, length = format.block
    weights: dict[str, Any] = {
        "type": "int" if format.is_integer else "float",
        "num_bits": format.element.bits,
        "symmetric": format.zero_point != "stored",
        "dynamic": False,
    }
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


def _scheme(layout: str, weights: Any) -> _Scheme:
    check_among("format", layout, dict.fromkeys((*_LAYOUTS, *_INTEGER_LAYOUTS)))
    blocks = {
        "tensor": (None, None),
        "channel": (1, None),
        **dict.fromkeys(("group", "tensor_group"), weights.get("group_size") or 0),
        "block": weights.get("block_structure") or 0,
    }
    block = blocks[check_among("strategy", weights["strategy"], blocks)]
    kind, bits, is_symmetric = weights["type"], weights["num_bits"], weights.get("symmetric", True)
    if kind == "int" and layout in _INTEGER_LAYOUTS:
        bits = check_among("num_bits", bits, range(2, 9))
        zero_point: Any = 1 << bits - 1 if is_symmetric else "stored"
        format = Format(f"uint{bits}", "float32", block, zero_point=zero_point)
        is_shuffled = weights.get("actorder") in ("group", "dynamic", True)
        return _Scheme(layout, format, is_shuffled and weights["strategy"] == "group")
    if layout not in _LAYOUTS:
        raise ValueError(f"{layout} needs integers, but the config has {weights}")
    element, needed, scale = _LAYOUTS[layout]
    if (kind, bits, is_symmetric) != ("float", needed, True):
        raise ValueError(
            f"{layout} needs symmetric {needed}-bit floats, but the config has {weights}"
        )
    return _Scheme(layout, Format(element, scale, block, tensor_scale=scale == "ue4m3"), False)


def _targeted(module: str, schemes: dict[str, _Scheme]) -> _Scheme:
    """Finds a module's scheme: by its exact name, or else a pattern, or else its class."""
    patterns = (x for x in sorted(schemes) if x.startswith("re:"))
    for target in (
        module,
        *(x for x in patterns if checked_pattern(x[3:]).match(module)),
        "Linear",
    ):
        if target in schemes:
            return schemes[target]
    raise ValueError(f"{module} is quantized, but no entry of config_groups targets it")
