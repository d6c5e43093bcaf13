"""Reads Intel AutoRound's integers, which it stores in GPTQ's layout or AWQ's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from anygemm.checkpoints import qweight
from anygemm.checkpoints.configs import check_among, checked_pattern, refuse_any
from anygemm.checkpoints.layer import Layer, Tensors

_PACKINGS = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto"), qweight.gptq_v1),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), qweight.gptq_v2),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), qweight.awq),
}


def layers(tensors: Tensors, config: Any) -> Iterator[Layer]:
    refuse_any(config, "rotation_config")
    packing = check_among("packing_format", config.get("packing_format", "auto"), _PACKINGS)
    zeros, extra = _PACKINGS[packing], config.get("extra_config") or {}
    # A key is a pattern unless it names a layer. The tensors show which layers are plain.
    overrides = [
        (checked_pattern(key), changes)
        for key, changes in extra.items()
        if changes and f"{key}.qweight" not in tensors and (changes.get("bits") or 0) < 16
    ]

    def scheme_of(module: str) -> qweight.Scheme:
        matches = (changes for key, changes in overrides if key.search(module))
        changes: Any = extra[module] if module in extra else next(matches, {})
        settings = config | {key: x for key, x in changes.items() if x is not None}
        if not (kind := settings.get("data_type", "int")).startswith("int"):
            raise ValueError(f"data_type {kind!r} is not supported; integers are")
        widths = range(4, 8) if zeros is qweight.awq else range(2, 9)
        bits = check_among("bits", settings["bits"], widths)
        return qweight.Scheme(bits, settings["group_size"], settings.get("sym", True), zeros)

    return qweight.layers(tensors, scheme_of)
