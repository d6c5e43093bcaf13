"""AMD's matrix instructions, each with the lanes and slots that hold its operands.

An operand of FP8, FP6 or FP4 is given as words: a little-endian stream of its slots' codes.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import NamedTuple

from anygemm import formats
from anygemm.formats import NumberType
from anygemm.lang.instructions import MatrixInstruction, intrinsic
from anygemm.lang.layouts import LaneLayout, Mode
from anygemm.lang.trace import Target
from anygemm.lang.types import Type, bf16, f16, f32, f64, i8, i16, i32, i64, u8, u32, u64
from anygemm.lang.values import Value, as_value, constant

__instructions__ = True

Element = Type | NumberType
Arrange = Callable[..., Sequence[Value | int]]

SCALED_ELEMENTS = (formats.e4m3, formats.e5m2, formats.e2m3, formats.e3m2, formats.e2m1)
SCALE_TYPES = (formats.e8m0, formats.ue5m3, formats.ue4m3)
"""Both tuples are in the order of the codes that the instructions give their members."""

_FP8 = (formats.e4m3, formats.e5m2, formats.e4m3fnuz, formats.e5m2fnuz)
_FP8_NAMES = dict(zip(_FP8, ("fp8", "bf8", "fp8", "bf8"), strict=True))


class Scales(NamedTuple):
    layout: LaneLayout
    """How either operand's scales, by row and block, are spread over lanes and bytes."""
    types: tuple[NumberType, NumberType]
    picks: tuple[int, int]
    """The byte of each lane's word that counts; or, if a lane holds several, the half wave."""

    @property
    def type(self) -> Type:
        return u64 if self.layout.slot_count == 8 else u32


@dataclass(frozen=True)
class Matrix(MatrixInstruction):
    elements: tuple[Element, Element]
    needs: str
    scales: Scales | None = None

    @property
    def fragment_types(self) -> list[Type]:
        """The types of A, B and the accumulator, then of the scales if it has them."""
        operands = [
            element.x(layout.slot_count)
            if isinstance(element, Type)
            else u32.x(layout.slot_count * element.bits // 32)
            for element, layout in zip(self.elements, (self.a, self.b), strict=True)
        ]
        scales = [self.scales.type] * 2 if self.scales else []
        return [*operands, self.accumulator.x(self.c.slot_count), *scales]


def _matrix(
    llvm_name: str,
    needs: str,
    elements: tuple[Element, Element],
    layouts: tuple[LaneLayout, LaneLayout, LaneLayout],
    arrange: Arrange,
    scales: Scales | None = None,
) -> Matrix:
    """`arrange` turns the fragments into the intrinsic's arguments."""
    # LLVM's older names have no dot between the shape and the type.
    name = re.sub(r"\.|(?<=\d)(?=bf16|f16|f32|f64|i8)", "_", f"v.{llvm_name}".removesuffix(".1k"))
    instruction = partial(intrinsic, name, f"llvm.amdgcn.{llvm_name}", needs=needs, model="matrix")

    def apply(*fragments: Value) -> Value:
        given = [fragment.type for fragment in fragments]
        if given != matrix.fragment_types:
            raise TypeError(f"{name} takes {matrix.fragment_types}, not {given}")
        arranged = arrange(*fragments)
        arguments = [as_value(argument) for argument in arranged]
        # The simulator finds the fragments among the arguments by these positions.
        places = tuple(i for i, x in enumerate(arranged) if isinstance(x, Value) and x.type != i16)
        types = [x.type for x in arguments]
        return instruction(given[2:3], types, settings=(matrix, places))(*arguments)

    operand, acc = elements[0] if isinstance(elements[0], Type) else u32, _acc_type(elements[0])
    matrix = Matrix(name, operand, acc, *layouts, apply, elements, needs, scales)
    return matrix


def _acc_type(element: Element) -> Type:
    return f64 if element == f64 else i32 if element in (i8, u8) else f32


def _operand(edge: int, wave_size: int, depth: int, run: int) -> LaneLayout:
    """The lane picks the row; groups of lanes take turns along K, `run` at a time."""
    groups = wave_size // edge
    slots = Mode(run, columns=1), Mode(depth // (run * groups), columns=run * groups)
    return LaneLayout((Mode(edge, rows=1), Mode(groups, columns=run)), slots)


def _accumulator(edge: int, wave_size: int, run: int) -> LaneLayout:
    """The lane picks the column."""
    return _operand(edge, wave_size, edge, run).transposed()


def _narrow_run(element: NumberType) -> int:
    return 16 if element.bits == 8 else 32


# MFMA

_MFMA: dict[tuple[Element, int], tuple[str, str, Type | None]] = {
    # By element and depth at edge 16: the end of its name, what it needs, and its carrier.
    (f64, 4): ("f64", "mfma", None),
    (f32, 4): ("f32", "mfma", None),
    (f16, 16): ("f16", "mfma", None),
    (bf16, 16): ("bf16.1k", "mfma", i16),
    (f16, 32): (".f16", "gfx950", None),
    (bf16, 32): (".bf16", "gfx950", None),
    (i8, 16): ("i8", "first int8 mfma", i32),
    (i8, 32): (".i8", "int8 mfma", i64),
    (i8, 64): (".i8", "gfx950", i32),
}


@cache
def mfma(element: Element, edge: int, depth: int, b: Element | None = None) -> Matrix:
    """Gives CDNA's edge x edge x depth MFMA. B's element differs only between FP8 types."""
    elements, key = (element, b or element), (element, depth * edge // 16)
    found: tuple[str, str, Type | None] | None
    if isinstance(element, NumberType):
        pair = [x for x in elements if isinstance(x, NumberType) and x in _FP8_NAMES]
        is_pair = len(pair) == 2 and pair[0].has_negative_zero == pair[1].has_negative_zero
        exists = is_pair and key[1] == 32
        needs = "OCP mfma" if element.has_negative_zero else "FNUZ mfma"
        found = ("".join(f".{_FP8_NAMES[x]}" for x in pair), needs, i64) if exists else None
    else:
        found = _MFMA.get(key) if elements[1] == element else None
    if found is None or edge not in ((16,) if element == f64 else (16, 32)):
        raise ValueError(f"there is no {edge}x{edge}x{depth} MFMA for {elements}")
    ending, needs, carrier = found
    shape = f"{_acc_type(element)}.{edge}x{edge}x{depth}"
    operand = _operand(edge, 64, depth, depth * edge // 64)
    layouts = operand, operand, _accumulator(edge, 64, 1 if element == f64 else 4)

    def arrange(a: Value, b: Value, c: Value) -> list[Value | int]:
        return [*(x.view(carrier) if carrier else x for x in (a, b)), c, 0, 0, 0]

    return _matrix(f"mfma.{shape}{ending}", needs, elements, layouts, arrange)


@cache
def scaled_mfma(
    a: NumberType, b: NumberType, edge: int = 16, scale_bytes: tuple[int, int] = (0, 0)
) -> Matrix:
    """Gives gfx950's 16x16x128 or 32x32x64, with an E8M0 scale for each 32 of K.

    LLVM drops the scales if both are the constant 0; use 127 for none.
    """
    if not ({a, b} <= {*SCALED_ELEMENTS} and edge in (16, 32) and {*scale_bytes} <= {0, 1, 2, 3}):
        raise ValueError(f"no scaled MFMA of edge {edge} takes {a} and {b}, with {scale_bytes=}")
    depth = 2048 // edge
    left, right = (_operand(edge, 64, depth, _narrow_run(x)) for x in (a, b))
    scales = Scales(_operand(edge, 64, depth // 32, 1), (formats.e8m0, formats.e8m0), scale_bytes)
    codes, shape = [SCALED_ELEMENTS.index(x) for x in (a, b)], f"f32.{edge}x{edge}x{depth}.f8f6f4"

    def arrange(a: Value, b: Value, c: Value, a_scale: Value, b_scale: Value) -> list[Value | int]:
        return [a, b, c, *codes, scale_bytes[0], a_scale, scale_bytes[1], b_scale]

    layouts = left, right, _accumulator(edge, 64, 4)
    return _matrix(f"mfma.scale.{shape}", "gfx950", (a, b), layouts, arrange, scales)


# WMMA

_WMMA_BYTES = {"gfx11": (i8, u8), "gfx12": (i8, u8, formats.e4m3, formats.e5m2), "gfx1250": ()}


@cache
def wmma(generation: str, element: Element, b: Element | None = None) -> Matrix:
    """Gives the WMMA of "gfx11", "gfx12" or "gfx1250", whose layouts all differ."""
    elements = element, b or element
    is_half = elements in ((f16, f16), (bf16, bf16))
    bytes = _WMMA_BYTES.get(generation, ())
    is_byte = all(x in bytes and type(x) is type(element) for x in elements)
    if generation not in _WMMA_BYTES or not (is_half or is_byte):
        raise ValueError(f"{generation} has no WMMA for {elements}")
    depth = 32 if generation == "gfx1250" else 16
    if generation == "gfx11":  # both halves of the wave hold the whole operand
        operand = LaneLayout((Mode(16, rows=1), Mode(2)), (Mode(16, columns=1),))
    else:
        operand = _operand(16, 32, depth, 4 if (generation, is_half) == ("gfx12", True) else 8)
    layouts = operand, operand, _accumulator(16, 32, 1 if generation == "gfx11" else 8)
    is_integer = element in (i8, u8)
    fp8_names = ".".join(_FP8_NAMES[x] for x in elements if isinstance(x, NumberType))
    shape = f"{_acc_type(element)}.16x16x{depth}.{'iu8' if is_integer else fp8_names or element}"

    def arrange(a: Value, b: Value, c: Value) -> list[Value | int]:
        if is_integer:
            return [elements[0] == i8, a.view(i32), elements[1] == i8, b.view(i32), c, False]
        if generation == "gfx1250":
            return [False, a, False, b, constant(0, i16), c, False, False]
        return [a.view(i16), b.view(i16), c] if element == bf16 else [a, b, c]

    return _matrix(f"wmma.{shape}", generation, elements, layouts, arrange)


def has_scaled_wmma(elements: tuple[NumberType, NumberType], scales: tuple[object, object]) -> bool:
    """Whether the hardware has this combination. LLVM compiles the others too, without a word."""
    if not {*elements} <= {*SCALED_ELEMENTS} or not {*scales} <= {*SCALE_TYPES}:
        return False
    if elements == (formats.e2m1, formats.e2m1):
        return scales[0] == scales[1]
    pairs = zip(elements, scales, strict=True)
    return all(x == formats.e2m1 or scale == formats.e8m0 for x, scale in pairs)


@cache
def scaled_wmma(
    a: NumberType,
    b: NumberType,
    scale_types: tuple[NumberType, NumberType] = (formats.e8m0, formats.e8m0),
    block: int = 32,
    halves: tuple[int, int] = (0, 0),
) -> Matrix:
    """Gives gfx1250's 16x16x128. `halves` says which half wave holds each operand's scales."""
    if not has_scaled_wmma((a, b), scale_types) or block not in (16, 32) or not {*halves} <= {0, 1}:
        raise ValueError(
            f"no scaled WMMA takes {a} and {b} with {scale_types} scales on blocks of {block}: "
            "only FP4 takes scales other than e8m0, and two FP4 operands must agree on them"
        )
    left, right = (_operand(16, 32, 128, _narrow_run(x)) for x in (a, b))
    layout = LaneLayout((Mode(16, rows=1), Mode(2)), (Mode(128 // block, columns=1),))
    codes = [SCALED_ELEMENTS.index(x) for x in (a, b)]
    shape = f"scale{'16' * (block == 16)}.f32.16x16x128.f8f6f4"

    def arrange(a: Value, b: Value, c: Value, *scales: Value) -> list[Value | int]:
        each = zip(halves, map(SCALE_TYPES.index, scale_types), scales, strict=True)
        scaling: list[Value | int] = [x for one in each for x in one]
        return [codes[0], a, codes[1], b, constant(0, i16), c, *scaling, False, False]

    layouts, scales = (left, right, _accumulator(16, 32, 8)), Scales(layout, scale_types, halves)
    return _matrix(f"wmma.{shape}", "gfx1250", (a, b), layouts, arrange, scales)


@cache
def catalogue(target: Target) -> list[Matrix]:
    """Lists every MFMA and WMMA that a target has, for each pair of element types."""
    return [matrix for matrix in _every() if matrix.needs in target.features]


def _every() -> Iterator[Matrix]:
    for (element, depth), edge in product(_MFMA, (16, 32)):
        if (element, edge) != (f64, 32):
            yield mfma(element, edge, depth * 16 // edge)
    for a, b, edge in product(_FP8, _FP8, (16, 32)):
        if a.has_negative_zero == b.has_negative_zero:
            yield mfma(a, edge, 512 // edge, b)
    for generation, bytes in _WMMA_BYTES.items():
        yield from (wmma(generation, half) for half in (f16, bf16))
        yield from (wmma(generation, x, y) for x, y in product(bytes, bytes) if type(x) is type(y))
    for a, b in product(SCALED_ELEMENTS, SCALED_ELEMENTS):
        yield from (scaled_mfma(a, b, edge) for edge in (16, 32))
        for first, second, block in product(SCALE_TYPES, SCALE_TYPES, (32, 16)):
            if has_scaled_wmma((a, b), (first, second)):
                yield scaled_wmma(a, b, (first, second), block)
