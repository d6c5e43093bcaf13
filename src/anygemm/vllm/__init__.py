"""The plug-in behind `vllm serve MODEL --quantization anygemm`.

vLLM loads what it takes to be a dense model. Its own code renames, shards and fuses stand-ins for
the weights, which only note what is copied where (`stand_ins`). Each layer then cuts those pieces
from the quantized tensors and joins them (`assembly`). So no code here knows a producer's layout.
"""

from __future__ import annotations

from typing import Any

from torch import nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from anygemm.vllm import loading
from anygemm.vllm.experts import ExpertsMethod
from anygemm.vllm.linear import LinearMethod
from anygemm.vllm.settings import Settings

loading.install()


def method_for(layer: nn.Module, prefix: str) -> Any:
    """Gives None for a layer that stays vLLM's own, such as attention or an embedding."""
    if isinstance(layer, LinearBase):
        return LinearMethod(prefix, Settings.of(get_current_vllm_config()))
    if isinstance(layer, RoutedExperts):
        return ExpertsMethod(prefix, Settings.of(get_current_vllm_config()), layer.moe_config)
    return None
