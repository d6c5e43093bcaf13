"""The scales, zero points and offsets of some blocks, decoded from their planes' entries."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from anygemm.common.numbers import decode, decode_finite, decode_scale, decode_scale_in_range
from anygemm.formats import Format
from anygemm.formats.format import Plane
from anygemm.lang import Value, constant, f32, fma, i8, i32, u32, vector


@dataclass(frozen=True, eq=False)
class BlockEntries:
    """Each method gives a vector with an element for each block, or one for them all."""

    format: Format
    load: Callable[[Plane], Value]
    """Gives a plane's entries as u32."""
    in_range: bool = True
    """Whether the range check has passed. If not, what is not finite becomes NaN."""

    @classmethod
    def of(cls, format: Format, bits: Value, in_range: bool = True) -> BlockEntries:
        """The inverse of `bits`."""
        planes = format.block_planes
        parts = dict(zip(planes, bits.split(len(bits) // len(planes)), strict=True))
        return cls(format, parts.__getitem__, in_range)

    def bits(self) -> Value:
        """Loads every plane's entries into one vector, so that decoding them can come later."""
        return vector([self.load(plane) for plane in self.format.block_planes])

    def scales(self) -> Value:
        return self._floats("scales")

    def offsets(self) -> Value:
        return self._floats("offsets")

    def zero_points(self) -> Value:
        """Gives the zero points' codes."""
        zero = self.format.zero_point
        return constant(zero, u32) if isinstance(zero, int) else self._entries("zero_points")

    def elements(self, codes: Value) -> Value:
        """Decodes a code of each block to float32, and subtracts the zero point."""
        if self.format.zero_point:
            return (codes.view(i32) - self.zero_points().view(i32)).to(f32)
        return (decode_finite if self.in_range else decode)(codes, self.format.element)

    def scaled(self, elements: Value) -> Value:
        """Applies the scales and offsets, in the elements' type, with at most one rounding."""
        type = elements.type.element
        if self.format.offset:
            return fma(elements, self.scales().to(type), self.offsets().to(type))
        return elements * self.scales().to(type)

    def _floats(self, name: str) -> Value:
        decoded = decode_scale_in_range if self.in_range else decode_scale
        if not self.format.superblock:
            return decoded(self._entries(name), self.format.scale)
        signed = self._entries(name).to(i8).to(f32)
        return signed * decoded(self._entries(f"super_{name}"), self.format.scale)

    def _entries(self, name: str) -> Value:
        return self.load(self.format.plane(name))
