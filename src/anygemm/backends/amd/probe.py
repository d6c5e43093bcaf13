"""One wave, one matrix instruction, and a known answer: a card's first use of it is checked."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygemm.backends.amd.isa.matrix import Element, Matrix
from anygemm.formats import NumberType, pack
from anygemm.lang import Kernel, LaneLayout, Target, lane, pointer_argument

Array = NDArray[Any]
NAMES = ("a", "b", "c", "a_scales", "b_scales")
TOLERANCE = 2.0**-21
"""The error allowed, as a share of |A| @ |B| + |C|, since gfx11 does not add as IEEE does."""


def one_wave(target: Target, mma: Matrix) -> Kernel:
    """Each array holds one lane's registers after another's. The result replaces `c`."""
    with Kernel("one_wave", target, target.wave_size) as kernel:
        types = mma.fragment_types
        places = [
            pointer_argument(name).cast(t.element) + lane() * t.length
            for name, t in zip(NAMES, types, strict=False)
        ]
        frags = [place.load(t.length) for place, t in zip(places, types, strict=True)]
        places[2].store(mma(*frags))
    return kernel


class Probe(NamedTuple):
    inputs: list[Array]
    """The registers of each operand, in the order of `NAMES`."""
    answer: Array
    slack: Array

    @classmethod
    def of(cls, mma: Matrix) -> Probe:
        """Makes A unlike B, scales that differ by row and by block, and a C that is not zero."""
        random, inputs, scale_inputs, factors = np.random.default_rng(0), [], [], []
        for i, layout in enumerate((mma.a, mma.b)):
            least = 0 if repr(mma.elements[i]) == "u8" else -4
            values = random.integers(least, 5, layout.shape).astype(float)
            inputs.append(_registers(_by_lane(values, layout), mma.elements[i]))
            if mma.scales:
                scales = 2.0 ** random.integers(-1, 2, mma.scales.layout.shape)
                codes = mma.scales.types[i].encode(_by_lane(scales, mma.scales.layout))
                scale_inputs.append(codes.repeat(mma.scales.type.size // codes.shape[1], axis=1))
                values *= scales.repeat(layout.shape[1] // scales.shape[1], axis=1)
            factors.append(values)
        (a, b), c = factors, random.integers(1, 100, mma.c.shape)
        inputs.append(_registers(_by_lane(c, mma.c), mma.accumulator))
        answer, sizes = _by_lane(a @ b.T + c, mma.c), _by_lane(abs(a) @ abs(b).T + c, mma.c)
        return cls(inputs + scale_inputs, answer, sizes * TOLERANCE)

    def accepts(self, result: Array) -> bool:
        return bool((abs(result - self.answer) <= self.slack).all())


def _by_lane(matrix: Array, layout: LaneLayout) -> Array:
    rows, columns = np.moveaxis(np.array(layout.places()), -1, 0)
    return np.asarray(matrix[rows, columns])


def _registers(values: Array, element: Element) -> Array:
    if isinstance(element, NumberType):
        return pack(element.encode(values), element.bits)
    return values.astype(element.dtype, order="C")
