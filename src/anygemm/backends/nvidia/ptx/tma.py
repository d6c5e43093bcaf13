"""TMA, and what came with it in sm_90: `mbarrier`s, the async proxy and clusters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from anygemm.backends.nvidia.ptx.sm80 import PTX_TYPES, ptx
from anygemm.lang.memory import Pointer, argument, shared
from anygemm.lang.types import global_address, i32, shared_address, u32, u64
from anygemm.lang.values import Index, Value

__instructions__ = True

SWIZZLE_BYTES = 128
"""The length of a row of a swizzle atom, whose 16-byte chunks are permuted by the row's number."""

_ptx = partial(ptx, needs="tma")


# Mbarriers


@dataclass(frozen=True, eq=False)
class Mbarriers:
    """An array of `mbarrier`s. Each flips its phase when all arrivals and bytes are in."""

    start: Pointer

    @classmethod
    def allocate(cls, count: int) -> Mbarriers:
        return cls(shared(u64, count))

    def init(self, which: Index, arrivals: int) -> None:
        text = "mbarrier.init.shared::cta.b64 [%0], %1;"
        _ptx("mbarrier.init", text, [], [shared_address, i32]).issue(self.start + which, arrivals)

    def arrive_expect_tx(self, which: Index, bytes: Index) -> None:
        text = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
        _ptx("mbarrier.expect", text, [], [shared_address, i32]).issue(self.start + which, bytes)

    def arrive(self, which: Index) -> None:
        text = "mbarrier.arrive.shared::cta.b64 _, [%0];"
        _ptx("mbarrier.arrive", text, [], [shared_address]).issue(self.start + which)

    def arrive_after_cp_async(self, which: Index) -> None:
        """Arrives once this thread's `cp.async`s have landed, and goes on meanwhile."""
        text = "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
        _ptx("cp.async.mbarrier.arrive", text, [], [shared_address]).issue(self.start + which)

    def wait(self, which: Index, phase: Index) -> None:
        """Waits until the phase of that parity is over."""
        test = "mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;"
        text = f"{{ .reg .pred over; again: {test} @!over bra again; }}"
        _ptx("mbarrier.wait", text, [], [shared_address, i32]).issue(self.start + which, phase)


def fence_mbarrier_init() -> None:
    _ptx("fence.mbarrier_init", "fence.mbarrier_init.release.cluster;").issue()
    fence_proxy_async()


def fence_proxy_async() -> None:
    """Makes the stores to shared memory that this thread has seen visible to TMA and `wgmma`."""
    _ptx("fence.proxy.async", "fence.proxy.async.shared::cta;").issue()


def named_barrier(number: Index, threads: int) -> None:
    """Synchronizes some of the block's threads. Barrier 0 belongs to the whole block."""
    _ptx("bar.sync", f"bar.sync %0, {threads};", [], [i32], settings=(threads,)).issue(number)


def named_barrier_arrive(number: Index, threads: int) -> None:
    """Counts towards a named barrier, but does not wait for it."""
    _ptx("bar.arrive", f"bar.arrive %0, {threads};", [], [i32], settings=(threads,)).issue(number)


def cluster_barrier() -> None:
    """Synchronizes all threads of the cluster that have not ended."""
    _ptx("barrier.cluster", "barrier.cluster.arrive; barrier.cluster.wait;").issue()


def ld_shared_cluster(place: Pointer, rank: Index) -> Value:
    """Loads 16 bytes from the same address in the shared memory of a block of this cluster."""
    load = f"ld.shared::cluster.v4.{PTX_TYPES[place.type]} {{%0}}, [there];"
    text = f"{{ .reg .b32 there; mapa.shared::cluster.u32 there, %1, %2; {load} }}"
    return _ptx("ld.shared::cluster", text, [place.type.x(4)], [shared_address, i32])(place, rank)


# TMA


class TensorMap(NamedTuple):
    """An array and the box that one copy moves, innermost axis first. Outside it reads zeros."""

    base: str
    offset: int
    element_bytes: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    """The stride in bytes of every axis but the first."""
    box: tuple[int, ...]
    swizzled: bool


def tensor_map(name: str) -> Value:
    return argument(name, global_address, record_bytes=128)


def prefetch_map(map: Value) -> None:
    _ptx("prefetch", "prefetch.tensormap [%0];", [], [global_address]).issue(map)


def load(target: Pointer, map: Value, at: Sequence[Index], barrier: Pointer) -> None:
    places = ", ".join(f"%{3 + i}" for i in range(len(at)))
    text = (
        f"cp.async.bulk.tensor.{len(at)}d.shared::cluster.global.mbarrier::complete_tx::bytes "
        f"[%0], [%1, {{{places}}}], [%2];"
    )
    operands = [shared_address, global_address, shared_address, *[i32] * len(at)]
    _ptx("tensor.load", text, [], operands).issue(target, map, barrier, *at)


def store(source: Pointer, map: Value, at: Sequence[Index]) -> None:
    places = ", ".join(f"%{2 + i}" for i in range(len(at)))
    text = (
        f"cp.async.bulk.tensor.{len(at)}d.global.shared::cta.bulk_group [%1, {{{places}}}], [%0]; "
        "cp.async.bulk.commit_group;"
    )
    operands = [shared_address, global_address, *[i32] * len(at)]
    _ptx("tensor.store", text, [], operands).issue(source, map, *at)


def wait_for_stores() -> None:
    """Waits until this thread's TMA stores have read their shared memory."""
    _ptx("tensor.wait", "cp.async.bulk.wait_group.read 0;").issue()


def stmatrix(row: Pointer, words: Value, transposed: bool) -> None:
    """Stores four 8 x 8 matrices, as the inverse of `ldmatrix`."""
    text = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 [%0], {{%1}};"
    _ptx("stmatrix", text, [], [shared_address, u32.x(4)], settings=(transposed,)).issue(row, words)
