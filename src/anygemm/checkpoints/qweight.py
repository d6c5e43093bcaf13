"""The layouts of GPTQ and AWQ, in which a layer is qweight, qzeros, scales and perhaps g_idx.

             qweight        qzeros         scales
GPTQ         [K / 8, N]     [K / G, N / 8] [K / G, N]     at four bits
AWQ          [K, N / 8]     [K / G, N / 8] [K / G, N]     each eight outputs are interleaved
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from anygemm.checkpoints.integers import (
    SCALES,
    WORDS,
    act_order,
    act_ordered,
    check_part,
    fields,
    from_words,
    words_for,
)
from anygemm.checkpoints.layer import Array, Layer, Tensors, stems
from anygemm.checkpoints.stored import Stored
from anygemm.formats import Format, dtypes
from anygemm.tensor import QuantizedTensor

Zeros = Callable[[Array, int, int], Array]
"""Gives the zero points as [N, K / G], from qzeros, the bits and N."""

_AWQ_FIELDS = np.array([0, 4, 1, 5, 2, 6, 3, 7])
"""The field that holds each of eight outputs."""


class Scheme(NamedTuple):
    bits: int
    group_size: int
    is_symmetric: bool
    zeros: Zeros
    needs_g_idx: bool = False


def layers(tensors: Tensors, scheme_of: Callable[[str], Scheme]) -> Iterator[Layer]:
    shuffled = act_ordered(tensors, ".g_idx")
    for stem in stems(tensors, ".qweight"):
        if re.search(r"(embed_tokens|embed_in|word_embeddings|wte)$", stem):
            raise ValueError(f"{stem} is an embedding, whose packed form is not supported")
        yield _layer(tensors, stem, scheme_of(stem), stem in shuffled)
    if left := stems(tensors, ".scales"):
        raise ValueError(
            f"{left[0]}.scales has no qweight beside it: either that is missing, "
            "or this divides an activation, which is not supported"
        )


def awq(words: Array, bits: int, outputs: int) -> Array:
    """Unpacks either of AWQ's arrays."""
    n = np.arange(outputs)
    return fields(words.T, bits, n - n % 8 + _AWQ_FIELDS[n % 8])


def gptq_v2(words: Array, bits: int, outputs: int) -> Array:
    return fields(words.T, bits, np.arange(outputs))


def gptq_v1(words: Array, bits: int, outputs: int) -> Array:
    """Version 1 stores z - 1, and producers differ in what a z of 0 does to the rest of its word.

    AutoGPTQ overwrites the higher fields with ones, and GPTQModel borrows from them.
    """
    zeros = wrapped_by_field(words, bits, outputs)
    ends_word = np.arange(outputs) * bits % 32 + bits >= 32
    ends_word[-1] = True
    if not zeros[~ends_word].all():
        raise ValueError(
            "it has a zero point of 0, which GPTQ v1 cannot store: its neighbours are lost or "
            "ambiguous unless GPTQModel wrote it. Quantize again as gptq_v2, or with sym=True"
        )
    return zeros


def wrapped_by_field(words: Array, bits: int, outputs: int) -> Array:
    return np.asarray((gptq_v2(words, bits, outputs) + 1) & ((1 << bits) - 1))


def borrowed_by_word(words: Array, bits: int, outputs: int) -> Array:
    """Undoes GPTQModel's subtraction from whole words. At three bits it took these, not ones."""
    taken = [0x24924924, 0x92492492, 0x49249249] if bits == 3 else [2**32 // (2**bits - 1)]
    restored = words.view(np.uint32) + np.resize(np.array(taken, np.uint32), words.shape[1])
    return gptq_v2(restored, bits, outputs)


def _layer(tensors: Tensors, stem: str, scheme: Scheme, permuted: bool) -> Layer:
    data, zeros, scales = (tensors.pop(f"{stem}.{x}") for x in ("qweight", "qzeros", "scales"))
    bits, is_awq = scheme.bits, scheme.zeros is awq
    g_idx = None if is_awq else tensors.pop(f"{stem}.g_idx", None)
    if any(len(x.shape) != 2 or 0 in x.shape for x in (data, scales)):
        raise ValueError(f"{data.name} and its scales must be matrices")
    outputs = scales.shape[1]
    inputs = data.shape[0] if is_awq else g_idx.shape[0] if g_idx else data.shape[0] * 32 // bits
    block = None if scheme.group_size == -1 else scheme.group_size
    format = Format(f"uint{bits}", "float16", block, zero_point="stored", permuted=permuted)
    shape, across = (outputs, inputs), words_for(outputs, bits)
    groups, what = format.scales_shape(shape)[1], f"{shape} in {bits} bits and groups of {block}"
    if is_awq and outputs % 8:
        raise ValueError(f"{scales.name} has {outputs} outputs, but AWQ packs them in eights")
    packed = (inputs, across) if is_awq else (words_for(inputs, bits), outputs)
    check_part(data, WORDS, packed, what)
    check_part(zeros, WORDS, (groups, across), what)
    check_part(scales, SCALES, (groups, outputs), what)
    if g_idx:
        check_part(g_idx, (dtypes.int32, dtypes.int64), (inputs,), what)
    elif scheme.needs_g_idx and groups > 1:
        raise ValueError(f"{stem}.g_idx is missing, though the config has desc_act")
    format = replace(format, scale=scales.dtype.name)  # type: ignore[arg-type]
    if scheme.is_symmetric and _is_all_middle(zeros, scheme, outputs):
        format = replace(format, zero_point=1 << bits - 1)

    def read() -> QuantizedTensor:
        planes: dict[str, Any] = {"scales": scales.read().T, **act_order(g_idx, format, shape)}
        if format.zero_point == "stored":
            planes["zero_points"] = scheme.zeros(zeros.read(), bits, outputs)
        if not is_awq:
            return from_words(data.read().T, format, shape, planes)
        return QuantizedTensor.from_codes(awq(data.read(), bits, outputs), format=format, **planes)

    return Layer(f"{stem}.weight", format, shape, data.file, read)


def _is_all_middle(zeros: Stored, scheme: Scheme, outputs: int) -> bool:
    """Asks the data, since configs were often written by hand, and say `sym` of any model."""
    words, middle = zeros.read(), 1 << scheme.bits - 1
    if (words != words[0]).any():
        return False
    first = scheme.zeros(words[:1], scheme.bits, outputs)
    if (first == middle + 1).all() or (first == middle - 1).all():
        raise ValueError(
            f"{zeros.name} makes every zero point {first[0, 0]}, but a symmetric layer's is "
            f"{middle}; the config may have GPTQ's v1 and v2 the wrong way round"
        )
    return bool((first == middle).all())
