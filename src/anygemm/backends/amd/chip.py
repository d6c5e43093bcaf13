"""An AMD GPU, by its target's name."""

from __future__ import annotations

import math
from dataclasses import dataclass

from anygemm.backends.amd.isa.buffers import BufferPointer
from anygemm.backends.amd.isa.lanes import dpp8_dot
from anygemm.backends.amd.isa.matrix import catalogue
from anygemm.backends.amd.isa.targets import family, target
from anygemm.backends.gpu.chip import Gpu
from anygemm.formats import Format
from anygemm.lang import MatrixInstruction, Pointer, Type, f16
from anygemm.problem.layout import Layout

_TYPICAL_CUS = {
    "gfx90a": 104,
    "gfx942": 304,
    "gfx950": 256,
    "gfx1030": 40,
    "gfx1100": 48,
    "gfx1201": 32,
    "gfx1250": 256,
}


@dataclass(frozen=True)
class Amd(Gpu):
    has_buffers = True

    @classmethod
    def of(cls, name: str, sm_count: int = 0) -> Amd:
        kind = family(name)
        return cls(
            target(name),
            sm_count or _TYPICAL_CUS[kind],
            (160 if kind in ("gfx950", "gfx1250") else 64) << 10,
            # No source says how gfx1030's dot product rounds, so it is trusted with neither.
            keeps_subnormals=kind not in ("gfx90a", "gfx1030"),
            adds_exactly=kind not in ("gfx1030", "gfx1100"),
        )

    def layout(self, format: Format) -> Layout:
        """Sixteen lanes read a chunk of each row with one instruction. FP6 stays at six bits."""
        return Layout(format, chunk_words=math.gcd(format.element.bits, 4))

    def matrix_instruction(self, type: Type) -> MatrixInstruction | None:
        if "gfx10" in self.target.features:
            return dpp8_dot() if type == f16 else None
        same_type = (x for x in catalogue(self.target) if x.elements == (type, type))
        found = [x for x in same_type if x.shape[0] == 16]
        return max(found, key=lambda matrix: matrix.shape[2], default=None)

    def rebased(self, place: Pointer) -> Pointer:
        return BufferPointer.to(place)
