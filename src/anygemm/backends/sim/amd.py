"""Models of AMD's instructions. Sums are exact until one last rounding."""

from __future__ import annotations

import numpy as np

from anygemm.backends.amd.isa.matrix import Element, Matrix
from anygemm.backends.sim.machine import Model, Wave, accumulate, matrix_of
from anygemm.backends.sim.memory import IN_FLIGHT, Array, Fault
from anygemm.backends.sim.values import as_bytes
from anygemm.formats import NumberType, e8m0, ue4m3, unpack
from anygemm.lang import LaneLayout
from anygemm.lang.trace import Op

_WORD_3 = {
    "gfx9": 0x00020000,
    "gfx10": 0x31014000,
    "gfx11": 0x31004000,
    "gfx12": 0x31004000,
    "gfx1250": 0,
}


# Matrices


def _values(wave: Wave, registers: Array, element: Element, layout: LaneLayout) -> Array:
    if isinstance(element, NumberType):
        return element.values[
            matrix_of(unpack(as_bytes(registers), element.bits, layout.slot_count), layout)
        ]
    held = as_bytes(registers).view(element.dtype).astype(np.float64)
    if element.bits == 16 and wave.blocks.kernel.target.name == "gfx90a":
        held[abs(held) < 2.0 ** (1 - element.bias)] = 0
    return matrix_of(held, layout)


def _scales(mma: Matrix, which: int, registers: Array) -> Array:
    assert mma.scales is not None
    layout, type, pick = mma.scales.layout, mma.scales.types[which], mma.scales.picks[which]
    codes = as_bytes(registers)
    codes = (
        codes[..., pick : pick + 1]
        if layout.slot_count == 1
        else np.tile(codes[:, 16 * pick :][:, :16], (1, 2, 1))
    )
    grid = matrix_of(codes, layout)
    scales = type.values[grid] * np.where((type == ue4m3) & (grid > 127), -1, 1)
    return np.asarray(scales.repeat(mma.shape[2] // layout.shape[1], axis=2))


def matrix_product(wave: Wave, op: Op, *arguments: Array) -> Array:
    (mma, places), running = op.detail.settings, wave.whole_blocks()
    a, b, c, *scales = (wave.spread(arguments[place])[running] for place in places)
    left, right = _values(wave, a, mma.elements[0], mma.a), _values(wave, b, mma.elements[1], mma.b)
    if scales:
        left, right = left * _scales(mma, 0, scales[0]), right * _scales(mma, 1, scales[1])
    return wave.scattered(running, as_bytes(accumulate(left, right, c, mma.c)), op.results[0].type)


# Lanes


def _dpp8(wave: Wave, op: Op, x: Array, selector: Array) -> Array:
    wave.whole_blocks()
    lanes = np.arange(wave.shape[1])
    sources = lanes - lanes % 8 + (selector.item() >> lanes % 8 * 3 & 7)
    return np.asarray(wave.spread(x).take(sources, axis=1))


def _dot2(wave: Wave, op: Op, a: Array, b: Array, c: Array, clamps: Array) -> Array:
    products = a.astype(np.float32) * b
    return np.asarray(products[..., :1].astype(np.float64) + products[..., 1:] + c, np.float32)


def _widen(wave: Wave, op: Op, words: Array, scale: Array, part: Array | None = None) -> Array:
    (element,), type = op.detail.settings, op.results[0].type
    first = 0 if part is None else 2 * int(part.item())
    codes = unpack(as_bytes(words), element.bits, first + type.length)[..., first:]
    return np.asarray(
        element.values[codes] * e8m0.values[scale.view(np.uint32) >> 23 & 0xFF]
    ).astype(type.dtype)


# Buffers


def _pieces(
    wave: Wave, words: Array, offset: Array, scalar_offset: Array, size: int
) -> tuple[Array, Array]:
    """For each running thread and each word of its access: the address, and whether it counts."""
    for uniform in (words, scalar_offset):
        wave.first_lane(uniform)
    threads, features = wave.active(), wave.blocks.kernel.target.features
    low, high = (np.ascontiguousarray(wave.spread(words)[threads]).view(np.uint64)).T
    if "gfx1250" in features:
        base, limit, flags = (
            low & (1 << 57) - 1,
            low >> 57 | (high & (1 << 38) - 1) << 7,
            high >> 38,
        )
    else:
        base, limit, flags = low, high & 0xFFFFFFFF, high >> 32
    if (flags != next(word for name, word in _WORD_3.items() if name in features)).any() or (
        base >> 48
    ).any():
        raise Fault("the buffer descriptor is not one for raw access on this target")
    piece = min(size, 4)
    within = wave.spread(offset)[threads].view(np.uint32).astype(np.int64) + np.arange(
        0, size, piece
    )
    extra, limits = (
        wave.spread(scalar_offset)[threads].astype(np.int64),
        limit.astype(np.int64)[:, None],
    )
    inside = within + piece <= limits
    if (inside != (within + extra + piece <= limits)).any():
        raise Fault(
            "whether this is in range depends on the scalar offset, and chips differ on that"
        )
    if "gfx9" not in features and (inside.any(axis=1) != inside.all(axis=1)).any():
        raise Fault("access across the end of a buffer, which only CDNA checks word by word")
    addresses = base.astype(np.int64)[:, None] + within + extra
    if (addresses[inside] % piece).any():
        raise Fault(f"access that is not aligned to {piece} bytes")
    return addresses, inside


def _read(wave: Wave, words: Array, offset: Array, scalar_offset: Array, size: int) -> Array:
    addresses, inside = _pieces(wave, words, offset, scalar_offset, size)
    data = np.zeros((*inside.shape, min(size, 4)), np.uint8)
    data[inside] = wave.blocks.memory.read(addresses[inside], min(size, 4))
    return data.reshape(-1, size)


def _load(
    wave: Wave, op: Op, words: Array, offset: Array, scalar_offset: Array, bits: Array
) -> Array:
    type = op.results[0].type
    return wave.scattered(wave.active(), _read(wave, words, offset, scalar_offset, type.size), type)


def _store(
    wave: Wave, op: Op, value: Array, words: Array, offset: Array, scalar_offset: Array, bits: Array
) -> None:
    addresses, inside = _pieces(wave, words, offset, scalar_offset, op.operands[0].type.size)
    data = as_bytes(wave.spread(value)[wave.active()]).reshape(*inside.shape, -1)
    wave.blocks.memory.write(addresses[inside], data[inside])


def _add(
    wave: Wave, op: Op, value: Array, words: Array, offset: Array, scalar_offset: Array, bits: Array
) -> Array:
    addresses, inside = _pieces(wave, words, offset, scalar_offset, 4)
    found = np.zeros((*inside.shape, 4), np.uint8)
    found[inside] = wave.combine(
        "add", addresses[inside], wave.spread(value)[wave.active()][inside]
    )
    return wave.scattered(wave.active(), found[:, 0], op.results[0].type)


def _load_to_shared(
    wave: Wave,
    op: Op,
    words: Array,
    target: Array,
    size: Array,
    offset: Array,
    scalar_offset: Array,
    *fixed: Array,
) -> None:
    (blocks, lanes), each = wave.active(), size.item()
    starts = wave.spread(wave.first_lane(target))[blocks, lanes, 0] + lanes * each
    places = wave.blocks.shared.places(blocks, starts, each)
    wave.write_shared(places, _read(wave, words, offset, scalar_offset, each), IN_FLIGHT)
    wave.state.setdefault("loads", []).append(places)


def _wait_for_loads(wave: Wave, op: Op, counts: Array) -> None:
    for places in wave.state.pop("loads", []):
        wave.blocks.shared.complete(places, wave.number, wave.clock, is_write=True)


MODELS: dict[str, Model] = {
    "matrix": matrix_product,
    "dpp8": _dpp8,
    "dot2": _dot2,
    "cvt.scalef32": _widen,
    "buffer.load": _load,
    "buffer.store": _store,
    "buffer.atomic.fadd": _add,
    "buffer.atomic.add": _add,
    "buffer.load.lds": _load_to_shared,
    "s_waitcnt": _wait_for_loads,
}
