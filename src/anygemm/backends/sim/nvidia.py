"""Models of NVIDIA's instructions, so that its schedules can be tested without a card."""

from __future__ import annotations

from typing import Any

import numpy as np

from anygemm.backends.nvidia.ptx.sm80 import operand_layouts
from anygemm.backends.nvidia.ptx.tma import SWIZZLE_BYTES, TensorMap
from anygemm.backends.nvidia.ptx.wgmma import acc_layout
from anygemm.backends.sim.machine import (
    MBARRIER_INIT_FENCE,
    PDL_WAIT,
    PROXY_FENCE,
    Model,
    Waiting,
    Wave,
    accumulate,
    matrix_of,
    matrix_product,
)
from anygemm.backends.sim.memory import IN_FLIGHT, Array, Fault, Places
from anygemm.backends.sim.values import as_bytes, joined
from anygemm.formats import e4m3
from anygemm.lang import bf16, u8
from anygemm.lang.trace import Op

_MAX_BARRIERS = 128


def _of_threads(wave: Wave, *values: Array) -> list[Array]:
    """The running threads' blocks, then their values."""
    threads = wave.active()
    return [threads[0], *(wave.spread(value)[threads][:, 0] for value in values)]


def _lines(wave: Wave, blocks: Array, addresses: Array) -> Places:
    if (addresses % 16).any():
        raise Fault("access that is not aligned to 16 bytes")
    return wave.blocks.shared.places(blocks, addresses, 16)


def _read_async(wave: Wave, places: Places) -> Array:
    """Starts a read of shared memory through the async proxy."""
    data = wave.read_shared(places, IN_FLIGHT)
    wave.blocks.shared.check_proxy_fence(places, wave.seen[PROXY_FENCE])
    return data


def _in_cluster(wave: Wave, blocks: Array, rank: Any) -> Array:
    if np.any(rank >= wave.blocks.cluster):
        raise Fault("access to a block outside the cluster")
    return np.asarray(blocks - blocks % wave.blocks.cluster + rank)


def _swizzled(addresses: Array) -> Array:
    return np.asarray(addresses ^ (addresses >> 7 & 7) << 4)


# Matrices


def _matrix_places(wave: Wave, address: Array, count: int) -> tuple[Array, Places]:
    running = wave.whole_blocks()
    return running, _lines(wave, running[:, None], wave.spread(address)[running, : 8 * count, 0])


def _ldmatrix(wave: Wave, op: Op, address: Array) -> Array:
    type = op.results[0].type
    running, places = _matrix_places(wave, address, type.length)
    matrices = wave.read_shared(places).view(np.uint16).reshape(-1, type.length, 8, 8)
    words = np.ascontiguousarray(matrices.mT if op.detail.settings[0] else matrices).view(np.uint32)
    return wave.scattered(running, as_bytes(words.reshape(-1, type.length, 32).mT), type)


def _stmatrix(wave: Wave, op: Op, address: Array, words: Array) -> None:
    running, places = _matrix_places(wave, address, 4)
    matrices = as_bytes(wave.spread(words)[running].mT).view(np.uint16).reshape(-1, 4, 8, 8)
    wave.write_shared(
        places, as_bytes(matrices.mT if op.detail.settings[0] else matrices).reshape(-1, 32, 16)
    )


def _movmatrix(wave: Wave, op: Op, pair: Array) -> Array:
    wave.whole_blocks()
    return wave.spread(pair).reshape(-1, 8, 8).mT.reshape(*wave.shape, 2)


def _exceeds(wave: Wave, op: Op, pair: Array, limits: Array) -> Array:
    left, right = (as_bytes(x).view(bf16.dtype) for x in (pair, limits))
    return np.asarray((left > right) * np.uint16(0xFFFF)).view(np.uint32)


def _to_e4m3(wave: Wave, op: Op, low: Array, high: Array) -> Array:
    return e4m3.encode(joined([low, high])).view(np.uint16)


def _prmt(wave: Wave, op: Op, low: Array, high: Array, selector: Array) -> Array:
    picks = (selector >> np.arange(0, 16, 4) & 15).astype(np.intp)
    return as_bytes(np.take_along_axis(as_bytes(joined([low, high])), picks, 2)).view(np.uint32)


def _shared_operand(wave: Wave, descriptor: Array, rows: Array, dtype: Any, turned: bool) -> Array:
    running, size = wave.whole_blocks(), dtype.itemsize
    fields = wave.spread(descriptor)[running, :1].astype(np.int64)
    start, leading, stride = ((fields >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    row, k = rows[:, None], np.arange(32 // size)
    is_swizzled = (fields >> 62).any()
    if not is_swizzled:
        offsets = row // 8 * stride + row % 8 * 16 + k * size // 16 * leading + k * size % 16
    elif turned:
        offsets = row // 64 * leading + row % 64 * size + k // 8 * stride + k % 8 * SWIZZLE_BYTES
    else:
        offsets = row // 8 * stride + row % 8 * SWIZZLE_BYTES + k * size
    addresses = _swizzled(start + offsets) if is_swizzled else start + offsets
    places = wave.blocks.shared.places(running[:, None, None], addresses, size)
    wave.state.setdefault("wgmma", [[]])[-1].append(places)
    return _read_async(wave, places).view(dtype)[..., 0]


def _wgmma_fence(wave: Wave, op: Op) -> None:
    wave.unfenced = {}


def _check_wgmma_fence(wave: Wave, op: Op, a_in_registers: bool) -> None:
    if wave.unfenced is None:
        raise Fault("a wgmma.fence is missing before the warpgroup's first wgmma")
    acc_writer, a_writer = (wave.unfenced.get(x.number) for x in op.operands[:2])
    if acc_writer and acc_writer.name == "instruction" and acc_writer.detail.name == "wgmma":
        # Only wgmmas of one shape may chain on an accumulator.
        acc_writer = None if acc_writer.results[0].type == op.results[0].type else acc_writer
    if writer := acc_writer or (a_in_registers and a_writer):
        what, (file, line) = "accumulator" if acc_writer else "A fragment", writer.line
        raise Fault(f"a wgmma.fence is missing after the write to the {what} at {file}:{line}")


def _wgmma(wave: Wave, op: Op, acc: Array, a: Array, b: Array) -> Array:
    type, adds, *turned = op.detail.settings
    _check_wgmma_fence(wave, op, a_in_registers=len(turned) == 1)
    running, columns = wave.whole_blocks(), 2 * acc.shape[2]
    dtype = np.dtype("float8_e4m3fn") if type == u8 else type.dtype
    right = _shared_operand(wave, b, np.arange(columns), dtype, turned[-1])
    if len(turned) == 2:
        left = _shared_operand(wave, a, wave.number % 4 * 16 + np.arange(16), dtype, turned[0])
    else:
        left = matrix_of(as_bytes(wave.spread(a)[running]).view(dtype), operand_layouts(type)[0])
    result = wave.spread(acc).copy()
    before = result[running] if adds else np.zeros_like(result[running])
    result[running] = accumulate(left, right, before, acc_layout(columns))
    return result


# Groups of asynchronous work


def _commit(name: str) -> Model:
    return lambda wave, op: wave.state.setdefault(name, [[]]).append([])


def _wait(name: str, writes: bool) -> Model:
    def wait(wave: Wave, op: Op) -> None:
        groups, shared = wave.state.setdefault(name, [[]]), wave.blocks.shared
        while len(groups) > 1 + sum(op.detail.settings):
            for places in groups.pop(0):
                shared.complete(places, wave.number, wave.clock, writes)

    return wait


def _copy_async(wave: Wave, op: Op, target: Array, source: Array, valid: Array) -> None:
    (size,), (blocks, targets, sources, sizes) = (
        op.detail.settings,
        _of_threads(wave, target, source, valid),
    )
    if (sources % size).any() or (targets % size).any():
        raise Fault(f"access that is not aligned to {size} bytes")
    inside, data = np.arange(size) < sizes[:, None], np.zeros((len(blocks), size), np.uint8)
    data[inside] = wave.memory.read((sources[:, None] + np.arange(size))[inside], 1)[:, 0]
    places = wave.blocks.shared.places(blocks, targets, size)
    wave.write_shared(places, data, IN_FLIGHT)
    wave.state.setdefault("cp.async", [[]])[-1].append(places)


# Mbarriers


class _Barriers:
    def __init__(self, wave: Wave) -> None:
        shape = wave.shape[0], _MAX_BARRIERS
        self.init_wave, self.init_time = np.zeros((2, *shape), np.uint32)
        self.expected, self.missing, self.bytes, self.phase = np.zeros((4, *shape), np.int64)
        self.gathering, self.published = np.zeros((2, *shape, *wave.seen.shape), np.uint32)

    @classmethod
    def of(cls, wave: Wave) -> _Barriers:
        state = wave.blocks.state
        if "mbarrier" not in state:
            state["mbarrier"] = cls(wave)
        found: _Barriers = state["mbarrier"]
        return found

    def signal(
        self, wave: Wave, blocks: Array, addresses: Array, arrivals: int, bytes: Any
    ) -> None:
        at = blocks, addresses // 8
        np.subtract.at(self.missing, at, arrivals)
        np.add.at(self.bytes, at, bytes)
        if (self.missing[at] < 0).any():
            raise Fault("more arrivals at an mbarrier than it was set up for")
        self.gathering[at] = np.maximum(self.gathering[at], wave.seen)
        wave.clock[wave.number] += 1
        over = (self.missing == 0) & (self.bytes == 0) & (self.expected > 0)
        self.missing[over], self.published[over] = self.expected[over], self.gathering[over]
        self.phase[over] ^= 1


def _initialise(wave: Wave, op: Op, address: Array, arrivals: Array) -> None:
    blocks, addresses, counts = _of_threads(wave, address, arrivals)
    barriers, at = _Barriers.of(wave), (blocks, addresses // 8)
    barriers.expected[at] = barriers.missing[at] = counts
    barriers.init_wave[at], barriers.init_time[at] = wave.number, wave.clock[wave.number]


def _expect(wave: Wave, op: Op, address: Array, bytes: Array) -> None:
    blocks, addresses, sizes = _of_threads(wave, address, bytes)
    _Barriers.of(wave).signal(wave, blocks, addresses, 1, sizes)


def _arrive(wave: Wave, op: Op, address: Array) -> None:
    blocks, addresses = _of_threads(wave, address)
    _Barriers.of(wave).signal(wave, blocks, addresses, 1, 0)


def _await_phase(wave: Wave, op: Op, address: Array, parity: Array) -> Waiting:
    blocks, addresses, parities = _of_threads(wave, address, parity)
    barriers, at = _Barriers.of(wave), (blocks, addresses // 8)
    yield lambda: bool((barriers.phase[at] != parities).all())
    np.maximum(wave.seen, barriers.published[at].max(axis=0), out=wave.seen)


def _team_barrier(wave: Wave, op: Op, number: Array) -> Waiting:
    return wave.meet(int(number.flat[0]), lambda: op.detail.settings[0] // 32)


def _load_remote(wave: Wave, op: Op, address: Array, rank: Array) -> Array:
    blocks, addresses, ranks = _of_threads(wave, address, rank)
    data = wave.read_shared(_lines(wave, _in_cluster(wave, blocks, ranks), addresses))
    return wave.scattered(wave.active(), data, op.results[0].type)


# Tensor copies


def _box(bound: tuple[TensorMap, int], start: int, corner: list[int]) -> tuple[Array, Array, Array]:
    """For each element: its place in shared memory, its address, and whether it exists."""
    map, pointer = bound
    if start % (1024 if map.swizzled else 128) or any(
        n % 16 for n in (pointer + map.offset, *map.strides)
    ):
        raise Fault("tensor copy that is not aligned")
    if max(map.box) > 256 or corner[0] * map.element_bytes % 16:
        raise Fault("tensor copy of a box that is too large, or starts off a 16-byte boundary")
    at = np.indices(map.box[::-1]).reshape(len(map.box), -1)[::-1].T + corner
    addresses = pointer + map.offset + at @ (map.element_bytes, *map.strides)
    places = start + np.arange(len(at)) * map.element_bytes
    inside = np.asarray(((at >= 0) & (at < map.extents)).all(axis=1))
    return _swizzled(places) if map.swizzled else places, addresses, inside


def _load_box(wave: Wave, op: Op, target: Array, bound: Any, barrier: Array, *at: Array) -> None:
    size, barriers = bound[0].element_bytes, _Barriers.of(wave)
    fenced = np.maximum(wave.seen[PROXY_FENCE], wave.seen[MBARRIER_INIT_FENCE])
    for block, start, done, *corner in zip(*_of_threads(wave, target, barrier, *at), strict=True):
        if barriers.init_time[block, done // 8] > fenced[barriers.init_wave[block, done // 8]]:
            raise Fault("a fence.mbarrier_init or fence.proxy.async is missing after mbarrier.init")
        places, addresses, inside = _box(bound, start, corner)
        data = np.zeros((len(places), size), np.uint8)
        data[inside] = wave.memory.read(addresses[inside], size)
        wave.write_shared(wave.blocks.shared.places(block, places, size), data, by_tma=True)
        barriers.signal(wave, np.array([block]), np.array([done]), 0, -data.size)


def _store_box(wave: Wave, op: Op, source: Array, bound: Any, *at: Array) -> None:
    if bound[0].extents[0] * bound[0].element_bytes % 16:
        raise Fault("tensor store to lines that end within 16 bytes, which it writes whole")
    groups = wave.state.setdefault("tensor.store", [[]])
    for block, start, *corner in zip(*_of_threads(wave, source, *at), strict=True):
        offsets, addresses, inside = _box(bound, start, corner)
        places = wave.blocks.shared.places(block, offsets, bound[0].element_bytes)
        wave.memory.write(addresses[inside], _read_async(wave, places)[inside])
        groups[-1].append(places)
    groups.append([])


def _nothing(*operands: Any) -> None:
    """For what only affects timing."""


MODELS: dict[str, Model] = {
    "mma": matrix_product,
    "ldmatrix": _ldmatrix,
    "stmatrix": _stmatrix,
    "movmatrix": _movmatrix,
    "prmt": _prmt,
    "select_bits": lambda wave, op, mask, ones, zeros: ones & mask | zeros & ~mask,
    "set.gt": _exceeds,
    "cvt.e4m3x2": _to_e4m3,
    "cp.async": _copy_async,
    "cp.async.commit_group": _commit("cp.async"),
    "cp.async.wait_group": _wait("cp.async", writes=True),
    "wgmma": _wgmma,
    "wgmma.commit_group": _commit("wgmma"),
    "wgmma.wait_group": _wait("wgmma", writes=False),
    "mbarrier.init": _initialise,
    "mbarrier.expect": _expect,
    "mbarrier.arrive": _arrive,
    "mbarrier.wait": _await_phase,
    "bar.sync": _team_barrier,
    "barrier.cluster": lambda wave, op: wave.meet("cluster", lambda: len(wave.blocks.running)),
    "ld.shared::cluster": _load_remote,
    "tensor.load": _load_box,
    "tensor.store": _store_box,
    "tensor.wait": _wait("tensor.store", writes=False),
    "fence_operand": lambda wave, op, x: x,
    "wgmma.fence": _wgmma_fence,
    "fence.proxy.async": lambda wave, op: wave.record(PROXY_FENCE),
    "fence.mbarrier_init": lambda wave, op: wave.record(MBARRIER_INIT_FENCE),
    "griddepcontrol.wait": lambda wave, op: wave.record(PDL_WAIT),
    "griddepcontrol.launch_dependents": _nothing,
    "bar.warp.sync": _nothing,
    "prefetch": _nothing,
    "setmaxnreg": _nothing,
}
