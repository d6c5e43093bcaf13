"""Reads AWQ's GEMM layout, as AutoAWQ and GPTQModel write it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from anygemm.checkpoints import gptq, qweight
from anygemm.checkpoints.configs import check_among, refuse_any
from anygemm.checkpoints.layer import Layer, Tensors

_OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


def layers(tensors: Tensors, config: Any) -> Iterator[Layer]:
    refuse_any(config, "rotation", "adapter")
    for key in ("version", "format", "checkpoint_format"):
        check_among(key, (config.get(key) or "gemm").lower(), ("gemm",))
    if config.get("backend") == "llm-awq":
        raise ValueError("backend 'llm-awq' has a layout of its own, which is not supported")
    settings_of = gptq.with_dynamic({_OLD_KEYS.get(key, key): x for key, x in config.items()})

    def scheme_of(module: str) -> qweight.Scheme:
        settings = settings_of(module)
        bits = check_among("bits", settings.get("bits", 4), (4,))
        is_symmetric = not settings.get("zero_point", True)
        return qweight.Scheme(bits, settings.get("group_size", 128), is_symmetric, qweight.awq)

    return qweight.layers(tensors, scheme_of)
