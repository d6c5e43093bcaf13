"""`load`: finds a checkpoint's producer, and lets it claim its tensors."""

from __future__ import annotations

import importlib.util
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from anygemm.arrays import NUMPY, Library, library_named, to_torch
from anygemm.checkpoints import (
    autoround,
    awq,
    compressed_tensors,
    configs,
    deepseek,
    folders,
    gguf,
    gpt_oss,
    gptq,
    leftovers,
    modelopt,
    native,
    quark,
    safetensors,
    torchao,
)
from anygemm.checkpoints.folders import PathLike
from anygemm.checkpoints.layer import Layer, Tensors
from anygemm.checkpoints.stored import (
    MAX_NAME_LENGTH,
    MAX_TENSORS,
    File,
    Stored,
    Unreadable,
    blaming,
    check_limit,
)
from anygemm.dispatch import context_for, device_name
from anygemm.tensor import in_library

Entry = Stored | Layer | Unreadable

_PRODUCERS = {
    "auto-round": autoround.layers,
    "awq": awq.layers,
    "compressed-tensors": compressed_tensors.layers,
    "fp8": deepseek.layers,
    "gptq": gptq.layers,
    "modelopt": modelopt.layers,
    "mxfp4": gpt_oss.layers,
    "quark": quark.layers,
}
_SELF_DESCRIBING = ("anygemm", "torchao")


class Checkpoint(Mapping[str, Any]):
    """Maps names to arrays and `QuantizedTensor`s. Every look-up reads the file afresh."""

    def __init__(
        self, path: Path, device: str, library: Library, files: Sequence[Path] = ()
    ) -> None:
        """Reads the headers. `files` names the shards, if another program has chosen them."""
        self.path, self._context = path, context_for(device, library)
        with blaming(path):
            shards = {file: set[str]() for file in files} or folders.shards(path)
            stored, self.metadata, is_gguf = _headers(shards)
            self.stored_names = list(stored)
            """Every name in the files, where a quantized layer has one for each of its parts."""
            self.entries = _entries(path, stored, self.metadata, is_gguf)

    def __repr__(self) -> str:
        return f"<Checkpoint of {len(self)} tensors in {self.path}>"

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __getitem__(self, name: str) -> Any:
        entry, context = self.entries[name], self._context
        with blaming(entry.file.path, name):
            if isinstance(entry, Unreadable):
                raise ValueError(entry.cause)
            if isinstance(entry, Layer):
                return in_library(entry.read(), context.library, context.device)
            array = entry.read()
        return array if context.library is NUMPY else to_torch(array, context.device)


def load(path: PathLike, device: Any = "cpu") -> Checkpoint:
    """Opens a safetensors or GGUF file, or a folder of them, from any producer that we know.

    A quantized layer is one entry, `<layer>.weight`. Arrays are NumPy's; on a GPU, PyTorch's.
    """
    device = device_name(device)
    wants_torch = device != "cpu" and importlib.util.find_spec("torch") is not None
    has_torch = wants_torch and library_named("torch").reaches(device)
    library = library_named("torch") if has_torch else NUMPY
    return Checkpoint(Path(path).expanduser(), device, library)


def _entries(
    path: Path, stored: dict[str, Entry], metadata: dict[str, str], is_gguf: bool
) -> dict[str, Entry]:
    tensors = {name: x for name, x in stored.items() if isinstance(x, Stored)}
    unreadable = {name: x for name, x in stored.items() if name not in tensors}
    if is_gguf:
        layers, method = list(gguf.layers(tensors)), None
    elif "anygemm_format_version" in metadata and (path.is_file() or not configs.config_path(path)):
        # Whatever else is there was saved as a plain array.
        return _merged(unreadable, list(native.layers(tensors)), tensors)
    else:
        layers, method = _producers_layers(path, tensors, metadata)
    leftovers.drop_activation_scales(layers, tensors)
    leftovers.check(layers, tensors, method)
    return _merged(unreadable, layers, tensors)


def _headers(shards: dict[Path, set[str]]) -> tuple[dict[str, Entry], dict[str, str], bool]:
    entries: dict[str, Entry] = {}
    metadata, is_gguf, splits = dict[str, str](), False, Counter[int]()
    for shard, promised in shards.items():
        with blaming(shard):
            file, more = File(shard), dict[str, str]()
            if is_gguf := file.read(0, 4).tobytes() == gguf.MAGIC:
                found, files = gguf.read_header(file)
                splits[files] += 1
            else:
                found, more = safetensors.read_header(file)
            native.check_version(more.get("anygemm_format_version", native.VERSION))
            for entry in found:
                check_limit("a name's length", len(entry.name), MAX_NAME_LENGTH)
                if entry.name in entries:
                    other = entries[entry.name].file.path.name
                    raise ValueError(f"{entry.name} is in {other} too; name one file")
                entries[entry.name] = entry
            if missing := promised.difference(entry.name for entry in found):
                raise ValueError(f"it lacks {min(missing)}, which the index puts there")
            check_limit("the number of tensors", len(entries), MAX_TENSORS)
            metadata |= more
    for files, present in splits.items():
        if present < files:
            raise ValueError(f"it is split into {files} files, but some are missing or renamed")
    return entries, metadata, is_gguf


def _producers_layers(
    path: Path, tensors: Tensors, metadata: dict[str, str]
) -> tuple[list[Layer], str | None]:
    """Gives the quantized layers, and the `quant_method` that the config names."""
    config_path = configs.config_path(path)
    config = configs.quantization(config_path) if config_path else {}
    method = "anygemm" if native.CONFIG.items() <= config.items() else config.get("quant_method")
    if config and method not in (*_PRODUCERS, *_SELF_DESCRIBING):
        known = ", ".join((*_PRODUCERS, *_SELF_DESCRIBING))
        table = config.get("load_in_4bit") and config.get("bnb_4bit_quant_type")
        detail = f" ({str(table).upper()})" if table else ""
        with blaming(config_path or path):
            raise ValueError(f"quant_method {method!r}{detail} is none of {known}")
    layers = [
        *native.layers(tensors),
        *torchao.layers(tensors, metadata),
        *gpt_oss.original_layers(tensors),
    ]
    if method == "anygemm" and not layers and (path / folders.INDEX).exists():
        raise ValueError(
            "its config is anygemm's, but model.safetensors is plain; is that an older save?"
        )
    if config_path and method in _PRODUCERS:
        files = {x.file.path.name for x in tensors.values()}
        with blaming(config_path, f"with {files.pop() if len(files) == 1 else 'its shards'}"):
            layers += _PRODUCERS[method](tensors, config)
    return layers, method


def _merged(entries: dict[str, Entry], layers: list[Layer], tensors: Tensors) -> dict[str, Entry]:
    entries = {**entries, **tensors}
    for layer in layers:
        if entries.setdefault(layer.name, layer) is not layer:
            raise ValueError(f"{layer.name} is there twice")
    return dict(sorted(entries.items(), key=lambda item: _natural_order(item[0])))


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(8), name)
