"""Hopper's asynchronous warpgroup MMA, which later chips do not have."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from anygemm.backends.nvidia.ptx.sm80 import ACC_LAYOUT, PTX_TYPES, ptx
from anygemm.backends.nvidia.ptx.tma import SWIZZLE_BYTES
from anygemm.lang import LaneLayout, Mode, Pointer, Type, Value, Variable, u32, u64

__instructions__ = True

WARPGROUP = 128

_ptx = partial(ptx, needs="sm_90a")


class SmemDescriptor(NamedTuple):
    """A tile in shared memory, as `wgmma` finds it."""

    descriptor: Value
    along_k: bool = True

    @classmethod
    def swizzled(cls, place: Pointer, along_k: bool) -> SmemDescriptor:
        # Groups of 8 lines are 1024 bytes apart. If lines run along the rows, 64 of them
        # make a box, and the next 64 rows are in the next box.
        leading = 16 if along_k else 64 * SWIZZLE_BYTES
        return cls(_descriptor(place, leading, 8 * SWIZZLE_BYTES) | 1 << 62, along_k)

    @classmethod
    def plain(cls, place: Pointer, along_k: int, along_rows: int) -> SmemDescriptor:
        """Made of matrices of 8 rows by 16 bytes, which are this far apart."""
        return cls(_descriptor(place, along_k, along_rows))

    def advance(self, bytes: int) -> SmemDescriptor:
        return self._replace(descriptor=self.descriptor + (bytes >> 4))


def _descriptor(place: Pointer, leading: int, stride: int) -> Value:
    return ((place.address.view(u32) & 0x3FFFF) >> 4).to(u64) | (
        leading >> 4 << 16 | stride >> 4 << 32
    )


def acc_layout(columns: int) -> LaneLayout:
    """One warp's 16 rows of a warpgroup's 64."""
    return LaneLayout(ACC_LAYOUT.lanes, (*ACC_LAYOUT.slots, Mode(columns // 8, columns=8)))


def mma_async(
    acc: Variable, a: Value | SmemDescriptor, b: SmemDescriptor, type: Type, adds: bool = True
) -> None:
    """Starts `sums += a @ b.T`, for 64 rows of 32 bytes. Nothing may touch them until it ends."""
    columns, in_shared = 2 * acc.type.length, isinstance(a, SmemDescriptor)
    first = a.descriptor if isinstance(a, SmemDescriptor) else a
    turned = [not x.along_k for x in (a, b) if isinstance(x, SmemDescriptor)]
    options = [int(adds)] + [1, 1] * acc.type.is_float + [int(t) for t in turned if type.size == 2]
    types = ".".join(PTX_TYPES[t] for t in (acc.type.element, type, type))
    text = (
        f"wgmma.mma_async.sync.aligned.m64n{columns}k{32 // type.size}.{types} "
        f"{{%0}}, {'%2' if in_shared else '{%2}'}, %3, {', '.join(map(str, options))};"
    )
    operands, settings = [acc.type, first.type, u64], (type, adds, *turned)
    instruction = _ptx("wgmma", text, [acc.type], operands, in_place=True, settings=settings)
    acc.value = instruction(acc.value, first, b.descriptor)


def fence() -> None:
    _ptx("wgmma.fence", "wgmma.fence.sync.aligned;").issue()


def commit_group() -> None:
    _ptx("wgmma.commit_group", "wgmma.commit_group.sync.aligned;").issue()


def wait_group(pending: int) -> None:
    text = f"wgmma.wait_group.sync.aligned {pending};"
    _ptx("wgmma.wait_group", text, settings=(pending,)).issue()


def fence_operand(x: Value) -> Value:
    """The same value. LLVM cannot move its making past here, nor its use before."""
    return _ptx("fence_operand", "", [x.type], [x.type], in_place=True)(x)


def setmaxnreg(count: int, more: bool) -> None:
    """For each thread of this warpgroup."""
    _ptx("setmaxnreg", f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32 {count};").issue()
