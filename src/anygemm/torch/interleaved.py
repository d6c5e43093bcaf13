"""Experts whose gate and up alternate row by row, as gpt-oss's do.

Kernels gate one half of the rows with the other. So the one packed copy has the even rows first,
and everything that a user or a file sees is put back in the model's order.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from anygemm.caching import cached_property
from anygemm.tensor import QuantizedTensor
from anygemm.torch.linear import Linear
from anygemm.torch.packed import PackedLayer
from anygemm.torch.weight import Weight


class InterleavedLinear(Linear):
    """A layer of [E, N, K] that holds its rows in halves, unless they share blocks."""

    @PackedLayer.weight.getter  # type: ignore[attr-defined,untyped-decorator]
    def weight(self) -> QuantizedTensor:
        return _Interleaved(self._held, self) if self.is_in_halves else self._weight

    def multiply(
        self, x: Tensor, bias: Tensor | None, sizes: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        if not self.is_in_halves:
            return super().multiply(x, bias, sizes, dtype)
        bias = None if bias is None else in_halves(bias, 1)
        return _in_turns(super().multiply(x, bias, sizes, dtype), 1)

    def _load(self, weight: QuantizedTensor) -> None:
        # Parting rows that share a block would change the format that is saved.
        self.is_in_halves = weight.axis == -1 and weight.format.block[0] in (1, None)
        self._share(_with_rows(weight, in_halves) if self.is_in_halves else weight)


class _Interleaved(Weight):
    """The weight in the model's order. Its bytes are made when read, and go when it does."""

    def __init__(self, held: QuantizedTensor, layer: nn.Module) -> None:
        super().__init__(held, layer)
        del self._view

    @cached_property
    def _view(self) -> Any:
        return _with_rows(self._held, _in_turns)._view

    shape = property(lambda self: self._held.shape)
    format = property(lambda self: self._held.format)
    device = property(lambda self: self._held.device)
    nbytes = property(lambda self: self._held.nbytes)


def in_halves(x: Tensor, axis: int) -> Tensor:
    """Puts the even places of an axis before the odd ones."""
    return x.unflatten(axis, (-1, 2)).transpose(axis, axis + 1).flatten(axis, axis + 1)


def _in_turns(x: Tensor, axis: int) -> Tensor:
    """The inverse of `in_halves`."""
    return x.unflatten(axis, (2, -1)).transpose(axis, axis + 1).flatten(axis, axis + 1)


def _with_rows(weight: QuantizedTensor, move: Any) -> QuantizedTensor:
    planes = {name: torch.as_tensor(x) for name, x in weight.planes().items()}
    for plane in weight.format.planes[1:]:
        if plane.block and plane.block[0] == 1:
            planes[plane.name] = move(planes[plane.name], 1)
    data = move(torch.as_tensor(weight.packed()), 1)
    return QuantizedTensor.from_packed(data, format=weight.format, shape=weight.shape, **planes)
