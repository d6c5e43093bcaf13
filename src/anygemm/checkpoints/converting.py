"""Quantizes a model on disk into a new folder, a tensor at a time."""

from __future__ import annotations

import json
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from anygemm.checkpoints import compressed_tensors, folders, native, safetensors, selection
from anygemm.checkpoints.layer import Array, Layer, entry_name
from anygemm.checkpoints.reading import Checkpoint, Entry, load
from anygemm.checkpoints.selection import Selection
from anygemm.checkpoints.stored import Stored
from anygemm.checkpoints.writing import plain_arrays
from anygemm.formats import Format, blocks
from anygemm.formats.types import FLOAT_SCALES
from anygemm.tensor import QuantizedTensor, quantize

SHARD_BYTES = 8 << 30
"""The bytes of the original that go into one shard. A shard is briefly on disk twice."""
LAYOUTS = ("compressed-tensors", "anygemm")

_WEIGHTS_AGAIN = re.compile(
    r"^(model|consolidated).*\.safetensors$"
    r"|(?<!^adapter_model)\.(bin|pt|pth|ckpt|gguf|onnx|h5|msgpack|ot|tflite|index\.json)$"
)
_EXPERTS_THAT_TRANSFORMERS_READS = ("mxfp4", "mxfp6", "fp8", "fp8_row", "int4", "int8_row")

Selector = Callable[[Checkpoint, dict[str, Any], Sequence[str]], Selection]
"""Chooses the layers, given the model's config and the patterns to skip."""


def _by_names(checkpoint: Checkpoint, config: dict[str, Any], skip: Sequence[str]) -> Selection:
    return selection.by_names(dense_entries(checkpoint), config, skip)


class Conversion:
    """One job of quantizing a model. The constructor checks all it can before `run` starts."""

    def __init__(
        self,
        source: Path,
        target: Path,
        format: Format,
        rule: str | None,
        skip: Sequence[str],
        layout: str | None = None,
        select: Selector = _by_names,
        head: Format | None = None,
    ) -> None:
        self.target, self.format, self._rule = target.expanduser(), format, rule
        blocks.check_rule(format, rule)
        if layout not in (None, *LAYOUTS):
            raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, not {layout!r}")
        self._check_free()
        self.checkpoint = load(source)
        self._folder = source if source.is_dir() else None
        config = (self._folder or source.parent) / "config.json"
        self._config = folders.read_json(config) if config.exists() else {}
        self._stored = dense_entries(self.checkpoint)
        self._selection = select(self.checkpoint, self._config, skip)
        self.head, self.heads = head, self._selection.heads if head else set()
        if head and not self.heads:
            raise ValueError(f"{source} has no embedding or output layer for --head to quantize")
        wanted = [x for x in self._stored if x.name in self._selection.modules]
        ragged = {x.name for x in wanted if not compressed_tensors.can_hold(format, x.shape[-1])}
        if layout == "compressed-tensors" and (cause := self._cannot_be_held(wanted)):
            raise ValueError(f"the compressed-tensors layout {cause}")
        self.reason = "" if layout else self._against_compressed_tensors(wanted, ragged)
        """Why our own layout was chosen over compressed-tensors, or "" if it was not our choice."""
        self.is_compressed_tensors = layout != "anygemm" and not self.reason
        self.ragged = ragged if self.is_compressed_tensors else set()
        """The layers that stay dense because compressed-tensors allows no short block."""
        self.chosen = set(self._selection.modules) - self.ragged
        if not self.chosen:
            raise ValueError(f"{source} has no linear layer that {format} can hold")
        plain = self.chosen - self._selection.transposed if format.tensor_scale else ()
        matrices = [x for x in wanted if x.name in plain and len(x.shape) == 2]
        self._fused = selection.fused_groups(matrices)
        self._ready: dict[str, QuantizedTensor] = {}
        self.not_copied: list[str] = []

    @property
    def total_bytes(self) -> int:
        return sum(x.nbytes for x in self._stored)

    def run(self, advance: Callable[[int], None]) -> None:
        """Writes the folder atomically, and calls `advance` with the size of each tensor read."""
        target = self.target.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
        try:
            partial.mkdir()
            if target.exists():
                _copy_permissions(target, partial)
            self._copy_the_rest(partial)
            self._write_config(partial)
            self._write_weights(partial, advance)
            self._check_free()
            with suppress(FileNotFoundError):  # Windows cannot rename over a folder.
                target.rmdir()
            partial.rename(target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _check_free(self) -> None:
        if self.target.exists() and not (self.target.is_dir() and not any(self.target.iterdir())):
            raise FileExistsError(f"{self.target} exists already; choose another place")

    def _cannot_be_held(self, wanted: list[Stored]) -> str:
        if self.format not in compressed_tensors.WRITABLE:
            return f"has no {self.format}"
        if self.head:
            return "is not written with a quantized head"
        if self._selection.transposed or any(len(x.shape) != 2 for x in wanted):
            return "holds only [N, K] matrices"
        return ""

    def _against_compressed_tensors(self, wanted: list[Stored], ragged: set[str]) -> str:
        if cause := self._cannot_be_held(wanted):
            return f"compressed-tensors {cause}"
        experts, chosen = self._selection.experts, self._selection.modules.keys()
        if experts & chosen and self.format.name not in _EXPERTS_THAT_TRANSFORMERS_READS:
            return f"transformers would misread experts in {self.format}"
        if experts & chosen and (experts - chosen or experts & ragged):
            return "transformers would misread experts of which only some are quantized"
        return self._selection.misread

    def _copy_the_rest(self, folder: Path) -> None:
        shards = {x.file.path.name for x in self._stored}
        for path in sorted(self._folder.iterdir()) if self._folder else ():
            if path.name.startswith(".") or path.name in (*shards, folders.INDEX):
                continue
            is_copy = any(fnmatchcase(path.name, x) for x in folders.COPIES_OF_WEIGHTS)
            if path.is_file() and not _WEIGHTS_AGAIN.search(path.name):
                shutil.copyfile(path, folder / path.name)
            elif path.is_dir() and not is_copy and not path.is_symlink():
                _copy_folder(path, folder / path.name, self.target.resolve())
            else:
                self.not_copied.append(path.name)

    def _write_config(self, folder: Path) -> None:
        scheme: dict[str, Any] = native.CONFIG | {"format": self.format.name}
        scheme |= {"head": self.head.name} if self.head else {}
        if self.is_compressed_tensors:
            modules = self._selection.modules
            quantized = [modules[name] for name in self.chosen]
            others = [*self._selection.left, *(modules[name] for name in sorted(self.ragged))]
            scheme = compressed_tensors.config_for(self.format, quantized, others)
        config = _with_scheme(self._config, scheme)
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    def _write_weights(self, folder: Path, advance: Callable[[int], None]) -> None:
        shards: dict[int, list[Stored]] = {}
        start = 0
        for stored in self._stored:
            shards.setdefault(start // SHARD_BYTES, []).append(stored)
            start += stored.nbytes
        file_of, sizes = dict[str, str](), list[int]()

        def arrays(shard: list[Stored], file: str) -> Iterator[tuple[str, Array]]:
            for stored in shard:
                for name, array in self._converted(stored.name):
                    file_of[name] = file
                    sizes.append(array.nbytes)
                    yield name, array
                advance(stored.nbytes)

        metadata = {"format": "pt"} if self.is_compressed_tensors else dict(native.METADATA)
        if self._selection.unused:
            metadata[native.UNUSED] = json.dumps(self._selection.unused)
        for i, shard in enumerate(shards.values(), 1):
            numbered = f"model-{i:05}-of-{len(shards):05}.safetensors"
            file = numbered if len(shards) > 1 else folders.WEIGHTS
            safetensors.write(folder / file, arrays(shard, file), metadata)
        if len(shards) > 1:
            index = {"metadata": {"total_size": sum(sizes)}, "weight_map": file_of}
            (folder / folders.INDEX).write_text(json.dumps(index, indent=2) + "\n")

    def _converted(self, name: str) -> Iterator[tuple[str, Array]]:
        if self.head and name in self.heads:
            _check_finite([name], tensor := quantize(self.checkpoint[name], self.head))
            return plain_arrays(name, tensor)
        if name not in self.chosen:
            return iter([(name, self.checkpoint[name])])
        if name not in self._ready:
            self._ready |= self._quantized(self._fused.get(name, [name]))
        tensor = self._ready.pop(name)
        if self.is_compressed_tensors:
            return compressed_tensors.parts(name, tensor)
        return plain_arrays(entry_name(name), tensor)

    def _quantized(self, names: list[str]) -> dict[str, QuantizedTensor]:
        """Quantizes fused layers as one matrix, since vLLM keeps one tensor scale for them all."""
        parts = [self.checkpoint[name] for name in names]
        values = parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=np.float32)
        if names[0] in self._selection.transposed:
            values = values.mT
        if self.is_compressed_tensors and self.format.is_integer:
            whole = self._integers(names[0], values)
        else:
            whole = quantize(values, self.format, rule=self._rule)
        _check_finite(names, whole)
        if len(parts) == 1:
            return {names[0]: whole}
        ends = np.cumsum([len(part) for part in parts]).tolist()
        return {x: whole[end - len(p) : end] for x, p, end in zip(names, parts, ends, strict=True)}

    def _integers(self, name: str, values: Array) -> QuantizedTensor:
        """Quantizes with scales that lose nothing when transformers casts them to the model's type.

        It gives experts the type of their scales instead, so theirs are stored in the model's.
        """
        format = self.format
        dtype = str(self._config.get("dtype") or self._config.get("torch_dtype") or values.dtype)
        if dtype not in FLOAT_SCALES or dtype == format.scale.name:
            return quantize(values, format, rule=self._rule)
        models = Format(format.element, dtype, format.block, **format.options)
        narrower = min(format, models, key=lambda x: x.scale_dtype.itemsize)
        found = quantize(values, narrower, rule=self._rule)
        # A bfloat16 changes only if it is far below float16's least normal number.
        planes = found.planes() | {"scales": found.scales().astype(dtype)}
        stored = models if name in self._selection.experts else format
        return QuantizedTensor.from_codes(found.codes(), format=stored, **planes)


def _check_finite(names: list[str], tensor: QuantizedTensor) -> None:
    scales, nan_code = tensor.scales(), blocks.scale_code_limits(tensor.format.scale)[2]
    if (scales == nan_code if scales.dtype == np.uint8 else np.isnan(scales)).any():
        raise ValueError(f"{' or '.join(names)} holds a NaN or an infinity; mend it, or --skip it")


def dense_entries(checkpoint: Checkpoint) -> list[Stored]:
    entries: dict[str, Entry] = checkpoint.entries
    for name, entry in entries.items():
        if not isinstance(entry, Stored):
            what = f"in {entry.format}" if isinstance(entry, Layer) else "quantized"
            raise ValueError(
                f"{checkpoint.path}: {name} is {what} already; start from the original model"
            )
    return [entry for entry in entries.values() if isinstance(entry, Stored)]


def _with_scheme(config: dict[str, Any], scheme: dict[str, Any]) -> dict[str, Any]:
    """Adds the scheme to a config and to each tower's, since a user may load a tower alone."""
    towers = {k: x for k, x in config.items() if isinstance(x, dict) and "model_type" in x}
    inner = {name: _with_scheme(tower, scheme) for name, tower in towers.items()}
    return config | inner | {"quantization_config": scheme}


def _copy_permissions(source: Path, folder: Path) -> None:
    if (group := source.stat().st_gid) != folder.stat().st_gid:
        shutil.chown(folder, group=group)
    shutil.copystat(source, folder)


def _copy_folder(source: Path, copy: Path, output: Path) -> None:
    """Copies a folder. It follows links to files, as in the Hub's cache, but not to folders."""
    if source.resolve() == output:
        return
    copy.mkdir()
    for path in source.iterdir():
        if path.is_file() and not path.name.startswith("."):
            shutil.copyfile(path, copy / path.name)
        elif path.is_dir() and not path.name.startswith(".") and not path.is_symlink():
            _copy_folder(path, copy / path.name, output)
