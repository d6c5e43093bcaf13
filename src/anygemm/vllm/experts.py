"""vLLM's routed experts on `moe`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.utils import set_weight_attrs

from anygemm.arrays import view
from anygemm.layers import prepare_layer
from anygemm.problem.epilogue import traced
from anygemm.problem.experts import LayerOperands
from anygemm.torch import operators
from anygemm.torch.interleaved import in_halves
from anygemm.vllm import assembly
from anygemm.vllm.held import Held, each_bucket, placeholder
from anygemm.vllm.settings import Settings
from anygemm.vllm.stand_ins import Target


def _swiglu_of_gpt_oss(gate: Any, up: Any) -> Any:
    gate, up = gate.clamp(max=7.0), up.clamp(-7.0, 7.0)
    return (up + 1) * (gate * (gate * 1.702).sigmoid())


EPILOGUES: dict[str, Any] = {
    "silu": "swiglu",
    "gelu": "geglu",
    "gelu_tanh": "geglu_tanh",
    "swigluoai": _swiglu_of_gpt_oss,
}
"""Ours for each of vLLM's activations."""


class ExpertsMethod(FusedMoEMethodBase):  # type: ignore[misc]
    def __init__(self, name: str, settings: Settings, config: Any) -> None:
        super().__init__(config)
        self._name, self._settings = name, settings

    def create_weights(
        self,
        layer: nn.Module,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        self._check(layer)
        self._epilogue = operators.epilogue_as_text(traced(EPILOGUES[layer.activation.value]))
        inner, device = intermediate_size_per_partition, self._settings.device
        for stem, matrix in ("w13", (2 * inner, hidden_size)), ("w2", (hidden_size, inner)):
            shape = num_experts, *matrix
            made = {
                "weight": Target(f"{self._name}.{stem}", shape, params_dtype, device).parameter()
            }
            if self.moe.has_bias:
                zeros = torch.zeros(shape[:2], dtype=params_dtype, device=device)
                made["bias"] = nn.Parameter(zeros, requires_grad=False)
            for name, parameter in made.items():
                layer.register_parameter(f"{stem}_{name}", parameter)
                set_weight_attrs(parameter, attributes)

    def get_fused_moe_quant_config(self, layer: nn.Module) -> None:
        """Only vLLM's own kernels read one."""

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        up, down = layer.w13_weight.whole, layer.w2_weight.whole
        is_interleaved = layer.activation.value == "swigluoai"
        layer.up = Held(assembly.experts(up, is_interleaved))
        layer.down = Held(assembly.experts(down))
        if is_interleaved and self.moe.has_bias:
            layer.w13_bias.data = in_halves(layer.w13_bias.data, 1)
        layer.w13_weight, layer.w2_weight = placeholder(up.device), placeholder(down.device)
        up.release()
        down.release()
        self._compile(layer)

    def apply(
        self,
        layer: nn.Module,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        """vLLM runs the shared experts itself, and sums over the ranks."""
        if layer.expert_map is not None:
            # The map has -1 for another rank's experts. A token that is only padding may have too.
            topk_ids = torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
        # Other types or strides would need plans that were not compiled at start-up.
        routed = [y.contiguous() for y in (x, topk_ids.int(), topk_weights.float())]
        up, down = layer.up, layer.down
        layouts = up.layout, down.layout
        return operators.moe(
            *routed, [up.data], down.data, *self._biases(layer), *layouts, self._epilogue
        )

    def _biases(self, layer: nn.Module) -> tuple[Tensor | None, Tensor | None]:
        return (layer.w13_bias, layer.w2_bias) if self.moe.has_bias else (None, None)

    def _compile(self, layer: nn.Module) -> None:
        """Layers of one shape share their plans, so only the first of them takes any time."""
        widths = layer.up.inputs, layer.top_k, layer.top_k
        routed = [
            torch.empty(self._settings.max_tokens, width, dtype=dtype, device=self._settings.device)
            for width, dtype in zip(
                widths, (self.moe.in_dtype, torch.int32, torch.float32), strict=True
            )
        ]
        biases = [None if x is None else view(x, "bias").spec for x in self._biases(layer)]
        epilogue = operators.options_with(self._epilogue).epilogue
        for tensors in zip(*map(each_bucket, routed), strict=True):
            x, experts, weights = (view(y, "x").spec for y in tensors)
            specs = LayerOperands(x, layer.up.spec, layer.down.spec, experts, weights, *biases)
            _ = prepare_layer(epilogue, None, *specs)[0].run

    def _check(self, layer: nn.Module) -> None:
        moe, activation = self.moe, layer.activation.value
        constants = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
        is_spread = moe.dp_size > 1 or moe.pcp_size > 1 or moe.is_sequence_parallel
        refused = {
            f"the activation {activation}": activation not in EPILOGUES,
            "a SwiGLU with constants of its own": any(x is not None for x in constants),
            "routing weights on their input": layer.apply_router_weight_on_input,
            "data, context or sequence parallelism": is_spread,
            "LoRA; name the other layers in --lora-target-modules": moe.is_lora_enabled,
        }
        for feature, is_asked in refused.items():
            if is_asked:
                raise ValueError(f"{self._name}: anygemm's experts do not work with {feature}")
