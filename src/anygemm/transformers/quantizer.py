"""The quantizer that transformers calls while it loads and saves a model.

transformers builds the model, places it and ties it. Its loader is handed each parameter by our
reader, which knows every producer and holds one tensor at a time. Packed weights pass through it as
stand-ins, and our layers take their modules' places at the end.
"""

from __future__ import annotations

import copy
import math
import re
import warnings
from collections.abc import Sequence
from functools import partial, wraps
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, modeling_utils
from transformers.core_model_loading import Concatenate, WeightConverter, WeightRenaming
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer, register_quantizer

from anygemm.arrays import NUMPY
from anygemm.checkpoints import Checkpoint, native
from anygemm.checkpoints.stored import blaming
from anygemm.torch import replacing
from anygemm.torch.embedding import Embedding
from anygemm.torch.packed import PackedLayer
from anygemm.torch.projections import transformers_models
from anygemm.transformers import accounting, saving
from anygemm.transformers.config import METHOD, AnygemmConfig, is_ours
from anygemm.transformers.gguf import GgufModel
from anygemm.transformers.reading import Reader
from anygemm.transformers.routes import Route, find_routes
from anygemm.transformers.saving import packed_layers

_MARK = "<anygemm {}>"
_ADDED = ("hqq_quantized", "num_parameters", "get_memory_footprint")
"""The attributes that `adopt` adds to a model, beside those that transformers defines."""


@register_quantizer(METHOD)
class AnygemmQuantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = is_qat_trainable = is_compileable = True
    """Training is allowed: adapters, heads, biases and norms train around the packed weights."""
    pre_quantized: bool
    _load: _Load | None = None
    _device_map: Any = None
    _gguf: GgufModel | None = None
    model_config: Any = None
    """The config of the model that is about to be built."""
    had_scheme = False
    """Whether that config named another producer's quantization."""

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """Refuses offloading. transformers calls this again once it has resolved an "auto" map."""
        self._device_map = device_map
        places = {str(x) for x in device_map.values()} if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                "device_map offloads layers to the CPU or the disk, which packed layers cannot be; "
                "make room, or choose a narrower format"
            )

    def read_header(self, file: str) -> None:
        """Opens a GGUF file. transformers calls this before it builds the model."""
        self._gguf = GgufModel(Path(file))
        self._gguf.complete(self.model_config)

    def update_dtype(self, dtype: torch.dtype | None) -> torch.dtype:
        """A GGUF file names no type, and float32 holds all its values."""
        return dtype or torch.float32

    def get_state_dict(self, *_: Any) -> dict[str, Tensor]:
        """Gives a GGUF file's names, which are all that transformers' loader needs of it."""
        assert self._gguf is not None
        return dict.fromkeys(self._gguf.checkpoint.stored_names, torch.empty(0))

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        if getattr(model.config, "distributed_config", None):
            raise ValueError("transformers cannot shard packed layers; use ShardedLinear")
        wanted, was_saved = self.quantization_config, self.pre_quantized
        # With this flag set, transformers would read every tensor ahead, in threads.
        self.pre_quantized = False
        files = [Path(x) for x in checkpoint_files or ()]
        if self._gguf:
            checkpoint = self._gguf.checkpoint
        elif files and files[0].suffix == ".safetensors":
            checkpoint = Checkpoint(files[0].parent, "cpu", NUMPY, files)
        elif was_saved or self.had_scheme:
            raise ValueError("a quantized model must be read from its safetensors")
        else:
            return
        # The layers that a saved model left dense stay dense.
        asked = AnygemmConfig() if was_saved else wanted
        self._load = _Load(Reader(model, checkpoint, asked, model.config.dtype), self)

    def update_weight_conversions(self, transforms: list[Any], *_: Any) -> list[Any]:
        return [*self._load.start(transforms), *transforms] if self._load else transforms

    def param_element_size(self, model: Any, name: str, parameter: Tensor) -> float:
        route = self._load.routes.get(name) if self._load else None
        if self._load and route and (format := self._load.reader.format_of(route)):
            shape = tuple(parameter.shape)
            bits = sum(x.bits * math.prod(x.shape(shape)) for x in format.planes)
            return bits / 8 / max(math.prod(shape), 1)
        return parameter.element_size()  # type: ignore[no-any-return]

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        wanted, load, self._load = self.quantization_config, self._load, None
        self._gguf = self.model_config = None
        if load:
            load.finish(wanted)
        elif wanted.format or wanted.head:  # transformers has itself read a pickle or a state_dict.
            rest = wanted.rule, wanted.activations, wanted.head, wanted.skip
            replacing.quantize_layers(model, wanted.format, *rest)
        saving.restore_activations(model, wanted)
        adopt(model)
        return model

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        replacing.restore(model, None if dtype == model.config.dtype else dtype)
        release(model)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, str]]:
        return None, {native.MODULE_NAMES: "true"}


def adopt(model: Any) -> None:
    """Tells transformers and PEFT of a model's packed layers, if it has any."""
    if not packed_layers(model):
        release(model)
        return
    saving.record_scheme(model)
    for _, part in transformers_models(model):
        # OLMo's norms have no weights, so a packed head leaves it without any parameter.
        tables = (x for x in part.modules() if isinstance(x, Embedding))
        if next(part.parameters(), None) is None and (table := next(tables, None)):
            table.add_empty_parameter()
    model.quantization_method = METHOD
    model.hf_quantizer = AnygemmQuantizer(model.config.quantization_config, pre_quantized=False)
    # PEFT has a fixed list of quantizers to prepare for training, and this flag joins it.
    model.hqq_quantized = True
    # The copy shares the model's modules. Holding the model itself would keep it from being freed.
    twin = copy.copy(model)
    _remove(twin, _ADDED)
    model.num_parameters = partial(_num_parameters, twin)
    model.get_memory_footprint = partial(_memory_footprint, twin)


def release(model: Any) -> None:
    """Undoes `adopt`, so that the model is saved as a plain one."""
    saving.forget_scheme(model.config)
    if vars(model).get("quantization_method") == METHOD:
        _remove(model, (*_ADDED, "hf_quantizer", "quantization_method", "is_quantized"))


def _remove(owner: Any, names: Sequence[str]) -> None:
    for name in names:
        vars(owner).pop(name, None)


def _num_parameters(
    model: Any, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    layers = [x for x in _owners(model) if not (exclude_embeddings and isinstance(x, nn.Embedding))]
    packed = sum(math.prod(x.weight.shape) for x in layers)
    return int(
        model.num_parameters(only_trainable, exclude_embeddings) + packed * (not only_trainable)
    )


def _memory_footprint(model: Any, return_buffers: bool = True) -> int:
    packed = sum(layer.weight.nbytes for layer in _owners(model))
    return int(model.get_memory_footprint(return_buffers) + packed)


def _owners(model: Any) -> list[PackedLayer]:
    """Gives the packed layers, but only the first of those that are tied."""
    return list({x._tie or x: x for x in reversed(packed_layers(model).values())}.values())


_get_parameter_or_buffer = PreTrainedModel.get_parameter_or_buffer


@wraps(_get_parameter_or_buffer)
def _get_packed_weights_too(model: Any, target: str) -> Any:
    """`tie_weights` looks up a weight here, and then assigns it, which ties packed layers too."""
    try:
        return _get_parameter_or_buffer(model, target)
    except AttributeError:
        name, _, last = target.rpartition(".")
        if last == "weight" and isinstance(layer := model.get_submodule(name), PackedLayer):
            return layer.weight
        raise


PreTrainedModel.get_parameter_or_buffer = _get_packed_weights_too
_save_pretrained = PreTrainedModel.save_pretrained


@wraps(_save_pretrained)
def _save_as_it_is_now(model: Any, *arguments: Any, **options: Any) -> Any:
    """Saves a model by its present layers, which may have been packed or merged via a submodule."""
    if not packed_layers(model):
        replacing.restore(model, None)
        release(model)
        return _save_pretrained(model, *arguments, **options)
    adopt(model)
    # transformers would rename and cut the parts of a packed weight as if each were a weight.
    conversions, model._weight_conversions = getattr(model, "_weight_conversions", None), []
    try:
        return _save_pretrained(model, *arguments, **options)
    finally:
        model._weight_conversions = conversions


PreTrainedModel.save_pretrained = _save_as_it_is_now
_get_hf_quantizer = modeling_utils.get_hf_quantizer


@wraps(_get_hf_quantizer)
def _get_ours_for_any_producer(config: Any, wanted: Any, *arguments: Any, **options: Any) -> Any:
    """Lets an `AnygemmConfig` take the files that transformers would give to another quantizer."""
    if not isinstance(wanted, AnygemmConfig):
        return _get_hf_quantizer(config, wanted, *arguments, **options)
    options.pop("gguf_file", None)
    # Our reader finds the scheme in the files.
    foreign = [
        vars(each).pop("quantization_config")
        for each in saving.configs(config)
        if (scheme := vars(each).get("quantization_config")) and not is_ours(scheme)
    ]
    quantizer, config, device_map = _get_hf_quantizer(config, wanted, *arguments, **options)
    quantizer.model_config, quantizer.had_scheme = config, bool(foreign)
    return quantizer, config, device_map


modeling_utils.get_hf_quantizer = _get_ours_for_any_producer


class _Load:
    """The state of one call of `from_pretrained`."""

    def __init__(self, reader: Reader, quantizer: AnygemmQuantizer) -> None:
        self.reader, self._quantizer = reader, quantizer
        self.routes: dict[str, Route] = {}
        self._claims: dict[str, str] = {}
        self._unexpected: list[str] = []

    def start(self, transforms: list[Any]) -> list[Any]:
        """Gives the two transforms that bring every parameter through `read`."""
        model, checkpoint = self.reader.model, self.reader.checkpoint
        with blaming(checkpoint.path):
            if gguf := self._quantizer._gguf:
                self.routes = gguf.routes(model)
            else:
                is_renamed = native.MODULE_NAMES not in checkpoint.metadata
                self.routes, unused = find_routes(model, checkpoint, transforms, is_renamed)
                self._unexpected = accounting.unexpected(model, checkpoint, unused, transforms)
                accounting.check(model, checkpoint, self.routes, self._unexpected)
            if not self.routes:
                raise ValueError(f"it has none of the weights of {type(model).__name__}")
        # The loader asks for a parameter once it has seen a stored name lead there. It never reads
        # that tensor, so any name will do, and none is left to be reported as unexpected.
        marks = (_MARK.format(i) for i in range(len(self.routes)))
        self._claims |= zip(checkpoint.stored_names, cycle(marks))
        self._converter = _Converter(self, list(self.routes))
        return [_Renaming(self._claims), self._converter]

    def read(self, target: str, report: Any) -> dict[str, Tensor]:
        self._report = report
        report.unexpected_keys.update(self._unexpected)
        device = get_device(self._quantizer._device_map or {"": "cpu"}, target)
        with blaming(self.reader.checkpoint.path):
            return self.reader.read(self.routes[target], torch.device(device))

    def finish(self, wanted: AnygemmConfig) -> None:
        # transformers keeps our transforms, and an adapter's tensors pass through them next.
        self._claims.clear()
        self._converter.load = None
        reader, missing = self.reader, sorted(self._report.missing_keys)
        with blaming(reader.checkpoint.path):
            if missing and wanted.needs_every_weight:
                raise ValueError(
                    f"it lacks {len(missing)} of the model's weights, such as {missing[0]}"
                )
            accounting.check_adapter(reader.checkpoint.path, reader.packed)
        reader.drop_copies()
        replacing.replace_all(
            reader.model, list(reader.packed), reader.packed.pop, wanted.activations
        )
        if expanded := reader.dequantized:
            warnings.warn(
                f"{len(set(expanded))} quantized tensors, such as {expanded[0]}, "
                "belong to no layer that we pack, and so are held dequantized",
                stacklevel=6,
            )


class _Renaming(WeightRenaming):  # type: ignore[misc]
    """Gives each stored name a mark, which the model's own renamings do not take apart."""

    def __init__(self, claims: dict[str, str]) -> None:
        super().__init__(_MARK, _MARK)
        self._claims = claims

    def rename_source_key(self, key: str) -> tuple[str, None]:
        return self._claims.get(key, key), None


class _Converter(WeightConverter):  # type: ignore[misc]
    def __init__(self, load: _Load, targets: list[str]) -> None:
        super().__init__(_MARK, _MARK, [Concatenate()])  # It needs an operation, even if unused.
        self.load: _Load | None = load
        self._targets = targets

    def __deepcopy__(self, memo: Any) -> _Converter:
        return self

    def rename_source_key(self, key: str) -> tuple[str, str | None]:
        mark = re.search(_MARK.format(r"(\d+)"), key)
        return (self._targets[int(mark[1])], self.source_patterns[0]) if mark else (key, None)

    def add_tensor(self, *_: Any) -> None:
        """Ignores the loader's own tensors, since `convert` reads them from the checkpoint."""

    def convert(self, target: str, loading_info: Any, **_: Any) -> dict[str, Tensor]:
        assert self.load is not None
        return self.load.read(target, loading_info)
