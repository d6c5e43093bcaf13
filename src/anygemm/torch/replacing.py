"""Puts our layers in place of a model's own, and takes them out again."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from anygemm.arrays import view
from anygemm.checkpoints import native
from anygemm.formats import Format
from anygemm.tensor import QuantizedTensor, quantize
from anygemm.torch import gates, mlp
from anygemm.torch.dense import DenseExperts, TransposedLinear
from anygemm.torch.embedding import embedding_for
from anygemm.torch.experts import PROJECTIONS, Experts, experts_for, holds_experts
from anygemm.torch.interleaved import InterleavedLinear
from anygemm.torch.linear import Linear
from anygemm.torch.packed import PackedLayer
from anygemm.torch.projections import (
    formats_of,
    head_weights,
    is_conv1d,
    is_linear,
    is_transposed,
)

Pieces = Sequence[QuantizedTensor | Tensor]
"""A weight as [..., N, K] tensors: one for the whole, or two for the experts' gate and up."""

_BLANK = frozenset(vars(nn.Module()))
_CALL_HOOKS = [name for name in _BLANK if "forward" in name or "backward" in name]
_STATE_HOOKS = [name for name in _BLANK if "state_dict" in name]


def quantize_layers(
    model: nn.Module,
    format: Format | None,
    rule: str | None,
    activations: Format | None,
    head: Format | None,
    skip: str | Sequence[str],
) -> None:
    formats = formats_of(model, format, head, [skip] if isinstance(skip, str) else skip)
    for key in formats:
        weight = model.get_parameter(key)
        if weight.device.type not in ("cpu", "cuda") or weight.is_complex():
            raise ValueError(f"{key} is {weight.dtype} on {weight.device}; skip it")
        view(weight, key)  # This raises for an unusable weight before any layer is replaced.
    heads = head_weights(model) if head else []

    def quantized(key: str) -> Pieces:
        weight, module = model.get_parameter(key), model.get_submodule(key.rpartition(".")[0])
        values = weight.mT if is_transposed(module) else weight
        return [quantize(values, formats[key], rule=None if key in heads else rule)]

    # One name of each parameter is enough, since the others follow it.
    distinct = {id(model.get_parameter(key)): key for key in formats}
    replace_all(model, list(distinct.values()), quantized, activations)


def replace_all(
    model: nn.Module,
    keys: Sequence[str],
    pieces: Callable[[str], Pieces],
    activations: Format | None,
) -> None:
    """Replaces the modules of these weights. Each old one is freed before the next is made.

    A module that shares one of these parameters, and is not itself named, gets the same copy.
    """
    weights: dict[str, list[str]] = {}
    for name, _, weight in (key.rpartition(".") for key in keys):
        weights.setdefault(name, []).append(weight)
    leaders = {id(model.get_parameter(key)): key.rpartition(".")[0] for key in keys}
    followers = {
        name: leaders[id(parameter)]
        for key, parameter in model.named_parameters(remove_duplicate=False)
        if id(parameter) in leaders and (name := key.rpartition(".")[0]) not in weights
    }
    identities = {name: id(model.get_submodule(name)) for name in (*weights, *followers)}
    made: dict[int, nn.Module] = {}
    for name, identity in identities.items():
        if identity in made:
            pass
        elif name in weights:
            found = {weight: pieces(f"{name}.{weight}") for weight in weights[name]}
            made[identity] = _replacement(model, model.get_submodule(name), found, activations)
        else:
            shared = model.get_submodule(followers[name]).weight
            old = model.get_submodule(name)
            made[identity] = _replacement(model, old, {"weight": [shared]}, activations)
            made[identity].weight = shared
        _install(model, name, made[identity])
    mlp.fuse_all(model)
    if not any(x.hook is _dequantize_state for x in model._load_state_dict_pre_hooks.values()):
        model.register_load_state_dict_pre_hook(_dequantize_state)


def _replacement(
    model: nn.Module, old: nn.Module, weights: Mapping[str, Pieces], activations: Format | None
) -> nn.Module:
    """Makes the module that replaces `old`. Experts' weights not in `weights` stay dense."""
    if holds_experts(old):
        return _take_over(old, _experts(old, weights, activations))
    (weight,) = weights["weight"]
    new: PackedLayer
    if isinstance(old, nn.Embedding):
        new = embedding_for(old, weight)
    else:
        new = Linear(weight, old.bias, activations=activations)
        # transformers keeps some layers of a 16-bit model in float32, and widens their inputs only
        # if their weight is a tensor.
        new._stays_float32 = old.weight.dtype == torch.float32 and _has_16_bits(model)
        new._saves_transposed = is_conv1d(old) or isinstance(old, TransposedLinear)
    new._dtype = old.weight.dtype
    return _take_over(old, new)


def _install(model: nn.Module, name: str, layer: nn.Module) -> None:
    model.set_submodule(name, layer)
    parent, _, last = name.rpartition(".")
    if last == "base_layer":
        # An adapter on GPT-2's layer must now merge into [N, K].
        for module in model.get_submodule(parent).modules():
            if hasattr(module, "fan_in_fan_out"):
                module.fan_in_fan_out = False


def restore(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Makes every quantized layer dense. Experts go back into transformers' own module."""
    for name, module in list(model.named_modules()):
        if isinstance(module, PackedLayer):
            module.become_dense(module.weight.dequantize(dtype or module._dtype))
            module.weight.requires_grad = not name.endswith("base_layer")
    for name, module in list(model.named_modules()):
        is_plain = all(isinstance(x, DenseExperts) for x in _layers(module).values())
        if isinstance(module, Experts) and is_plain:
            model.set_submodule(name, _take_over(module, _original_experts(module)))
    mlp.unfuse_all(model)
    if dtype:
        model.to(dtype)


def _dequantize_state(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Lets a dense layer, such as a task head, load from a state in which it is quantized."""
    for name, module in model.named_modules(prefix=prefix[:-1], remove_duplicate=False):
        key = f"{name}.weight"
        if isinstance(module, PackedLayer) or f"{key}{native.MARK}format" not in state:
            continue
        if is_linear(module) or isinstance(module, nn.Linear | nn.Embedding):
            parts = {x: state.pop(x) for x in list(state) if x.startswith(key + native.MARK)}
            values = torch.as_tensor(native.assemble(key, parts).dequantize())
            is_k_by_n = is_conv1d(module) or isinstance(module, TransposedLinear)
            state[key] = values.T if is_k_by_n else values


def _has_16_bits(model: nn.Module) -> bool:
    return getattr(model, "dtype", None) in (torch.float16, torch.bfloat16)


def _experts(old: nn.Module, weights: Mapping[str, Pieces], activations: Format | None) -> Experts:
    layers: dict[str, nn.Module] = {}
    is_interleaved = (gate := gates.of_experts(old)) is not None and gate.is_interleaved
    for kind in (x for x in PROJECTIONS if hasattr(old, x)):
        dense, bias = getattr(old, kind), getattr(old, f"{kind}_bias", None)
        pieces = weights.get(kind) or [dense.mT if is_transposed(old) else dense]
        # Gate and up stay apart, since each has its own tensor scale, and its own short blocks.
        names, biases = [kind], [bias]
        if len(pieces) == 2:
            names = ["gate_proj", "up_proj"]
            biases = [None] * 2 if bias is None else [_like(bias, x) for x in bias.chunk(2, -1)]
        for name, piece, part in zip(names, pieces, biases, strict=True):
            if isinstance(piece, Tensor):
                layers[name] = DenseExperts(_like(dense, piece), part)
            else:
                make = InterleavedLinear if is_interleaved and name == "gate_up_proj" else Linear
                layers[name] = make(piece, part, activations=activations)
                layers[name]._dtype = dense.dtype
    return experts_for(old, layers)


def _layers(module: nn.Module) -> dict[str, nn.Module]:
    return {name: x for name, x in module.named_children() if name != "gating"}


def _original_experts(experts: Experts) -> nn.Module:
    original, (*ups, down) = experts.gating, _layers(experts).values()
    up = "gate_up_proj" if getattr(original, "has_gate", True) else "up_proj"
    for kind, layers in ((up, ups), ("down_proj", [down])):
        weight = torch.cat([x.weight for x in layers], 1)
        weight = weight.mT if getattr(original, "is_transposed", True) else weight
        original.register_parameter(kind, _like(layers[0].weight, weight))
        if layers[0].bias is not None:
            bias = torch.cat([x.bias for x in layers], 1)
            original.register_parameter(f"{kind}_bias", _like(layers[0].bias, bias))
    return original


def _like(parameter: nn.Parameter, values: Tensor) -> nn.Parameter:
    return nn.Parameter(values.detach().to(parameter.dtype).contiguous(), parameter.requires_grad)


def _take_over(old: nn.Module, new: nn.Module) -> nn.Module:
    """Gives `new` the hooks of `old`. The tables are shared, so old handles still remove them."""
    is_layer = isinstance(new, PackedLayer)
    for name in (*_CALL_HOOKS, *_STATE_HOOKS * is_layer):
        vars(new)[name] = vars(old)[name]
    if is_layer:
        for hook in new._load_state_dict_pre_hooks.values():
            hook.module = weakref.ref(new)
        _share_additions(old, new)
    if hook := vars(old).get("_hf_hook"):
        hooks = sys.modules["accelerate.hooks"]
        hooks.remove_hook_from_module(old)
        hooks.add_hook_to_module(new, hook)
    return new.train(old.training)


def _share_additions(old: nn.Module, new: nn.Module) -> None:
    """Copies over the extra parameters, buffers and attributes that `old`'s hooks may use."""
    new._parameters |= {name: x for name, x in old._parameters.items() if name != "weight"}
    for name in ("_buffers", "_non_persistent_buffers_set", "_modules"):
        new.__dict__[name] = vars(old)[name].copy()
    for name, value in vars(old).items():
        if name not in ("forward", "_old_forward", "_hf_hook") and not hasattr(new, name):
            new.__dict__[name] = value
