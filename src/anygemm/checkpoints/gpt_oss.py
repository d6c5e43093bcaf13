"""Reads gpt-oss's MXFP4 experts, under Hugging Face's names or OpenAI's own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from anygemm.checkpoints.layer import Layer, Tensors, entry_name, layer, stems
from anygemm.formats import FORMATS


def layers(tensors: Tensors, config: Any) -> Iterator[Layer]:
    return _layers(tensors, "_")


def original_layers(tensors: Tensors) -> Iterator[Layer]:
    """Finds layers under OpenAI's names. No config mentions them, but the names are distinct."""
    return _layers(tensors, "_weight.")


def _layers(tensors: Tensors, separator: str) -> Iterator[Layer]:
    for stem in stems(tensors, f"{separator}blocks"):
        blocks, scales = (tensors.pop(f"{stem}{separator}{x}") for x in ("blocks", "scales"))
        if len(blocks.shape) < 3 or blocks.shape[-1] != 16:
            raise ValueError(f"{blocks.name} is {blocks.shape}, not rows of 16-byte blocks")
        rows = blocks._replace(shape=(*blocks.shape[:-2], blocks.shape[-2] * 16))
        yield layer(entry_name(stem), FORMATS["mxfp4"], rows, scales)
