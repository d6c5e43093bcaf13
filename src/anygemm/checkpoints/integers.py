"""What the integer layouts share: codes in 32-bit words, and act-order."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from anygemm.arrays import Shape
from anygemm.checkpoints.layer import Array, Tensors, stems
from anygemm.checkpoints.stored import Stored
from anygemm.formats import Format, dtypes, packed_length
from anygemm.tensor import QuantizedTensor

WORDS = (dtypes.int32, np.dtype("uint32"))
SCALES = (dtypes.float32, *dtypes.HALVES)
_WORDS_AT_ONCE = 1 << 16
"""Few enough that they stay in the cache between the steps of unpacking."""


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def check_part(part: Stored, allowed: tuple[dtypes.DType, ...], shape: Shape, what: str) -> None:
    if part.dtype not in allowed or part.shape != shape:
        raise ValueError(
            f"{part.name} is {part.dtype} {part.shape}, "
            f"but {what} needs {dtypes.listed(allowed)} {shape}"
        )


def fields(words: Array, bits: int, picks: Array) -> Array:
    """Each column of `words` is a little-endian bit stream. Gives those fields of each, as rows."""
    words = np.ascontiguousarray(words).view(np.uint32)
    found = np.empty((*words.shape[:-2], len(picks), words.shape[-1]), np.uint8)
    step = max(1, _WORDS_AT_ONCE * words.shape[-2] // words.size)
    for start in range(0, len(picks), step):
        word, shift = np.divmod(picks[start : start + step] * bits, 32)
        shift = shift.astype(np.uint32)[:, None]
        taken = words[..., word, :] >> shift
        straddles = shift[:, 0] + bits > 32
        taken[..., straddles, :] |= words[..., word[straddles] + 1, :] << 32 - shift[straddles]
        found[..., start : start + step, :] = taken & (1 << bits) - 1
    return found


def from_words(
    words: Array, format: Format, shape: Shape, planes: dict[str, Array]
) -> QuantizedTensor:
    """Makes a tensor from words in which each row is a bit stream of its codes, in their order."""
    bits, others = format.element.bits, dict[str, Any](planes)
    if format.permuted:
        codes = fields(words.mT, bits, planes["permutation"].reshape(-1, shape[-1])[0]).mT
        return QuantizedTensor.from_codes(codes, format=format, **others)
    data = np.ascontiguousarray(words).view(np.uint8)[..., : packed_length(shape[-1], bits)]
    return QuantizedTensor.from_packed(data, format=format, shape=shape, **others)


def act_ordered(tensors: Tensors, suffix: str) -> set[str]:
    """Gives the layers whose g_idx is shuffled.

    Experts are stacked, which needs one format, so one that is shuffled brings in its neighbours.
    """
    kin = {stem: re.sub(r"experts\.\d+\.", "experts.", stem) for stem in stems(tensors, suffix)}
    shuffled = {kin[stem] for stem in kin if _is_shuffled(tensors[stem + suffix].read().ravel())}
    return {stem for stem in kin if kin[stem] in shuffled}


def act_order(g_idx: Stored | None, format: Format, shape: Shape) -> dict[str, Array]:
    """Checks each input's group, and gives the plane that sorts them if the format has one."""
    if g_idx is None:
        return {}
    groups, plain = g_idx.read(), np.arange(shape[-1]) // format.block_length
    # compressed-tensors fills g_idx with -1 until it has an order.
    groups = plain if (groups == -1).all() else groups
    order = np.argsort(groups, kind="stable")
    if not np.array_equal(groups[order], plain):
        raise ValueError(f"{g_idx.name} does not put {format.block[1] or 'all'} inputs in a group")
    if not format.permuted:
        return {}
    return {"permutation": np.broadcast_to(order, format.plane("permutation").shape(shape))}


def _is_shuffled(groups: Array) -> bool:
    return bool((groups[1:] < groups[:-1]).any())
