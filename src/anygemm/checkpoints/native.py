"""Our own layout: a quantized tensor as a few plain arrays, which describe themselves."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from anygemm.arrays import Shape, view
from anygemm.checkpoints.layer import Array, Layer, Tensors, stems
from anygemm.checkpoints.stored import check_limit
from anygemm.dispatch import to_numpy
from anygemm.formats import ELEMENTS, Format
from anygemm.tensor import QuantizedTensor

VERSION = 1
METADATA = {"format": "pt", "anygemm_format_version": str(VERSION)}
"""transformers looks for the first."""
CONFIG = {"layout": "anygemm"}
"""A model's `quantization_config`. transformers refuses one that has no `quant_method`; given a
method that it does not know, it would go on with random weights."""
UNUSED = "anygemm_unused"
"""This metadata lists the tensors that the model had no use for before it was quantized."""
MODULE_NAMES = "anygemm_module_names"
"""This metadata says that tensors are named as the model's modules are, not as its files were."""
MARK = ".anygemm."
"""Between a tensor's name and its part's."""
MAX_DESCRIPTION_BYTES = 4096


def parts(name: str, tensor: QuantizedTensor) -> dict[str, Any]:
    """Gives an array for each plane, in the tensor's library, and a description in NumPy."""
    format = tensor.format
    if ELEMENTS.get(format.element.name) != format.element:
        raise ValueError(f"{name} has an element type of your own, which a file cannot name")
    description = {
        "version": VERSION,
        "element": format.element.name,
        "scale": format.scale.name,
        "block": format.block,
        "tensor_scale": format.tensor_scale,
        **({"options": format.options} if format.options else {}),
        "shape": tensor.shape,
        "axis": tensor.axis,
    }
    found = {
        "format": np.frombuffer(json.dumps(description).encode(), np.uint8).copy(),
        "packed": tensor.packed(),
        **tensor.planes(),
    }
    return {name + MARK + part: array for part, array in found.items()}


def assemble(name: str, arrays: Mapping[str, Any]) -> QuantizedTensor:
    """The inverse of `parts`."""
    return _assemble(lambda part: arrays[name + MARK + part])


def check_version(version: Any) -> None:
    if str(version) != str(VERSION):
        raise ValueError(f"it has format version {version}, and we read {VERSION}; upgrade anygemm")


def layers(tensors: Tensors) -> Iterator[Layer]:
    for name in stems(tensors, f"{MARK}format"):
        description = tensors[f"{name}{MARK}format"]
        check_limit(f"the size of {description.name}", description.nbytes, MAX_DESCRIPTION_BYTES)
        format, shape, _ = _described(description.read())
        names = ["format", "packed", *(plane.name for plane in format.planes[1:])]
        held = {part: tensors.pop(name + MARK + part) for part in names}
        read = partial(_assemble, lambda part, held=held: held[part].read())  # type: ignore[misc]
        yield Layer(name, format, shape, description.file, read)
    if stray := [name for name in tensors if MARK in name]:
        raise ValueError(f"{stray[0]} is part of a quantized tensor whose description is missing")


def _assemble(part: Callable[[str], Any]) -> QuantizedTensor:
    format, shape, axis = _described(to_numpy(view(part("format"), "format")))
    others = {plane.name: part(plane.name) for plane in format.planes[1:]}
    return QuantizedTensor.from_packed(
        part("packed"), format=format, shape=shape, axis=axis, **others
    )


def _described(text: Array) -> tuple[Format, Shape, int]:
    fields = json.loads(text.tobytes())
    check_version(fields["version"])
    arguments = (fields[name] for name in ("element", "scale", "block", "tensor_scale"))
    format = Format(*arguments, **fields.get("options", {}))
    return format, tuple(map(int, fields["shape"])), fields["axis"]
