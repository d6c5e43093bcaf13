"""Every tensor of a quantized checkpoint is used, known to be harmless, or a reason to refuse."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from transformers import AutoConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from anygemm.checkpoints import Checkpoint, leftovers, load, native
from anygemm.checkpoints.layer import Layer
from anygemm.checkpoints.stored import Stored
from anygemm.torch.experts import NO_ADAPTER
from anygemm.transformers.routes import Route, find_routes, skeleton

_HEAD = re.compile(r"(.*\.)?(lm_head|pooler|cls\.seq_relationship|cls|mtp|mtp_layers)(?=\.)")
_RECOMPUTED = re.compile(r"(^|\.)(inv_freq|position_ids|masked_bias)$")


def unexpected(
    model: Any, checkpoint: Checkpoint, unused: Sequence[str], transforms: Sequence[Any]
) -> list[str]:
    """Gives the unused entries that neither we nor the model's class know to be harmless."""
    noted = set(json.loads(checkpoint.metadata.get(native.UNUSED, "[]")))
    patterns = [leftovers.HARMLESS, *(model._keys_to_ignore_on_load_unexpected or ())]
    renamings = [x for x in transforms if isinstance(x, WeightRenaming)]

    def is_harmless(name: str) -> bool:
        names = name, rename_source_key(name, renamings, [])[0]
        return name in noted or any(re.search(x, each) for x in patterns for each in names)

    return [x for x in unused if not (is_harmless(x) or _is_zero_bias(checkpoint, x))]


def check(model: Any, checkpoint: Checkpoint, routes: dict[str, Route], left: list[str]) -> None:
    """Refuses bare integer weights, and any of the `unexpected` entries that may matter."""
    entries, parameters = checkpoint.entries, model.state_dict()
    is_quantized = any(isinstance(x, Layer) for x in entries.values())
    for route in routes.values():
        stored = [x for x in map(entries.get, route.names) if isinstance(x, Stored)]
        narrow = [x for x in stored if x.dtype.itemsize == 1 and len(x.shape) > 1]
        if narrow and route.keeps_matrices and parameters[route.target].is_floating_point():
            if narrow[0].dtype.kind in "iu" and route.target.endswith(("weight", "_proj")):
                raise ValueError(
                    f"{narrow[0].name} holds integers, but no config says what they mean"
                )
            is_quantized |= narrow[0].dtype.name.startswith("float8")
    left = [x for x in left if not (_RECOMPUTED.search(x) or _is_other_head(model, x))]
    left = [x for x in left if not _is_extra_layer(model, x)]
    if is_quantized and left and (whole := _class_that_saved(model, checkpoint)):
        transforms = get_model_conversion_mapping(whole)
        left = unexpected(whole, checkpoint, find_routes(whole, left, transforms)[1], transforms)
    if is_quantized:
        check_none_left(model, left)


def check_none_left(model: Any, left: Sequence[str]) -> None:
    if left:
        raise ValueError(
            f"{left[0]} has no place in {type(model).__name__} ({len(left)} such in all). If it is "
            "a rotation, a smoothing scale or the like, the weights are wrong without it"
        )


def check_adapter(folder: Path, packed: Iterable[str]) -> None:
    """Refuses an adapter on packed experts' parameters, which PEFT would skip with a warning."""
    file = folder / "adapter_model.safetensors"
    applies = file.exists() and not all(name.endswith(".weight") for name in packed)
    if applies and any(re.search(r"experts\.(\d+\.|lora_|base_layer\.)", x) for x in load(file)):
        raise ValueError(NO_ADAPTER)


def _class_that_saved(model: Any, checkpoint: Checkpoint) -> Any:
    """Gives a skeleton of the class that saved the checkpoint, or None if it is the model's."""
    config = AutoConfig.from_pretrained(checkpoint.path, trust_remote_code=False)
    is_other = config.architectures and config.architectures[0] != type(model).__name__
    return skeleton(config) if is_other else None


def _is_other_head(model: Any, name: str) -> bool:
    """Whether a tensor belongs to a head that this model lacks, and so cannot affect it."""
    head = _HEAD.match(name)
    return head is not None and not any(x.endswith(head[0]) for x, _ in model.named_modules())


def _is_zero_bias(checkpoint: Checkpoint, name: str) -> bool:
    """Whether this is the bias of zeros that AutoGPTQ saved for every layer that had none."""
    is_bias = name.endswith(".bias") and isinstance(checkpoint.entries[name], Stored)
    return is_bias and not checkpoint[name].any()


def _is_extra_layer(model: Any, name: str) -> bool:
    """Whether a tensor belongs to a layer past the model's last, as in multi-token prediction."""
    match = re.match(r"(.*\blayers)\.(\d+)\.", name)
    if not match:
        return False
    path = match[1].removeprefix(f"{model.base_model_prefix}.")
    stacks = [x for key, x in model.base_model.named_modules() if key == path]
    return any(isinstance(x, nn.ModuleList) and int(match[2]) >= len(x) for x in stacks)
