"""Finds the weights of a model that our layers can hold, and chooses which to quantize."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from torch import nn

from anygemm.checkpoints.selection import module_of, skipped
from anygemm.formats import Format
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
    tied = {key for pair in _declared_ties(model) for key in pair}
    found = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if _is_patched(module):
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
    kept = tuple(f"{name}." for name in (*_heads(model), *_routers(modules), *_adapters(modules)))
    left = _skipped(model, skip)
    return {k: x for k, x in found.items() if module_of(k) not in left and not k.startswith(kept)}


def head_weights(model: nn.Module, left: Collection[str] = ()) -> list[str]:
    """Names the weights of the token embeddings and the output layers, and those tied to them.

    Tied ones are all left out if one's module is in `left`, or if one cannot be packed.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    # A vision tower may call a linear layer its embedding.
    tables = {id(x) for x in modules.values() if isinstance(x, nn.Embedding)}
    ends = _named_by(model, "get_input_embeddings") & tables
    ends |= _named_by(model, "get_output_embeddings")
    sharers: dict[int, set[str]] = {}
    for key, parameter in parameters.items():
        sharers.setdefault(id(parameter), set()).add(key)
    # A model that is still being loaded has not yet tied what it declares.
    groups = [*sharers.values(), *map(set, _declared_ties(model))]
    adapters = tuple(f"{name}." for name in _adapters(modules))

    def can_be_packed(key: str) -> bool:
        name, _, last = key.rpartition(".")
        is_free = last == "weight" and key in parameters and not key.startswith(adapters)
        return is_free and name not in left and _can_be_a_head(modules[name])

    found: set[str] = set()
    for key in (_join(name, "weight") for name, x in modules.items() if id(x) in ends):
        group = {key}
        while more := set().union(*(x for x in groups if x & group)) - group:
            group |= more
        found |= group if all(map(can_be_packed, group)) else set()
    return [key for key in parameters if key in found]


def formats_of(
    model: nn.Module, format: Format | None, head: Format | None, skip: Sequence[str]
) -> dict[str, Format]:
    """Gives the format of each weight that is to be quantized."""
    if head and not head_weights(model):
        raise ValueError(
            f"head is {head}, but {type(model).__name__} names no plain embedding or output layer "
            "through get_input_embeddings or get_output_embeddings"
        )
    found = dict.fromkeys(chosen(model, skip), format) if format else {}
    return found | (dict.fromkeys(head_weights(model, _skipped(model, skip)), head) if head else {})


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


def _skipped(model: nn.Module, skip: Sequence[str]) -> set[str]:
    modules = (name for name, _ in model.named_modules(remove_duplicate=False))
    return skipped([*modules, *map(module_of, projections(model))], skip) if skip else set()


def _is_patched(module: nn.Module) -> bool:
    """A patched `forward` may compute something else, but accelerate's only moves the inputs."""
    return "forward" in vars(module) and not hasattr(module, "_hf_hook")


def _can_be_a_head(module: nn.Module) -> bool:
    # With `max_norm`, a look-up rewrites the table.
    is_table = isinstance(module, nn.Embedding) and module.max_norm is None
    return (is_table or (is_linear(module) and not is_conv1d(module))) and not _is_patched(module)


def _declared_ties(model: nn.Module) -> Iterator[tuple[str, str]]:
    for name, part in transformers_models(model):
        for target, source in getattr(part, "all_tied_weights_keys", {}).items():
            yield _join(name, target), _join(name, source)


def _named_by(model: nn.Module, getter: str) -> set[int]:
    """Gives the identities of the modules that the model, or any model within it, answers with."""
    found = set()
    for part in (model, *(x for _, x in transformers_models(model))):
        # A model that takes no tokens may raise either.
        with suppress(AttributeError, NotImplementedError):
            found.add(id(getattr(part, getter)()))
    return found


def _heads(model: nn.Module) -> Iterator[str]:
    """Names the output layer, and whatever else a task adds to a base model."""
    parts = dict(transformers_models(model))
    outputs = _named_by(model, "get_output_embeddings")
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
