"""Hands vLLM any checkpoint as a dense one, with stand-ins for the weights that will be packed."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.weight_utils import download_weights_from_hf
from vllm.v1.kv_cache_interface import is_quantized_kv_cache

from anygemm.arrays import NUMPY, TORCH, to_torch
from anygemm.checkpoints import Checkpoint, selection
from anygemm.checkpoints.layer import Layer
from anygemm.checkpoints.leftovers import HARMLESS
from anygemm.checkpoints.stored import Stored
from anygemm.tensor import QuantizedTensor, in_library, quantize
from anygemm.vllm.settings import Settings
from anygemm.vllm.stand_ins import Source

Weights = Iterator[tuple[str, Tensor]]

# vLLM shows only the loggers that are under its own name.
logger = init_logger(f"vllm.{__name__}")


def install() -> None:
    """Wraps vLLM's default loader, since a quantization config has no way to choose another."""
    stock = DefaultModelLoader.get_all_weights

    def get_all_weights(loader: Any, model_config: Any, model: nn.Module) -> Any:
        read = _weights if model_config.quantization == "anygemm" else stock
        return read(loader, model_config, model)

    DefaultModelLoader.get_all_weights = get_all_weights


def _weights(loader: Any, model_config: Any, model: nn.Module) -> Weights:
    if getattr(model, "secondary_weights", ()):
        raise ValueError("anygemm cannot serve a model whose weights are in several checkpoints")
    config, checkpoint = get_current_vllm_config(), _open(loader, model_config, model)
    unused = _unused_scales(checkpoint, model)
    is_for_cache = any(name.endswith(("k_scale", "v_scale")) for name in unused)
    if is_for_cache and is_quantized_kv_cache(config.cache_config.cache_dtype):
        raise ValueError(
            "anygemm does not load the KV cache's scales, which this checkpoint has; "
            "pass --kv-cache-dtype bfloat16"
        )
    reader = _Reader(checkpoint, model_config, Settings.of(config))
    loader.counter_before_loading_weights = time.perf_counter()
    for name in checkpoint:
        if name not in unused:
            yield from _by_expert(*reader.as_dense(name))


def _by_expert(name: str, tensor: Tensor) -> Weights:
    """vLLM takes stacked experts only if gate and up are one tensor, and we may save them apart."""
    if tensor.ndim == 3 and name.endswith((".experts.gate_proj", ".experts.up_proj")):
        stem, _, projection = name.rpartition(".")
        yield from ((f"{stem}.{i}.{projection}.weight", x) for i, x in enumerate(tensor))
    else:
        yield name, tensor


def _open(loader: Any, model_config: Any, model: nn.Module) -> Checkpoint:
    """Opens the files that vLLM would have read."""
    name, revision = model_config.model, model_config.revision
    patterns = getattr(model, "allow_patterns_overrides", None)
    folder, files, are_safetensors, _ = loader._prepare_weights(
        name, None, revision, False, patterns
    )
    if not are_safetensors:
        raise ValueError(f"anygemm serves only safetensors files, and {name} has none")
    if not Path(name).is_dir():
        # Some producers describe their scheme in a file of its own.
        download_weights_from_hf(name, loader.load_config.download_dir, ["*.json"], revision)
    return Checkpoint(Path(folder), "cpu", NUMPY, [Path(file) for file in files])


def _unused_scales(checkpoint: Checkpoint, model: nn.Module) -> set[str]:
    """Finds the scales for activations and the KV cache. A model's own may have such names too."""
    own = {tuple(name.split(".")[-2:]) for name in model.state_dict()}
    scales = (name for name in checkpoint if HARMLESS.search(name) and not name.endswith("_bias"))
    return {name for name in scales if tuple(name.split(".")[-2:]) not in own}


class _Reader:
    def __init__(self, checkpoint: Checkpoint, model_config: Any, settings: Settings) -> None:
        self._checkpoint, self._settings, self._dtype = checkpoint, settings, model_config.dtype
        self._config = {"model_type": model_config.hf_config.model_type}
        self._has_experts = model_config.is_moe
        self._device = TORCH.view(torch.empty(0, device=settings.device)).spec.device
        entries = checkpoint.entries.values()
        if not settings.format and not any(isinstance(x, Layer) for x in entries):
            raise ValueError(
                f"{model_config.model} is not quantized, so name a format, as in "
                "--additional-config.anygemm.format mxfp6"
            )
        plain = [x for x in entries if isinstance(x, Stored) and settings.format]
        self._chosen = selection.by_names(plain, self._config, settings.skip).modules

    def as_dense(self, name: str) -> tuple[str, Tensor]:
        """Gives an entry with the name and the orientation that a dense checkpoint has."""
        entry = self._checkpoint.entries[name]
        if isinstance(entry, Layer):
            # vLLM takes gpt-oss's experts as [K, N] even if each is a linear layer in the file.
            is_expert = self._config["model_type"] == "gpt_oss" and ".experts." in name
            is_turned = is_expert or self._has_inputs_first(entry)
            source = self._quantized(entry, is_turned and not entry.outputs_first)
            # Stacked experts are a parameter of their module, with no ".weight".
            name = name.removesuffix(".weight") if len(entry.shape) == 3 else name
        elif isinstance(entry, Stored) and name in self._chosen:
            is_turned = self._has_inputs_first(entry)
            source = self._to_quantize(entry, is_turned)
        else:
            return name, to_torch(self._checkpoint[name])
        return name, source.stand_in().mT if is_turned else source.stand_in()

    def _has_inputs_first(self, entry: Layer | Stored) -> bool:
        is_head = selection.KEPT_DENSE.search(entry.name)
        ndim = len(entry.shape)
        return not is_head and selection.has_inputs_first(self._config, ndim, self._has_experts)

    def _quantized(self, entry: Layer, turns: bool) -> Source:
        def packed() -> QuantizedTensor:
            tensor = in_library(self._checkpoint[entry.name], TORCH, self._device)
            return _along_rows(tensor.mT if turns else tensor)

        def plain() -> Tensor:
            logger.warning("%s is held dense, since vLLM needs its values", entry.name)
            return packed().dequantize(self._dtype)

        shape = _shape(entry, turns)
        return Source(entry.name, shape, self._dtype, self._settings.device, packed, plain)

    def _to_quantize(self, entry: Stored, turns: bool) -> Source:
        """The whole tensor is quantized, so its codes do not depend on the number of ranks."""
        settings = self._settings

        def read() -> Tensor:
            values = to_torch(self._checkpoint[entry.name], self._device)
            return values.mT if turns else values

        def packed() -> QuantizedTensor:
            assert settings.format
            return quantize(read(), settings.format, rule=settings.rule)

        def plain() -> Tensor:
            logger.warning("%s is not quantized, since vLLM needs its values", entry.name)
            return read().contiguous()

        dtype = getattr(torch, entry.dtype.name)
        return Source(entry.name, _shape(entry, turns), dtype, settings.device, packed, plain)


def _shape(entry: Layer | Stored, turns: bool) -> tuple[int, ...]:
    *batch, rows, columns = entry.shape
    return (*batch, columns, rows) if turns else entry.shape


def _along_rows(tensor: QuantizedTensor) -> QuantizedTensor:
    """Lays out a transposed tensor anew, since only blocks along K can be joined."""
    if tensor.axis == -1:
        return tensor
    rows, length = tensor.format.block
    format = replace(tensor.format, block=(length, rows))
    return QuantizedTensor.from_codes(tensor.codes(), format=format, **tensor.planes())
