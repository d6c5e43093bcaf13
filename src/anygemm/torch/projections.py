"""Finds the weights of a model that our layers can hold, and chooses which to quantize."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

from anygemm.checkpoints.selection import skipped
from anygemm.torch.dense import TransposedLinear
from anygemm.torch.experts import PROJECTIONS, full_name, holds_experts

_ROUTERS = ("gate", "router", "shared_expert_gate")
_HEADS = ("lm_head", "classifier", "classification_head", "score", "qa_outputs")
_FALCON = "transformers.models.falcon.modeling_falcon.FalconLinear"


def projections(model: nn.Module) -> dict[str, nn.Module]:
    """Maps each weight's full name to the linear layer or the experts that it belongs to.

    A weight that two modules share is left out, since one of them would no longer follow the other.
    """
    owners = Counter(id(x) for module in model.modules() for x in module.parameters(recurse=False))
    tied = {
        _join(name, key)
        for name, part in transformers_models(model)
        for pair in getattr(part, "all_tied_weights_keys", {}).items()
        for key in pair
    }
    found = {}
    for name, module in model.named_modules(remove_duplicate=False):
        # A patched `forward` may compute something else, but accelerate's only moves the inputs.
        if "forward" in vars(module) and not hasattr(module, "_hf_hook"):
            continue
        weights = PROJECTIONS if holds_experts(module) else ("weight",) * is_linear(module)
        for weight in weights:
            # Pruning and weight normalization leave a plain tensor, which a hook works out anew.
            parameter, key = module._parameters.get(weight), _join(name, weight)
            if parameter is not None and owners[id(parameter)] == 1 and key not in tied:
                found[key] = module
    return found


def chosen(model: nn.Module, skip: Sequence[str]) -> dict[str, nn.Module]:
    """Gives the projections, less heads, routers, adapters and those that `skip` matches."""
    found, modules = projections(model), dict(model.named_modules(remove_duplicate=False))
    names = {key: key.removesuffix(".weight") for key in found}
    kept = tuple(f"{name}." for name in (*_heads(model), *_routers(modules), *_adapters(modules)))
    left = skipped([*modules, *names.values()], skip)
    return {
        key: x for key, x in found.items() if names[key] not in left and not key.startswith(kept)
    }


def is_linear(module: nn.Module) -> bool:
    """Whether this is a plain linear layer. Other subclasses may compute something else."""
    kind = type(module)
    return kind in (nn.Linear, TransposedLinear) or full_name(kind) == _FALCON or is_conv1d(module)


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is GPT-2's linear layer, whose weight is [K, N]."""
    return full_name(type(module)) == "transformers.pytorch_utils.Conv1D"


def is_transposed(module: nn.Module) -> bool:
    """Whether its weights are [K, N]. Experts that do not say are Llama 4's, which are."""
    return getattr(module, "is_transposed", True) if holds_experts(module) else is_conv1d(module)


def transformers_models(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, module in model.named_modules():
        if "transformers.modeling_utils.PreTrainedModel" in map(full_name, type(module).__mro__):
            yield name, module


def _heads(model: nn.Module) -> Iterator[str]:
    """Names the output layer, and whatever else a task adds to a base model."""
    parts = dict(transformers_models(model))
    askable = [x for x in (model, *parts.values()) if hasattr(x, "get_output_embeddings")]
    outputs = {id(x.get_output_embeddings()) for x in askable}
    yield from (name for name, module in model.named_modules() if id(module) in outputs)
    for name, part in parts.items():
        has_base = part.base_model is not part and name == next(iter(parts))
        for child, module in part.named_children():
            is_added = module is not part.base_model and not any(transformers_models(module))
            if child in _HEADS or (has_base and is_added):
                yield _join(name, child)


def _routers(modules: dict[str, nn.Module]) -> Iterator[str]:
    for name in modules:
        parent, _, last = name.rpartition(".")
        if last in _ROUTERS and hasattr(modules[parent], "experts"):
            yield name


def _adapters(modules: dict[str, nn.Module]) -> Iterator[str]:
    """Names what PEFT trains, and the bare parameters that an adapter rewrites."""
    for name, module in modules.items():
        if hasattr(module, "modules_to_save") or hasattr(type(module), "get_param"):
            yield name
        elif hasattr(type(module), "adapter_layer_names"):
            yield from (_join(name, x) for x, _ in module.named_children() if x != "base_layer")


def _join(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name
