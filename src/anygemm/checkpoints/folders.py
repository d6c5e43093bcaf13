"""Finds the files that make up a checkpoint."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from anygemm.checkpoints.stored import MAX_HEADER_BYTES, blaming, check_limit, regular_size

PathLike = str | os.PathLike[str]

INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"
MAX_SHARDS = 900
"""Every shard stays open, and a process may usually hold only 1024 open files."""
COPIES_OF_WEIGHTS = ("original", "onnx", "openvino", "coreml", "metal", "checkpoint-*")
"""Sub-folders that hold a model's weights again, for other programs or from its training."""


def read_json(path: Path) -> dict[str, Any]:
    with blaming(path):
        check_limit("its size", regular_size(path), MAX_HEADER_BYTES)
        try:
            found = json.loads(path.read_bytes())
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not valid JSON: {error}") from None
        if not isinstance(found, dict):
            raise ValueError("it does not hold a JSON object")
        return found


def shards(path: Path) -> dict[Path, set[str]]:
    """Gives a checkpoint's files, each with the names that an index, if any, says it holds."""
    if not path.is_dir():
        if path.name.endswith(".index.json"):
            return _indexed(path)
        return {file: set() for file in (_series(path) if path.suffix == ".gguf" else [path])}
    # As in transformers, a single file goes before an index, which may be left from an older save.
    for pattern in (WEIGHTS, INDEX, "*.safetensors.index.json", "*.safetensors", "*.gguf"):
        # Hidden files are skipped, since archivers and editors leave them behind.
        if found := sorted(x for x in path.glob(pattern) if not x.name.startswith(".")):
            if pattern.endswith(".json"):
                return {file: names for index in found for file, names in _indexed(index).items()}
            check_limit("the number of shards", len(found), MAX_SHARDS)
            for file in found:
                _series(file)
            return {file: set() for file in found}
    raise ValueError("it has no .safetensors or .gguf file, and nothing is ever unpickled")


def is_hub_name(name: PathLike) -> bool:
    path = Path(name).expanduser()
    looks_so = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) is not None
    return looks_so and not path.exists() and not path.parent.exists()


def model_path(name: PathLike) -> Path:
    """Gives a model's local path, and downloads it first if it is a name on the Hub."""
    if not is_hub_name(name):
        return Path(name).expanduser()
    from huggingface_hub import snapshot_download

    wanted = ["*.safetensors", "*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "LICENSE*"]
    copies = [f"{folder}/*" for folder in COPIES_OF_WEIGHTS]
    return Path(snapshot_download(str(name), allow_patterns=wanted, ignore_patterns=copies))


def _indexed(index: Path) -> dict[Path, set[str]]:
    found: dict[str, set[str]] = {}
    with blaming(index):
        for tensor, shard in read_json(index)["weight_map"].items():
            found.setdefault(shard, set()).add(tensor)
        check_limit("the number of shards", len(found), MAX_SHARDS)
        for shard in found:
            if not re.fullmatch(r"(\./)?[^/\\\0]+", shard) or shard.endswith(".."):
                raise ValueError(f"the shard {shard!r} is outside this folder")
            if not (index.parent / shard).exists():
                raise ValueError(f"the shard {shard!r} is missing")
    return {index.parent / shard: names for shard, names in sorted(found.items())}


def _series(file: Path) -> list[Path]:
    """Gives all the shards that a name such as `model-00001-of-00003` implies."""
    match = re.fullmatch(r"(.*-)(\d+)(-of-(\d+))", file.stem)
    if not match:
        return [file]
    start, number, end, count = match.groups()
    check_limit("the number of shards", int(count), MAX_SHARDS)
    # Some producers count from 0, and some of those give the last number, not the count.
    named = (file.with_stem(f"{start}{i:0{len(number)}}{end}") for i in range(int(count) + 1))
    found = [shard for shard in named if shard.exists()]
    if len(found) < int(count):
        raise ValueError(f"{file.name} is one of {int(count)} shards, but some are missing")
    return found
