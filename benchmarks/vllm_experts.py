"""vLLM 0.36's layers of MXFP4 experts on Hopper, through its own classes and with no engine.

They get our codes and scales, and prepare them as they do a checkpoint's. vLLM's default is
triton_kernels for gpt-oss and Humming for other models; `--moe-backend` chooses the other.
"""

import copy
import functools
import json

import torch
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers.fused_moe import (
    FusedMoEConfig,
    FusedMoEParallelConfig,
    MoEActivation,
    RoutingMethodType,
)
from vllm.model_executor.layers.fused_moe.config import mxfp4_w4a16_moe_quant_config
from vllm.model_executor.layers.fused_moe.experts import fused_humming_moe
from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as triton_moe
from vllm.model_executor.layers.quantization.utils.humming import get_humming_moe_quant_config

from anygemm.bench import Rival

TENSORS = ("w13_weight", "w2_weight", "w13_weight_scale", "w2_weight_scale", "w13_bias", "w2_bias")


def rivals(layer, x, routings):
    found = {"triton_kernels": from_experts(triton_kernels(layer), x, routings)}
    if layer.model.is_gpt_oss:
        found["triton_kernels, from logits"] = from_logits(triton_kernels(layer), x, routings)
    for name, pdl in (("Humming", False), ("Humming with PDL", True)):
        found[name] = from_experts(tuned(humming(layer), len(x), pdl), x, routings)
    return found


@functools.lru_cache(1)
def triton_kernels(layer):
    """Only gpt-oss's gate is fused into the first product. SwiGLU takes `triton_unfused`."""
    fused = layer.model.is_gpt_oss
    kind = triton_moe.OAITritonExperts if fused else triton_moe.UnfusedOAITritonExperts
    module = _loaded(layer)
    up, down, *scales_and_biases = _prepared(kind, module)
    return kind(module.moe_config, mxfp4_w4a16_moe_quant_config(*scales_and_biases)), up, down


@functools.lru_cache(1)
def humming(layer):
    """The indexed product is vLLM's choice on one GPU. Activations stay in bf16."""
    kind, module = fused_humming_moe.HummingIndexedExperts, _loaded(layer, layer.model.is_gpt_oss)
    up, down, *_ = _prepared(kind, module)
    return kind(module.moe_config, get_humming_moe_quant_config(module)), up, down


def tuned(prepared, tokens, pdl):
    """Keeps Humming's tuning for this size alone, so that it compiles less. vLLM leaves PDL off."""
    experts = copy.copy(prepared[0])
    rows = tokens * experts.moe_config.experts_per_token
    for name in ("w13_tuning_config", "w2_tuning_config"):
        tuning = next(tuning for low, high, tuning in getattr(experts, name) if low < rows <= high)
        setattr(experts, f"{name}_str", json.dumps(tuning | {"use_pdl": pdl}))
    return experts, *prepared[1:]


def from_experts(prepared, x, routings):
    """Does what vLLM's FusedMoEKernel does on one GPU: it allocates, and calls `apply`."""
    experts, up, down = prepared
    activation, context = experts.moe_config.activation, ForwardContext({}, {}, {})
    count, *sizes = experts.moe_problem_size(x, up, down, routings[0].experts)
    shapes = experts.workspace_shapes(*sizes, count, count, None, activation)
    options = {
        "activation": activation,
        "global_num_experts": count,
        "workspace13": x.new_empty(shapes[0]),
        "workspace2": x.new_empty(shapes[1]),
        "apply_router_weight_on_input": False,
        **dict.fromkeys(("expert_map", "a1q_scale", "a2_scale", "expert_tokens_meta")),
    }

    def call(i):
        result = torch.empty_like(x)
        with override_forward_context(context):
            experts.apply(result, x, up, down, routings[i].weights, routings[i].experts, **options)
        return result

    return Rival(call, len(routings))


def from_logits(prepared, x, routings):
    """vLLM's default for gpt-oss. It also takes the top k, but routes in fewer launches."""
    experts, up, down = prepared
    config = experts.moe_config
    unchosen = x.new_full((len(x), config.num_experts), -100)
    logits = [unchosen.scatter(1, r.experts.long(), r.weights.log().to(x.dtype)) for r in routings]

    def call(i):
        return triton_moe.triton_kernel_moe_forward(
            x,
            up,
            down,
            logits[i],
            config.experts_per_token,
            True,
            quant_config=experts.quant_config,
        )

    return Rival(call, len(routings))


def _loaded(layer, interleaved=False):
    """A stand-in for vLLM's layer. With `interleaved`, the gate's rows alternate with up's."""
    model, module = layer.model, torch.nn.Module()
    module.layer_name, module.params_dtype = "experts", torch.bfloat16
    module.moe_config = FusedMoEConfig(
        num_experts=model.experts,
        num_local_experts=model.experts,
        num_logical_experts=model.experts,
        experts_per_token=model.top_k,
        hidden_dim=model.hidden,
        intermediate_size=model.intermediate,
        activation=MoEActivation.SWIGLUOAI if model.is_gpt_oss else MoEActivation.SILU,
        has_bias=model.is_gpt_oss,
        device=layer.up.values.device,
        in_dtype=torch.bfloat16,
        routing_method=RoutingMethodType.Renormalize,
        moe_parallel_config=FusedMoEParallelConfig.make_no_parallel(),
    )
    for prefix, (weights, _, bias) in (("w13", layer.up), ("w2", layer.down)):
        tensors = {"weight": weights.packed(), "weight_scale": weights.scales().view(torch.uint8)}
        for name, tensor in (tensors | ({} if bias is None else {"bias": bias})).items():
            if interleaved and prefix == "w13":
                tensor = torch.stack(tensor.chunk(2, 1), 2).flatten(1, 2)
            # vLLM repacks in place where it can, so it gets copies.
            module.register_parameter(f"{prefix}_{name}", torch.nn.Parameter(tensor.clone(), False))
    return module


def _prepared(kind, module):
    return kind.prepare_mxfp4_weights(module, *(getattr(module, x, None) for x in TENSORS), None)
