"""Chooses which tensors of a dense checkpoint to quantize, going by their names."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from anygemm.checkpoints.stored import Stored
from anygemm.formats import dtypes

KEPT_DENSE = re.compile(
    r"embed|emb\.|norm|lm_head|router|relative_attention_bias|rel_pos"
    r"|(^|\.)(wte|wpe|shared|gate|shared_expert_gate|score|classifier|output|head|decoder)\.weight$"
)
"""Matches embeddings, norms, output layers and routers, which `format` leaves alone."""

_HEADS = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|lm_head)\.weight$")
_FUSED_EXPERTS = re.compile(r"experts\.(gate_up|up|down)_proj$")
_INPUTS_FIRST = re.compile(r"gpt_oss|llama4.*|qwen3_vl_moe.*|gpt2|openai-gpt|imagegpt")
"""Matches the model types whose experts, or linear layers if they have none, are [K, N]."""
_LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "phi3", "olmo2", "granite")
_LLAMAS_TENSORS = re.compile(
    r"(lm_head|model\.(embed_tokens|norm|layers\.\d+\.(\w+\.)?\w+(proj|norm)))\.(weight|bias)"
)
_FUSED_BY_SERVERS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_FIRST_OF_FUSED = {name: group[0] for group in _FUSED_BY_SERVERS for name in group}


@dataclass
class Selection:
    modules: dict[str, str] = field(default_factory=dict)
    """The module that each tensor to quantize belongs to."""
    left: list[str] = field(default_factory=list)
    """The linear modules that stay as they are."""
    transposed: set[str] = field(default_factory=set)
    """The tensors to quantize that are stored as [K, N]."""
    experts: set[str] = field(default_factory=set)
    """The tensors that transformers stacks into its experts, whether quantized or not."""
    heads: set[str] = field(default_factory=set)
    """The tensors of the token embedding and the output layer, less those that are skipped."""
    unused: list[str] = field(default_factory=list)
    """The tensors that the model has no place for."""
    misread: str = ""
    """Why transformers might misread these layers in the compressed-tensors layout."""


def names_tell_all(tensors: Sequence[Stored], config: Mapping[str, Any]) -> bool:
    """Whether the names suffice, which spares us the seconds that importing transformers takes."""
    if "model_type" not in config:
        return True
    is_plain = all(_LLAMAS_TENSORS.fullmatch(x.name) for x in tensors)
    return is_plain and config["model_type"] in _LIKE_LLAMA


def by_names(
    tensors: Sequence[Stored], config: Mapping[str, Any], skip: Sequence[str]
) -> Selection:
    left = skipped([module_of(x.name) for x in tensors], skip)
    chosen = [x for x in tensors if is_weight(x) and module_of(x.name) not in left]
    has_experts = any(_FUSED_EXPERTS.search(x.name) for x in tensors)
    modules = {x.name: module_of(x.name) for x in chosen}
    others = [
        module_of(x.name)
        for x in tensors
        if len(x.shape) == 2 and x.name not in modules and "embed" not in x.name
    ]
    # A tied output layer is a module, though it is in no file.
    if "ForCausalLM" in str(config.get("architectures")) and "lm_head" not in others:
        others.append("lm_head")
    transposed = {x.name for x in chosen if has_inputs_first(config, len(x.shape), has_experts)}
    matrices = (x.name for x in tensors if len(x.shape) == 2 and is_float(x))
    heads = {name for name in matrices if _HEADS.search(name) and module_of(name) not in left}
    return Selection(modules, others, transposed, heads=heads)


def has_inputs_first(config: Mapping[str, Any], ndim: int, has_experts: bool) -> bool:
    """Whether this model's dense weights with so many axes are stored as [K, N]."""
    return bool(_INPUTS_FIRST.fullmatch(str(config.get("model_type")))) and ndim == 2 + has_experts


def fused_groups(tensors: Sequence[Stored]) -> dict[str, list[str]]:
    """Maps each matrix to those that a server fuses it with, such as Q, K and V together."""
    groups: dict[tuple[Any, ...], list[str]] = {}
    for x in tensors:
        parent, _, last = module_of(x.name).rpartition(".")
        groups.setdefault((parent, _FIRST_OF_FUSED.get(last, last), x.shape[1:]), []).append(x.name)
    return {name: group for group in groups.values() for name in group}


def skipped(layers: Sequence[str], patterns: Sequence[str]) -> set[str]:
    """Gives the layers that patterns match, on any run of a name's parts: `mlp` or `0.*_proj`."""
    found: set[str] = set()
    for pattern in patterns:
        matches = {x for x in layers if fnmatchcase(f".{x}.weight.", f"*.{pattern}.*")}
        if not matches:
            raise ValueError(f"skip has {pattern!r}, which matches no layer's name")
        found |= matches
    return found


def is_weight(stored: Stored) -> bool:
    is_linear = len(stored.shape) == 2 and stored.name.endswith(".weight")
    is_experts = len(stored.shape) == 3 and _FUSED_EXPERTS.search(stored.name) is not None
    return (is_linear or is_experts) and is_float(stored) and not KEPT_DENSE.search(stored.name)


def is_float(stored: Stored) -> bool:
    wide = stored.dtype in (dtypes.float64, dtypes.float32, *dtypes.HALVES)
    return wide and 0 not in stored.shape


def module_of(name: str) -> str:
    return name.removesuffix(".weight")
