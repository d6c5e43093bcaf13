"""Reads each route's entries for transformers' loader, and keeps the packed ones aside."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.core_model_loading import build_glob_alternation

from anygemm.arrays import TORCH, to_torch
from anygemm.checkpoints import Checkpoint
from anygemm.checkpoints.layer import Layer
from anygemm.formats import Format
from anygemm.tensor import QuantizedTensor, in_library, quantize
from anygemm.torch import joining
from anygemm.torch.projections import formats_of, head_weights, is_transposed, projections
from anygemm.torch.replacing import Pieces
from anygemm.transformers.config import AnygemmConfig
from anygemm.transformers.routes import Route


class Reader:
    def __init__(
        self, model: Any, checkpoint: Checkpoint, wanted: AnygemmConfig, dtype: torch.dtype
    ) -> None:
        self.model, self.checkpoint, self.wanted = model, checkpoint, wanted
        self.heads = head_weights(model)
        self.projections = {*projections(model), *self.heads}
        """The weights that can stay packed."""
        self.chosen = formats_of(model, wanted.format, wanted.head, wanted.skip)
        self.packed: dict[str, Pieces] = {}
        self.dequantized: list[str] = []
        """The quantized entries that had to be dequantized, since none of our layers holds them."""
        self._parameters = model.state_dict()
        kept = list(model._get_dtype_plan(dtype))
        self._kept_in_float32 = build_glob_alternation(kept)[0] if kept else None

    def format_of(self, route: Route) -> Format | None:
        """The format in which the route's target will be held, or None if it stays dense."""
        entry = self.checkpoint.entries[route.names[0]]
        if isinstance(entry, Layer) and route.target in self.projections:
            return entry.format
        return self.chosen.get(route.target)

    def read(self, route: Route, device: torch.device) -> dict[str, Tensor]:
        """Reads a route's parameters. A packed one gets a stand-in that takes no memory."""
        device_name = TORCH.view(torch.empty(0, device=device)).spec.device
        found: dict[str, Tensor] = {}
        for target, value in self._values(route, device_name).items():
            if isinstance(value, Tensor) and self._is_to_quantize(target, value):
                value = value.mT if self._is_transposed(target) else value
                value = [self._quantized(target, value)]
            if isinstance(value, Tensor):
                is_known = target in self._parameters
                found[target] = value.to(self._dtype(target)) if is_known else value
            else:
                self.packed[target], shape = value, self._checked_shape(target, value)
                zero = torch.zeros((), dtype=self._dtype(target), device=device)
                found[target] = zero.expand(shape)
        return found

    def drop_copies(self) -> None:
        """Keeps one of each tied weight that the file has twice.

        transformers ties such a pair if its values agree, but it has seen only the stand-ins.
        """
        firsts: dict[int, str] = {}
        for key in [x for x in self.heads if x in self.packed]:
            first = firsts.setdefault(id(self.model.get_parameter(key)), key)
            if first != key and _are_equal(*self.packed[first], *self.packed[key]):
                del self.packed[key]
            elif first != key:
                self.model.all_tied_weights_keys.pop(key, None)

    def _values(self, route: Route, device: str) -> dict[str, Tensor | Pieces]:
        entries = [self.checkpoint.entries[name] for name in route.names]
        layers = [x.name for x in entries if isinstance(x, Layer)]
        is_projection, target = route.target in self.projections, route.target
        if route.is_by_layer and target.endswith("_bias"):
            return {target: torch.cat([self._stacked(route, x, device) for x in route.pieces], -1)}
        is_packed = is_projection and (bool(layers) or target in self.chosen)
        if route.keeps_matrices and (
            is_packed or route.is_by_layer or (layers and self._is_transposed(target))
        ):
            pieces = [self._piece(route, names, device) for names in route.pieces]
            if is_projection and any(isinstance(x, QuantizedTensor) for x in pieces):
                return {target: pieces}
            self.dequantized += layers
            whole = torch.cat([self._dense(x) for x in pieces], -2)
            return {target: whole.mT.contiguous() if self._is_transposed(target) else whole}
        can_move = is_projection and len(layers) == len(entries)
        if can_move and (moved := self._moved(route, device)):
            return moved
        self.dequantized += layers
        return dict(route.convert(self.model, lambda name: self._dense(self._entry(name, device))))

    def _entry(self, name: str, device: str) -> Any:
        found = self.checkpoint[name]
        if isinstance(found, np.ndarray):
            return to_torch(found, device)
        return in_library(found, TORCH, device)

    def _piece(self, route: Route, names: list[str], device: str) -> Any:
        """Reads one run of a parameter's rows as [..., N, K], and quantizes it if it was chosen."""
        piece, entry = self._stacked(route, names, device), self.checkpoint.entries[names[0]]
        if isinstance(entry, Layer) and not entry.outputs_first:
            # Such an entry is oriented as the dense one would be, whose name has no ".weight".
            piece = piece.mT if self._lies_transposed(route, piece.shape) else piece
        elif not isinstance(entry, Layer) and route.is_stored_transposed(self.model, piece.shape):
            piece = piece.mT
        is_plain = not any(isinstance(self.checkpoint.entries[x], Layer) for x in names)
        is_chosen = is_plain and route.target in self.chosen
        return self._quantized(route.target, piece) if is_chosen else piece

    def _lies_transposed(self, route: Route, shape: Sequence[int]) -> bool:
        shapes = self._parameters[route.target].shape
        if shape[-1] == shape[-2]:
            return self._is_transposed(route.target)
        return (tuple(shape) == tuple(shapes)) == self._is_transposed(route.target)

    def _stacked(self, route: Route, names: list[str], device: str) -> Any:
        parts = [self._entry(name, device) for name in names]
        if len(parts) == 1 and parts[0].ndim == self._parameters[route.target].ndim:
            return parts[0]
        if len({tuple(x.shape) for x in parts}) > 1:
            raise ValueError(f"the experts of {route.target} differ in shape")
        are_packed = all(isinstance(x, QuantizedTensor) for x in parts)
        if are_packed and (whole := joining.stacked(parts)) is not None:
            return whole
        self.dequantized += [
            x for x, part in zip(names, parts, strict=True) if not isinstance(part, Tensor)
        ]
        return torch.stack([self._dense(x) for x in parts])

    def _moved(self, route: Route, device: str) -> dict[str, Tensor | Pieces]:
        """Moves the rows or columns of packed matrices, or gives {} if they cannot stay packed."""
        if (places := route.column_places) is not None:
            matrix = self._entry(route.names[0], device)
            found = {route.target: joining.with_columns_at(matrix, places)}
        elif route.keeps_rows:
            parts = [self._entry(name, device) for name in route.names]
            # The route moves the rows' numbers, and every plane then follows them.
            numbers = torch.arange(sum(map(len, parts)), dtype=torch.float64, device="cpu")
            named = dict(zip(route.names, numbers.split(list(map(len, parts))), strict=True))
            moved = route.convert(self.model, lambda name: named[name][:, None])
            found = {x: joining.gathered(parts, rows[:, 0].long()) for x, rows in moved.items()}
        else:
            return {}
        held: dict[str, Tensor | Pieces] = {
            target: [x]
            for target, x in found.items()
            if x is not None and target in self.projections and not self._is_transposed(target)
        }
        return held if len(held) == len(found) else {}

    def _quantized(self, target: str, values: Tensor) -> QuantizedTensor:
        rule = None if target in self.heads else self.wanted.rule
        return quantize(values, self.chosen[target], rule=rule)

    def _dense(self, value: Any) -> Tensor:
        return value.dequantize() if isinstance(value, QuantizedTensor) else value

    def _is_to_quantize(self, target: str, value: Tensor) -> bool:
        return target in self.chosen and value.shape == self._parameters[target].shape

    def _is_transposed(self, target: str) -> bool:
        return is_transposed(self.model.get_submodule(target.rpartition(".")[0]))

    def _dtype(self, target: str) -> torch.dtype:
        dtype = self._parameters[target].dtype
        is_kept = self._kept_in_float32 and self._kept_in_float32.search(target)
        return torch.float32 if is_kept and dtype.is_floating_point else dtype

    def _checked_shape(self, target: str, pieces: Pieces) -> torch.Size:
        parameter = self._parameters[target]
        *batch, rows, columns = (parameter.mT if self._is_transposed(target) else parameter).shape
        for piece in pieces:
            if tuple(piece.shape) != (*batch, rows / len(pieces), columns):
                raise ValueError(
                    f"{target} has {len(pieces)} of {tuple(piece.shape)}, "
                    f"but the config makes it {(*batch, rows, columns)}"
                )
        return parameter.shape


def _are_equal(*weights: Any) -> bool:
    if len({(x.format, x.axis, x.device) for x in weights}) > 1:
        return False
    first, second = ([x.packed(), *x.planes().values()] for x in weights)
    return all(map(torch.equal, first, second))
