"""A workload's int4 weights as a checkpoint holds them, so that peers get the same ones."""

from typing import NamedTuple

import torch

import anygemm as ag


class Checkpoint(NamedTuple):
    words: torch.Tensor
    """[N, K / 8] int32, with the first code in the low bits."""
    scales: torch.Tensor
    """[N, groups], in the activations' type."""
    zero_points: torch.Tensor | None
    """[N, groups] uint8. With None, every zero point is 8."""
    group_size: int


def checkpoint(operands):
    """Gives None unless the workload is 16-bit activations on `int4` or `int4_zp` weights."""
    workload = operands.workload
    if workload.b not in ("int4", "int4_zp") or workload.a not in ("bfloat16", "float16"):
        return None
    weights = operands.b.T
    planes, words = weights.planes(), weights.packed().view(torch.int32)
    scales = planes["scales"].to(operands.x.dtype)
    return Checkpoint(words, scales, planes.get("zero_points"), weights.format.block_length)


def as_words(nibbles):
    """Packs each row of a small matrix into int32s."""
    packed = ag.pack(nibbles.contiguous().cpu().numpy(), 4)
    return torch.from_numpy(packed).view(torch.int32).to(nibbles.device)
