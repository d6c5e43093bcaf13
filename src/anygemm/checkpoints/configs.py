"""Finds the config that describes a checkpoint's quantization, and checks what it holds."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

from anygemm.checkpoints.folders import read_json
from anygemm.checkpoints.stored import blaming

MAX_PATTERN_CHOICES = 8

_FILES = ("config.json", "hf_quant_config.json", "quantize_config.json", "quant_config.json")
_METHOD_BY_KEY = {"quant_algo": "modelopt", "w_bit": "awq", "desc_act": "gptq"}
"""Older configs have no `quant_method`, but each has a key of its own."""
_Choice = TypeVar("_Choice")


def config_path(path: Path) -> Path | None:
    """Finds the first config file beside the weights that describes their quantization."""
    folder = path if path.is_dir() else path.parent
    found = (folder / name for name in _FILES)
    return next((file for file in found if file.exists() and quantization(file)), None)


def quantization(file: Path) -> dict[str, Any]:
    """Gives what a config file says of quantization, with a `quant_method` if it implies one."""
    config = read_json(file)
    with blaming(file):
        if file.name == "hf_quant_config.json":
            return {**config["quantization"], "quant_method": "modelopt"}
        if file.name == "quantize_config.json":
            return {"quant_method": "gptq", **config} if "bits" in config else {}
        if file.name == "quant_config.json":
            return {"quant_method": "awq", **config} if "w_bit" in config else {}
        sections = config, config.get("text_config") or {}
        found = (
            x.get(key) for x in sections for key in ("quantization_config", "compression_config")
        )
        chosen = dict(next(filter(None, found), {}))
        if chosen and "expert_dtype" in config:  # DeepSeek-V4 keeps it at the top level.
            chosen.setdefault("expert_dtype", config["expert_dtype"])
        if isinstance(mlx := config.get("quantization"), dict) and "group_size" in mlx:
            chosen.setdefault("quant_method", "mlx")
        for key, method in _METHOD_BY_KEY.items():
            if key in chosen:
                chosen.setdefault("quant_method", method)
        return chosen


def check_among(key: str, value: _Choice, choices: Collection[_Choice]) -> _Choice:
    if value not in choices:
        raise ValueError(f"{key} {value!r} is none of {', '.join(map(str, choices))}")
    return next(x for x in choices if x == value)  # An editor may have written 4 as 4.0.


def refuse_any(config: Any, *keys: str) -> None:
    for key in keys:
        if config.get(key):
            raise ValueError(f"{key} is not supported")


def checked_pattern(pattern: str) -> re.Pattern[str]:
    """Compiles a config's regular expression, unless it could backtrack for very long."""
    repeats, choices = len(re.findall(r"\.[*+{]", pattern)), len(re.findall(r"[*+?{(]", pattern))
    if re.search(r"\)[*+{]", pattern) or repeats > 4 or choices > MAX_PATTERN_CHOICES:
        raise ValueError(f"the pattern {pattern!r} could take too long to match; simplify it")
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"the pattern {pattern!r} is no regular expression: {error}") from None
