"""What the user and the engine ask of the plug-in, and what it must refuse of that."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from anygemm.formats import Format, as_format, blocks
from anygemm.formats.format import from_json

OPTIONS = ("format", "rule", "skip", "activations")
"""The keys that `--additional-config` may have under "anygemm"."""
_LOAD_FORMATS = ("auto", "hf", "safetensors")


@dataclass(frozen=True)
class Settings:
    format: Format | None
    """The format to which plain weights are quantized as they load."""
    rule: str | None
    skip: tuple[str, ...]
    activations: Format | None
    """The format to which the input of each packed linear layer is rounded."""
    device: torch.device
    max_tokens: int
    """The most rows that a layer is given at once."""

    @classmethod
    def of(cls, config: Any) -> Settings:
        """Reads a `VllmConfig`."""
        _check_engine(config)
        options = _options(config.additional_config)
        format, rule, skip = (
            _format(options.get("format")),
            options.get("rule"),
            options.get("skip"),
        )
        if format:
            blocks.check_rule(format, rule)
        elif rule or skip:
            raise ValueError("anygemm's rule and skip need a format")
        return cls(
            format,
            rule,
            (skip,) if isinstance(skip, str) else tuple(skip or ()),
            _format(options.get("activations") or _saved_activations(config.model_config)),
            torch.empty(0, device=config.device_config.device).device,
            config.scheduler_config.max_num_batched_tokens,
        )


def _options(additional: Any) -> dict[str, Any]:
    options = additional.get("anygemm", {}) if isinstance(additional, dict) else {}
    if not isinstance(options, dict) or options.keys() - OPTIONS:
        raise ValueError(f"anygemm's options are {', '.join(OPTIONS)}, but it was given {options}")
    return options


def _format(field: Any) -> Format | None:
    """A saved config spells out a format that has no name."""
    if isinstance(field, list):
        return from_json(field)
    return as_format(field) if field else None


def _saved_activations(model: Any) -> Any:
    """Only our own layout asks for rounding. Other producers' models run on exact activations."""
    scheme = model.model_arch_config.quantization_config or {}
    if scheme.get("layout") != "anygemm":
        return None
    if scheme.get("activations_by_layer"):
        raise ValueError("anygemm cannot serve a model whose layers differ in their activations")
    return scheme.get("activations")


def _check_engine(config: Any) -> None:
    offload, load_format = config.offload_config, config.load_config.load_format
    refused = {
        f"--load-format {load_format}": load_format not in _LOAD_FORMATS,
        "--quantization-config": config.model_config.quantization_config is not None,
        "--cpu-offload-gb": offload.uva.cpu_offload_gb,
        "--offload-group-size": offload.prefetch.offload_group_size,
    }
    for flag, is_given in refused.items():
        if is_given:
            raise ValueError(f"--quantization anygemm does not work with {flag}")
