"""Models of NVIDIA's instructions, so that its kernels can be tested without a card."""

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
)
from anygemm.backends.sim.memory import IN_FLIGHT, Array, Fault, Region
from anygemm.backends.sim.values import as_bytes, joined
from anygemm.formats import e4m3
from anygemm.lang import bf16
from anygemm.lang.trace import Op

_MAX_MBARRIERS = 128


def _per_thread(wave: Wave, *values: Array) -> list[Array]:
    """Gives the running threads' blocks, then their values."""
    threads = wave.active()
    return [threads[0], *(wave.spread(value)[threads][:, 0] for value in values)]


def _chunks(wave: Wave, blocks: Array, addresses: Array) -> Region:
    """Gives the 16 bytes of shared memory at each address."""
    if (addresses % 16).any():
        raise Fault("access that is not aligned to 16 bytes")
    return wave.blocks.shared.region(blocks, addresses, 16)


def _read_async(wave: Wave, region: Region) -> Array:
    """Starts a read of shared memory through the async proxy."""
    data = wave.read_shared(region, IN_FLIGHT)
    wave.blocks.shared.check_proxy_fence(region, wave.seen[PROXY_FENCE])
    return data


def _in_cluster(wave: Wave, blocks: Array, rank: Any) -> Array:
    if np.any(rank >= wave.blocks.cluster):
        raise Fault("access to a block outside the cluster")
    return np.asarray(blocks - blocks % wave.blocks.cluster + rank)


def _swizzled(addresses: Array) -> Array:
    return np.asarray(addresses ^ (addresses >> 7 & 7) << 4)


# Matrices


def _mma(wave: Wave, op: Op, a: Array, b: Array, c: Array) -> Array:
    running, (a_layout, b_layout, c_layout) = wave.whole_blocks(), op.detail.settings
    left = matrix_of(wave.spread(a)[running], a_layout)
    right = matrix_of(wave.spread(b)[running], b_layout)
    result = wave.spread(c).copy()
    result[running] = accumulate(left, right, result[running], c_layout)
    return result


def _matrix_rows(wave: Wave, address: Array, count: int) -> tuple[Array, Region]:
    running = wave.whole_blocks()
    return running, _chunks(wave, running[:, None], wave.spread(address)[running, : 8 * count, 0])


def _ldmatrix(wave: Wave, op: Op, address: Array) -> Array:
    type = op.results[0].type
    running, region = _matrix_rows(wave, address, type.length)
    matrices = wave.read_shared(region).view(np.uint16).reshape(-1, type.length, 8, 8)
    words = np.ascontiguousarray(matrices.mT if op.detail.settings[0] else matrices).view(np.uint32)
    return wave.scattered(running, as_bytes(words.reshape(-1, type.length, 32).mT), type)


def _stmatrix(wave: Wave, op: Op, address: Array, words: Array) -> None:
    running, region = _matrix_rows(wave, address, 4)
    matrices = as_bytes(wave.spread(words)[running].mT).view(np.uint16).reshape(-1, 4, 8, 8)
    rows = matrices.mT if op.detail.settings[0] else matrices
    wave.write_shared(region, as_bytes(rows).reshape(-1, 32, 16))


def _movmatrix(wave: Wave, op: Op, pair: Array) -> Array:
    wave.whole_blocks()
    return wave.spread(pair).reshape(-1, 8, 8).mT.reshape(*wave.shape, 2)


def _set_gt(wave: Wave, op: Op, pair: Array, limits: Array) -> Array:
    left, right = (as_bytes(x).view(bf16.dtype) for x in (pair, limits))
    return np.asarray((left > right) * np.uint16(0xFFFF)).view(np.uint32)


def _cvt_e4m3x2(wave: Wave, op: Op, low: Array, high: Array) -> Array:
    return e4m3.encode(joined([low, high])).view(np.uint16)


def _rcp(wave: Wave, op: Op, x: Array) -> Array:
    return np.asarray(1 / x)


def _prmt(wave: Wave, op: Op, low: Array, high: Array, selector: Array) -> Array:
    picks = (selector >> np.arange(0, 16, 4) & 15).astype(np.intp)
    return as_bytes(np.take_along_axis(as_bytes(joined([low, high])), picks, 2)).view(np.uint32)


def _smem_operand(wave: Wave, descriptor: Array, rows: Array, dtype: Any, mn_major: bool) -> Array:
    running, size = wave.whole_blocks(), dtype.itemsize
    fields = wave.spread(descriptor)[running, :1].astype(np.int64)
    start, leading, stride = ((fields >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    row, k = rows[:, None], np.arange(32 // size)
    is_swizzled = (fields >> 62).any()
    if not is_swizzled:
        offsets = row // 8 * stride + row % 8 * 16 + k * size // 16 * leading + k * size % 16
    elif mn_major:
        offsets = row // 64 * leading + row % 64 * size + k // 8 * stride + k % 8 * SWIZZLE_BYTES
    else:
        offsets = row // 8 * stride + row % 8 * SWIZZLE_BYTES + k * size
    addresses = _swizzled(start + offsets) if is_swizzled else start + offsets
    region = wave.blocks.shared.region(running[:, None, None], addresses, size)
    wave.state.setdefault("wgmma", [[]])[-1].append(region)
    return np.asarray(_read_async(wave, region).view(dtype)[..., 0])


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
    type, adds, *mn_major = op.detail.settings
    _check_wgmma_fence(wave, op, a_in_registers=len(mn_major) == 1)
    running, columns = wave.whole_blocks(), 2 * acc.shape[2]
    dtype = type.dtype
    right = _smem_operand(wave, b, np.arange(columns), dtype, mn_major[-1])
    if len(mn_major) == 2:
        left = _smem_operand(wave, a, wave.number % 4 * 16 + np.arange(16), dtype, mn_major[0])
    else:
        left = matrix_of(as_bytes(wave.spread(a)[running]).view(dtype), operand_layouts(type)[0])
    result = wave.spread(acc).copy()
    before = result[running] if adds else np.zeros_like(result[running])
    result[running] = accumulate(left, right, before, acc_layout(columns))
    return result


# Groups of asynchronous work


def _commit_group(name: str) -> Model:
    return lambda wave, op: wave.state.setdefault(name, [[]]).append([])


def _wait_group(name: str, writes: bool) -> Model:
    def wait(wave: Wave, op: Op) -> None:
        groups, shared = wave.state.setdefault(name, [[]]), wave.blocks.shared
        while len(groups) > 1 + sum(op.detail.settings):
            for region in groups.pop(0):
                shared.complete(region, wave.number, wave.clock, writes)

    return wait


def _cp_async(wave: Wave, op: Op, target: Array, source: Array, valid: Array) -> None:
    (size,) = op.detail.settings
    blocks, targets, sources, sizes = _per_thread(wave, target, source, valid)
    if (sources % size).any() or (targets % size).any():
        raise Fault(f"access that is not aligned to {size} bytes")
    inside, data = np.arange(size) < sizes[:, None], np.zeros((len(blocks), size), np.uint8)
    data[inside] = wave.memory.read((sources[:, None] + np.arange(size))[inside], 1)[:, 0]
    region = wave.blocks.shared.region(blocks, targets, size)
    wave.write_shared(region, data, IN_FLIGHT)
    wave.state.setdefault("cp.async", [[]])[-1].append(region)


# Mbarriers


class _Mbarriers:
    def __init__(self, wave: Wave) -> None:
        shape = wave.shape[0], _MAX_MBARRIERS
        self.init_wave, self.init_time = np.zeros((2, *shape), np.uint32)
        self.expected, self.missing, self.bytes, self.phase = np.zeros((4, *shape), np.int64)
        self.gathering, self.published = np.zeros((2, *shape, *wave.seen.shape), np.uint32)

    @classmethod
    def of(cls, wave: Wave) -> _Mbarriers:
        state: dict[str, _Mbarriers] = wave.blocks.state
        return state.get("mbarrier") or state.setdefault("mbarrier", cls(wave))

    def signal(self, wave: Wave, blocks: Any, addresses: Any, arrivals: int, bytes: Any) -> None:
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


def _mbarrier_init(wave: Wave, op: Op, address: Array, arrivals: Array) -> None:
    blocks, addresses, counts = _per_thread(wave, address, arrivals)
    barriers, at = _Mbarriers.of(wave), (blocks, addresses // 8)
    barriers.expected[at] = barriers.missing[at] = counts
    barriers.init_wave[at], barriers.init_time[at] = wave.number, wave.clock[wave.number]


def _mbarrier_arrive(wave: Wave, op: Op, address: Array, *expected_bytes: Array) -> None:
    blocks, addresses, *sizes = _per_thread(wave, address, *expected_bytes)
    _Mbarriers.of(wave).signal(wave, blocks, addresses, 1, sum(sizes))


def _cp_async_mbarrier_arrive(wave: Wave, op: Op, address: Array) -> None:
    for group in wave.state.pop("cp.async", []):
        for region in group:
            wave.blocks.shared.complete(region, wave.number, wave.clock, is_write=True)
    _mbarrier_arrive(wave, op, address)


def _fence_proxy_async(wave: Wave, op: Op) -> None:
    """It also covers other waves' writes, if a barrier has told this wave of them."""
    wave.record(PROXY_FENCE)
    others = np.arange(len(wave.clock)) != wave.number
    wave.seen[PROXY_FENCE, others] = wave.clock[others]


def _mbarrier_wait(wave: Wave, op: Op, address: Array, parity: Array) -> Waiting:
    blocks, addresses, parities = _per_thread(wave, address, parity)
    barriers, at = _Mbarriers.of(wave), (blocks, addresses // 8)
    yield lambda: bool((barriers.phase[at] != parities).all())
    np.maximum(wave.seen, barriers.published[at].max(axis=0), out=wave.seen)


def _named_barrier(wave: Wave, op: Op, number: Array) -> Waiting:
    return wave.meet(int(number.flat[0]), lambda: op.detail.settings[0] // 32)


def _named_barrier_arrive(wave: Wave, op: Op, number: Array) -> None:
    wave.arrive(int(number.flat[0]))


def _ld_shared_cluster(wave: Wave, op: Op, address: Array, rank: Array) -> Array:
    blocks, addresses, ranks = _per_thread(wave, address, rank)
    data = wave.read_shared(_chunks(wave, _in_cluster(wave, blocks, ranks), addresses))
    return wave.scattered(wave.active(), data, op.results[0].type)


# TMA


def _box(bound: tuple[TensorMap, int], start: int, corner: list[int]) -> tuple[Array, Array, Array]:
    """Gives each element's smem offset, its global address, and whether it is in bounds."""
    map, pointer = bound
    base = pointer + map.offset
    if start % (1024 if map.swizzled else 128) or any(n % 16 for n in (base, *map.strides)):
        raise Fault("TMA copy that is not aligned")
    if max(map.box) > 256 or corner[0] * map.element_bytes % 16:
        raise Fault("TMA copy of a box that is too large, or starts off a 16-byte boundary")
    at = np.indices(map.box[::-1]).reshape(len(map.box), -1)[::-1].T + corner
    addresses = base + at @ (map.element_bytes, *map.strides)
    offsets = start + np.arange(len(at)) * map.element_bytes
    inside = np.asarray(((at >= 0) & (at < map.extents)).all(axis=1))
    return _swizzled(offsets) if map.swizzled else offsets, addresses, inside


def _tma_load(wave: Wave, op: Op, target: Array, bound: Any, barrier: Array, *at: Array) -> None:
    size, barriers = bound[0].element_bytes, _Mbarriers.of(wave)
    fenced = np.maximum(wave.seen[PROXY_FENCE], wave.seen[MBARRIER_INIT_FENCE])
    for block, start, done, *corner in zip(*_per_thread(wave, target, barrier, *at), strict=True):
        if barriers.init_time[block, done // 8] > fenced[barriers.init_wave[block, done // 8]]:
            raise Fault("a fence.mbarrier_init or fence.proxy.async is missing after mbarrier.init")
        offsets, addresses, inside = _box(bound, start, corner)
        data = np.zeros((len(offsets), size), np.uint8)
        data[inside] = wave.memory.read(addresses[inside], size)
        wave.write_shared(wave.blocks.shared.region(block, offsets, size), data, by_tma=True)
        barriers.signal(wave, block, done, 0, -data.size)


def _tma_store(wave: Wave, op: Op, source: Array, bound: Any, *at: Array) -> None:
    if bound[0].extents[0] * bound[0].element_bytes % 16:
        raise Fault("TMA store to lines that end within 16 bytes, which it writes whole")
    groups = wave.state.setdefault("tensor.store", [[]])
    for block, start, *corner in zip(*_per_thread(wave, source, *at), strict=True):
        offsets, addresses, inside = _box(bound, start, corner)
        region = wave.blocks.shared.region(block, offsets, bound[0].element_bytes)
        wave.memory.write(addresses[inside], _read_async(wave, region)[inside])
        groups[-1].append(region)
    groups.append([])


def _nothing(*operands: Any) -> None:
    """Models an instruction that only affects timing."""


MODELS: dict[str, Model] = {
    "mma": _mma,
    "ldmatrix": _ldmatrix,
    "stmatrix": _stmatrix,
    "movmatrix": _movmatrix,
    "prmt": _prmt,
    "rcp": _rcp,
    "select_bits": lambda wave, op, mask, ones, zeros: ones & mask | zeros & ~mask,
    "set.gt": _set_gt,
    "cvt.e4m3x2": _cvt_e4m3x2,
    "cp.async": _cp_async,
    "cp.async.commit_group": _commit_group("cp.async"),
    "cp.async.wait_group": _wait_group("cp.async", writes=True),
    "wgmma": _wgmma,
    "wgmma.commit_group": _commit_group("wgmma"),
    "wgmma.wait_group": _wait_group("wgmma", writes=False),
    "mbarrier.init": _mbarrier_init,
    "mbarrier.expect": _mbarrier_arrive,
    "mbarrier.arrive": _mbarrier_arrive,
    "cp.async.mbarrier.arrive": _cp_async_mbarrier_arrive,
    "mbarrier.wait": _mbarrier_wait,
    "bar.sync": _named_barrier,
    "bar.arrive": _named_barrier_arrive,
    "barrier.cluster": lambda wave, op: wave.meet("cluster", lambda: len(wave.blocks.running)),
    "ld.shared::cluster": _ld_shared_cluster,
    "tensor.load": _tma_load,
    "tensor.store": _tma_store,
    "tensor.wait": _wait_group("tensor.store", writes=False),
    "fence_operand": lambda wave, op, x: x,
    "wgmma.fence": _wgmma_fence,
    "fence.proxy.async": _fence_proxy_async,
    "fence.mbarrier_init": lambda wave, op: wave.record(MBARRIER_INIT_FENCE),
    "griddepcontrol.wait": lambda wave, op: wave.record(PDL_WAIT),
    "griddepcontrol.launch_dependents": _nothing,
    "bar.warp.sync": _nothing,
    "prefetch": _nothing,
    "setmaxnreg": _nothing,
}
