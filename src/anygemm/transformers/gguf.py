"""Finds the routes from a GGUF file's tensors to a model's parameters, by transformers' tables."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.integrations.gguf import GGUF_ARCHS, read_gguf_metadata
from transformers.modeling_gguf_pytorch_utils import (
    TENSOR_PROCESSORS,
    TensorProcessor,
    get_gguf_hf_weights_map,
)

from anygemm.arrays import NUMPY
from anygemm.checkpoints import Checkpoint, folders
from anygemm.checkpoints.stored import Unreadable, blaming
from anygemm.torch.projections import head_weights, projections
from anygemm.transformers import accounting, gguf_config
from anygemm.transformers.routes import Route, Step, find_routes


class GgufModel:
    """A GGUF file, or the files of a split one, that holds a model which we can load."""

    def __init__(self, path: Path) -> None:
        if not importlib.util.find_spec("gguf"):
            raise ModuleNotFoundError(
                "this needs gguf: pip install 'anygemm[transformers]'", name="gguf"
            )
        self.checkpoint = Checkpoint(path, "cpu", NUMPY)
        with blaming(path):
            self.first = min(folders.shards(path))
            """The file that has the metadata."""
            self._metadata, _ = read_gguf_metadata(str(self.first))
            self._architecture = self._metadata["general.architecture"]
            if self._architecture not in gguf_config.ARCHITECTURES:
                raise ValueError(
                    f"its architecture is {self._architecture}, and only these can be loaded as "
                    f"models: {', '.join(gguf_config.ARCHITECTURES)}"
                )
            for entry in self.checkpoint.entries.values():
                if isinstance(entry, Unreadable):
                    raise ValueError(f"{entry.name}: {entry.cause}")

    def complete(self, config: Any) -> None:
        with blaming(self.checkpoint.path):
            gguf_config.complete(config, self._metadata, self.checkpoint)

    def routes(self, model: Any) -> dict[str, Route]:
        """Gives the routes by their targets, and refuses a file with a tensor that has none."""
        names = [x for x in self.checkpoint if x not in gguf_config.ROPE_FACTORS]
        if model.get_output_embeddings() is None:
            names = [x for x in names if x != "output.weight"]
        if self._architecture in GGUF_ARCHS:
            transforms = GGUF_ARCHS[self._architecture](model.config)
            routes, unused = find_routes(model, names, transforms)
            unused = accounting.unexpected(model, self.checkpoint, unused, transforms)
        else:
            routes, unused = self._processed_routes(model, names)
        accounting.check_none_left(model, unused)
        return routes

    def _processed_routes(self, model: Any, names: list[str]) -> tuple[dict[str, Route], list[str]]:
        """Serves the architectures for which transformers has a processor, and no transforms."""
        kind = TENSOR_PROCESSORS.get(self._architecture, TensorProcessor)
        processor = kind(config=model.config.to_dict())
        targets = _targets(model, processor)
        routes, unused, parameters = dict[str, _Processed](), [], model.state_dict()
        for name in names:
            if target := targets.get(name) or targets.get(name.removesuffix(".weight")):
                shape = parameters[target].shape
                route = _Processed(target, shape=shape, processor=processor, targets=targets)
                routes.setdefault(target, route).sources[name] = [name]
            else:
                unused.append(name)
        for target in routes.keys() & {*projections(model), *head_weights(model)}:
            routes[target].probe(model, self.checkpoint)
        return dict(routes), unused


def _targets(model: Any, processor: Any) -> dict[str, str]:
    """Maps GGUF's names to the parameters'."""
    # Given the model itself, transformers would take seconds to build the table for every module.
    prefix = "" if model.base_model is not model else f"{model.base_model_prefix}."
    names = [prefix + name for name in model.state_dict()]
    flat = SimpleNamespace(config=model.config, state_dict=lambda: names, named_children=tuple)
    return {k: x.removeprefix(prefix) for k, x in get_gguf_hf_weights_map(flat, processor).items()}


@dataclass
class _Processed(Route):
    """A route through one of transformers' tensor processors, which take arrays of values."""

    shape: tuple[int, ...] = ()
    """The parameter's shape."""
    processor: Any = None
    targets: dict[str, str] = field(default_factory=dict)
    _steps: tuple[Step, ...] = (("Process", None),)

    @property
    def steps(self) -> list[Step]:
        return list(self._steps)

    def convert(self, model: Any, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for name in self.names:
            given = read(name)
            values = given.to("cpu", torch.promote_types(given.dtype, torch.float32)).numpy()
            result = self.processor.process(
                weights=values,
                name=name,
                tensor_key_mapping=self.targets,
                parsed_parameters={"tensors": found},
            )
            if result.name is not None:  # Otherwise the processor has stored it.
                found[self.target] = torch.from_numpy(np.ascontiguousarray(result.weights))
        (value,), shape = found.values(), self.shape
        # Some writers drop an axis of length 1 and others keep it, but a processor always adds it.
        is_whole = [x for x in value.shape if x != 1] == [x for x in shape if x != 1]
        return {self.target: (value.reshape(shape) if is_whole else value).to(given.device)}

    def probe(self, model: Any, checkpoint: Checkpoint) -> None:
        """Learns what the processor does to these matrices, by giving it two numbered columns."""
        numbered, count = {}, 0
        for (name,) in self.pieces:
            entry = checkpoint.entries[name]
            assert not isinstance(entry, Unreadable)
            size = 2 * math.prod(entry.shape[:-1])
            numbers = torch.arange(count, count + size, dtype=torch.float64, device="cpu")
            numbered[name], count = numbers.view(*entry.shape[:-1], 2), count + size
        if any(x.ndim < 2 for x in numbered.values()):
            return
        given = torch.cat(list(numbered.values()), -2)
        found = self.convert(model, numbered.__getitem__)[self.target]
        if torch.equal(found, given):
            self._steps = ()
        elif torch.equal(found, given.mT):
            self._steps = (("Transpose", 2),)
        elif found.ndim == 2 and torch.equal(found[found[:, 0].argsort()], given):
            self._steps = (("PermuteRows", None),)
