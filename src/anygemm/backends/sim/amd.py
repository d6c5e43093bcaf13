"""Models of AMD's instructions. Accumulation is exact until one last rounding."""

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
        codes = unpack(as_bytes(registers), element.bits, layout.slot_count)
        return element.values[matrix_of(codes, layout)]
    held = as_bytes(registers).view(element.dtype).astype(np.float64)
    if element.bits == 16 and wave.blocks.kernel.target.name == "gfx90a":
        held[abs(held) < 2.0 ** (1 - element.bias)] = 0
    return matrix_of(held, layout)


def _scales(mma: Matrix, which: int, registers: Array) -> Array:
    assert mma.scales is not None
    layout, type, pick = mma.scales.layout, mma.scales.types[which], mma.scales.picks[which]
    codes = as_bytes(registers)
    if layout.slot_count == 1:
        codes = codes[..., pick : pick + 1]
    else:
        codes = np.tile(codes[:, 16 * pick :][:, :16], (1, 2, 1))
    grid = matrix_of(codes, layout)
    scales = type.values[grid] * np.where((type == ue4m3) & (grid > 127), -1, 1)
    return np.asarray(scales.repeat(mma.shape[2] // layout.shape[1], axis=2))


def _mma(wave: Wave, op: Op, *operands: Array) -> Array:
    (mma, order), running = op.detail.settings, wave.whole_blocks()
    a, b, c, *scales = (wave.spread(operands[i])[running] for i in order)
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


def _cvt_scalef32(
    wave: Wave, op: Op, words: Array, scale: Array, part: Array | None = None
) -> Array:
    (element,), type = op.detail.settings, op.results[0].type
    first = 0 if part is None else 2 * int(part.item())
    codes = unpack(as_bytes(words), element.bits, first + type.length)[..., first:]
    factor = e8m0.values[scale.view(np.uint32) >> 23 & 0xFF]
    return np.asarray(element.values[codes] * factor).astype(type.dtype)


# Buffers


def _dwords(wave: Wave, rsrc: Array, voffset: Array, soffset: Array, size: int) -> list[Array]:
    """Gives the address of each dword of each running thread, and whether it is in bounds."""
    for uniform in (rsrc, soffset):
        wave.first_lane(uniform)
    threads, features = wave.active(), wave.blocks.kernel.target.features
    low, high = (np.ascontiguousarray(wave.spread(rsrc)[threads]).view(np.uint64)).T
    if "gfx1250" in features:
        base, flags = low & (1 << 57) - 1, high >> 38
        limit = low >> 57 | (high & (1 << 38) - 1) << 7
    else:
        base, limit, flags = low, high & 0xFFFFFFFF, high >> 32
    raw_flags = next(word for name, word in _WORD_3.items() if name in features)
    if (flags != raw_flags).any() or (base >> 48).any():
        raise Fault("the buffer descriptor is not one for raw access on this target")
    unit = min(size, 4)
    starts = wave.spread(voffset)[threads].view(np.uint32).astype(np.int64)
    within, extra = starts + np.arange(0, size, unit), wave.spread(soffset)[threads]
    limits = limit.astype(np.int64)[:, None]
    inside = within + unit <= limits
    if (inside != (within + extra + unit <= limits)).any():
        raise Fault("whether this is in range depends on soffset, and chips differ on that")
    if "gfx9" not in features and (inside.any(axis=1) != inside.all(axis=1)).any():
        raise Fault("access across the end of a buffer, which only CDNA checks word by word")
    addresses = base.astype(np.int64)[:, None] + within + extra
    if (addresses[inside] % unit).any():
        raise Fault(f"access that is not aligned to {unit} bytes")
    return [addresses, inside]


def _read(wave: Wave, rsrc: Array, voffset: Array, soffset: Array, size: int) -> Array:
    addresses, inside = _dwords(wave, rsrc, voffset, soffset, size)
    data = np.zeros((*inside.shape, min(size, 4)), np.uint8)
    data[inside] = wave.memory.read(addresses[inside], min(size, 4))
    return data.reshape(-1, size)


def _load(wave: Wave, op: Op, rsrc: Array, voffset: Array, soffset: Array, aux: Array) -> Array:
    type = op.results[0].type
    return wave.scattered(wave.active(), _read(wave, rsrc, voffset, soffset, type.size), type)


def _store(wave: Wave, op: Op, *operands: Array) -> None:
    value, rsrc, voffset, soffset, _ = operands
    addresses, inside = _dwords(wave, rsrc, voffset, soffset, op.operands[0].type.size)
    data = as_bytes(wave.spread(value)[wave.active()]).reshape(*inside.shape, -1)
    wave.memory.write(addresses[inside], data[inside])


def _atomic_add(wave: Wave, op: Op, *operands: Array) -> Array:
    value, rsrc, voffset, soffset, _ = operands
    addresses, inside = _dwords(wave, rsrc, voffset, soffset, 4)
    found = np.zeros((*inside.shape, 4), np.uint8)
    found[inside] = wave.atomic("add", addresses[inside], wave.spread(value)[wave.active()][inside])
    return wave.scattered(wave.active(), found[:, 0], op.results[0].type)


def _load_lds(wave: Wave, op: Op, *operands: Array) -> None:
    rsrc, target, size, voffset, soffset, *_ = operands
    (blocks, lanes), each = wave.active(), size.item()
    starts = wave.spread(wave.first_lane(target))[blocks, lanes, 0] + lanes * each
    region = wave.blocks.shared.region(blocks, starts, each)
    wave.write_shared(region, _read(wave, rsrc, voffset, soffset, each), IN_FLIGHT)
    wave.state.setdefault("loads", []).append(region)


def _s_waitcnt(wave: Wave, op: Op, counts: Array) -> None:
    for region in wave.state.pop("loads", []):
        wave.blocks.shared.complete(region, wave.number, wave.clock, is_write=True)


MODELS: dict[str, Model] = {
    "matrix": _mma,
    "dpp8": _dpp8,
    "dot2": _dot2,
    "cvt.scalef32": _cvt_scalef32,
    "buffer.load": _load,
    "buffer.store": _store,
    "buffer.atomic.fadd": _atomic_add,
    "buffer.atomic.add": _atomic_add,
    "buffer.load.lds": _load_lds,
    "s_waitcnt": _s_waitcnt,
}
