"""Decides at each call whether projections may be fused, since hooks and adapters come late."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from anygemm.arrays import is_traced
from anygemm.torch.interleaved import InterleavedLinear
from anygemm.torch.linear import Linear
from anygemm.torch.operators import is_exporting
from anygemm.torch.tracing import is_watched


def is_plain(layer: nn.Module) -> bool:
    """Whether calling this layer would do nothing but multiply by a packed weight."""
    kind = type(layer)
    return (kind is Linear or kind is InterleavedLinear) and not (
        layer._activations or layer._stays_float32 or is_watched(layer)
    )


def can_feed(first: nn.Module, last: nn.Module, count: int) -> bool:
    """Whether one launch can take the place of a joint projection, or of the gate's and up's."""
    if count == 1:
        return is_plain(first)
    return is_plain(first) and is_plain(last) and first._can_pair and first._layout == last._layout


def only_infers(*tensors: Tensor | None) -> bool:
    """Whether no gradient can be asked for, now or later from an exported or traced program."""
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        return False
    if torch.compiler.is_compiling():
        return not is_exporting() and torch.autograd.forward_ad._current_level < 0
    return not is_traced(torch)


def bias_of(first: Linear, last: Linear, count: int) -> Tensor | None:
    """Gives the gate's bias and then up's. It is made at each call, since a bias may be trained."""
    gate, up = first._bias(), last._bias()
    if count == 1 or (gate is None and up is None):
        return gate
    present = up if gate is None else gate
    return torch.cat([torch.zeros_like(present) if x is None else x for x in (gate, up)], -1)
