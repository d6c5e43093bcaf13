"""Which files make up a checkpoint."""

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
"""Each stays open, and a process may usually hold 1024 files."""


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
    """The files, each with the tensors that an index says it has."""
    if not path.is_dir():
        return _indexed(path) if path.name.endswith(".index.json") else {path: set()}
    for pattern in (INDEX, WEIGHTS, "*.safetensors.index.json", "*.safetensors", "*.gguf"):
        # Hidden files are an archiver's or an editor's.
        if found := sorted(x for x in path.glob(pattern) if not x.name.startswith(".")):
            if pattern.endswith(".json"):
                return {file: names for index in found for file, names in _indexed(index).items()}
            check_limit("the number of shards", len(found), MAX_SHARDS)
            _check_numbering(found)
            return {file: set() for file in found}
    raise ValueError("it has no .safetensors or .gguf file, and nothing is ever unpickled")


def model_path(name: PathLike) -> Path:
    """A path, or else the name of a model on the Hugging Face Hub, which is then downloaded."""
    path = Path(name).expanduser()
    is_name = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)
    if path.exists() or not is_name or path.parent.exists():
        return path
    from huggingface_hub import snapshot_download

    at_top = ["*.safetensors", "*.json", "*.txt", "*.model", "*.tiktoken", "LICENSE*"]
    wanted, nested = [*at_top, "*.jinja"], [f"*/{pattern}" for pattern in at_top]
    return Path(snapshot_download(str(name), allow_patterns=wanted, ignore_patterns=nested))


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


def _check_numbering(files: list[Path]) -> None:
    for file in files:
        if (match := re.search(r"-\d+-of-(\d+)$", file.stem)) and int(match[1]) > len(files):
            raise ValueError(f"{file.name} is one of {int(match[1])} shards, but some are missing")
