"""Whole models: loading them packed, quantizing them in place, and back."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from anygemm.checkpoints.folders import PathLike
from anygemm.formats import Format, as_format, blocks
from anygemm.formats.dtypes import as_dtype
from anygemm.torch import replacing
from anygemm.torch.experts import holds_experts
from anygemm.torch.projections import is_linear, transformers_models

Model = TypeVar("Model", bound=nn.Module)


def from_pretrained(
    path: PathLike,
    format: str | Format | None = None,
    *,
    device: Any = "cpu",
    dtype: torch.dtype | str | None = None,
    activations: str | Format | None = None,
    rule: str | None = None,
    head: str | Format | None = None,
    skip: str | Sequence[str] = (),
    **options: Any,
) -> Any:
    """Loads a model from its folder, GGUF file or name on the Hub. Quantized layers stay packed.

    With `format` or `head`, the layers that `quantize_` would take are quantized as they are read.
    `dtype` is that of everything else; by default, the config's. `options` go to transformers.
    """
    package = _transformers()
    wanted = package.AnygemmConfig(format, rule=rule, activations=activations, head=head, skip=skip)
    dtype = None if dtype in (None, "auto") else getattr(torch, as_dtype(dtype, "dtype").name)
    if (torch_device := str(device).replace("hip", "cuda")) != "cpu":
        if "device_map" in options:
            raise ValueError("give device or device_map, not both")
        options["device_map"] = torch.empty(0, device=torch_device).device
    return package.pretrained.load(path, wanted, dtype, options)


def quantize_(
    model: Model,
    format: str | Format,
    *,
    activations: str | Format | None = None,
    rule: str | None = None,
    head: str | Format | None = None,
    skip: str | Sequence[str] = (),
) -> Model:
    """Replaces the model's linear layers and experts, one at a time, and returns it.

    It leaves alone task heads, routers, adapters, shared and parametrized weights, and those whose
    names match a pattern in `skip`. The output layer and the embedding are quantized only if `head`
    names a format for them.
    """
    format, activations = as_format(format), as_format(activations) if activations else None
    blocks.check_rule(format, rule)
    if is_linear(model) or holds_experts(model):
        raise TypeError(
            "model is a single layer, which cannot replace itself; use Linear.from_float"
        )
    replacing.quantize_layers(
        model, format, rule, activations, as_format(head) if head else None, skip
    )
    # The model may be part of one of transformers', which must then be saved with our config.
    if "transformers.modeling_utils" in sys.modules:
        quantizer = _transformers().quantizer
        for _, part in transformers_models(model):
            quantizer.adopt(part)
    return model


def dequantize_(model: Model, dtype: torch.dtype | None = None) -> Model:
    """Makes the model's quantized layers dense, and returns it. `dtype` casts the whole model."""
    replacing.restore(model, dtype)
    for _, part in transformers_models(model):
        _transformers().quantizer.release(part)
    return model


def _transformers() -> Any:
    """Imports `anygemm.transformers` late, since `anygemm.torch` works without that extra."""
    return importlib.import_module("anygemm.transformers")
