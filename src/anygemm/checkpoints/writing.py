"""`save`: writes arrays and quantized tensors in our own layout."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from anygemm.arrays import view
from anygemm.checkpoints import native, safetensors
from anygemm.checkpoints.folders import PathLike
from anygemm.checkpoints.layer import Array
from anygemm.dispatch import to_numpy
from anygemm.tensor import QuantizedTensor


def save(path: PathLike, tensors: Mapping[str, Any]) -> None:
    """Writes arrays and `QuantizedTensor`s to one safetensors file, atomically."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must map names to tensors, but is a {type(tensors).__name__}")
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir() or (target.exists() and not target.is_file()):
        raise ValueError(f"{path} must be a file in a folder that exists")
    for name in tensors:
        if not isinstance(name, str):
            raise TypeError(f"tensors has the key {name!r}; names must be strings")
        stem, mark, _ = name.partition(native.MARK)
        if mark and (f"{stem}{mark}format" not in tensors or stem in tensors):
            raise ValueError(
                f"{name}: {native.MARK} marks the parts of a quantized tensor; rename it"
            )
    parts = (part for name in tensors for part in plain_arrays(name, tensors[name]))
    safetensors.write(target, parts, native.METADATA)


def plain_arrays(name: str, tensor: Any) -> Iterator[tuple[str, Array]]:
    parts = native.parts(name, tensor) if isinstance(tensor, QuantizedTensor) else {name: tensor}
    for part, array in parts.items():
        yield part, to_numpy(view(array, part))
