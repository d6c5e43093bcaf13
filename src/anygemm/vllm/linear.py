"""vLLM's linear layers on `gemm`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    RowParallelLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.utils import set_weight_attrs

from anygemm import api
from anygemm.arrays import view
from anygemm.calls import Options
from anygemm.tensor import quantize
from anygemm.torch import operators
from anygemm.vllm import assembly
from anygemm.vllm.held import Held, each_bucket, placeholder
from anygemm.vllm.settings import Settings
from anygemm.vllm.stand_ins import Target


class LinearMethod(LinearMethodBase):  # type: ignore[misc]
    def __init__(self, name: str, settings: Settings) -> None:
        self._name, self._settings = name, settings
        rounding = settings.activations
        self._activations = operators.format_as_text(rounding) if rounding else ""

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        shape = sum(output_partition_sizes), input_size_per_partition
        layer.weight = Target(self._name, shape, params_dtype, self._settings.device).parameter()
        set_weight_attrs(layer.weight, {"output_dim": 0, "input_dim": 1, **attributes})

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        target = layer.weight.whole
        if target.pieces:
            layer.parts = nn.ModuleList(map(Held, assembly.linear(target)))
            layer.weight = placeholder(target.device)
            self._compile(layer)
        else:
            layer.weight = nn.Parameter(assembly.dense(target), requires_grad=False)
            layer.quant_method = UnquantizedLinearMethod()
            layer.quant_method.process_weights_after_loading(layer)
        target.release()

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        # Other strides would need plans that were not compiled at start-up.
        x = x.contiguous()
        results = [self._multiply(x, *pair) for pair in _with_biases(layer.parts, bias)]
        return results[0] if len(results) == 1 else torch.cat(results, -1)

    def _multiply(self, x: Tensor, part: Held, bias: Tensor | None) -> Tensor:
        shape = part.layout, part.outputs, False
        return operators.infer(x, part.data, bias, None, *shape, self._activations, x.dtype)

    def _compile(self, layer: nn.Module) -> None:
        """Layers of one shape share their plans, so only the first of them takes any time."""
        is_added_elsewhere = isinstance(layer, RowParallelLinear) and layer.tp_rank > 0
        bias = None if layer.skip_bias_add or is_added_elsewhere else layer.bias
        shape = self._settings.max_tokens, layer.parts[0].inputs
        rows = torch.empty(shape, dtype=layer.params_dtype, device=self._settings.device)
        for part, own_bias in _with_biases(layer.parts, bias):
            c = None if own_bias is None else view(own_bias, "bias").spec
            for x in each_bucket(rows):
                if self._settings.activations:
                    a = quantize(x.fill_(1), self._settings.activations)._view.spec
                    api.by_addresses(Options(out_dtype=x.dtype), a, part.spec, c, None)
                else:
                    api.by_addresses(Options(), view(x, "x").spec, part.spec, c, None)


def _with_biases(parts: nn.ModuleList, bias: Tensor | None) -> list[tuple[Held, Tensor | None]]:
    if bias is None or len(parts) == 1:
        return [(part, bias) for part in parts]
    return list(zip(parts, bias.split([part.outputs for part in parts]), strict=True))
