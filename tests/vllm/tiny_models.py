"""Tiny random models, saved as each producer would save them."""

import json
import re

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

import anygemm as ag
from anygemm.arrays import to_torch
from anygemm.checkpoints import compressed_tensors, native

SIZES = {
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
}
"""Two ranks cut a block of 128 in the MLP. They share the one KV head, except in gpt-oss."""
MODELS = {
    "llama": {"attention_bias": True},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 384},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 8,
        "num_key_value_heads": 2,
    },
}
GROUP = 128


def save(folder, kind, schemes, only="_proj"):
    """Saves a model with a layer for each scheme, and gives it with its weights dequantized.

    Schemes of one producer may be mixed. Only the weights that match `only` are quantized.
    """
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES | MODELS[kind], num_hidden_layers=len(schemes))
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    model.requires_grad_(False)
    tensors = {}
    for name, values in _as_in_files(model, schemes[0][0]):
        if name.endswith("bias"):
            values.normal_(0, 0.1)
        is_quantized = re.search(only, name) and not name.endswith("bias")
        layer = int(name.split(".")[2]) if ".layers." in name else 0
        producer, format = schemes[layer] if is_quantized else ("plain", None)
        if producer != "plain":
            # Parts that vLLM fuses must not happen to have the same tensor scale.
            values *= 0.5 + torch.rand(())
        stored = WRITERS[producer](name, values, format)
        tensors |= {key: torch.as_tensor(x).contiguous().clone() for key, x in stored.items()}
    folder.mkdir(exist_ok=True)
    producer = schemes[0][0]
    save_file(
        tensors, folder / "model.safetensors", native.METADATA if producer == "ours" else None
    )
    fields = config.to_dict() | {"architectures": [type(model).__name__]}
    if producer != "plain":
        fields["quantization_config"] = _config(schemes)
    (folder / "config.json").write_text(json.dumps(fields))
    return model


def _as_in_files(model, producer):
    """Gives views of the parameters. Most producers make each expert a linear layer."""
    kind = model.config.model_type
    are_apart = kind == "qwen3_moe" or producer in ("compressed-tensors", "gptq", "awq")
    for name, values in model.named_parameters():
        stem, _, last = name.rpartition(".")
        if not (are_apart and stem.endswith("experts")):
            yield name, values
            continue
        for number, expert in enumerate(values):
            if last.endswith("_bias"):
                yield f"{stem}.{number}.{last.removesuffix('_bias')}.bias", expert
            elif kind == "gpt_oss":
                yield f"{stem}.{number}.{last}.weight", expert.T
            else:
                names = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
                for part, matrix in zip(names, expert.chunk(len(names)), strict=True):
                    yield f"{stem}.{number}.{part}.weight", matrix


def rounded(values, format):
    """Quantizes a weight, and leaves its dequantized values in its place."""
    rows = values.mT if values.ndim == 3 else values  # gpt-oss's experts are [E, K, N].
    tensor = ag.quantize(rows, format)
    rows.copy_(tensor.dequantize())
    return tensor


def _ours(name, values, format):
    return native.parts(name.removesuffix(".weight") + ".weight", rounded(values, format))


def _compressed_tensors(name, values, format):
    tensor = ag.quantize(values.numpy(), format)
    values.copy_(torch.from_numpy(tensor.dequantize()))
    return {key: to_torch(x.copy()) for key, x in compressed_tensors.parts(name, tensor)}


def _gpt_oss(name, values, format):
    tensor = rounded(values, "mxfp4")
    blocks = tensor.packed().unflatten(-1, (-1, 16))
    return {f"{name}_blocks": blocks, f"{name}_scales": tensor.scales()}


def _deepseek(name, values, format):
    tensor = rounded(values, "fp8_block")
    codes, scales = tensor.codes().view(torch.float8_e4m3fn), tensor.scales()
    if values.ndim == 3:
        codes, scales = codes.mT, scales.mT
    return {name: codes, f"{name}_scale_inv": scales}


def _integers(values, groups):
    """Gives random codes as [K, N], and zero points and scales as [K / GROUP, N]."""
    outputs, inputs = values.shape
    codes = torch.randint(16, (inputs, outputs))
    zeros = torch.randint(6, 10, (inputs // GROUP, outputs))
    scales = (0.01 + 0.02 * torch.rand(zeros.shape)).half()
    values.copy_(((codes - zeros[groups]) * scales[groups].float()).T)
    return codes, zeros, scales


def _words(fields, order=range(8)):
    eights = fields.unflatten(-1, (-1, 8))[..., list(order)]
    return (eights << 4 * torch.arange(8)).sum(-1).int()


def _gptq(name, values, order):
    groups = torch.arange(values.shape[1]) // GROUP
    if order == "act-order":
        groups = groups[np.random.default_rng(0).permutation(len(groups))]
    codes, zeros, scales = _integers(values, groups)
    parts = {"qweight": _words(codes.T).T, "qzeros": _words(zeros - 1), "scales": scales}
    parts["g_idx"] = groups.int()
    return {name.removesuffix("weight") + key: x for key, x in parts.items()}


def _awq(name, values, format):
    codes, zeros, scales = _integers(values, torch.arange(values.shape[1]) // GROUP)
    order = 0, 2, 4, 6, 1, 3, 5, 7
    parts = {"qweight": _words(codes, order), "qzeros": _words(zeros, order), "scales": scales}
    return {name.removesuffix("weight") + key: x for key, x in parts.items()}


WRITERS = {
    "plain": lambda name, values, format: {name: values},
    "ours": _ours,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": _gpt_oss,
    "fp8": _deepseek,
    "gptq": _gptq,
    "awq": _awq,
}


def _config(schemes):
    producer = schemes[0][0]
    if producer == "compressed-tensors":
        groups = {}
        for layer, (_, format) in enumerate(schemes):
            config = compressed_tensors.config_for(ag.FORMATS[format], [], [])
            targets = [rf"re:.*layers\.{layer}\..*_proj$"]
            groups[f"group_{layer}"] = config["config_groups"]["group_0"] | {"targets": targets}
        return config | {"format": "mixed-precision", "config_groups": groups}
    integers = {"bits": 4, "group_size": GROUP}
    fields = {
        "fp8": {"weight_block_size": [128, 128]},
        "gptq": integers | {"sym": False},
        "awq": integers | {"zero_point": True, "version": "gemm"},
    }
    if producer == "ours":
        return native.CONFIG
    return {"quant_method": producer, **fields.get(producer, {})}
