"""Finds the checkpoint entries that make up each parameter, by transformers' own renamings."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

from anygemm.torch.experts import PROJECTIONS, holds_experts
from anygemm.torch.projections import is_transposed

_EXPERT_LAYER = re.compile(r"(.*?)(\.\d+)?\.(gate_up|gate|up|down)_proj\.(weight|bias)")

Step = tuple[str, int | None]
"""An operation's name, and the axis that it works along."""


@dataclass
class Route:
    """The way to load one parameter, or several that are cut from one entry."""

    target: str
    converter: WeightConverter | None = None
    sources: dict[str, list[str]] = field(default_factory=dict)
    """The entries that match each of the converter's patterns: one, or one for each expert."""
    is_by_layer: bool = False
    """Whether the entries are experts named as linear layers, for which there is no converter."""

    @property
    def names(self) -> list[str]:
        return [name for names in self.sources.values() for name in names]

    @property
    def pieces(self) -> list[list[str]]:
        """The entries of each run of the parameter's rows, in order: gate, then up."""
        order = self.converter.source_patterns if self.converter else sorted(self.sources)
        return [self.sources[pattern] for pattern in order if pattern in self.sources]

    @property
    def steps(self) -> list[Step]:
        """The converter's operations."""
        operations = self.converter.operations if self.converter else []
        return [(type(x).__name__, getattr(x, "dim", getattr(x, "dim1", None))) for x in operations]

    @property
    def keeps_matrices(self) -> bool:
        """Whether matrices reach the parameter whole, at most stacked or transposed."""
        stack, join = ("MergeModulelist", 0), ("Concatenate", 1)
        others = [("Transpose", 2)], [("ConcatenateRows", 1)]
        return self.steps in ([], [stack], [stack, join], *others)

    @property
    def keeps_rows(self) -> bool:
        """Whether the rows of matrices are only cut apart, joined or reordered."""
        moves = ("Chunk", "Split", "Concatenate", "Interleave")
        orders = ("PermuteRows", "TiledToGroupedRows")
        return all(name in orders or (name in moves and axis == 0) for name, axis in self.steps)

    @property
    def column_places(self) -> Tensor | None:
        """Where each column of a matrix goes, if the route only reorders them."""
        operations = self.converter.operations if self.converter else []
        return getattr(operations[0], "input_permutation", None) if len(operations) == 1 else None

    def is_stored_transposed(self, model: Any, shape: Sequence[int]) -> bool:
        """Whether a plain entry of this shape is [K, N]."""
        module = model.get_submodule(self.target.rpartition(".")[0])
        flips = self.steps == [("Transpose", 2)]
        if flips and self.converter and self.converter.operations[0].check_dims:
            flips = tuple(shape) != tuple(model.get_parameter(self.target).shape)
        return not self.is_by_layer and is_transposed(module) != flips

    def convert(self, model: Any, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Runs transformers' own operations on what `read` gives for each entry."""
        if self.converter is None:
            return {self.target: read(*self.names)}
        converter = deepcopy(self.converter)
        for pattern, names in self.sources.items():
            for name in names:
                converter.add_tensor(self.target, name, pattern, read(name))
        found = converter.convert(self.target, model=model, config=model.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in found.items()}


def find_routes(
    model: Any, names: Iterable[str], transforms: Sequence[Any], is_renamed: bool = True
) -> tuple[dict[str, Route], list[str]]:
    """Gives the routes by their targets, and the entries that have no route.

    `is_renamed` is false for a checkpoint that has the modules' own names.
    """
    wanted, prefix = model.state_dict(), model.base_model_prefix
    converters = [x for x in transforms if isinstance(x, WeightConverter)]
    renamings = [x for x in transforms if not isinstance(x, WeightConverter)]
    by_pattern = {pattern: x for x in converters for pattern in x.source_patterns}
    ways = [(renamings, converters), ([], [])][:: 1 if is_renamed else -1]

    def route_of(name: str) -> tuple[Route, str] | None:
        for way in ways:
            for spelling, piece, is_by_layer in _spellings(name):
                target, pattern = rename_source_key(spelling, *way, prefix, wanted)
                if target not in wanted or (spelling != name and not _is_experts(model, target)):
                    continue
                # A linear layer's weight is [N, K], however the parameter is oriented.
                converter = None if is_by_layer else by_pattern.get(pattern)
                source = (converter and pattern) or piece
                return Route(target, converter, is_by_layer=is_by_layer), source
        return None

    routes, unused = dict[str, Route](), []
    for name in sorted(names, key=dot_natural_key):
        if found := route_of(name):
            route = routes.setdefault(found[0].target, found[0])
            route.sources.setdefault(found[1], []).append(name)
        else:
            unused.append(name)
    return routes, unused


def architecture(config: Any) -> Any:
    """Gives the class that saved a model."""
    name = next(iter(config.architectures or ()), "AutoModelForCausalLM")
    if not hasattr(transformers, name):
        raise ValueError(f"transformers has no {name}, and a model's own code is never run")
    return getattr(transformers, name)


def skeleton(config: Any) -> Any:
    """Builds the config's model on the meta device, with no memory for its weights."""
    kind = architecture(config)
    with torch.device("meta"):
        return (getattr(kind, "_from_config", None) or kind.from_config)(deepcopy(config))


def _spellings(name: str) -> Iterable[tuple[str, str, bool]]:
    """Yields a name, then what transformers would call it if it names experts as linear layers.

    Each spelling comes with its piece ("gate", "up", ...), and whether it is such a layer.
    """
    yield name, "", False
    if ".gating." in name:
        yield name.replace(".gating.", "."), "", False
    if match := _EXPERT_LAYER.fullmatch(name):
        module, _, piece, part = match.groups()
        for kind in PROJECTIONS:
            if piece in kind.removesuffix("_proj").split("_") or f"{piece}_proj" == kind:
                yield f"{module}.{kind}{'_bias' * (part == 'bias')}", piece, True


def _is_experts(model: Any, target: str) -> bool:
    parts = target.split(".")
    return any(holds_experts(model.get_submodule(".".join(parts[:i]))) for i in range(len(parts)))
