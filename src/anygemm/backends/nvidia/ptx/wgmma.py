"""Hopper's asynchronous warpgroup MMA, which later chips do not have."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from anygemm.backends.nvidia.ptx.sm80 import ACC_LAYOUT, PTX_TYPES, ptx
from anygemm.backends.nvidia.ptx.tma import SWIZZLE_BYTES
from anygemm.lang import LaneLayout, Mode, Pointer, Type, Value, Variable, u32, u64

__instructions__ = True

WARPGROUP = 128
MMA_M = 64

_ptx = partial(ptx, needs="wgmma")


class SmemDescriptor(NamedTuple):
    """The matrix descriptor through which `wgmma` reads a tile in shared memory."""

    descriptor: Value
    k_major: bool = True

    @classmethod
    def swizzled(cls, start: Pointer, k_major: bool) -> SmemDescriptor:
        # Groups of 8 lines are 1024 bytes apart. If lines run along the rows, 64 of them
        # make a box, and the next 64 rows are in the next box.
        leading = 16 if k_major else 64 * SWIZZLE_BYTES
        return cls(_descriptor(start, leading, 8 * SWIZZLE_BYTES) | 1 << 62, k_major)

    @classmethod
    def plain(cls, start: Pointer, along_k: int, along_rows: int) -> SmemDescriptor:
        """Describes unswizzled core matrices, of 8 rows by 16 bytes, at these two strides."""
        return cls(_descriptor(start, along_k, along_rows))

    def advance(self, bytes: int) -> SmemDescriptor:
        return self._replace(descriptor=self.descriptor + (bytes >> 4))


def _descriptor(start: Pointer, leading: int, stride: int) -> Value:
    return ((start.address.view(u32) & 0x3FFFF) >> 4).to(u64) | (
        leading >> 4 << 16 | stride >> 4 << 32
    )


def acc_layout(columns: int) -> LaneLayout:
    """Gives the accumulator's layout in one warp, which has 16 of the warpgroup's 64 rows."""
    return LaneLayout(ACC_LAYOUT.lanes, (*ACC_LAYOUT.slots, Mode(columns // 8, columns=8)))


def mma_async(
    acc: Variable, a: Value | SmemDescriptor, b: SmemDescriptor, type: Type, accumulate: bool = True
) -> None:
    """Starts `acc += a @ b.T`, for 64 rows of 32 bytes. Nothing may touch `acc` until the wait."""
    columns, in_shared = 2 * acc.type.length, isinstance(a, SmemDescriptor)
    first = a.descriptor if isinstance(a, SmemDescriptor) else a
    transposed = [not x.k_major for x in (a, b) if isinstance(x, SmemDescriptor)]
    options = (
        [int(accumulate)]
        + [1, 1] * acc.type.is_float
        + [int(t) for t in transposed if type.size == 2]
    )
    types = ".".join(PTX_TYPES[t] for t in (acc.type.element, type, type))
    text = (
        f"wgmma.mma_async.sync.aligned.m64n{columns}k{32 // type.size}.{types} "
        f"{{%0}}, {'%2' if in_shared else '{%2}'}, %3, {', '.join(map(str, options))};"
    )
    operands, settings = [acc.type, first.type, u64], (type, accumulate, *transposed)
    instruction = _ptx("wgmma", text, [acc.type], operands, in_place=True, settings=settings)
    acc.value = instruction(acc.value, first, b.descriptor)


def fence() -> None:
    """Orders earlier writes to registers before the `wgmma`s that follow."""
    _ptx("wgmma.fence", "wgmma.fence.sync.aligned;").issue()


def commit_group() -> None:
    _ptx("wgmma.commit_group", "wgmma.commit_group.sync.aligned;").issue()


def wait_group(pending: int) -> None:
    """Waits until at most `pending` of the committed groups are still running."""
    text = f"wgmma.wait_group.sync.aligned {pending};"
    _ptx("wgmma.wait_group", text, settings=(pending,)).issue()


def fence_operand(x: Value) -> Value:
    """Gives the same value, but LLVM cannot move its making past here, nor its use before."""
    return _ptx("fence_operand", "", [x.type], [x.type], in_place=True)(x)


def setmaxnreg(count: int, more: bool) -> None:
    """Sets how many registers each thread of this warpgroup has."""
    _ptx("setmaxnreg", f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32 {count};").issue()
