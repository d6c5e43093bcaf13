"""Packs codes into little-endian bit streams along the last axis, and unpacks them."""

import numpy as np
from numpy.typing import ArrayLike

from anygemm.formats.types import Codes, as_codes


def packed_length(count: int, bits: int) -> int:
    return (count * bits + 7) // 8


def pack(codes: ArrayLike, bits: int) -> Codes:
    """Packs code i of each row from bit `i * bits` up. Spare bits of the last byte are zero."""
    _check_bits(bits)
    array = np.atleast_1d(as_codes(codes, bits))
    stream = np.unpackbits(array[..., None], axis=-1, count=bits, bitorder="little")
    rows = stream.reshape(*array.shape[:-1], array.shape[-1] * bits)
    return np.packbits(rows, axis=-1, bitorder="little")


def unpack(data: ArrayLike, bits: int, count: int) -> Codes:
    """Unpacks the first `count` codes from each row of bytes."""
    _check_bits(bits)
    array = np.atleast_1d(as_codes(data, 8))
    if count < 0 or array.shape[-1] < packed_length(count, bits):
        raise ValueError(
            f"data has rows of {array.shape[-1]} bytes, which do not hold "
            f"count={count} codes of {bits} bits"
        )
    stream = np.unpackbits(array, axis=-1, count=count * bits, bitorder="little")
    fields = stream.reshape(*array.shape[:-1], count, bits)
    return np.packbits(fields, axis=-1, bitorder="little")[..., 0]


def _check_bits(bits: int) -> None:
    if bits not in range(1, 9):
        raise ValueError(f"bits must be 1 to 8, not {bits!r}")
