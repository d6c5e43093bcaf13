"""Quantizes a model that is in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar, cast

from torch import Tensor, nn

from anygemm.checkpoints import native
from anygemm.checkpoints.converting import skipped
from anygemm.formats import Format, as_format, blocks
from anygemm.tensor import quantize
from anygemm.torch.experts import PROJECTIONS, Experts, holds_experts
from anygemm.torch.linear import Linear

Model = TypeVar("Model", bound=nn.Module)

_ROUTERS = ("gate", "router", "shared_expert_gate")


def quantize_(
    model: Model,
    format: str | Format,
    *,
    activations: str | Format | None = None,
    rule: str | None = None,
    skip: str | Sequence[str] = (),
) -> Model:
    """Replaces the model's linear layers and experts, one at a time, and returns it.

    Left as they are: a language model's output layer, routers, layers that share their weight
    with an embedding, and those whose names match a pattern in `skip`.
    """
    format, activations = as_format(format), activations and as_format(activations)
    blocks.check_rule(format, rule)
    if is_linear(model) or holds_experts(model):
        raise TypeError(
            "model is a single layer, which cannot replace itself; use Linear.from_float"
        )
    names = chosen_modules(model, [skip] if isinstance(skip, str) else skip)
    for name in names:
        for parameter in model.get_submodule(name).parameters():
            if parameter.device.type not in ("cpu", "cuda") or parameter.is_complex():
                raise ValueError(f"{name} is {parameter.dtype} on {parameter.device}; skip it")

    def layer(weight: Tensor, bias: Tensor | None) -> Linear:
        return Linear(quantize(weight, format, rule=rule), bias, activations=activations)

    replaced: dict[int, nn.Module] = {}
    identities = [id(model.get_submodule(name)) for name in names]
    for name, identity in zip(names, identities, strict=True):
        old = model.get_submodule(name)
        if identity not in replaced and holds_experts(old):
            weights = {x: getattr(old, x) for x in PROJECTIONS if hasattr(old, x)}
            layers = {
                x: layer(w.mT if old.is_transposed else w, getattr(old, f"{x}_bias", None))
                for x, w in weights.items()
            }
            replaced[identity] = Experts(old, layers)
        elif identity not in replaced:
            replaced[identity] = layer(
                old.weight.T if is_conv1d(old) else old.weight, old.bias
            ).train(old.training)
        model.set_submodule(name, replaced[identity])
    prepare_for_saving(model)
    return model


def chosen_modules(model: nn.Module, skip: Sequence[str]) -> list[str]:
    tables = {
        id(x.weight) for x in model.modules() if isinstance(x, nn.Embedding | nn.EmbeddingBag)
    }
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    has_experts = {name for name, module in model.named_modules() if hasattr(module, "experts")}

    def is_kept(name: str, module: nn.Module) -> bool:
        parent, _, last = name.rpartition(".")
        is_router = last in _ROUTERS and parent in has_experts
        return module is head or is_router or id(module.weight) in tables

    modules = dict(model.named_modules(remove_duplicate=False))
    left = skipped(list(modules), skip)
    return [
        name
        for name, module in modules.items()
        if (holds_experts(module) or (is_linear(module) and not is_kept(name, module)))
        and name not in left
    ]


def prepare_for_saving(model: nn.Module) -> None:
    """Tells transformers' `save_pretrained` of our layers."""
    for module in model.modules():
        if "transformers.modeling_utils.PreTrainedModel" not in map(_name_of, type(module).mro()):
            continue
        kinds, config = set(map(type, module.modules())), cast(Any, module.config)
        if Linear in kinds and not getattr(config, "quantization_config", None):
            config.quantization_config = dict(native.CONFIG)
        if Experts in kinds:
            # Otherwise it would cut each part of our experts up, as if it were weights.
            module._weight_conversions = []


def is_linear(module: nn.Module) -> bool:
    """Other subclasses may compute something else."""
    is_falcons = _name_of(type(module)) == "transformers.models.falcon.modeling_falcon.FalconLinear"
    return type(module) is nn.Linear or is_falcons or is_conv1d(module)


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [K, N]."""
    return _name_of(type(module)) == "transformers.pytorch_utils.Conv1D"


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"
