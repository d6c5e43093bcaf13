"""Implements `anygemm.torch.from_pretrained`: transformers' loader, for any producer's files."""

from __future__ import annotations

import copy
import gc
import importlib.util
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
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
from anygemm.transformers.gguf import GgufModel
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
    lone_file = None
    if gguf_file := _gguf_file(name, options.pop("gguf_file", None), where):
        name, where = gguf_file, {}
        options.pop("subfolder", None)
    elif folders.is_hub_name(path):
        cached_file(
            name, "hf_quant_config.json", _raise_exceptions_for_missing_entries=False, **where
        )
    else:
        lone_file = _check_folder(Path(name, options.get("subfolder", "")))
    wants_report = options.pop("output_loading_info", False)
    if not (config := options.pop("config", None)):
        config, options = AutoConfig.from_pretrained(
            name, trust_remote_code=False, return_unused_kwargs=True, gguf_file=gguf_file, **options
        )
        options.pop("name_or_path", None)
    config, wanted.needs_every_weight = copy.deepcopy(config), True
    if lone_file and "variant" not in options:
        vars(config).setdefault("transformers_weights", lone_file)
    # The caller's wishes go before those of a saved model, which transformers would follow.
    schemes = [vars(each).pop("quantization_config", None) for each in configs(config)]
    if is_ours(schemes[0]) and not wanted.activations:
        saved = AutoQuantizationConfig.from_dict(schemes[0])
        wanted.activations = saved.activations
        wanted.activations_by_layer = saved.activations_by_layer
    options |= where | {
        "use_safetensors": True,
        "output_loading_info": True,
        "gguf_file": gguf_file,
    }
    # A GGUF file is a whole model, so transformers must not find an adapter that lies beside it.
    with tempfile.TemporaryDirectory() if gguf_file else nullcontext(name) as folder:
        model, report = architecture(config).from_pretrained(
            folder,
            config=config,
            quantization_config=wanted,
            dtype=dtype or config.dtype or torch.float32,
            **options,
        )
    if gguf_file:
        model.name_or_path = model.config.name_or_path = str(path)
    # With this flag transformers refuses `half()` and `float()`, which our layers take.
    vars(model).pop("is_quantized", None)
    return (model, report) if wants_report else model


def _gguf_file(name: str, file: str | None, where: dict[str, Any]) -> str | None:
    """Gives the file that has a GGUF model's metadata, once we know that the model can be read."""
    if not file and (not name.endswith(".gguf") or Path(name).is_dir()):
        return None
    path = cached_file(name, file, **where) if file else name
    return str(GgufModel(Path(path).absolute()).first)


def _check_folder(folder: Path) -> str | None:
    """Gives the weights' file if transformers would not try its name, as with AutoGPTQ's."""
    if not (folder / "config.json").exists():
        raise FileNotFoundError(f"{folder} is not a folder with a config.json")
    with blaming(folder):
        first, *others = folders.shards(folder)
        if (folder / "adapter_config.json").exists() and not importlib.util.find_spec("peft"):
            raise ValueError("it has an adapter, which needs PEFT: pip install peft")
    is_usual = others or first.name == folders.WEIGHTS or (folder / folders.INDEX).exists()
    return None if is_usual or first.suffix != ".safetensors" else first.name
