"""Gathers the statistics in a quantized tensor's header: the range of its scales' exponents.

A product's range check reads them. Both words start at zero and only rise: see `Exponents`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_

from anygemm.common.blocks import BlockEntries
from anygemm.common.numbers import is_not_finite
from anygemm.common.packed import PackedMatrix, header
from anygemm.formats import FixedPointType, Format
from anygemm.lang import Pointer, Value, Variable, fold, i32, maximum, u32, when, where
from anygemm.lang.math import exponent_of
from anygemm.lang.values import as_value
from anygemm.problem.layout import EXPONENT_ORIGIN, NOT_FINITE


class HeaderStatistics:
    """A thread's running header words, so that a loop needs no atomics until it ends."""

    def __init__(self, target: PackedMatrix, length: int = 1) -> None:
        self.target, self.words = target, [Variable(0, i32.x(length)) for _ in range(2)]

    def add(self, any_code: Value, scales: Value) -> None:
        found = header_words(any_code, scales, self.target.format)
        for word, new in zip(self.words, found, strict=True):
            word.value = maximum(word.value, new if len(word.value) > 1 else fold(maximum, new))

    def store(self) -> None:
        update_header(self.target, (fold(maximum, word.value) for word in self.words))


def header_words(any_code: Value, scales: Value, format: Format) -> tuple[Value, Value]:
    """Gives the least header that covers some blocks, from the OR of each one's codes.

    `scales` are their `BlockEntries.bits`. An offset counts as a scale.
    """
    entries, element = BlockEntries.of(format, scales, in_range=False), format.element
    mask = 0xFF if isinstance(element, FixedPointType) else element.magnitude_mask
    counts = as_value(True) if format.is_integer else any_code & mask != 0
    low, high = _covering(abs(entries.scales()), counts)
    if format.offset:
        others = _covering(abs(entries.offsets()), counts)
        return maximum(low, others[0]), maximum(high, others[1])
    return low, high


def _covering(sizes: Value, counts: Value) -> tuple[Value, Value]:
    # Every subnormal counts as 2**-127, which is out of range already.
    exponents = exponent_of(sizes)
    low = where(counts & (sizes > 0), EXPONENT_ORIGIN - exponents, 0)
    return low, where(sizes != sizes, NOT_FINITE, exponents) + EXPONENT_ORIGIN


def update_header(target: PackedMatrix, words: Iterable[Value]) -> None:
    for i, word in enumerate(words):
        atomic_max(header(target.name) + i, word.to(u32))


def note_frags(target: PackedMatrix, frags: Sequence[tuple[Value, Value]]) -> None:
    """Widens the header's range to take in these fragments, each as its codes and its scales."""
    # `fold` needs a power of two, and repeating slots does not change their OR.
    groups = [(g * 2)[: 1 << (len(g) - 1).bit_length()] for g in target.layout.scale_groups]
    found = [
        header_words(fold(or_, codes[slots]), scales[i :: len(groups)], target.format)
        for codes, scales in frags
        for i, slots in enumerate(groups)
    ]
    update_header(target, [reduce(maximum, words) for words in zip(*found, strict=True)])


def note_not_finite(target: PackedMatrix, codes: Value) -> None:
    """Marks the header if any of the codes is a NaN or an infinity."""
    if target.format.element.nan_code is not None:
        high = where(is_not_finite(codes, target.format.element), NOT_FINITE + EXPONENT_ORIGIN, 0)
        atomic_max(header(target.name) + 1, fold(maximum, high).to(u32))


def atomic_max(pointer: Pointer, x: Value) -> None:
    """Raises a word to `x`. A plain load comes first, since most calls change nothing."""
    with when(x > pointer.load()):
        pointer.atomic("max", x)
