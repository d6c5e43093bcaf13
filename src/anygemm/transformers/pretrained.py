"""Implements `anygemm.torch.from_pretrained`: transformers' loader, for any producer's files."""

from __future__ import annotations

import copy
import gc
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.quantizers import AutoQuantizationConfig
from transformers.utils import cached_file

from anygemm.checkpoints import folders
from anygemm.checkpoints.folders import PathLike
from anygemm.checkpoints.stored import blaming
from anygemm.transformers.config import AnygemmConfig, is_ours
from anygemm.transformers.routes import architecture
from anygemm.transformers.saving import configs

_FOR_THE_HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "token")


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, whose full pass over a new model takes 0.2 s for nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_collector_paused()
def load(
    path: PathLike, wanted: AnygemmConfig, dtype: torch.dtype | None, options: dict[str, Any]
) -> Any:
    if options.pop("trust_remote_code", False):
        raise ValueError("a model's own code is never run here; give transformers an AnygemmConfig")
    where = {name: options[name] for name in (*_FOR_THE_HUB, "subfolder") if name in options}
    name = str(path) if folders.is_hub_name(path) else str(Path(path).expanduser())
    if folders.is_hub_name(path):
        cached_file(
            name, "hf_quant_config.json", _raise_exceptions_for_missing_entries=False, **where
        )
    else:
        _check_folder(Path(name, options.get("subfolder", "")))
    wants_report = options.pop("output_loading_info", False)
    if not (config := options.pop("config", None)):
        config, options = AutoConfig.from_pretrained(
            name, trust_remote_code=False, return_unused_kwargs=True, **options
        )
        options.pop("name_or_path", None)
    config, wanted.needs_every_weight = copy.deepcopy(config), True
    # Our reader finds the scheme in the files. transformers would call on its producer's quantizer.
    schemes = [vars(each).pop("quantization_config", None) for each in configs(config)]
    if is_ours(schemes[0]) and not wanted.activations:
        saved = AutoQuantizationConfig.from_dict(schemes[0])
        wanted.activations = saved.activations
        wanted.activations_by_layer = saved.activations_by_layer
    options |= where | {"use_safetensors": True, "output_loading_info": True}
    model, report = architecture(config).from_pretrained(
        name,
        config=config,
        quantization_config=wanted,
        dtype=dtype or config.dtype or torch.float32,
        **options,
    )
    # With this flag transformers refuses `half()` and `float()`, which our layers take.
    vars(model).pop("is_quantized", None)
    return (model, report) if wants_report else model


def _check_folder(folder: Path) -> None:
    if not (folder / "config.json").exists():
        raise FileNotFoundError(f"{folder} is not a folder with a config.json")
    with blaming(folder):
        folders.shards(folder)
        if (folder / "adapter_config.json").exists() and not importlib.util.find_spec("peft"):
            raise ValueError("it has an adapter, which needs PEFT: pip install peft")
