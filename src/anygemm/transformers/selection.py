"""Chooses the tensors for `anygemm quantize` by the modules that transformers makes of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from anygemm.checkpoints import Checkpoint
from anygemm.checkpoints.converting import dense_entries
from anygemm.checkpoints.selection import Selection, is_float, module_of, skipped
from anygemm.torch.experts import holds_experts
from anygemm.torch.projections import chosen, head_weights
from anygemm.transformers import accounting
from anygemm.transformers.routes import Route, find_routes, skeleton


def by_architecture(checkpoint: Checkpoint, skip: Sequence[str]) -> Selection | None:
    """Chooses layers by the model's modules, or gives None if transformers cannot build it."""
    folder = checkpoint.path if checkpoint.path.is_dir() else checkpoint.path.parent
    try:
        model = skeleton(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    except ValueError:
        return None
    transforms = get_model_conversion_mapping(model)
    routes, unused = find_routes(model, checkpoint, transforms)
    tensors, wanted = {x.name: x for x in dense_entries(checkpoint)}, chosen(model, ())
    modules = dict(model.named_modules(remove_duplicate=False))
    # A pattern may match a tensor's name in the file, or the name of its module.
    left = skipped([*map(module_of, [*tensors, *wanted]), *modules], skip)
    found = Selection(unused=accounting.unexpected(model, checkpoint, unused, transforms))
    for route in (routes[key] for key in head_weights(model, left) if key in routes):
        name = route.names[0]
        if not route.steps and is_float(tensors[name]) and module_of(name) not in left:
            found.heads.add(name)
    quantized: set[str] = set()
    for route in routes.values():
        module = modules[route.target.rpartition(".")[0]]
        is_stacked = holds_experts(module) and len(tensors[route.names[0]].shape) == 2
        if route.target not in wanted or not all(is_float(tensors[x]) for x in route.names):
            continue
        found.experts |= set(route.names) if is_stacked else set()
        if route.keeps_matrices:
            targets, pieces = [route.target], route.pieces
        elif route.keeps_rows:
            empty = {x: torch.empty(tensors[x].shape, device="meta") for x in route.names}
            targets, pieces = list(route.convert(model, empty.__getitem__)), [route.names]
        else:
            continue
        if any(x not in wanted or module_of(x) in left for x in targets):
            continue
        # The experts of one projection are held together, so skipping one skips them all.
        unskipped = (piece for piece in pieces if left.isdisjoint(map(module_of, piece)))
        for name in (x for piece in unskipped for x in piece):
            found.modules[name] = module_of(name if is_stacked else route.target)
            quantized.update(targets)
            if route.is_stored_transposed(model, tensors[name].shape):
                found.transposed.add(name)
            if not _is_read_as_we_write(model, route, name, transforms):
                found.misread = f"transformers would misread {module_of(name)}"
    found.left = [
        name
        for name, module in modules.items()
        if _is_like_linear(module) and f"{name}.weight" not in quantized
    ]
    return found


def _is_like_linear(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    return weight is not None and weight.ndim == 2 and not isinstance(module, nn.Embedding)


def _is_read_as_we_write(model: Any, route: Route, name: str, transforms: list[Any]) -> bool:
    """Whether transformers takes a weight's scales to the same module as the weight."""
    renamings = [x for x in transforms if isinstance(x, WeightRenaming)]
    weight, scale = (rename_source_key(x, renamings, [])[0] for x in (name, f"{name}_scale"))
    is_experts = holds_experts(model.get_submodule(route.target.rpartition(".")[0]))
    if is_experts:
        return scale == f"{weight}_scale" and route.converter is not None
    # If a renaming misses, transformers tries the stored name, but only for names it knows.
    return scale == f"{weight}_scale" and route.converter is None and route.target.endswith(weight)
