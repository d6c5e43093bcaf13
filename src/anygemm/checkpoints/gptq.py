"""Reads GPTQ, as AutoGPTQ, GPTQModel and transformers write it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

from anygemm.checkpoints import qweight
from anygemm.checkpoints.configs import check_among, checked_pattern, refuse_any
from anygemm.checkpoints.layer import Layer, Tensors

_WRAPS_THREE_BITS_FROM = (7, 0)
"""The version from which GPTQModel takes 1 from each three-bit zero point by itself."""


def layers(tensors: Tensors, config: Any) -> Iterator[Layer]:
    refuse_any(config, "rotation", "adapter", "is_marlin_format")
    layouts = [config[key] for key in ("checkpoint_format", "format") if config.get(key)]
    for layout in layouts:
        check_among("checkpoint_format", layout.lower(), ("gptq", "gptq_v2"))
    is_v2 = bool(layouts) and layouts[0].lower() == "gptq_v2"
    check_among("pack_dtype", config.get("pack_dtype") or "int32", ("int32", "torch.int32"))
    version, settings_of = _gptqmodel_version(config), with_dynamic(config)

    def scheme_of(module: str) -> qweight.Scheme:
        settings = settings_of(module)
        bits = check_among("bits", settings["bits"], (2, 3, 4, 8))
        zeros = qweight.gptq_v2 if is_v2 else _v1_zeros(version, bits)
        is_shuffled = settings.get("desc_act") and not settings.get("static_groups")
        group_size, is_symmetric = settings.get("group_size", -1), settings.get("sym", True)
        return qweight.Scheme(bits, group_size, is_symmetric, zeros, bool(is_shuffled))

    return qweight.layers(tensors, scheme_of)


def with_dynamic(config: Any) -> Callable[[str], Any]:
    """Gives a function for a module's settings: the first match in `dynamic` overrides the rest.

    A pattern that starts with "-:" names layers that are plain, as their tensors show.
    """
    overrides = [
        (checked_pattern(pattern.removeprefix("+:")), changes)
        for pattern, changes in (config.get("dynamic") or {}).items()
        if not pattern.startswith("-:")
    ]
    return lambda module: config | next((x for key, x in overrides if key.match(module)), {})


def _gptqmodel_version(config: Any) -> tuple[int, ...]:
    """Gives the version of GPTQModel that wrote the file, or () if another program did."""
    writers = str((config.get("meta") or {}).get("quantizer"))
    found = re.search(r"gptqmodel:(\d+)\.(\d+)", writers, re.IGNORECASE)
    return tuple(map(int, found.groups())) if found else ()


def _v1_zeros(version: tuple[int, ...], bits: int) -> qweight.Zeros:
    if version < (0, 9):
        return qweight.gptq_v1
    wraps = bits == 3 and version >= _WRAPS_THREE_BITS_FROM
    return qweight.wrapped_by_field if wraps else qweight.borrowed_by_word
