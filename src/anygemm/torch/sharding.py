"""A linear layer whose weight is spread over a device mesh."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from anygemm.tensor import QuantizedTensor
from anygemm.torch.linear import Linear, autocast


class ShardedLinear(nn.Module):  # type: ignore[misc]
    """This rank's `rows` or `columns` of a layer's [N, K] weight, cut between blocks.

    Each rank gives the whole input and gets the whole output. With `local`, the cut axis
    stays cut: a layer split by rows can then feed one split by columns with no traffic.
    Act-order scatters a block's columns, so such a weight's columns need the whole input.
    """

    def __init__(
        self, layer: Linear, mesh: Any, by: Literal["rows", "columns"], *, local: bool = False
    ) -> None:
        super().__init__()
        if by not in ("rows", "columns"):
            raise ValueError(f"by must be 'rows' or 'columns', not {by!r}")
        if mesh.ndim != 1 or layer.weight.ndim != 2:
            raise ValueError("mesh must have one axis, such as mesh['tp'], and the weight two")
        self.by, self.local, self._group = by, local, mesh.get_group()
        weight, bias = layer.weight, layer.bias
        # Rows and columns use the same step, so layers in one format are cut in the same places.
        formats = (x for x in (weight.format, layer.activations) if x)
        step = math.lcm(*(side for x in formats for side in (*x.block, x.superblock) if side))
        extent, ranks = weight.shape[by == "columns"], mesh.size()
        cuts = [min(-(-extent // step) * rank // ranks * step, extent) for rank in range(ranks + 1)]
        self._parts = [slice(*pair) for pair in pairwise(cuts)]
        self._mine = self._parts[mesh.get_local_rank()]
        if by == "rows" and bias is not None:
            bias = nn.Parameter(bias.detach()[self._mine].clone(), bias.requires_grad)
        columns = None
        if by == "columns" and weight.format.permuted and weight.axis == -1:
            if local or layer.activations:
                raise ValueError(
                    "an act-order weight's blocks are scattered over its columns, so it cannot be "
                    "cut by columns with local=True or with quantized activations"
                )
            weight, order = _in_stored_order(weight)
            columns = order[self._mine].long()
        self.register_buffer("_columns", columns, persistent=False)
        part = weight[self._mine] if by == "rows" else weight[:, self._mine]
        self.part = Linear(part, bias, activations=layer.activations)
        self.to(mesh.device_type)

    def forward(self, input: Tensor) -> Tensor:
        x, part = autocast(input), self.part
        if self.by == "rows":
            y = part(_AllReduceGradient.apply(x, self._group))
            return y if self.local else _AllGather.apply(y, self._group, self._parts, self._mine)
        columns = self._mine if self._columns is None else self._columns
        mine = x if self.local else _AllReduceGradient.apply(x, self._group)[..., columns]
        total = _AllReduce.apply(part.multiply(mine, None, None, _wide(x)), self._group)
        return (total if part.bias is None else total + part.bias).to(x.dtype)


def _in_stored_order(weight: QuantizedTensor) -> tuple[QuantizedTensor, Tensor]:
    """Gives an act-order weight with its columns as they are stored, and the input of each."""
    planes, format = weight.planes(), replace(weight.format, permuted=False)
    order = planes.pop("permutation")
    return QuantizedTensor.from_codes(weight.codes(), format=format, **planes), order[0]


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _all_reduce(x: Tensor, group: Any) -> Tensor:
    total = x.to(_wide(x), copy=True, memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total.to(x.dtype)


class _AllReduce(torch.autograd.Function):  # type: ignore[misc]
    """All-reduces in the forward pass, and passes the gradient through."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        return _all_reduce(x, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        return gradient, None


class _AllReduceGradient(torch.autograd.Function):  # type: ignore[misc]
    """Passes its input through, and all-reduces the gradient in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        return _all_reduce(gradient, ctx.group), None


class _AllGather(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, parts: list[slice], mine: slice) -> Tensor:
        ctx.mine, widths = mine, [part.stop - part.start for part in parts]
        padded = nn.functional.pad(x, (0, max(widths) - x.shape[-1])).contiguous()
        shards = [torch.empty_like(padded) for _ in parts]
        dist.all_gather(shards, padded, group=group)
        return torch.cat([shard[..., :n] for shard, n in zip(shards, widths, strict=True)], dim=-1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        return gradient[..., ctx.mine], None, None, None
