"""The quantizer that transformers calls while it loads and saves a model.

transformers builds the model, places it and ties it. Its loader is handed each parameter by our
reader, which knows every producer and holds one tensor at a time. Packed weights pass through it as
stand-ins, and our layers take their modules' places at the end.
"""

from __future__ import annotations

import copy
import re
import warnings
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import Concatenate, WeightConverter, WeightRenaming
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer, register_quantizer

from anygemm.arrays import NUMPY
from anygemm.checkpoints import Checkpoint, native
from anygemm.checkpoints.stored import blaming
from anygemm.torch import replacing
from anygemm.torch.linear import Linear
from anygemm.transformers import accounting
from anygemm.transformers.config import METHOD, AnygemmConfig, is_ours
from anygemm.transformers.reading import Reader
from anygemm.transformers.routes import Route, find_routes

_MARK = "<anygemm {}>"
_ADDED = ("hqq_quantized", "num_parameters", "get_memory_footprint")
"""What `adopt` puts on a model, beside the things that transformers knows."""


@register_quantizer(METHOD)
class AnygemmQuantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = is_qat_trainable = is_compileable = True
    """Adapters, heads, biases and norms train around the packed weights."""
    pre_quantized: bool
    _load: _Load | None = None
    _device_map: Any = None

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """It is called again once a map such as "auto" has been worked out."""
        self._device_map = device_map
        places = {str(x) for x in device_map.values()} if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                "device_map offloads layers to the CPU or the disk, which packed layers cannot be; "
                "make room, or choose a narrower format"
            )

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        if getattr(model.config, "distributed_config", None):
            raise ValueError("transformers cannot shard packed layers; use ShardedLinear")
        wanted, was_saved = self.quantization_config, self.pre_quantized
        # Otherwise transformers would read every tensor ahead, in threads.
        self.pre_quantized = False
        files = [Path(x) for x in checkpoint_files or ()]
        if not files or files[0].suffix != ".safetensors":
            if was_saved:
                raise ValueError("a model in anygemm's layout must be read from its safetensors")
            return
        checkpoint = Checkpoint(files[0].parent, "cpu", NUMPY, files)
        # What a saved model left dense stays so.
        asked = AnygemmConfig() if was_saved else wanted
        self._load = _Load(Reader(model, checkpoint, asked, model.config.dtype), self)

    def update_weight_conversions(self, transforms: list[Any], *_: Any) -> list[Any]:
        return [*self._load.start(transforms), *transforms] if self._load else transforms

    def param_element_size(self, model: Any, name: str, parameter: Tensor) -> float:
        route = self._load.routes.get(name) if self._load else None
        if self._load and route and (format := self._load.reader.format_of(route)):
            block = format.block_rows * format.block_length
            return format.element.bits / 8 + format.scale_dtype.itemsize / block
        return parameter.element_size()  # type: ignore[no-any-return]

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        wanted, load, self._load = self.quantization_config, self._load, None
        if load:
            load.finish(wanted)
        elif wanted.format:  # from a pickle or a state_dict, which transformers has read itself
            rest = wanted.rule, wanted.activations, wanted.skip
            replacing.quantize_layers(model, wanted.format, *rest)
        adopt(model, wanted)
        return model

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        replacing.restore(model, None if dtype == model.config.dtype else dtype)
        release(model)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, str]]:
        """`save_pretrained` calls this first. Merging an adapter may have left no packed layer."""
        if not _layers(model):
            release(model)
            return None, {}
        # transformers would rename and cut the parts of a packed weight as if each were a weight.
        model._weight_conversions = []
        return None, {native.MODULE_NAMES: "true"}


def adopt(model: Any, config: AnygemmConfig) -> None:
    """Tells transformers and PEFT of a model's packed layers, if it has any."""
    if not _layers(model):
        release(model)
        return
    _forget_scheme(model.config)
    _remove(model, _ADDED)
    model.config.quantization_config, model.quantization_method = config, METHOD
    model.hf_quantizer = AnygemmQuantizer(config, pre_quantized=False)
    # PEFT has a fixed list of quantizers to prepare for training, and this flag joins it.
    model.hqq_quantized = True
    # The copy shares the model's modules. Holding the model itself would keep it from being freed.
    twin = copy.copy(model)
    model.num_parameters = partial(_num_parameters, twin)
    model.get_memory_footprint = partial(_memory_footprint, twin)


def release(model: Any) -> None:
    """Undoes `adopt`, so that the model is saved as a plain one."""
    scheme = getattr(model.config, "quantization_config", None)
    if isinstance(scheme, AnygemmConfig) or (isinstance(scheme, dict) and is_ours(scheme)):
        _forget_scheme(model.config)
    if vars(model).get("quantization_method") == METHOD:
        _remove(model, (*_ADDED, "hf_quantizer", "quantization_method", "is_quantized"))


def _forget_scheme(config: Any) -> None:
    for home in (config, config.get_text_config(decoder=True)):
        _remove(home, ["quantization_config"])


def _remove(owner: Any, names: Any) -> None:
    for name in names:
        vars(owner).pop(name, None)


def _layers(model: nn.Module) -> list[Linear]:
    return [module for module in model.modules() if isinstance(module, Linear)]


def _num_parameters(model: Any, only_trainable: bool = False, **options: Any) -> int:
    packed = (
        0 if only_trainable else sum(torch.Size(x.weight.shape).numel() for x in _layers(model))
    )
    return int(type(model).num_parameters(model, only_trainable, **options) + packed)


def _memory_footprint(model: Any, return_buffers: bool = True) -> int:
    packed = sum(layer.weight.nbytes for layer in _layers(model))
    return int(type(model).get_memory_footprint(model, return_buffers) + packed)


class _Load:
    """One call of `from_pretrained`."""

    def __init__(self, reader: Reader, quantizer: AnygemmQuantizer) -> None:
        self.reader, self._quantizer = reader, quantizer
        self.routes: dict[str, Route] = {}
        self._claims: dict[str, str] = {}

    def start(self, transforms: list[Any]) -> list[Any]:
        """Gives the two transforms that bring every parameter through `read`."""
        model, checkpoint = self.reader.model, self.reader.checkpoint
        is_renamed = native.MODULE_NAMES not in checkpoint.metadata
        self.routes, unused = find_routes(model, checkpoint, transforms, is_renamed)
        with blaming(checkpoint.path):
            self._unexpected = accounting.unexpected(model, checkpoint, unused, transforms)
            accounting.check(model, checkpoint, self.routes, self._unexpected)
        # The loader asks for a parameter once it has seen a stored name lead there. It never reads
        # that tensor, so any name will do, and none is left to be reported as unexpected.
        marks = (_MARK.format(i) for i in range(len(self.routes)))
        self._claims |= zip(checkpoint.stored_names, cycle(marks))
        self._converter = _Converter(self, list(self.routes))
        return [_Renaming(self._claims), self._converter]

    def read(self, target: str, report: Any) -> dict[str, Tensor]:
        report.unexpected_keys.update(self._unexpected)
        device = get_device(self._quantizer._device_map or {"": "cpu"}, target)
        with blaming(self.reader.checkpoint.path):
            return self.reader.read(self.routes[target], torch.device(device))

    def finish(self, wanted: AnygemmConfig) -> None:
        # transformers keeps our transforms, and an adapter's tensors pass through them next.
        self._claims.clear()
        self._converter.load = None
        reader = self.reader
        replacing.replace_all(
            reader.model, list(reader.packed), reader.packed.pop, wanted.activations
        )
        if expanded := reader.dequantized:
            warnings.warn(
                f"{len(set(expanded))} quantized tensors, such as {expanded[0]}, "
                "belong to no plain linear layer, and so are held dequantized",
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
        super().__init__(_MARK, _MARK, [Concatenate()])  # it must have an operation, run or not
        self.load: _Load | None = load
        self._targets = targets

    def __deepcopy__(self, memo: Any) -> _Converter:
        return self

    def rename_source_key(self, key: str) -> tuple[str, str | None]:
        mark = re.search(_MARK.format(r"(\d+)"), key)
        return (self._targets[int(mark[1])], self.source_patterns[0]) if mark else (key, None)

    def add_tensor(self, *_: Any) -> None:
        """The loader's own tensors are not wanted."""

    def convert(self, target: str, loading_info: Any, **_: Any) -> dict[str, Tensor]:
        assert self.load is not None
        return self.load.read(target, loading_info)
