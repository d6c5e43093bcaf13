"""What the shared kernels need to know of a GPU."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from anygemm.backends.gpu.smem import SmemTile
from anygemm.formats import Format
from anygemm.lang import Index, LaneLayout, MatrixInstruction, Pointer, Target, Type, Value
from anygemm.problem.layout import Layout


@dataclass(frozen=True)
class Gpu(ABC):
    target: Target
    sm_count: int
    """The number of SMs, or of CUs."""
    smem_capacity: int
    """The most bytes of shared memory that one block may have."""

    keeps_subnormals: bool = True
    """Whether its 16-bit MMAs take subnormal operands without flushing them to zero."""
    adds_exactly: bool = True
    """Whether its MMAs are exact whenever float32 can hold every partial sum."""

    has_cp_async = False
    has_buffers = False
    """Whether `rebased` gives a buffer, which reaches only 2 GiB from a tile's corner."""

    @abstractmethod
    def layout(self, format: Format) -> Layout: ...

    @abstractmethod
    def matrix_instruction(self, type: Type) -> MatrixInstruction | None:
        """Gives the MMA that the general kernel uses for operands of this type."""

    def begin(self) -> None:  # noqa: B027
        """Does what a kernel must do before it touches global memory."""

    def cp_async(self, target: Pointer, source: Pointer, size: int, exists: Value) -> None:
        """Copies 4, 8 or 16 bytes, or zeros, to shared memory. The chip must have cp.async."""
        raise NotImplementedError

    def commit_and_wait(self, pending: int) -> None:
        """Commits this thread's copies as a group, and waits for all but the last `pending`."""
        raise NotImplementedError

    def rebased(self, place: Pointer) -> Pointer:
        """Gives the best pointer to what lies just after an address that the block agrees on."""
        return place

    def load_fragment(self, tile: SmemTile, layout: LaneLayout, row: Index, k: Index) -> Value:
        return tile.load(layout, row, k)
