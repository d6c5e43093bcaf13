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
        multiples = [getattr(x, "multiple", x) for x in (left, right)]
        multiple = math.prod(multiples) if sign == "*" else math.gcd(*multiples)
        formula = sign.join(getattr(x, "formula", str(x)) for x in (left, right))
        value = getattr(operator, name)(int(left), int(right))
        return Dynamic(value, f"({formula})", multiple if sign in "+-*" else 1)

    return apply


for _name, _sign in {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "lshift": "<<"}.items():
    setattr(Dynamic, f"__{_name}__", _operator(_name, _sign, 1))
    setattr(Dynamic, f"__r{_name}__", _operator(_name, _sign, -1))


def is_multiple(number: int, of: int) -> bool:
    """Whether `of` divides the number at every M."""
    return getattr(number, "multiple", number) % of == 0


def bucket_bound(m: int, device: str) -> int:
    """Gives the greatest M of this one's bucket. There are at least four to an octave."""
    step = 1 << max((m - 1).bit_length() - 3, 0)
    if device != "cpu":
        step = min(step, 128) if m <= 16 or step > 16 else 16
    bound = m + -m % step
    # From 512 rows on, NVIDIA prefers FP8 tensor cores, which add less exactly.
    return min(bound, 511) if m < 512 else bound
