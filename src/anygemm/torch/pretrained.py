"""Builds a Hugging Face model around a checkpoint's quantized weights."""

from __future__ import annotations

import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from anygemm.arrays import TORCH
from anygemm.checkpoints import Checkpoint
from anygemm.checkpoints.folders import PathLike, model_path, read_json
from anygemm.checkpoints.layer import Layer
from anygemm.checkpoints.stored import blaming
from anygemm.formats import Format, as_format, blocks
from anygemm.formats.dtypes import as_dtype
from anygemm.tensor import QuantizedTensor, quantize
from anygemm.torch.experts import Experts, holds_experts
from anygemm.torch.linear import Linear
from anygemm.torch.models import chosen_modules, is_conv1d, is_linear, prepare_for_saving

Sources = dict[int, list[str]]
"""A parameter's entries in the checkpoint: for each piece of its rows, one for each expert."""


def from_pretrained(
    path: PathLike,
    format: str | Format | None = None,
    *,
    device: Any = "cpu",
    dtype: torch.dtype | str | None = None,
    activations: str | Format | None = None,
    rule: str | None = None,
) -> Any:
    """A model from its folder, or its name on the Hub. Its linear layers are never expanded.

    With `format`, the layers that `quantize_` would take are quantized as they are read.
    `dtype` is that of everything else; by default, the config's.
    """
    format, activations = format and as_format(format), activations and as_format(activations)
    if format:
        blocks.check_rule(format, rule)
    dtype = None if dtype in (None, "auto") else getattr(torch, as_dtype(dtype, "dtype").name)
    folder = model_path(path)
    if not (folder / "config.json").exists():
        raise FileNotFoundError(f"{folder} is not a folder with a config.json")
    place = TORCH.view(torch.empty(0, device=str(device).replace("hip", "cuda"))).spec.device
    checkpoint, model = Checkpoint(folder, place, TORCH), _empty_model(folder, dtype)
    with blaming(folder):
        _Filling(model, checkpoint, format or None, rule, activations or None).run()
    prepare_for_saving(model)
    return model.to(place.replace("hip", "cuda")).eval()


def _empty_model(folder: Path, dtype: torch.dtype | None) -> Any:
    try:
        import transformers
    except ModuleNotFoundError as error:
        message = "this needs transformers: pip install 'anygemm[transformers]'"
        raise ModuleNotFoundError(message, name=error.name) from None

    fields = read_json(folder / "config.json")
    for home in (fields, fields.get("text_config") or {}):
        home.pop("quantization_config", None)
    with blaming(folder / "config.json"):
        config = transformers.AutoConfig.for_model(fields.pop("model_type"), **fields)
        name = next(iter(config.architectures or ()), "AutoModelForCausalLM")
        if not hasattr(transformers, name):
            raise ValueError(f"transformers has no {name}, and a model's own code is never run")
    kind = getattr(transformers, name)
    build = getattr(kind, "_from_config", None) or kind.from_config
    with _parameters_without_memory():
        model = build(config, dtype=dtype or config.dtype or torch.float32)
    if (generation := folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_dict(read_json(generation))
    return model


@contextmanager
def _parameters_without_memory() -> Iterator[None]:
    """Buffers stay real, since those that a model works out are in no checkpoint."""
    thread = threading.get_ident()

    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(on_meta):
        yield


class _Filling:
    def __init__(
        self,
        model: Any,
        checkpoint: Checkpoint,
        format: Format | None,
        rule: str | None,
        activations: Format | None,
    ) -> None:
        self.model, self.checkpoint = model, checkpoint
        self.format, self.rule, self.activations = format, rule, activations
        self.wanted = model.state_dict(keep_vars=True)
        self.sources = _sources(model, checkpoint, self.wanted)
        self.chosen = set(chosen_modules(model, ())) if format else set()

    def run(self) -> None:
        for name, module in list(self.model.named_modules()):
            if holds_experts(module):
                self._replace_experts(name, module)
            elif is_linear(module) and f"{name}.weight" in self.sources:
                self._replace_linear(name, module)
        if expanded := [name for name in self.sources if self._is_quantized(name)]:
            warnings.warn(
                f"{len(expanded)} quantized tensors, such as {expanded[0]}, belong to no linear "
                "layer, and so are held dequantized",
                stacklevel=3,
            )
        for name in self.sources:
            pieces = [
                x.dequantize() if isinstance(x, QuantizedTensor) else x for x in self._pieces(name)
            ]
            self._put(name, pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=1))
        for pair in self.model.all_tied_weights_keys.items():
            for name, twin in (pair, pair[::-1]):
                if self._is_empty(name) and not self._is_empty(twin):
                    self._tie(name, twin)
        if missing := [name for name, x in self.model.named_parameters() if x.is_meta]:
            raise ValueError(
                f"it lacks {len(missing)} of the model's weights, such as {missing[0]}"
            )

    def _replace_linear(self, name: str, module: nn.Module) -> None:
        key = f"{name}.weight"
        if name in self.chosen or self._is_quantized(key):
            (weight,) = self._quantized_pieces(key, is_conv1d(module))
            self.model.set_submodule(
                name, Linear(weight, module.bias, activations=self.activations)
            )

    def _replace_experts(self, name: str, module: nn.Module) -> None:
        kinds = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
        if name not in self.chosen and not any(self._is_quantized(f"{name}.{x}") for x in kinds):
            return
        layers = {}
        for kind in kinds:
            weights = self._quantized_pieces(f"{name}.{kind}", module.is_transposed)
            key = f"{name}.{kind}_bias"
            if key in self.wanted:
                self._put(key, *self._pieces(key))
                del self.sources[key]
            bias = getattr(module, f"{kind}_bias", None)
            # Pieces stay apart, since each has its own tensor scale, and its own short blocks.
            for piece, weight in zip(
                (kind,) if len(weights) == 1 else ("gate_proj", "up_proj"), weights, strict=True
            ):
                layers[piece] = Linear(weight, bias, activations=self.activations)
        self.model.set_submodule(name, Experts(module, layers))

    def _is_quantized(self, key: str) -> bool:
        names = (name for piece in self.sources.get(key, {}).values() for name in piece)
        return any(isinstance(self.checkpoint.entries[name], Layer) for name in names)

    def _pieces(self, key: str) -> Iterator[Any]:
        rank = self.wanted[key].ndim
        for _, names in sorted(self.sources[key].items()):
            found = [self.checkpoint[name] for name in names]
            yield _stacked(found) if len(found) > 1 or found[0].ndim == rank - 1 == 2 else found[0]

    def _quantized_pieces(self, key: str, is_turned: bool) -> list[QuantizedTensor]:
        pieces = []
        for x in self._pieces(key):
            if not isinstance(x, QuantizedTensor):
                if self.format is None:
                    raise ValueError(f"{key} is not quantized, as its neighbour is; give a format")
                x = quantize(x.mT if is_turned else x, self.format, rule=self.rule)
            pieces.append(x)
        wanted = self.wanted[key].mT if is_turned else self.wanted[key]
        *batch, _, columns = pieces[0].shape
        _check_shape(key, (*batch, sum(x.shape[-2] for x in pieces), columns), wanted)
        del self.sources[key]
        return pieces

    def _put(self, key: str, values: Tensor) -> None:
        old, patterns = self.wanted[key], self.model._keep_in_fp32_modules_strict or ()
        _check_shape(key, tuple(values.shape), old)
        is_wide = old.is_floating_point() and any(
            re.search(x.replace("*", ".*"), key) for x in patterns
        )
        values = values.to(torch.float32 if is_wide else old.dtype)
        self._set(
            key,
            nn.Parameter(values, old.requires_grad) if isinstance(old, nn.Parameter) else values,
        )

    def _tie(self, name: str, twin: str) -> None:
        shared, module = self._get(twin), name.rpartition(".")[0]
        if isinstance(shared, QuantizedTensor):
            raise ValueError(f"{module} has no weights, and those of {twin} are quantized")
        self._set(name, shared)

    def _is_empty(self, key: str) -> bool:
        return bool(getattr(self._get(key), "is_meta", False))

    def _get(self, key: str) -> Any:
        module, _, name = key.rpartition(".")
        return getattr(self.model.get_submodule(module), name)

    def _set(self, key: str, values: Tensor) -> None:
        module, _, name = key.rpartition(".")
        setattr(self.model.get_submodule(module), name, values)


def _sources(model: Any, checkpoint: Checkpoint, wanted: dict[str, Tensor]) -> dict[str, Sources]:
    """transformers knows what each architecture's files call its parameters."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    transforms = get_model_conversion_mapping(model)
    converters = [x for x in transforms if isinstance(x, WeightConverter)]
    renamings = [x for x in transforms if not isinstance(x, WeightConverter)]
    by_pattern = {pattern: x for x in converters for pattern in x.source_patterns}
    found: dict[str, Sources] = {}
    for name in checkpoint:
        key, pattern = rename_source_key(
            name, renamings, converters, model.base_model_prefix, wanted
        )
        if key not in wanted:
            # Experts that are held together are a parameter, not a layer with a weight.
            fused = re.sub(r"(?<=_proj)\.bias$", "_bias", name.removesuffix(".weight"))
            key, pattern = rename_source_key(fused, renamings, [], model.base_model_prefix, wanted)
        if key not in wanted:
            # As our own `Experts` names things.
            whole = re.sub(r"\.(gate|up)_proj$", ".gate_up_proj", key).replace(".gating.", ".")
            if whole in wanted:
                found.setdefault(whole, {})[int(key.endswith(".up_proj"))] = [name]
            continue
        steps = [type(step).__name__ for step in by_pattern[pattern].operations] if pattern else []
        if steps not in ([], ["MergeModulelist"], ["MergeModulelist", "Concatenate"]):
            raise ValueError(
                f"{name} needs transformers' {steps[0]}; load the model there, then use quantize_"
            )
        piece = by_pattern[pattern].source_patterns.index(pattern) if pattern else 0
        found.setdefault(key, {}).setdefault(piece, []).append(name)
    return found


def _stacked(matrices: list[Any]) -> Any:
    kinds = {(getattr(x, "format", None), tuple(x.shape)) for x in matrices}
    if len(kinds) > 1:
        raise ValueError("the experts of one layer differ in format or shape")
    if not isinstance(matrices[0], QuantizedTensor):
        return torch.stack(matrices)
    _, shape = kinds.pop()
    data, scales = (
        torch.stack([part(x) for x in matrices])
        for part in (QuantizedTensor.packed, QuantizedTensor.scales)
    )
    outer = (
        torch.stack([x.tensor_scale for x in matrices]) if matrices[0].format.tensor_scale else None
    )
    return QuantizedTensor.from_packed(
        data, scales, matrices[0].format, (len(matrices), *shape), outer
    )


def _check_shape(key: str, shape: tuple[int, ...], wanted: Tensor) -> None:
    if shape != tuple(wanted.shape):
        raise ValueError(f"{key} is {shape}, but the config makes it {tuple(wanted.shape)}")
