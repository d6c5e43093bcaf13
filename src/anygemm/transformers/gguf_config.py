"""Completes the config that transformers makes from a GGUF file's metadata.

transformers reads the main sizes and leaves the rest to a config's defaults, which suit one model
of each family. Llama 3's rotary embedding, for one, would silently be wrong.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from transformers.integrations.gguf import GGUF_ARCHS
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from anygemm.checkpoints import Checkpoint

ARCHITECTURES = sorted(
    {
        *("gemma2", "gemma3", "gpt2", "llama", "mamba", "minimax-m2", "nemotron", "phi3", "qwen2"),
        *("qwen2moe", "qwen3", "qwen3moe", "stablelm", "starcoder2"),
        *GGUF_ARCHS,
    }
)
"""The architectures that come back from llama.cpp's converter as the models that went in."""
ROPE_FACTORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
"""The tensors that divide the rotary frequencies. They go into the config."""

_FIELDS = {
    "attention.key_length": "head_dim",
    "attention.layer_norm_epsilon": "norm_eps",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "context_length": "n_positions",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "final_logit_softcapping": "final_logit_softcapping",
}
_ROPE_FIELDS = {
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
_LLAMA3 = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}


def complete(config: Any, metadata: dict[str, Any], checkpoint: Checkpoint) -> None:
    architecture = metadata["general.architecture"]
    fields = {name.removeprefix(f"{architecture}."): x for name, x in metadata.items()}
    # transformers looks for the output layer only in the first file of a split model.
    config.tie_word_embeddings = "output.weight" not in checkpoint
    if architecture in GGUF_ARCHS:
        _scale_rope(config, fields, checkpoint)
        return
    for key, name in _FIELDS.items():
        if fields.get(key) and (hasattr(config, name) or name == "head_dim"):
            setattr(config, name, fields[key])
    if architecture in _GEMMA_27B_LAYERS:
        # The file omits this, and llama.cpp too knows the one exception by its depth.
        is_27b = config.num_hidden_layers == _GEMMA_27B_LAYERS[architecture]
        share = config.hidden_size // config.num_attention_heads
        config.query_pre_attn_scalar = share if is_27b else config.head_dim
    if architecture == "gemma3":
        local = config.rope_parameters["sliding_attention"]
        local["rope_theta"] = fields.get("rope.freq_base_swa", local["rope_theta"])
        if "attention.sliding_window" not in fields:
            config.layer_types = ["full_attention"] * config.num_hidden_layers
    if hasattr(config, "rope_parameters"):
        rope = _rope(config)
        rope["rope_theta"] = fields.get("rope.freq_base", rope["rope_theta"])
        if "partial_rotary_factor" in rope and (rotated := fields.get("rope.dimension_count")):
            heads = config.num_attention_heads
            width = getattr(config, "head_dim", None) or config.hidden_size // heads
            config.partial_rotary_factor = rope["partial_rotary_factor"] = rotated / width
        _scale_rope(config, fields, checkpoint)


def _rope(config: Any) -> Any:
    """Gives the rotary parameters. A file describes those of Gemma 3's global layers."""
    return config.rope_parameters.get("full_attention", config.rope_parameters)


def _scale_rope(config: Any, fields: dict[str, Any], checkpoint: Checkpoint) -> None:
    rope, kind = _rope(config), fields.get("rope.scaling.type", "none")
    if rope["rope_type"] != "default":  # The caller has chosen a scaling.
        return
    given = {name: fields[key] for key, name in _ROPE_FIELDS.items() if key in fields}
    always, short, long = (checkpoint.get(name) for name in ROPE_FACTORS)
    if short is not None and long is not None:
        rope |= given | _by_factors(short, long, fields.get("rope.scaling.attn_factor", 1.0))
        config.original_max_position_embeddings = rope["original_max_position_embeddings"]
    elif always is not None:
        plain = 1 / rope["rope_theta"] ** (np.arange(len(always)) / len(always))
        # Any factors can be given as LongRoPE's, but that kind keeps a model from compiling whole.
        rope |= _LLAMA3 | {"factor": float(always.max())}
        found, _ = ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")
        if not np.allclose(found, plain / always, rtol=1e-5, atol=0):
            del rope["low_freq_factor"], rope["high_freq_factor"]
            rope |= _by_factors(always, always, 1.0)
    elif kind in ("linear", "yarn"):
        rope |= given | {"rope_type": kind}
    elif kind != "none":
        raise ValueError(f"rope.scaling.type is {kind!r}, which is neither linear nor yarn")


def _by_factors(short: Any, long: Any, attention_factor: float) -> dict[str, Any]:
    factors = {"short_factor": short.tolist(), "long_factor": long.tolist()}
    return {"rope_type": "longrope", "factor": 1.0, "attention_factor": attention_factor, **factors}
