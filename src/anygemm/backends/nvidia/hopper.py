"""Hopper's own instructions: barriers in memory, tensor copies, clusters and `wgmma`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from anygemm.backends.nvidia import instructions
from anygemm.backends.nvidia.instructions import PTX_TYPES, SUMS
from anygemm.lang import (
    Digit,
    Index,
    LaneLayout,
    Pointer,
    Type,
    Value,
    Variable,
    argument,
    global_address,
    i32,
    shared,
    shared_address,
    u32,
    u64,
)
from anygemm.operand import Slot

__instructions__ = True

WARPGROUP = 128
SWIZZLE_BYTES = 128
"""A swizzled tile has lines this long, whose 16-byte pieces are permuted by the line's number."""

ptx = partial(instructions.ptx, needs="sm_90a")


# Barriers


@dataclass(frozen=True, eq=False)
class Barriers:
    """An array of `mbarrier`s. Each flips its phase when all arrivals and bytes are in."""

    start: Pointer

    @classmethod
    def allocate(cls, count: int) -> Barriers:
        return cls(shared(u64, count))

    def initialise(self, which: Index, arrivals: int) -> None:
        text = "mbarrier.init.shared::cta.b64 [%0], %1;"
        ptx("mbarrier.init", text, [], [shared_address, i32]).issue(self.start + which, arrivals)

    def arrive_expecting(self, which: Index, bytes: int) -> None:
        text = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
        ptx("mbarrier.expect", text, [], [shared_address, i32]).issue(self.start + which, bytes)

    def arrive(self, which: Index) -> None:
        text = "mbarrier.arrive.shared::cta.b64 _, [%0];"
        ptx("mbarrier.arrive", text, [], [shared_address]).issue(self.start + which)

    def wait(self, which: Index, phase: Index) -> None:
        """Until the phase of that parity is over."""
        test = "mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;"
        text = f"{{ .reg .pred over; again: {test} @!over bra again; }}"
        ptx("mbarrier.wait", text, [], [shared_address, i32]).issue(self.start + which, phase)


def publish_barriers() -> None:
    ptx("fence", "fence.mbarrier_init.release.cluster;").issue()
    publish_to_copies()


def publish_to_copies() -> None:
    """Makes this thread's stores to shared memory visible to tensor copies."""
    ptx("fence", "fence.proxy.async.shared::cta;").issue()


def team_barrier(number: Index, threads: int) -> None:
    """Number 0 is the whole block's."""
    ptx("bar.sync", f"bar.sync %0, {threads};", [], [i32], settings=(threads,)).issue(number)


def cluster_barrier() -> None:
    """For all threads of the cluster that have not ended."""
    ptx("barrier.cluster", "barrier.cluster.arrive; barrier.cluster.wait;").issue()


def load_from_block(place: Pointer, rank: Index) -> Value:
    """16 bytes from the same place in the shared memory of a block of this cluster."""
    load = f"ld.shared::cluster.v4.{PTX_TYPES[place.type]} {{%0}}, [there];"
    text = f"{{ .reg .b32 there; mapa.shared::cluster.u32 there, %1, %2; {load} }}"
    return ptx("ld.shared::cluster", text, [place.type.x(4)], [shared_address, i32])(place, rank)


# Tensor copies


class TensorMap(NamedTuple):
    """An array and the box that one copy moves, innermost axis first. Outside it reads zeros."""

    slot: Slot
    offset: int
    element_bytes: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, of every axis but the first."""
    box: tuple[int, ...]
    swizzled: bool


def tensor_map(name: str) -> Value:
    return argument(name, global_address, record_bytes=128)


def prefetch_map(map: Value) -> None:
    ptx("prefetch", "prefetch.tensormap [%0];", [], [global_address]).issue(map)


def load_box(target: Pointer, map: Value, at: Sequence[Index], barrier: Pointer) -> None:
    places = ", ".join(f"%{3 + i}" for i in range(len(at)))
    text = (
        f"cp.async.bulk.tensor.{len(at)}d.shared::cluster.global.mbarrier::complete_tx::bytes "
        f"[%0], [%1, {{{places}}}], [%2];"
    )
    operands = [shared_address, global_address, shared_address, *[i32] * len(at)]
    ptx("tensor.load", text, [], operands).issue(target, map, barrier, *at)


def store_box(source: Pointer, map: Value, at: Sequence[Index]) -> None:
    places = ", ".join(f"%{2 + i}" for i in range(len(at)))
    text = (
        f"cp.async.bulk.tensor.{len(at)}d.global.shared::cta.bulk_group [%1, {{{places}}}], [%0]; "
        "cp.async.bulk.commit_group;"
    )
    operands = [shared_address, global_address, *[i32] * len(at)]
    ptx("tensor.store", text, [], operands).issue(source, map, *at)


def wait_until_boxes_are_read() -> None:
    """Of this thread's `store_box` calls."""
    ptx("tensor.wait", "cp.async.bulk.wait_group.read 0;").issue()


def store_matrices(row: Pointer, words: Value, transposed: bool) -> None:
    """The inverse of `load_matrices`, for four."""
    text = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 [%0], {{%1}};"
    ptx("stmatrix", text, [], [shared_address, u32.x(4)], settings=(transposed,)).issue(row, words)


# Warpgroup products


class SharedOperand(NamedTuple):
    """A tile in shared memory, as `wgmma` finds it."""

    descriptor: Value
    along_k: bool = True

    @classmethod
    def swizzled(cls, place: Pointer, along_k: bool) -> SharedOperand:
        # Groups of 8 lines are 1024 bytes apart. If lines run along the rows, 64 of them
        # make a box, and the next 64 rows are in the next box.
        leading = 16 if along_k else 64 * SWIZZLE_BYTES
        return cls(_descriptor(place, leading, 8 * SWIZZLE_BYTES) | 1 << 62, along_k)

    @classmethod
    def plain(cls, place: Pointer, along_k: int, along_rows: int) -> SharedOperand:
        """Made of matrices of 8 rows by 16 bytes, which are this far apart."""
        return cls(_descriptor(place, along_k, along_rows))

    def advance(self, bytes: int) -> SharedOperand:
        return self._replace(descriptor=self.descriptor + (bytes >> 4))


def _descriptor(place: Pointer, leading: int, stride: int) -> Value:
    return ((place.address.view(u32) & 0x3FFFF) >> 4).to(u64) | (
        leading >> 4 << 16 | stride >> 4 << 32
    )


def wide_sums(columns: int) -> LaneLayout:
    """One warp's 16 rows of a warpgroup's 64."""
    return LaneLayout(SUMS.lanes, (*SUMS.slots, Digit(columns // 8, columns=8)))


def wgmma(
    sums: Variable, a: Value | SharedOperand, b: SharedOperand, type: Type, adds: bool = True
) -> None:
    """Starts `sums += a @ b.T`, for 64 rows of 32 bytes. Nothing may touch them until it ends."""
    columns, in_shared = 2 * sums.type.length, isinstance(a, SharedOperand)
    first = a.descriptor if isinstance(a, SharedOperand) else a
    turned = [not x.along_k for x in (a, b) if isinstance(x, SharedOperand)]
    options = [int(adds)] + [1, 1] * sums.type.is_float + [int(t) for t in turned if type.size == 2]
    types = ".".join(PTX_TYPES[t] for t in (sums.type.element, type, type))
    text = (
        f"wgmma.mma_async.sync.aligned.m64n{columns}k{32 // type.size}.{types} "
        f"{{%0}}, {'%2' if in_shared else '{%2}'}, %3, {', '.join(map(str, options))};"
    )
    operands, settings = [sums.type, first.type, u64], (type, adds, *turned)
    instruction = ptx("wgmma", text, [sums.type], operands, in_place=True, settings=settings)
    sums.value = instruction(sums.value, first, b.descriptor)


def begin_products() -> None:
    ptx("wgmma.fence", "wgmma.fence.sync.aligned;").issue()


def commit_products() -> None:
    ptx("wgmma.commit_group", "wgmma.commit_group.sync.aligned;").issue()


def wait_for_products(pending: int) -> None:
    text = f"wgmma.wait_group.sync.aligned {pending};"
    ptx("wgmma.wait_group", text, settings=(pending,)).issue()


def pinned(x: Value) -> Value:
    """The same value. LLVM cannot move its making past here, nor its use before."""
    return ptx("pin", "", [x.type], [x.type], in_place=True)(x)


def set_registers(count: int, more: bool) -> None:
    """For each thread of this warpgroup."""
    ptx("setmaxnreg", f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32 {count};").issue()
