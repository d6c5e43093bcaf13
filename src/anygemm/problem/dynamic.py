"""M as a run-time value, so that one plan serves every M of a bucket.

A plan is made for the bucket's greatest M, and every choice compares with that. Arithmetic on M
also writes down its formula. So tile counts, strides and TMA extents are worked out again for each
call's own M, and no kernel sees a tile that lies outside its matrices.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, Self


class Dynamic(int):
    """An integer that depends on M. Its own value is the one at the bucket's bound."""

    formula: str
    multiple: int
    """A number that divides it at every M."""

    def __new__(cls, value: int, formula: str = "given['m']", multiple: int = 1) -> Self:
        self = super().__new__(cls, value)
        self.formula, self.multiple = formula, multiple
        return self

    def __hash__(self) -> int:
        """A cache must never hand back one of these for the plain integer that it equals."""
        return ~int(self) * 0x9E3779B9

    def __neg__(self) -> int:
        return 0 - self

    def __mod__(self, other: int) -> int:
        raise TypeError("a remainder differs from one M of a bucket to the next")


def _operator(name: str, sign: str, order: int) -> Callable[[Dynamic, Any], Any]:
    def apply(*pair: Any) -> Any:
        if not all(isinstance(x, int) for x in pair):
            return NotImplemented
        left, right = pair[::order]
        if sign == "//" and isinstance(right, Dynamic):
            raise TypeError("this would grow as M falls, past whatever was checked at the bound")
        multiples = [getattr(x, "multiple", x) for x in (left, right)]
        multiple = math.prod(multiples) if sign == "*" else math.gcd(*multiples)
        formula = sign.join(getattr(x, "formula", str(x)) for x in (left, right))
        value = getattr(operator, name)(int(left), int(right))
        return Dynamic(value, f"({formula})", multiple if sign in "+-*" else 1)

    return apply


for _name, _sign in {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "lshift": "<<"}.items():
    setattr(Dynamic, f"__{_name}__", _operator(_name, _sign, 1))
    setattr(Dynamic, f"__r{_name}__", _operator(_name, _sign, -1))


def tiles_along(extent: int, size: int) -> int:
    """Counts the tiles along an axis. It is the one division whose divisor may depend on M."""
    last = extent + (size - 1)
    if not isinstance(size, Dynamic) or not isinstance(last, Dynamic):
        return last // size
    return Dynamic(int(last) // int(size), f"({last.formula}//{size.formula})")


def is_multiple(number: int, of: int) -> bool:
    """Whether `of` divides the number at every M."""
    return getattr(number, "multiple", number) % of == 0


def bucket_bound(m: int, device: str) -> int:
    """Gives the greatest M of this one's bucket. There are at least four to an octave."""
    octave = 1 << (m - 1).bit_length()
    step = max(octave // 8, 1)
    if device != "cpu" and m > 16:
        # The best tile turns on how the tiles fill the SMs, and tall tiles are multiples of 32.
        step = 16 if m <= 128 else min(max(octave // 32, 32), 128)
    bound = m + -m % step
    # From 512 rows on, NVIDIA prefers FP8 tensor cores, which add less exactly.
    return min(bound, 511) if m < 512 else bound
