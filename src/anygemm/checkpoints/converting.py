"""Quantizes a model on disk into a new folder, a tensor at a time."""

from __future__ import annotations

import json
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from anygemm.checkpoints import compressed_tensors, folders, native, safetensors
from anygemm.checkpoints.layer import Array, Layer
from anygemm.checkpoints.reading import Entry, load
from anygemm.checkpoints.stored import Stored
from anygemm.checkpoints.writing import plain_arrays
from anygemm.formats import Format, blocks, dtypes
from anygemm.tensor import quantize

SHARD_BYTES = 8 << 30
"""Of the original. Writing a shard takes its room on the disk twice, for a moment."""

KEPT_DENSE = re.compile(
    r"embed|emb\.|norm|lm_head|router|relative_attention_bias|rel_pos"
    r"|(^|\.)(wte|wpe|shared|gate|shared_expert_gate|score|classifier|output|head|decoder)\.weight$"
)
"""Look-up tables, output layers and routers."""

_FUSED_EXPERTS = re.compile(r"experts\.(gate_up|up|down)_proj$")
_INPUTS_FIRST = re.compile(r"gpt_oss|llama4.*|qwen3_vl_moe.*|gpt2|openai-gpt|imagegpt")
"""Types of model whose experts, or whose linear layers if they have none, are [K, N]."""
_NOT_COPIED = re.compile(
    r"^\.|\.(safetensors|bin|pt|pth|ckpt|gguf|onnx|h5|msgpack|ot|tflite|index\.json)$"
)
_CHAT_TEMPLATES = "additional_chat_templates"
"""The tokenizer's one folder. Others hold the weights again, for other programs."""


class Conversion:
    """Making one checks everything that can be known before any work is done."""

    def __init__(
        self, source: Path, target: Path, format: Format, rule: str | None, skip: Sequence[str]
    ) -> None:
        self.target, self.format, self._rule = target.expanduser(), format, rule
        blocks.check_rule(format, rule)
        self._check_free()
        self.checkpoint = load(source)
        self._folder = source if source.is_dir() else None
        config = (self._folder or source.parent) / "config.json"
        self._config = folders.read_json(config) if config.exists() else {}
        self._stored = _dense_entries(self.checkpoint.entries, source)
        left = skipped([_module(x) for x in self._stored], skip)
        chosen = [x for x in self._stored if is_weight(x) and _module(x) not in left]
        has_experts = any(_FUSED_EXPERTS.search(x.name) for x in self._stored)
        inputs_first = _INPUTS_FIRST.fullmatch(str(self._config.get("model_type")))
        self._turned = {x.name for x in chosen if inputs_first and len(x.shape) == 2 + has_experts}
        is_plain = not self._turned and all(len(x.shape) == 2 for x in chosen)
        self.is_compressed_tensors = is_plain and format in compressed_tensors.WRITABLE
        self.ragged = {
            x.name
            for x in chosen
            if self.is_compressed_tensors and not compressed_tensors.can_hold(format, x.shape[-1])
        }
        """Layers that stay as they are, since that layout has no short blocks."""
        self.chosen = {x.name for x in chosen} - self.ragged
        if not self.chosen:
            raise ValueError(f"{source} has no linear layer that {format} can hold")

    @property
    def total_bytes(self) -> int:
        return sum(x.nbytes for x in self._stored)

    def run(self, advance: Callable[[int], None]) -> None:
        """`advance` is told of the bytes read. The folder appears whole, or not at all."""
        target = self.target.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
        try:
            partial.mkdir()
            self._copy_the_rest(partial)
            self._write_weights(partial, advance)
            self._check_free()
            partial.rename(target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _check_free(self) -> None:
        if self.target.exists() and not (self.target.is_dir() and not any(self.target.iterdir())):
            raise FileExistsError(f"{self.target} exists already; choose another place")

    def _copy_the_rest(self, folder: Path) -> None:
        for file in self._folder.iterdir() if self._folder else ():
            if file.is_file() and not _NOT_COPIED.search(file.name):
                shutil.copyfile(file, folder / file.name)
            elif file.name == _CHAT_TEMPLATES:
                shutil.copytree(file, folder / file.name)
        scheme = native.CONFIG | {"format": self.format.name}
        if self.is_compressed_tensors:
            matrices = [x for x in self._stored if len(x.shape) > 1 and x.name.endswith(".weight")]
            quantized, others = (
                [_module(x) for x in matrices if (x.name in self.chosen) == wanted]
                for wanted in (True, False)
            )
            scheme = compressed_tensors.config_for(self.format, quantized, others)
        config = self._config | {"quantization_config": scheme}
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    def _write_weights(self, folder: Path, advance: Callable[[int], None]) -> None:
        shards: dict[int, list[Stored]] = {}
        start = 0
        for stored in self._stored:
            shards.setdefault(start // SHARD_BYTES, []).append(stored)
            start += stored.nbytes
        homes, sizes = dict[str, str](), list[int]()

        def arrays(shard: list[Stored], file: str) -> Iterator[tuple[str, Array]]:
            for stored in shard:
                for name, array in self._converted(stored.name):
                    homes[name] = file
                    sizes.append(array.nbytes)
                    yield name, array
                advance(stored.nbytes)

        metadata = {"format": "pt"} if self.is_compressed_tensors else native.METADATA
        for i, shard in enumerate(shards.values(), 1):
            file = (
                f"model-{i:05}-of-{len(shards):05}.safetensors"
                if len(shards) > 1
                else folders.WEIGHTS
            )
            safetensors.write(folder / file, arrays(shard, file), metadata)
        if len(shards) > 1:
            index = {"metadata": {"total_size": sum(sizes)}, "weight_map": homes}
            (folder / folders.INDEX).write_text(json.dumps(index, indent=2) + "\n")

    def _converted(self, name: str) -> Iterator[tuple[str, Array]]:
        values = self.checkpoint[name]
        if name not in self.chosen:
            return iter([(name, values)])
        is_experts, is_turned = values.ndim == 3, name in self._turned
        tensor = quantize(values, self.format, axis=-2 if is_turned else -1, rule=self._rule)
        scales = tensor.scales()
        if (
            np.isnan(scales)
            if scales.dtype.kind == "f"
            else scales == blocks.scale_code_limits(self.format.scale)[2]
        ).any():
            raise ValueError(f"{name} holds a NaN or an infinity; mend it, or --skip it")
        if self.is_compressed_tensors:
            return compressed_tensors.parts(name, tensor)
        return plain_arrays(
            f"{name}.weight" if is_experts else name, tensor.mT if is_turned else tensor
        )


def _dense_entries(entries: dict[str, Entry], source: Path) -> list[Stored]:
    for name, entry in entries.items():
        if not isinstance(entry, Stored):
            what = f"in {entry.format}" if isinstance(entry, Layer) else "quantized"
            raise ValueError(f"{source}: {name} is {what} already; start from the original model")
    return [entry for entry in entries.values() if isinstance(entry, Stored)]


def skipped(layers: Sequence[str], patterns: Sequence[str]) -> set[str]:
    """A pattern may match any run of whole parts of a layer's name, such as `mlp` or `0.*_proj`."""
    found: set[str] = set()
    for pattern in patterns:
        matches = {x for x in layers if fnmatchcase(f".{x}.weight.", f"*.{pattern}.*")}
        if not matches:
            raise ValueError(f"skip has {pattern!r}, which matches no layer's name")
        found |= matches
    return found


def is_weight(stored: Stored) -> bool:
    is_linear = len(stored.shape) == 2 and stored.name.endswith(".weight")
    is_experts = len(stored.shape) == 3 and _FUSED_EXPERTS.search(stored.name) is not None
    is_float = stored.dtype in (dtypes.float64, dtypes.float32, *dtypes.HALVES)
    return (
        (is_linear or is_experts)
        and is_float
        and 0 not in stored.shape
        and not KEPT_DENSE.search(stored.name)
    )


def _module(stored: Stored) -> str:
    return stored.name.removesuffix(".weight")
